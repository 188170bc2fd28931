"""Probes of the operators that a rank runs, as `prepare` of `train`."""

import json
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.distributed import cuda
from trainer.training.loop import Loop

READS = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "nonzero")


def tensors_of(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def waits_for_device(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_of(args[1]))
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.reads = [], []

    def note_read(self, how):
        callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        self.reads.append(f"{how} in {callers[-1].name}" if how in READS else f"{how} in {callers[-8:]}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(f"{func} {[(tuple(t.shape), t.dtype) for t in tensors_of(args)]}")
        if waits_for_device(func, args):
            self.note_read(str(func))
        return func(*args, **(kwargs or {}))

    def counting(self, name):
        def read(tensor, *args, original=getattr(torch.Tensor, name), **kwargs):  # noqa: B008
            self.note_read(name)
            return original(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, read)


@dataclass
class WatchSteps:
    """Writes what each whole turn of the loop did on rank 0, from asking for the batch to reporting."""

    file: Path
    steps: range

    def __call__(self, rank):
        seen = []

        def step(loop, *arguments, take_step=Loop._step):
            if rank or loop.stepper.progress.step + 1 not in self.steps:
                return take_step(loop, *arguments)
            with Watcher() as watcher, ExitStack() as patches:
                for name in READS:
                    patches.enter_context(watcher.counting(name))
                goes_on = take_step(loop, *arguments)
            seen.append({"operators": watcher.operators, "reads": watcher.reads})
            self.file.write_text(json.dumps(seen))
            return goes_on

        Loop._step = step

    def read(self):
        return json.loads(self.file.read_text())


class Tape(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: runs the same kernels on the same memory again, and no Python."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits_for_device(func, args):
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.namespace == "profiler" or torch.Tag.inplace_view in func.tags):
            self.kernels.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.kernels:
            results = tensors_of(func(*args, **kwargs))
            for place, result in zip(tensors_of(recorded), results, strict=True):
                if place.data_ptr() != result.data_ptr():
                    place.copy_(result)


@dataclass
class TapedGraphs:
    """Gives `backend.cuda_graphs` tapes for graphs. They print when they are made and when they run."""

    broken: bool = False

    def __call__(self, rank):
        self.rank = rank
        cuda.are_available, cuda.Recorder = lambda device: True, lambda device: self

    def rehearse(self, compute):
        with Tape():
            return compute()

    def capture(self, compute):
        with Tape() as tape:
            outputs = compute()
        if self.broken:  # the end of the backward pass is lost
            del tape.kernels[-8:]
        print(f"rank {self.rank} captured", flush=True)

        def replay():
            print(f"rank {self.rank} replayed", flush=True)
            tape.replay()

        return replay, outputs

"""Replays a micro-step's forward and backward passes from a graph, once the graph has matched the eager passes."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from trainer.data.loader import Batch
from trainer.distributed import cuda
from trainer.seeding import host_generators
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.replicas import Bucket
from trainer.sharding.state_rules import shown
from trainer.tasks.base import Task

Passes = Callable[[Batch], Batch]
"""Runs forward and backward on a micro-batch, adds to the gradients, and returns the terms of the loss."""
Outcome = tuple[dict[str, float], dict[Bucket, torch.Tensor]]
"""The terms and the gradients, on the host."""
# Some backward kernels add in no fixed order, so two eager passes differ too.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2}


class _CannotReplay(Exception):
    """The message is the reason."""


class Graphs:
    def __init__(self, engine: Fsdp2Engine, task: Task, warn: Callable[[str], None]) -> None:
        self._engine, self._task, self._warn = engine, task, warn
        self._recorder = cuda.Recorder(engine.world.device)
        self._tolerance = max(TOLERANCES[plan.dtypes.compute] for plan in engine.plans.values())
        self._seen: set[Hashable] = set()
        self._replays: dict[Hashable, Passes] = {}
        self._has_failed, self._on_cpu = False, engine.world.device.type == "cpu"

    def fastest(self, kind: Hashable, eager: Passes, batch: Batch) -> Passes:
        """Call it before a phase has gradients. A shape's first step is eager, so that it can compile and autotune."""
        key = (kind, tuple(self._engine.root.stopped), self._task.graph_key())
        if key in self._seen and key not in self._replays and not self._has_failed:
            try:
                with self._engine.world.watchdog.patient():
                    if replay := self._checked_replay(eager, batch):
                        self._replays[key] = replay
            except (RuntimeError, _CannotReplay) as error:
                self._has_failed = True
                self._replays.clear()  # eager passes need their memory
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                self._warn(f"backend.cuda_graphs: rank {self._engine.world.rank} runs eagerly from now on: {reason}.")
        self._seen.add(key)
        return self._replays.get(key, eager)

    def _checked_replay(self, eager: Passes, batch: Batch) -> Passes | None:
        """None if the gradients overflow, as they do while the fp16 loss scale settles, so cannot be compared."""
        if names := self._engine.state.need_the_host():
            raise _CannotReplay(f"Python keeps track of {shown(names)}, which a graph would freeze")
        if names := [name for name, value in batch.items() if not torch.is_tensor(value)]:
            raise _CannotReplay(f"the batch's {shown(names)} is no tensor, and a graph would freeze it")
        inputs = {name: value.clone() for name, value in batch.items()}
        with self._undone(), self._refusing_host_state():
            expected = self._outcome(self._recorder.rehearse(functools.partial(eager, dict(batch))))
        if not all(gradient.isfinite().all() for gradient in expected[1].values()):
            return None
        with self._undone():
            run_graph, outputs = self._recorder.capture(functools.partial(eager, dict(inputs)))
            used = {bucket: bucket.used for bucket in self._engine.replicas.buckets}

        def replay(batch: Batch) -> Batch:
            for name, value in batch.items():
                inputs[name].copy_(value)
            run_graph()
            for bucket, parameters in used.items():
                bucket.used = parameters
            return outputs

        with self._undone():
            self._compare(self._outcome(replay(batch)), expected)
        return replay

    @contextmanager
    def _refusing_host_state(self) -> Iterator[None]:
        """A graph would freeze it, and one replay on the same batch could not show that."""
        task, root = self._task, self._engine.root
        is_keyed, task.has_read_step = task.graph_key() is not None, False
        buffers, generators = dict(root.named_buffers()), host_generators()
        yield
        if task.has_read_step and not is_keyed:
            raise _CannotReplay(
                f"{type(task).__name__} reads self.step, which a graph would freeze. Give it a graph_key"
            )
        if root.whole_batch and root.whole_batch.was_called:
            raise _CannotReplay("the loss calls models.gather or models.total, which look beyond one micro-batch")
        # On a CPU, torch's generator is the device's.
        if host_generators()[self._on_cpu :] != generators[self._on_cpu :]:
            raise _CannotReplay("the task or a model draws random numbers on the host, which a graph would freeze")
        for name, buffer in root.named_buffers():
            if buffer is not buffers.get(name):
                raise _CannotReplay(f"a forward pass replaces the buffer {name}, instead of changing it in place")

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Leaves no trace of a trial pass in the gradients, the state or torch's random streams."""
        engine = self._engine
        try:
            with engine.state.undone(), torch.random.fork_rng([] if self._on_cpu else [engine.world.device]):
                yield
        finally:
            engine.replicas.take_weights_back()
            engine.zero_gradients()

    def _outcome(self, terms: Batch) -> Outcome:
        buckets = self._engine.replicas.buckets
        gradients = {b: b.total.to("cpu", copy=True) for b in buckets if b.used and b.total is not None}
        return {name: float(term) for name, term in terms.items()}, gradients

    def _compare(self, replayed: Outcome, expected: Outcome) -> None:
        (terms, gradients), (wanted_terms, wanted) = replayed, expected
        size = math.hypot(*(float(gradient.float().norm()) for gradient in wanted.values()))
        if terms.keys() != wanted_terms.keys() or gradients.keys() != wanted.keys():
            raise _CannotReplay("the replay computed other terms or gradients than the eager passes")
        if not math.dist(terms.values(), wanted_terms.values()) <= self._tolerance * math.hypot(*wanted_terms.values()):
            raise _CannotReplay(f"the replay gave the loss {terms}, and the eager passes {wanted_terms}")
        error = math.hypot(*(float((gradients[b].float() - wanted[b].float()).norm()) for b in wanted))
        if not error <= self._tolerance * size:
            raise _CannotReplay(f"the replay's gradients are {error:.3g} from the eager ones, whose norm is {size:.3g}")

"""A strict second device: `backend=cuda` on a machine with no GPU.

Its tensors are plain ones that say `cuda`, so torch's own autocast, autograd threads, optimizers and FSDP take their
CUDA paths. Their memory and their kernels are the CPU's. CONTRIBUTING.md lists what that can and cannot show.
"""

import ctypes
import json
import os
import subprocess
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from tests.support.second_device.cuda_api import replace_cuda_api
from tests.support.second_device.kernels import Kernels
from tests.support.second_device.work_queue import QUEUE, Record
from trainer.training.loop import Backlog, Loop

_KEPT = []


def compile_runtime(folder):
    library, root = folder / "runtime.so", Path(torch.__file__).parent
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("runtime.cpp")]
    command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run(command, check=True)
    return library


def install(library, devices=1):
    """For the rest of this process."""
    runtime = ctypes.PyDLL(str(library))
    runtime.install(devices)
    with warnings.catch_warnings(action="ignore"):  # that kernels are replaced
        _KEPT.append(Kernels(runtime))
    replace_cuda_api(runtime, devices)
    torch.compiler.set_stance("force_eager")  # Inductor would write Triton


@dataclass
class SecondDevice:
    """A `prepare` of `train`. Each rank writes what each turn of the loop did, from asking for the batch to reporting.

    A turn is recorded until it stops on purpose: to validate, to sample, to save or to end.
    """

    library: Path
    folder: Path

    def __call__(self, rank):
        install(self.library, int(os.environ["WORLD_SIZE"]))
        records, take_step, read_all = [], Loop._step, Backlog.read_all

        def step(loop, *arguments):
            records.append(Record())
            QUEUE.record_into(records[-1])
            goes_on = take_step(loop, *arguments)
            QUEUE.record_into(None)
            if not goes_on:
                (self.folder / f"steps-{rank}.json").write_text(json.dumps([asdict(each) for each in records]))
            return goes_on

        def stop(backlog):
            QUEUE.record_into(None)
            read_all(backlog)

        Loop._step, Backlog.read_all = step, stop

    def steps(self, rank=0):
        return [Record(**each) for each in json.loads((self.folder / f"steps-{rank}.json").read_text())]

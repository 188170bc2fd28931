"""One clock for all contenders, in the contender's own process."""

import fcntl
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

from benchmarks.gpu.random_weights import DEVICE
from trainer.distributed.devices import peak_memory_bytes

ON_GPU = DEVICE.type == "cuda"
_WARM_UP_STEPS = 5  # compilation, cuDNN's search and the capture of a graph
_SETTLING_STEPS = 2  # after the wait, the allocator's cache is empty and the GPU has slowed down


class Clock:
    def __init__(self, line: Connection, device_lock: Path, timed_steps: int) -> None:
        self._line, self._device_lock, self._timed_steps = line, device_lock, timed_steps
        self._measured: dict[str, Any] = {}

    def taking_turns(self) -> Any:
        """A context, or a decorator, for work that times the device or would disturb another's timing."""
        return _device_unless_compiling(self._device_lock)

    def steps(self) -> Iterator[None]:
        """A step is everything between two items. The host waits for the device only around the timed ones."""
        with self.taking_turns():
            yield from [None] * _WARM_UP_STEPS
            _synchronise()
            gc.collect()
            torch.cuda.empty_cache()
        gc.freeze()  # one collection that walked the libraries would be a tenth of the timed seconds
        self._line.send({})
        self._line.recv()
        yield from [None] * _SETTLING_STEPS
        _synchronise()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats(DEVICE)
        started = time.perf_counter()
        yield from [None] * self._timed_steps
        _synchronise()
        self._measured = {
            "step_seconds": (time.perf_counter() - started) / self._timed_steps,
            "peak_bytes": peak_memory_bytes(DEVICE),
            # What a CUDA graph works in is reserved, but does not count as allocated.
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(DEVICE) if ON_GPU else None,
        }

    def finish(self, **facts: Any) -> NoReturn:
        """Leaves the process, so that nothing is saved."""
        self._line.send(self._measured | facts)
        os._exit(0)


def _synchronise() -> None:
    if ON_GPU:
        torch.cuda.synchronize(DEVICE)


@contextmanager
def _device_unless_compiling(lock: Path) -> Iterator[None]:
    """Contenders compile at the same time but compute in turns, because cuDNN and Triton pick kernels by timing them.

    The lock is `lockf`, which forked loader workers do not inherit.
    """

    def release(event: CallbackArgs) -> None:
        if event.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD):
            fcntl.lockf(file, fcntl.LOCK_UN)

    def acquire(event: CallbackArgs | None = None) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX)

    with lock.open("w") as file:
        acquire()
        callback_handler.register_start_callback(release)
        callback_handler.register_end_callback(acquire)
        yield
        callback_handler.remove_start_callback(release)
        callback_handler.remove_end_callback(acquire)

"""The loader's worker processes: how many there are, how a batch leaves them, and what is said when one dies."""

import errno
import gc
import os
import pickle
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import DataLoader

from trainer.distributed.signals import STOP_SIGNALS, exit_with_parent
from trainer.distributed.world import World
from trainer.errors import RunError

_MOST_WORKERS_A_DEVICE = 8
_EXIT_SECONDS = 0.5  # a dying worker's sockets close before its exit status can be read
_SHARED_MEMORY_ADVICE = (
    "/dev/shm is probably full. Enlarge it (docker run --shm-size=8g), or lower data.workers: 0 needs none of it."
)


def start_worker(index: int) -> None:
    gc.freeze()  # freeing the rank's garbage could call CUDA, which a forked process must not
    # Schedulers signal every process of a job, and the rank needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(os.getppid())


def worker_count(setting: int | str, world: World) -> int:
    """For `auto`, one for each core of this rank but the one that runs the steps."""
    if isinstance(setting, int):
        return setting
    return max(1, min(world.cores - 1, _MOST_WORKERS_A_DEVICE * world.dims.local_devices))


@dataclass
class _Pickled:
    """Arrives in the rank as the object that it holds."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


def pickled(batch: Any) -> _Pickled | RunError:
    """Moves a batch to shared memory. The queue's thread would, but it drops a batch that fails, and the rank hangs."""
    try:
        return _Pickled(bytes(ForkingPickler.dumps(batch)))
    except (OSError, RuntimeError) as error:
        advice = _SHARED_MEMORY_ADVICE if "</torch_" in str(error) else "data.workers=0 loads without workers."
        return RunError(f"A data loader worker could not hand over its batch: {str(error).rstrip('.')}. {advice}")


def _worker_died(exit_code: int, rank: int) -> RunError:
    how = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else None
    advice = {
        -signal.SIGKILL: "The host has probably run out of memory. Lower data.workers, or give the job more memory.",
        -signal.SIGBUS: _SHARED_MEMORY_ADVICE,
    }.get(exit_code, "With data.workers=0 the rank loads its own data, which may show the cause.")
    return RunError(f"A data loader worker of rank {rank} {how or f'exited with status {exit_code}'}. {advice}")


def _ignore_signal(*_: object) -> None:
    """With SIG_IGN, the kernel would discard the exit statuses of children."""


def _next_batch(batches: Iterator[Any], workers: Sequence[BaseProcess], rank: int) -> Any:
    """None at the end. Only this wait notices a dead worker.

    torch's own SIGCHLD handler raises wherever the rank happens to be, such as inside a save or a finalizer.
    """

    def raise_if_any_failed(*_: object) -> None:
        for worker in workers:
            if worker.exitcode:
                raise _worker_died(worker.exitcode, rank)

    try:
        signal.signal(signal.SIGCHLD, raise_if_any_failed)  # a worker that dies in mid-message would block the read
        raise_if_any_failed()
        return next(batches, None)
    except (OSError, EOFError, RuntimeError):
        time.sleep(_EXIT_SECONDS)
        for worker in workers:
            if worker.exitcode is not None:
                raise _worker_died(worker.exitcode, rank) from None
        raise
    finally:
        signal.signal(signal.SIGCHLD, _ignore_signal)


def from_workers(loader: DataLoader, rank: int) -> Iterator[Any]:
    """Starts them at once."""
    try:
        batches: Any = iter(loader)
    except (OSError, RuntimeError) as error:
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC  # the queues' locks are in /dev/shm
        advice = _SHARED_MEMORY_ADVICE if is_full else "Lower data.workers: 0 loads without workers."
        raise RunError(f"Rank {rank} could not start its data loader workers: {error}. {advice}") from None
    signal.signal(signal.SIGCHLD, _ignore_signal)
    return iter(lambda: _next_batch(batches, batches._workers, rank), None)

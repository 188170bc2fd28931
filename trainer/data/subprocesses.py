"""Runs work in forked processes: to use several cores, and so that the memory that it takes is given back."""

import gc
import mmap
import multiprocessing
import multiprocessing.connection
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from trainer.distributed.devices import usable_cores
from trainer.distributed.signals import exit_with_parent
from trainer.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
_CONTEXT = multiprocessing.get_context("fork")
_MOST_PROCESSES = 16
_POLL_SECONDS = 1.0


def in_processes(jobs: Sequence[Callable[[], R]], while_waiting: Callable[[], None] = lambda: None) -> list[R]:
    """Each job in a process of its own. Only the results are pickled. The first error is raised here."""
    processes, results = {}, {}
    try:
        for job in jobs:
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(target=_run, args=(job, sender, os.getpid()))
            process.start()
            processes[receiver] = process
            sender.close()
        while pending := [receiver for receiver in processes if receiver not in results]:
            for ready in multiprocessing.connection.wait(pending, _POLL_SECONDS):
                results[ready] = _result(ready)
            while_waiting()
        return [results[receiver] for receiver in processes]
    finally:
        for receiver, process in processes.items():
            process.kill()
            process.join()
            receiver.close()


def spread_over_cores(function: Callable[[T], R], items: Sequence[T], least: int = 1) -> list[R]:
    """`map`, in at least `least` processes: work that waits for a network needs more of them than there are cores."""
    count = min(len(items), max(least, min(usable_cores(), _MOST_PROCESSES)))
    if count <= 1:
        return list(map(function, items))
    shares = in_processes([lambda at=at: list(map(function, items[at::count])) for at in range(count)])  # type: ignore[misc]
    return [shares[at % count][at // count] for at in range(len(items))]


def _run(job: Callable[[], Any], sender: Any, parent: int) -> None:
    gc.disable()  # it would walk millions of records again and again, and could free the rank's CUDA tensors
    exit_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    try:
        sender.send((job(), None))
    except RunError as error:
        sender.send((None, error))
    except Exception:
        sender.send((None, RuntimeError(f"Indexing the data failed:\n{traceback.format_exc()}")))


def _result(receiver: Any) -> Any:
    try:
        result, error = receiver.recv()
    except EOFError:
        raise RunError("A process that indexed the data was killed. The host has probably run out of memory.") from None
    if error:
        raise error
    return result


class SharedCount:
    """Progress that forked processes make, and their parent shows."""

    def __init__(self) -> None:
        self._values = np.frombuffer(mmap.mmap(-1, 16), np.int64)

    def start(self, total: int) -> None:
        self._values[:] = 0, total

    def add(self) -> None:
        """With no lock: a lost count only makes a bar lag."""
        self._values[0] += 1

    @property
    def percent(self) -> int:
        return int(100 * self._values[0] // max(1, self._values[1]))

"""Work in forked processes, which need nothing pickled but their results, and take their memory with them."""

import gc
import mmap
import multiprocessing
import multiprocessing.connection
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from trainer.distributed.devices import usable_cores
from trainer.distributed.signals import exit_with_parent
from trainer.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
FORK = multiprocessing.get_context("fork")
_MOST_PROCESSES = 16
_POLL_SECONDS = 1.0
progress = memoryview(mmap.mmap(-1, 16)).cast("q")
"""The items that are done, and all of them, in the latest `map_in_processes` of this process or a forked one."""
may_fork: ContextVar[bool] = ContextVar("may_fork", default=True)


def in_processes(jobs: Sequence[Callable[[], R]], while_waiting: Callable[[], None] = lambda: None) -> list[R]:
    """Each job in a process of its own. The first error is raised here."""
    processes, results = {}, {}
    try:
        for job in jobs:
            receiver, sender = FORK.Pipe(duplex=False)
            process = FORK.Process(target=_run, args=(job, sender, os.getpid()))
            process.start()
            processes[receiver] = process
            sender.close()
        while pending := [receiver for receiver in processes if receiver not in results]:
            for ready in multiprocessing.connection.wait(pending, _POLL_SECONDS):
                results[ready] = outcome_from(ready)
            while_waiting()
        return [results[receiver] for receiver in processes]
    except EOFError:
        raise RunError("A process that indexed the data was killed. The host has probably run out of memory.") from None
    finally:
        for receiver, process in processes.items():
            process.kill()
            process.join()
            receiver.close()


def map_in_processes(function: Callable[[T], R], items: Sequence[T], least: int = 1) -> list[R]:
    """In at least `least` of them: work that waits for a network needs more than there are cores."""
    count = min(len(items), max(least, min(usable_cores(), _MOST_PROCESSES)))
    if count <= 1 or not may_fork.get():
        return list(map(function, items))

    def share(first: int) -> list[R]:
        may_fork.set(False)
        results = []
        for item in items[first::count]:
            results.append(function(item))
            progress[0] += 1  # with no lock: a lost count only makes a bar lag
        return results

    progress[0], progress[1] = 0, len(items)
    shares = in_processes([partial(share, first) for first in range(count)])
    return [shares[at % count][at // count] for at in range(len(items))]


def _run(job: Callable[[], Any], sender: Any, parent: int) -> None:
    gc.disable()  # it would walk millions of rows again and again, and could free the rank's CUDA tensors
    exit_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    send_outcome(job, sender)


def send_outcome(job: Callable[[], Any], connection: Any) -> None:
    outcome: tuple[Any, Exception | None]
    try:
        outcome = job(), None
    except RunError as error:
        outcome = None, error
    except Exception:
        outcome = None, RuntimeError(f"Reading the data failed:\n{traceback.format_exc()}")
    connection.send(outcome)


def outcome_from(connection: Any) -> Any:
    result, error = connection.recv()
    if error:
        raise error
    return result

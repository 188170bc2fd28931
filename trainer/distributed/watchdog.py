"""Ends the job, with one message, when a rank fails or stops making progress."""

import contextlib
import ctypes
import functools
import json
import logging
import mmap
import operator
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.shared_memory import Exchange
from trainer.errors import EXIT_FAILURE, RunError, printable, some_of
from trainer.torch_internals import collectives_entered

_COMPILER = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.runtime.benchmarking")
_PROBE_MICROSECONDS = 5000
_LEAST_NATIVE_SECONDS = 3e-4  # a thread that only waits for the interpreter's lock uses far less
# The watchdog ends a stalled job and can name the rank; a collective's own time-out cannot.
PATIENCE = timedelta(hours=24)
_BEATS_A_DIAGNOSIS = 4  # it reads every rank's heartbeat
MEMORY_ADVICE = """These settings lower memory, the cheapest first:
  train.micro_batch_size=1                     the global batch, and so the result, stays the same
  models.<name>.activation_checkpointing=true
  precision=bf16
  models.<name>.strategy=full models.<name>.wrap.policy=layer
  checkpoint.asynchronous=false                if it is host memory that ran out
  more devices, a lower data.resolution, or fewer trained models"""
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
# Long enough for the rank that has the real cause to print it, and for the launcher to end the rest.
_YIELD_SECONDS = 3.0

log = logging.getLogger(__name__)


class Activity:
    """Made by the thread that works, and asked by another. It costs nothing until it is asked.

    Using the processor is no sign of work: a Python loop that waits for ever does too, and so does a wait for a GPU.
    """

    def __init__(self) -> None:
        self.computes_on_host = False
        self._thread = threading.get_ident()
        self._hook: RemovableHandle | None = None
        self._module_was_called = False
        self._imports = len(sys.modules)

    def is_working(self) -> bool:
        """Whether the rank has called a model's module or imported one of Python's, compiles, or is in an operator."""
        if self._module_was_called or len(sys.modules) != self._imports:
            return True
        if _is_compiling() or (self.computes_on_host and self._is_in_operator()):
            return True
        if self._hook is None:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._note_call)
        return False

    def reset(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._module_was_called = None, False
        self._imports = len(sys.modules)

    def _note_call(self, module: torch.nn.Module, arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._module_was_called = True

    def _is_in_operator(self) -> bool:
        """Only native code goes on computing while this thread sleeps with the interpreter's lock, as `PyDLL` does."""
        if sys.platform != "linux":
            return False
        seconds_used = functools.partial(time.clock_gettime, time.pthread_getcpuclockid(self._thread))
        sleep = functools.partial(ctypes.PyDLL(None).usleep, _PROBE_MICROSECONDS)
        # One instruction, since the lock may change hands between two.
        before, _, after = map(operator.call, (seconds_used, sleep, seconds_used))
        return after - before > _LEAST_NATIVE_SECONDS


def _is_compiling() -> bool:
    """In any thread, since a GPU's backward pass has its own."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_globals.get("__name__") in _COMPILER for stack in stacks for frame, _ in stack)


class Watchdog:
    """A thread on each rank posts a heartbeat and how far the rank has got.

    Time is counted in heartbeats, so a job that is suspended as a whole and continued later has not stalled.
    """

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._beats = self._idle_beats = self._patient_depth = 0
        self._ticks = ctypes.c_uint64.from_buffer(mmap.mmap(-1, 8))  # shared with the loader's forked workers
        self._progress: tuple[int, list[int]] = 0, []
        self.activity = Activity()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def start(
        self,
        rendezvous: Rendezvous,
        stall_seconds: float,
        fail: Callable[[BaseException], NoReturn],
        *,
        may_idle: bool = False,
    ) -> None:
        """With `may_idle`, only a rank that keeps another waiting has stalled, and the script may leave the group."""
        self._rank, self._size, self._store = rendezvous.rank, rendezvous.size, rendezvous.side_channel()
        self._stall_seconds, self._fail, self._may_idle = stall_seconds, fail, may_idle
        self._period = min(stall_seconds / 10, 1.0)
        self._thread.start()

    def follow(self, *groups: Any) -> None:
        """Takes process groups and shared-memory exchanges."""
        self._groups += [group for group in groups if group not in self._groups]

    def tick(self) -> None:
        self._ticks.value += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """For work of unknown length, such as downloads. Only a rank that stops answering ends the job."""
        self._patient_depth += 1
        try:
            yield
        finally:
            self.tick()
            self._patient_depth -= 1

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        self.activity.reset()

    def _collectives(self) -> list[int]:
        """The rank that has entered the fewest collectives is the one that the others wait for."""
        return [group.barriers if isinstance(group, Exchange) else collectives_entered(group) for group in self._groups]

    def _beat(self) -> None:
        self._beats += 1
        collectives = self._collectives()
        before, self._progress = self._progress, (self._ticks.value, collectives)
        is_quiet = not self._patient_depth and self._idle_beats * self._period >= self._stall_seconds / 4
        if self._progress != before or (is_quiet and self.activity.is_working()):
            self._idle_beats = 0
            self.activity.reset()
        else:
            self._idle_beats += 1
        beat = [self._beats, collectives, bool(self._patient_depth), self._has_stalled()]
        self._store.set(f"beat/{self._rank}", json.dumps(beat))

    def _has_stalled(self) -> bool:
        is_excused = self._may_idle and self._patient_depth > 0
        return self._idle_beats * self._period >= self._stall_seconds and not is_excused

    def _read(self, rank: int) -> list[Any]:
        key = f"beat/{rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else [0, [], False, False]

    def _watch(self) -> None:
        neighbour = (self._rank + 1) % self._size
        neighbour_beats, silent_beats = 0, 0
        try:
            while not self._stopped.wait(self._period) and (dist.is_initialized() or not self._may_idle):
                self._beat()
                heard = self._read(neighbour)[0]
                silent_beats = silent_beats + 1 if heard == neighbour_beats else 0
                neighbour_beats, stall = heard, None
                if silent_beats * self._period >= self._stall_seconds:
                    stall = f"Rank {neighbour} has not answered for {self._stall_seconds:g} s."
                elif self._has_stalled() and not self._patient_depth and self._beats % _BEATS_A_DIAGNOSIS == 0:
                    stall = self._diagnose()
                if stall and not self._stopped.is_set():
                    self._fail(RunError(f"{stall} If the wait is normal, raise backend.stall_seconds."))
        except dist.DistError:
            if not self._stopped.wait(2):  # at the end of a job, the store's host may leave a moment before us
                self._fail(RunError(f"Rank {self._rank} lost the launcher or the node of rank 0."))

    def _diagnose(self) -> str | None:
        """None while any rank works, since the others may be waiting for it."""
        ranks = range(self._size)
        _, collectives, patient, stalled = zip(*(self._read(rank) for rank in ranks), strict=True)
        behind = [rank for rank in ranks if sum(collectives[rank]) == min(map(sum, collectives))]
        if not all(stalled) or any(patient[rank] for rank in behind):
            return None
        waited = f"for {self._stall_seconds:g} s"
        if len(behind) == self._size and any(own != collectives[0] for own in collectives):
            return f"The ranks have waited {waited} in different collectives. Every rank must make the same calls."
        if len(behind) == self._size:
            return None if self._may_idle else f"No rank has made progress {waited}."
        return f"Rank {some_of(behind)} has stalled {waited}, and the other ranks are waiting for it."


def is_out_of_memory(error: BaseException) -> bool:
    by_text = any(text in str(error) for text in ("can't allocate memory", "RESOURCE_EXHAUSTED", "out of memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or by_text


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)


def describe(error: BaseException, rank: int) -> str:
    if isinstance(error, RunError):
        return str(error)
    if is_out_of_memory(error):
        return f"Rank {rank} ran out of memory. {error}\n{MEMORY_ADVICE}"
    if _is_lost_peer(error):
        return f"Rank {rank} lost its connection to another rank, which has probably died. {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"Rank {rank}: {error.strerror}" + (f": {error.filename}" if error.filename else "")
    return f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"


class Failures:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.store: dist.Store | None = None

    def end_job(self, error: BaseException) -> NoReturn:
        """Exits without clean-up, which would wait for ranks that are inside a collective."""
        try:
            if _is_lost_peer(error):
                time.sleep(_YIELD_SECONDS)
            if self._is_first():
                message = printable(describe(error, self._rank))
                print(f"\nerror: {message}", file=sys.stderr, flush=True)
                log.error("%s", message, exc_info=error.__cause__ if isinstance(error, RunError) else error)
            else:
                time.sleep(_YIELD_SECONDS)
        finally:
            os._exit(error.exit_status if isinstance(error, RunError) else EXIT_FAILURE)

    def _is_first(self) -> bool:
        with contextlib.suppress(dist.DistError):
            return self.store is None or self.store.add("failures", 1) == 1
        return True

"""The one training loop. Everything that happens between two steps is a callback."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trainer.data.loader import GlobalBatch
from trainer.distributed.cuda import Mark
from trainer.distributed.devices import peak_memory_bytes
from trainer.distributed.signals import StopRequest
from trainer.distributed.world import World
from trainer.errors import SAME_CALLS, RunError
from trainer.sharding.state_rules import Disagreement
from trainer.training.callbacks import Callback, StepEnd
from trainer.training.step import Metrics, NotFinite, QueuedStep, Stepper

_MOST_STEPS = 8
_MOST_SECONDS = 3.0  # so that the progress bar of a slow run still moves


@dataclass
class Entry:
    step: QueuedStep
    end: StepEnd
    callbacks: list[Callback]
    """Those that are due, and run when the metrics are read."""
    started: Mark
    ended: Mark
    samples: int
    flops: float
    data_seconds: float
    peak_memory_bytes: int


class Backlog:
    """`peak_flops` is of all devices together."""

    def __init__(self, stepper: Stepper, peak_flops: float | None) -> None:
        self._stepper, self._peak_flops = stepper, peak_flops
        self._entries: deque[Entry] = deque()
        self._last_read = time.monotonic()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def is_due(self) -> bool:
        return len(self._entries) >= _MOST_STEPS or time.monotonic() - self._last_read >= _MOST_SECONDS

    def read_older(self) -> None:
        """All but the newest step, which keeps the device busy meanwhile."""
        while len(self._entries) > 1:
            self._read_next()

    def read_all(self) -> None:
        """Waits for the device."""
        while self._entries:
            self._read_next()

    def read_after_failure(self) -> None:
        """Only the steps that the device has finished, since it may never finish the rest."""
        for entry in self._entries:
            entry.callbacks = [callback for callback in entry.callbacks if not callback.needs_weights]
        while self._entries and self._entries[0].ended.is_reached():
            self._read_next()

    def _read_next(self) -> None:
        entry = self._entries.popleft()
        entry.ended.wait()
        metrics = self._stepper.conclude(entry.step) | self._speed(entry)
        for callback in entry.callbacks:
            callback.after_step(entry.end, metrics)
        self._last_read = time.monotonic()

    def _speed(self, entry: Entry) -> Metrics:
        seconds = entry.ended.seconds_since(entry.started)
        metrics = {
            "step_seconds": seconds,
            "data_seconds": entry.data_seconds,
            "samples_per_second": entry.samples / seconds,
            "peak_memory_bytes": entry.peak_memory_bytes,
        }
        if entry.flops:
            metrics["flops_per_second"] = rate = entry.flops / seconds
            metrics |= {"utilisation": rate / self._peak_flops} if self._peak_flops else {}
        return metrics


class Loop:
    """`peak_flops` is of all devices together."""

    def __init__(
        self, world: World, stepper: Stepper, callbacks: Sequence[Callback], stop: StopRequest, peak_flops: float | None
    ) -> None:
        self.stepper, self._world, self._callbacks, self._stop = stepper, world, callbacks, stop
        self._backlog = Backlog(stepper, peak_flops)

    def run(self, batches: Iterator[GlobalBatch], last_step: int) -> None:
        """Trains to `last_step` or a stop signal."""
        for callback in self._callbacks:
            callback.before_training(self.stepper.progress.step)
        with self._stop.deferred(), ExitStack() as contexts:
            for callback in self._callbacks:
                contexts.enter_context(callback.around_training(self.stepper.progress.step))
            try:
                while self._step(batches, last_step):
                    pass
            except Exception as error:
                if not isinstance(error, NotFinite | Disagreement):
                    with suppress(OSError, RuntimeError):
                        self._backlog.read_after_failure()
                raise

    def _step(self, batches: Iterator[GlobalBatch], last_step: int) -> bool:
        """Returns whether to go on."""
        device, number = self._world.device, self.stepper.progress.step + 1
        started, asked = Mark(device), time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - asked
        with ExitStack() as contexts:
            for callback in self._callbacks:
                contexts.enter_context(callback.around_step(number))
            queued = self.stepper.step(batch)

        # A signal reaches one rank and clocks differ, so the ranks decide together.
        own = [self._stop.requested, self._backlog.is_due(), peak_memory_bytes(device), waited]
        own += [self.stepper.has_found_state, queued.checksum, -queued.checksum]
        own += [callback.is_overdue() for callback in self._callbacks]
        stopping, reads, memory, waited, has_found_state, highest, negated_lowest, *overdue = self._world.largest(own)
        if has_found_state:
            self.stepper.learn_state()
        if highest != -negated_lowest:
            raise RunError(f"The ranks gave gradients to different parameters. {SAME_CALLS}")

        end = StepEnd(number, number == self.stepper.total_steps, bool(stopping), bool(stopping) or number == last_step)
        due = [each for each, is_late in zip(self._callbacks, overdue, strict=True) if is_late or each.is_due(end)]
        flops = self.stepper.flops_per_sample * len(batch.slots)
        self._backlog.add(Entry(queued, end, due, started, Mark(device), len(batch.slots), flops, waited, int(memory)))
        if end.is_last or any(callback.needs_weights for callback in due):
            self._backlog.read_all()
        elif reads:
            self._backlog.read_older()
        return not end.is_last

"""The steps whose metrics have not been read yet. Reading them late lets the host run ahead of the device."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from trainer.backends.streams import Mark
from trainer.reporting.reporter import Reporter
from trainer.step import Metrics, QueuedStep, Stepper

_MOST_STEPS = 8
_MOST_SECONDS = 3.0  # so that the progress bar of a slow run still moves


@dataclass
class Entry:
    step: QueuedStep
    started: Mark
    ended: Mark
    samples: int
    flops: float
    data_seconds: float
    peak_memory_bytes: int


class Backlog:
    """`peak_flops` is of all devices together."""

    def __init__(self, stepper: Stepper, reporter: Reporter, peak_flops: float | None) -> None:
        self._stepper, self._reporter, self._peak_flops = stepper, reporter, peak_flops
        self._entries: deque[Entry] = deque()
        self._last_read = time.monotonic()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def is_due(self) -> bool:
        return len(self._entries) >= _MOST_STEPS or time.monotonic() - self._last_read >= _MOST_SECONDS

    def report_older(self) -> None:
        """All but the newest step, which keeps the device busy meanwhile."""
        while len(self._entries) > 1:
            self._report_next()

    def report_all(self, validate: Callable[[], float] | None = None) -> None:
        """Waits for the device. If it returns, the weights come from finite steps alone."""
        self.report_older()
        self._report_next(validate)

    def report_finished(self) -> None:
        """After a failure, when the device may never finish the rest."""
        while self._entries and self._entries[0].ended.is_reached():
            self._report_next()

    def _report_next(self, validate: Callable[[], float] | None = None) -> None:
        entry = self._entries.popleft()
        entry.ended.wait()
        metrics = self._stepper.conclude(entry.step) | self._speed(entry)
        self._reporter.step(entry.step.number, metrics | ({"validation_loss": validate()} if validate else {}))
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

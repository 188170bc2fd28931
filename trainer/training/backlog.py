"""The steps whose metrics have not been read yet. Reading them late lets the host run ahead of the device."""

import time
from collections import deque
from dataclasses import dataclass

from trainer.distributed.streams import Mark
from trainer.training.callbacks import Callback, StepEnd
from trainer.training.step import QueuedStep, Stepper
from trainer.training.step_metrics import Metrics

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
            callback.run(entry.end, metrics)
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

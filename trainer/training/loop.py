"""The one training loop. Everything that happens between two steps is a hook."""

import itertools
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
from trainer.training.hooks import Hook, StepEnd
from trainer.training.step import Metrics, NotFinite, QueuedStep, Stepper

_MOST_STEPS = 8
_MOST_SECONDS = 3.0  # so that the progress bar of a slow run still moves


@dataclass
class Entry:
    step: QueuedStep
    end: StepEnd
    overdue: list[Hook]
    started: Mark
    ended: Mark
    samples: int
    flops: float
    data_seconds: float
    peak_memory_bytes: int


class Backlog:
    """`peak_flops` is of all devices together."""

    def __init__(self, stepper: Stepper, hooks: Sequence[Hook], peak_flops: float | None) -> None:
        self._stepper, self._hooks, self._peak_flops = stepper, hooks, peak_flops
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
        self._hooks = [hook for hook in self._hooks if not hook.needs_weights]
        while self._entries and self._entries[0].ended.is_reached():
            self._read_next()

    def _read_next(self) -> None:
        entry = self._entries.popleft()
        entry.ended.wait()
        metrics = self._stepper.conclude(entry.step) | self._speed(entry)
        for hook in self._hooks:
            if hook in entry.overdue or hook.is_due(entry.end):  # one before it may have finished the run
                hook.after_step(entry.end, metrics)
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
        self, world: World, stepper: Stepper, hooks: Sequence[Hook], stop: StopRequest, peak_flops: float | None
    ) -> None:
        self.stepper, self._world, self._hooks, self._stop = stepper, world, hooks, stop
        self._backlog = Backlog(stepper, hooks, peak_flops)

    def run(self, batches: Iterator[GlobalBatch], last_step: int) -> None:
        """Trains to `last_step` or a stop signal."""
        for hook in self._hooks:
            hook.before_training(self.stepper.progress.step)
        with self._stop.deferred(), ExitStack() as contexts:
            for hook in self._hooks:
                contexts.enter_context(hook.around_training(self.stepper.progress.step))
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
            for hook in self._hooks:
                contexts.enter_context(hook.around_step(number))
            queued = self.stepper.step(batch)

        # A signal reaches one rank and clocks differ, so the ranks decide together.
        own = [self._stop.requested, self._backlog.is_due(), peak_memory_bytes(device), waited]
        own += [self.stepper.has_found_state, queued.checksum, -queued.checksum]
        own += [hook.is_overdue() for hook in self._hooks]
        stopping, reads, memory, waited, has_found_state, highest, negated_lowest, *overdue = self._world.largest(own)
        if has_found_state:
            self.stepper.learn_state()
        if highest != -negated_lowest:
            raise RunError(f"The ranks gave gradients to different parameters. {SAME_CALLS}")

        end = StepEnd(number, number == self.stepper.total_steps, bool(stopping), bool(stopping) or number == last_step)
        late = list(itertools.compress(self._hooks, overdue))
        flops = self.stepper.flops_per_sample * len(batch.slots)
        self._backlog.add(Entry(queued, end, late, started, Mark(device), len(batch.slots), flops, waited, int(memory)))
        if end.is_last or any(hook.needs_weights and (hook in late or hook.is_due(end)) for hook in self._hooks):
            self._backlog.read_all()
        elif reads:
            self._backlog.read_older()
        return not end.is_last

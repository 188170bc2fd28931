"""Runs the contenders under one deadline.

Compiling takes minutes of one core and timing takes seconds, so contenders that fit on the GPU together form a heat:
they load and warm up side by side, and then each is timed while the others wait.
"""

import dataclasses
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.processes import Process, Work
from benchmarks.gpu.results import FAILED, NOT_RUN, OK, OUT_OF_MEMORY, OUT_OF_TIME, Entry, Result

_POLL_SECONDS = 0.05
_TUNED_COST = 3  # how much longer a heat takes when it compiles
_OVERDRAFT = 1.5  # a heat may take this much of its share: one that is cut short gives nothing for its time
_USUAL_TIMING_SECONDS, _LONGEST_TIMING_SECONDS = 8.0, 60.0  # of one contender
_TIMING_SHARE = 0.25  # the most of a heat's time that is kept back for timing
_LEAST_SECONDS_TO_RETRY = 30.0  # a new process has its imports to do
_CHOICE = re.compile(r"^(?:Chose |Tuned |Not tuned|.*runs eagerly).*", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"^.*(?:out of memory|ALLOC_FAILED|can't allocate memory).*", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Contender:
    entry: Entry
    gigabytes: float
    work: Work


Heat = list[Contender]


def form_heats(contenders: Sequence[Contender], gigabytes: float) -> list[Heat]:
    """Keeps their order. An eager contender never waits for a tuned one to compile."""
    heats: list[Heat] = []
    for contender in contenders:
        joined = [*heats[-1], contender] if heats else []
        if joined and joined[0].entry.tuned == contender.entry.tuned and sum(c.gigabytes for c in joined) <= gigabytes:
            heats[-1] = joined
        else:
            heats.append([contender])
    return heats


class Race:
    """Starts every process at once, so that no import takes a heat's time or disturbs a timed step."""

    def __init__(self, heats: Sequence[Heat], start: Callable[[Work], Process]) -> None:
        self._heats, self._start = heats, start
        self._processes = {contender: start(contender.work) for heat in heats for contender in heat}

    def close(self) -> None:
        for process in self._processes.values():
            process.end()

    def run(self, deadline: float) -> Iterator[Result]:
        """Yields each result as soon as there is one. A second result for an entry replaces its first."""
        crowded_out = []
        for index, heat in enumerate(self._heats):
            costs = [_TUNED_COST if later[0].entry.tuned else 1 for later in self._heats[index:]]
            seconds = (deadline - time.monotonic()) * min(1, _OVERDRAFT * costs[0] / sum(costs))
            for contender, result in self._run_heat(heat, seconds, deadline):
                yield result
                if len(heat) > 1 and result.status in (OUT_OF_MEMORY, OUT_OF_TIME):
                    crowded_out.append(contender)
        # The fault may have been a neighbour's, and what was compiled is in Inductor's cache by now.
        for index, contender in enumerate(crowded_out):
            if (seconds := deadline - time.monotonic()) > _LEAST_SECONDS_TO_RETRY:
                self._processes[contender] = self._start(contender.work)
                share = min(1, _OVERDRAFT / (len(crowded_out) - index))
                yield from (result for _, result in self._run_heat([contender], seconds * share, deadline))

    def _run_heat(self, heat: Heat, seconds: float, deadline: float) -> Iterator[tuple[Contender, Result]]:
        if seconds <= 0:
            yield from ((c, Result(c.entry, NOT_RUN, "The deadline had passed.")) for c in heat)
            return
        started, warm_up_seconds = time.monotonic(), {}
        limit = seconds - min(_TIMING_SHARE * seconds, _USUAL_TIMING_SECONDS * len(heat))
        for contender, answer in self._proceed(heat, limit):
            if answer is None:
                yield contender, self._failure(contender, f"Still warming up after {limit:.0f} s.")
            else:
                warm_up_seconds[contender] = time.monotonic() - started
        for contender in (contender for contender in heat if contender in warm_up_seconds):
            limit = max(0, min(_LONGEST_TIMING_SECONDS, deadline - time.monotonic()))
            [(_, answer)] = self._proceed([contender], limit)
            if answer is None:
                yield contender, self._failure(contender, f"Its timed steps had not ended after {limit:.0f} s.")
            else:
                yield contender, self._success(contender, answer | {"warm_up_seconds": warm_up_seconds[contender]})

    def _proceed(self, heat: Heat, seconds: float) -> Iterator[tuple[Contender, dict[str, Any] | None]]:
        """Each contender with its next answer, as they come. None if it has died or is late."""
        waiting, limit = list(heat), time.monotonic() + seconds
        for contender in heat:
            self._processes[contender].proceed()
        while waiting:
            time.sleep(_POLL_SECONDS)
            for contender in list(waiting):
                process = self._processes[contender]
                is_over = process.status is not None or time.monotonic() > limit  # before its last words are read
                if (answer := process.answer()) is not None or is_over:
                    waiting.remove(contender)
                    yield contender, answer

    def _success(self, contender: Contender, measured: dict[str, Any]) -> Result:
        process = self._processes[contender]
        process.end()
        choices = " ".join(_CHOICE.findall(process.output)) or None
        result = Result(contender.entry, OK, choices=choices, **measured)
        if result.loss is None or math.isfinite(result.loss):
            return result
        return dataclasses.replace(result, status=FAILED, cause=f"The loss is {result.loss}.", loss=None)

    def _failure(self, contender: Contender, if_late: str) -> Result:
        process = self._processes[contender]
        status = process.status
        process.end()
        output = process.output.strip()
        if status is None:
            return Result.failure(contender.entry, OUT_OF_TIME, if_late, output)
        if found := _OUT_OF_MEMORY.findall(output):
            return Result.failure(contender.entry, OUT_OF_MEMORY, found[-1], output)
        last_line = output.rpartition("\n")[2]
        return Result.failure(contender.entry, FAILED, f"Exit status {status}. {last_line}", output)

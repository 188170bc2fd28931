"""A run's metrics: `metrics.jsonl`, with one line a step and no repeats, and the thinned history that reports show.

Steps are summed into a fixed number of bins. A short run has a bin for each step. When the bins are full, each two
become one.
"""

import io
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from trainer.storage.files import sync

Row = dict[str, Any]

_TAIL_BYTES = 1 << 16
Point = tuple[float, float]
Reduction = Literal["mean", "rate", "largest"]
"""A rate's mean is weighted by time, since a plain mean would all but hide a stall."""

_BINS, _MOST_POINTS = 8192, 300
_OUTLIER_FACTOR, _MOST_OUTLIERS = 4, 50
_SPEEDS = ("samples_per_second", "step_seconds", "data_seconds", "utilisation")
_GROUPS = ("loss/", "grad_norm/", "lr/")
_UNGROUPED = ("step", "skipped", "grad_norm", "flops_per_second", "peak_memory_bytes", *_SPEEDS)
Block = dict[str, np.ndarray]
"""A value is NaN where its step has no such key, and infinite where it has one that was not finite."""

_BLOCK_BYTES = 2 << 20
_NULL = re.compile(rb'": ?null')
_NULL_STAND_IN = 1.5e308  # Arrow reads null as it does a missing key, and may refuse Infinity


def parse_row(line: bytes) -> Row | None:
    """None for a line that is not a step's, such as one that a kill cut short."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def latest_rows(file: Path, having: str = "step") -> Iterator[Row]:
    """The rows that have a key, newest first. Reads only as far back as it is asked to."""
    quoted = json.dumps(having).encode()
    rows = (parse_row(line) for line, _ in _lines_from_end(file) if quoted in line)
    return (row for row in rows if row and having in row)


def _lines_from_end(file: Path) -> Iterator[tuple[bytes, int]]:
    """Each without its newline, and with the offset at which it ends."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        start = end = opened.seek(0, os.SEEK_END)
        first = b""
        while start:
            size = min(start, max(_TAIL_BYTES, len(first)))
            start = opened.seek(start - size)
            first, *whole = (opened.read(size) + first).split(b"\n")
            for line in reversed(whole):
                yield line, end
                end -= len(line) + 1
        yield first, end


def append_to(file: Path, content: bytes) -> None:
    try:
        with file.open("ab") as opened:
            opened.write(content)
    except OSError as error:  # that of a full disk names no file
        raise OSError(error.errno, error.strerror, str(file)) from None


class MetricsFile:
    def __init__(self, file: Path, steps_done: int) -> None:
        """Drops the steps after the checkpoint, which are about to run again."""
        self._file = file
        ends = (end for line, end in _lines_from_end(file) if (row := parse_row(line)) and row["step"] <= steps_done)
        end = next(ends, 0) if steps_done else 0  # the offset of the newline after the last row that stays
        with file.open("ab") as opened:
            if end and end == opened.tell():  # a kill came just before the newline
                opened.write(b"\n")
            else:
                opened.truncate(end and end + 1)
        self.sync()

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that overflowed fp16.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        append_to(self._file, f"{json.dumps(row)}\n".encode())

    def sync(self) -> None:
        sync(self._file)


class TimedStep(NamedTuple):
    duration: float
    """In seconds, or failing that in seconds a sample, which orders and weighs steps alike."""
    row: int
    step: int
    speeds: dict[str, float]


class _Series:
    """One key's finite values."""

    def __init__(self) -> None:
        self.sums = np.zeros((5, _BINS))
        self.largest = np.full(_BINS, -math.inf)
        self.peak: Point = (0, -math.inf)

    def add(self, bins: np.ndarray, steps: np.ndarray, values: np.ndarray, durations: np.ndarray) -> None:
        for sums, terms in zip(self.sums, _terms(steps, values, durations), strict=True):
            sums += np.bincount(bins, terms, _BINS)
        np.maximum.at(self.largest, bins, values)
        if len(values) and values.max() > self.peak[1]:
            self.peak = int(steps[values.argmax()]), float(values.max())

    def merge_pairs(self) -> None:
        self.sums = np.pad(self.sums[:, ::2] + self.sums[:, 1::2], [(0, 0), (0, _BINS // 2)])
        self.largest = np.pad(self.largest.reshape(-1, 2).max(1), (0, _BINS // 2), constant_values=-math.inf)


def _terms(steps: np.ndarray | int, values: np.ndarray | float, durations: np.ndarray | float) -> np.ndarray:
    """What steps add to the sums of their bins."""
    weights = np.where(durations, durations, 1.0)
    return np.array([np.ones_like(weights), steps, values, weights, weights * values])


def group_of(key: str) -> str | None:
    """The keys of a group share a chart."""
    if key in ("loss", "validation_loss"):
        return "loss"
    if key.startswith(("metric/", "validation/")):
        return f"metric/{key.partition('/')[2]}"
    return None if key in _UNGROUPED else next(filter(key.startswith, _GROUPS), key)


def validation_part(metrics: Mapping[str, float]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key == "validation_loss" or key.startswith("validation/")}


class History:
    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0
        self._series: dict[str, _Series] = {}
        self._slowest: list[TimedStep] = []
        self._timed_steps = 0
        self._waited, self._elapsed = 0.0, 0.0
        self.steps, self.steps_per_bin = 0, 1
        self.extent = 0, 0
        """The first and the last step."""
        self.not_finite: Counter[str] = Counter()
        """For each group, the number of steps at which any of its keys was not finite."""
        self.latest: dict[str, Point] = {}
        """Each key's last step and value, which is infinite if it was not finite."""

    def catch_up(self) -> None:
        """Reads the lines that were appended since the last call."""
        for block, offset in _read_blocks(self._file, self._offset):
            if len(block["step"]):
                self._add(block)
            self._offset = offset

    def _add(self, block: Block) -> None:
        steps, durations = block["step"], _durations(block)
        rows = self.steps + np.arange(len(steps))
        self.extent = self.extent[0] if self.steps else int(steps[0]), int(steps[-1])
        self.steps += len(steps)
        while self.steps > _BINS * self.steps_per_bin:
            self.steps_per_bin *= 2
            for series in self._series.values():
                series.merge_pairs()
        for key, values in block.items():
            if group_of(key) or key in (*_SPEEDS, "peak_memory_bytes"):
                for at in np.flatnonzero(~np.isnan(values))[-1:]:
                    self.latest[key] = int(steps[at]), float(values[at])
                known = np.isfinite(values)
                series = self._series[key] = self._series.get(key) or _Series()
                series.add(rows[known] // self.steps_per_bin, steps[known], values[known], durations[known])
        for group in filter(None, set(map(group_of, block))):
            overflows = [np.isinf(values) for key, values in block.items() if group_of(key) == group]
            self.not_finite[group] += int(np.any(overflows, axis=0).sum())
        self._add_times(block, rows, durations)

    def _add_times(self, block: Block, rows: np.ndarray, durations: np.ndarray) -> None:
        self._timed_steps += int(np.count_nonzero(durations))
        for at in np.argsort(-durations)[: _MOST_OUTLIERS + 1]:
            speeds = {key: float(block[key][at]) for key in _SPEEDS if key in block and np.isfinite(block[key][at])}
            self._slowest.append(TimedStep(float(durations[at]), int(rows[at]), int(block["step"][at]), speeds))
        self._slowest = sorted(self._slowest, reverse=True)[: _MOST_OUTLIERS + 1]
        if "step_seconds" in block and "data_seconds" in block:
            timed = (_or_zero(block, "step_seconds") > 0) & np.isfinite(block["data_seconds"])
            self._waited += block["data_seconds"][timed].sum()
            self._elapsed += block["step_seconds"][timed].sum()

    def groups(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(group_of, self._series))))

    def keys_of(self, group: str) -> list[str]:
        return [key for key in self._series if group_of(key) == group]

    def peak(self, keys: Sequence[str]) -> Point | None:
        """The largest single value, with its step."""
        step, value = max((self._series[key].peak for key in keys), key=lambda peak: peak[1])
        return (step, value) if math.isfinite(value) else None

    def slow_steps(self) -> list[TimedStep]:
        """Those that would flatten a chart, as one that compiles after a start or a resume does.

        There are only a few: stalls that keep recurring are the run's real speed, and belong in the curve.
        """
        few = min(self._timed_steps // 2, 3 + self._timed_steps // 50, _MOST_OUTLIERS)
        slow = [step for step in self._slowest if step.duration > _OUTLIER_FACTOR * self._slowest[few].duration]
        return sorted(slow, key=lambda step: step.row)

    def data_wait_share(self, without: Sequence[TimedStep]) -> float | None:
        timed = [step.speeds for step in without if step.speeds.get("step_seconds") and "data_seconds" in step.speeds]
        waited = self._waited - sum(speeds["data_seconds"] for speeds in timed)
        elapsed = self._elapsed - sum(speeds["step_seconds"] for speeds in timed)
        return max(0.0, waited) / elapsed if elapsed > 0 else None

    def points(self, key: str, reduction: Reduction = "mean", without: Sequence[TimedStep] = ()) -> list[Point]:
        """One for each of some equal stretches of the bins that have the key, so that a rare key keeps its points."""
        if not (series := self._series.get(key)):
            return []
        sums = series.sums.copy()
        for slow in (step for step in without if key in step.speeds):
            sums[:, slow.row // self.steps_per_bin] -= _terms(slow.step, slow.speeds[key], slow.duration)
        if not len(filled := np.flatnonzero(sums[0])):
            return []
        starts = np.arange(0, len(filled), math.ceil(len(filled) / _MOST_POINTS))
        counts, steps, values, weights, weighted = np.add.reduceat(sums[:, filled], starts, axis=1)
        largest = np.maximum.reduceat(series.largest[filled], starts)
        heights = {"mean": values / counts, "rate": weighted / weights, "largest": largest}[reduction]
        return list(zip((steps / counts).tolist(), heights.tolist(), strict=True))


def _or_zero(block: Block, key: str) -> np.ndarray:
    return np.nan_to_num(block.get(key, np.zeros_like(block["step"])), posinf=0, neginf=0)


def _durations(block: Block) -> np.ndarray:
    """0 where unknown."""
    seconds, rates = _or_zero(block, "step_seconds"), _or_zero(block, "samples_per_second")
    return np.where(seconds, seconds, 1 / np.where(rates, rates, math.inf))


def _read_blocks(file: Path, offset: int) -> Iterator[tuple[Block, int]]:
    """The whole lines from `offset` on, a few megabytes at a time. Each block comes with the offset after it."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        opened.seek(offset)
        while text := opened.read(_BLOCK_BYTES) + opened.readline():
            if not (text := text[: text.rfind(b"\n") + 1]):
                return
            offset += len(text)
            yield _parse_quickly(text) or _parse_by_line(text), offset


def _parse_quickly(text: bytes) -> Block | None:
    """None if any line is not a step's numbers."""
    import pyarrow as pa
    import pyarrow.json

    text = _NULL.sub(b'": %r' % _NULL_STAND_IN, text) if b"null" in text else text
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text))
    try:
        table = pyarrow.json.read_json(io.BytesIO(text), options, memory_pool=pa.system_memory_pool())
    except pa.ArrowException:
        return None
    are_numbers = all(kind in (pa.int64(), pa.float64()) for kind in table.schema.types)
    if not are_numbers or "step" not in table.column_names or table["step"].null_count:
        return None
    columns = {key: table[key].to_numpy() for key in table.column_names}
    return {key: np.where(values == _NULL_STAND_IN, math.inf, values) for key, values in columns.items()}


def _parse_by_line(text: bytes) -> Block:
    rows = list(filter(None, map(parse_row, text.splitlines())))
    keys = dict.fromkeys(["step", *(key for row in rows for key in row)])
    return {key: np.array([_number(row.get(key, math.nan)) for row in rows], float) for key in keys}


def _number(value: object) -> float:
    return math.inf if value is None else value if isinstance(value, int | float) else math.nan

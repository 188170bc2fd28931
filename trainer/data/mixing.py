"""The records of several sources as one sequence, and how long an epoch is when they repeat and have weights."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.data.inspection import LateSource
from trainer.data.records import Record
from trainer.errors import InputError
from trainer.storage.files import digest

_LONGEST_EPOCH = 200_000_000
"""Each rank holds the order of a whole epoch, and needs about 24 bytes a sample to shuffle it."""
_OF_RECORD: dict[str, Callable[[Record], int]] = {
    "source": lambda record: record.source,
    "repeats": lambda record: min(record.repeats, 2**31 - 1),
    "width": lambda record: record.info[0].width,
    "height": lambda record: record.info[0].height,
    "block": lambda record: record.block,
}


class RecordView(Sequence[Record]):
    """All of them, or the `chosen` ones. It holds no large source in Python objects."""

    def __init__(self, parts: Sequence[Sequence[Record]], chosen: np.ndarray | None = None) -> None:
        self.parts, self._chosen = parts, chosen
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    @property
    def late_sources(self) -> list[LateSource]:
        return [part for part in self.parts if isinstance(part, LateSource)]

    def __len__(self) -> int:
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        part, row = self.locate(index)
        return part[row]

    def locate(self, index: int) -> tuple[Sequence[Record], int]:
        index = range(len(self))[index]
        place = index if self._chosen is None else int(self._chosen[index])
        number = bisect.bisect_right(self._starts, place) - 1
        return self.parts[number], place - self._starts[number]

    def choice_digest(self) -> str:
        return "" if self._chosen is None else digest(self._chosen.tobytes())

    def subset(self, indices: Any) -> "RecordView":
        indices = np.asarray(indices, index_type(self._starts[-1]))
        return RecordView(self.parts, indices if self._chosen is None else self._chosen[indices])

    def numbers(self, name: str) -> np.ndarray:
        """A column: `source`, `repeats`, `width`, `height` or `block`."""
        columns = [
            part.rows.numbers(name, part.number if name == "source" else int(name != "block"))
            if isinstance(part, LateSource)
            else np.fromiter(map(_OF_RECORD[name], part), np.int32, len(part))
            for part in self.parts
        ]
        column = columns[0] if len(columns) == 1 else np.concatenate(columns)
        return column if self._chosen is None else column[self._chosen]


def index_type(count: int) -> type:
    return np.int32 if count < 2**31 else np.int64


def passes_per_epoch(records: RecordView, weights: Sequence[float | None], keys: Sequence[str]) -> dict[int, float]:
    """By source. The epoch is just long enough to show every image; the other sources repeat to keep their share."""
    longest = max(_LONGEST_EPOCH, len(records))
    sources, repeats = records.numbers("source"), records.numbers("repeats")
    totals = (int(repeats.sum(where=sources == source, dtype=np.int64)) for source in range(len(keys)))
    counts = {source: total for source, total in enumerate(totals) if total}
    if sum(counts.values()) > longest:
        most = records[int(repeats.argmax())]
        raise InputError(
            f"{most.name} is repeated {most.repeats} times, which makes an epoch longer than {longest:,} samples. "
            "Rename its folder, or set data.folder_repeats=false."
        )
    if not any(weights):
        return dict.fromkeys(counts, 1.0)
    given = {source: weights[source] or 1.0 for source in counts}
    # Scaling by a power of two is exact, and keeps weights that are all tiny or all huge in range.
    exponent = math.frexp(max(given.values()))[1]
    shares = {source: math.ldexp(given[source], -exponent) / count for source, count in counts.items()}
    least = min(shares.values())
    passes = {source: share / least if least else math.inf for source, share in shares.items()}
    if not sum(count * passes[source] for source, count in counts.items()) <= longest:
        listed = ", ".join(_describe(keys[source], weight) for source, weight in given.items())
        raise InputError(
            f"The weights are too far apart ({listed}): an epoch that shows every image would be longer than "
            f"{longest:,} samples. Bring them closer, or remove the lightest source."
        )
    return passes


def _describe(key: str, weight: float) -> str:
    """A source that the task adds has no key for its weight."""
    return f"{key.removesuffix('.path')}.weight={weight:g}" if key.startswith("data.") else f"{weight:g} for {key}"

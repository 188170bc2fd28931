"""The records of several sources, or some of them, as one sequence that holds no large source in Python objects."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.data.late_checks import LateSource
from trainer.data.records import Record
from trainer.storage.files import digest

_OF_RECORD: dict[str, Callable[[Record], int]] = {
    "source": lambda record: record.source,
    "repeats": lambda record: min(record.repeats, 2**31 - 1),
    "width": lambda record: record.facts[0].width,
    "height": lambda record: record.facts[0].height,
    "block": lambda record: record.block,
}


class RecordView(Sequence[Record]):
    def __init__(self, parts: Sequence[Sequence[Record]], chosen: np.ndarray | None = None) -> None:
        self.parts, self._chosen = parts, chosen
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    @property
    def late_sources(self) -> list[LateSource]:
        return [part for part in self.parts if isinstance(part, LateSource)]

    def __len__(self) -> int:
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.subset(np.arange(len(self))[index])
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

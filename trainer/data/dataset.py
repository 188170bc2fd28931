"""What the core needs from a data set, and how a part of one is held out."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from trainer.data.order import Group
from trainer.errors import InputError
from trainer.seeding import Draws, derive_seeds

Indices = Sequence[int] | np.ndarray
ProgressBar = Callable[[str, int, int], contextlib.AbstractContextManager[Callable[[int, str], None]]]


@contextlib.contextmanager
def no_progress_bar(label: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    yield lambda count, detail: None


class Dataset(ABC):
    """Its samples are all of its rows, or those that `subset` has chosen."""

    def __init__(self, rows: int) -> None:
        self.summary: list[str] = []
        self.warnings: list[str] = []
        self._rows = rows
        self.chosen: np.ndarray | None = None

    def __len__(self) -> int:
        return self._rows if self.chosen is None else len(self.chosen)

    @abstractmethod
    def example(self, index: int, draws: Draws | None = None) -> Any:
        """Without `draws`, nothing about it is random."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells a resumed run whether this is the data that it was trained on."""

    @abstractmethod
    def content_keys(self) -> np.ndarray:
        """A number for each sample, which its copies share."""

    def part_digests(self) -> dict[str, Any]:
        """So that a resumed run can say what has changed."""
        return {}

    def describe(self, fingerprint: str | None = None) -> dict[str, Any]:
        """For a checkpoint. Takes the fingerprint if it is known already."""
        return {"samples": len(self), "fingerprint": fingerprint or self.fingerprint(), **self.part_digests()}

    def shape_of(self, index: int) -> Hashable:
        """Only samples of one shape share a batch."""
        return None

    def fetch(self, index: int) -> None:  # noqa: B027
        """Called before training reads a sample, unless those that are stored with it have long been read."""

    def groups(self) -> list[Group]:
        """What an epoch holds."""
        return [Group(np.arange(len(self)), len(self))]

    def row_of(self, index: int) -> int:
        return range(self._rows)[index] if self.chosen is None else int(self.chosen[index])

    def of_samples(self, of_rows: np.ndarray) -> np.ndarray:
        return of_rows if self.chosen is None else of_rows[self.chosen]

    def subset(self, indices: Indices) -> Self:
        part = copy.copy(self)
        indices = np.asarray(indices, index_type(self._rows))
        part.chosen = indices if self.chosen is None else self.chosen[indices]
        return part

    def without(self, indices: Indices) -> Self:
        is_kept = np.ones(len(self), bool)
        is_kept[np.asarray(indices, int)] = False
        return self.subset(np.flatnonzero(is_kept)) if len(indices) else self

    def held_out_order(self) -> Indices:
        """The samples that may be held out, the first choice first. The seed plays no part, so all runs compare."""
        return np.argsort(derive_seeds("validation", len(self)), kind="stable")

    def held_out(self, fraction: float, most: int) -> list[int]:
        candidates = self.held_out_order()
        count = min(most, max(1, round(fraction * len(candidates))))
        if fraction < 1 and count >= len(candidates):
            raise InputError(
                f"validation.fraction={fraction} leaves nothing of {len(candidates)} sample(s) to train on. "
                "Set validation.path, or validation.fraction=0."
            )
        return sorted(map(int, candidates[:count]))

    def split(self, fraction: float, most: int) -> tuple[Self, Self]:
        """The rest, which may hold copies of what is held out, and the part to validate on."""
        held_out = self.held_out(fraction, most)
        return self.without(held_out), self.subset(held_out)

    def copies_of(self, other: "Dataset") -> list[int]:
        return np.flatnonzero(np.isin(self.content_keys(), other.content_keys())).tolist()


def index_type(count: int) -> type:
    return np.int32 if count < 2**31 else np.int64


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count`."""
    wanted = min(count, wanted)
    return [at * count // wanted for at in range(wanted)]

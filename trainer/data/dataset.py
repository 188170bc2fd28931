"""What the core needs from a data set, and the data set that wraps any sequence."""

import array
import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from trainer.data.order import Group
from trainer.errors import InputError
from trainer.seeding import Draws, derive_seeds
from trainer.storage.files import digest

_FINGERPRINTED_ITEMS = 64


class Dataset(ABC):
    def __init__(self) -> None:
        self.summary: list[str] = []
        self.warnings: list[str] = []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, draws: Draws | None = None) -> Any:
        """Without `draws`, nothing about it is random."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells a resumed run whether this is the data that it was trained on."""

    @abstractmethod
    def subset(self, indices: Sequence[int]) -> Self: ...

    def shape_of(self, index: int) -> Hashable:
        """Only samples of one shape share a batch."""
        return None

    def fetch(self, index: int) -> None:  # noqa: B027
        """Called before training reads a sample, unless those that are stored with it have long been read."""

    def groups(self) -> list[Group]:
        """What an epoch holds."""
        return [Group(np.arange(len(self)), len(self))]

    def held_out_order(self) -> Sequence[int] | np.ndarray:
        """The samples that may be held out, the first choice first. The seed plays no part, so all runs compare."""
        return np.argsort(derive_seeds("validation", len(self)), kind="stable")

    def split(self, fraction: float, most: int) -> tuple[Self, Self]:
        """The part to train on, and the part to validate on."""
        candidates = self.held_out_order()
        count = min(most, max(1, round(fraction * len(candidates))))
        if count >= len(candidates):
            raise InputError(
                f"validation.fraction={fraction} leaves nothing of {len(candidates)} sample(s) to train on. "
                "Set validation.path, or validation.fraction=0."
            )
        is_held = np.zeros(len(self), bool)
        is_held[candidates[:count]] = True
        return self._part(np.flatnonzero(~is_held)), self._part(np.flatnonzero(is_held))

    def _part(self, indices: np.ndarray) -> Self:
        """An array of the standard library gives plain integers, as a list does, in a quarter of the memory."""
        return self.subset(array.array("q", indices.astype(np.int64, copy=False).tobytes()))


class Items(Dataset):
    """Anything with `len` and indexing: a list, a torch data set, a `datasets` table."""

    def __init__(self, items: Any) -> None:
        super().__init__()
        self._items = items
        self._indices: Sequence[int] = range(len(items))
        if not self._indices:
            raise InputError("The task's data set is empty.")

    def __len__(self) -> int:
        return len(self._indices)

    def example(self, index: int, draws: Draws | None = None) -> Any:
        return self._items[self._indices[index]]

    def fingerprint(self) -> str:
        """Of a spread of the items, if they are plain values; other objects have no stable text."""
        items = map(self.example, range(0, len(self), max(1, len(self) // _FINGERPRINTED_ITEMS)))
        return digest(repr([item for item in items if _is_plain(item)]))

    def subset(self, indices: Sequence[int]) -> Self:
        part = copy.copy(self)
        chosen = np.asarray(indices, np.int64)
        chosen = chosen if isinstance(self._indices, range) else np.asarray(self._indices)[chosen]
        part._indices = array.array("q", chosen.tobytes())
        return part


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count`."""
    wanted = min(count, wanted)
    return [at * count // wanted for at in range(wanted)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)

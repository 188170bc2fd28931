"""What the core needs from a data set, and the data set that wraps any sequence."""

import array
import contextlib
import copy
import math
import random
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
import xxhash

from trainer.data.order import Group
from trainer.errors import InputError
from trainer.seeding import Draws, derive_seeds, generator_states, set_generator_states, shared_generators
from trainer.storage.files import digest

Indices = Sequence[int] | np.ndarray
ProgressBar = Callable[[str, int, int], contextlib.AbstractContextManager[Callable[[int, str], None]]]
_FINGERPRINTED_ITEMS = 64
_MOST_SECONDS = 3.0
_FIRST_COUNT, _TRIED_TWICE, _DEPTH = 64, 4, 6


@contextlib.contextmanager
def no_progress_bar(label: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    yield lambda count, detail: None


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
    def subset(self, indices: Indices) -> Self: ...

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

    def held_out_order(self) -> Indices:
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
        return self.subset(np.flatnonzero(~is_held)), self.subset(np.flatnonzero(is_held))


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

    def part_digests(self) -> dict[str, Any]:
        """Items may be slow to make, so this reads for a few seconds, in a fixed order that spreads over all of them.

        It keeps a digest each time that their number doubles, and two runs compare those that both have reached.
        """
        count, deadline = len(self), time.monotonic() + _MOST_SECONDS
        stride = next(step for step in range(int(0.618 * count) + 1, 2 * count + 2) if math.gcd(step, count) == 1)

        def digests(most: int) -> Iterator[tuple[int, str]]:
            running = xxhash.xxh3_128()
            with _fixed_random_state():
                for done in range(1, most + 1):
                    _feed(running, self.example(done * stride % count), _DEPTH)
                    if done == most or (done >= _FIRST_COUNT and not done & (done - 1)):
                        yield done, running.hexdigest()
                    if done >= _FIRST_COUNT and time.monotonic() > deadline:
                        return

        if list(digests(min(count, _TRIED_TWICE))) != list(digests(min(count, _TRIED_TWICE))):
            return {}  # they draw from a generator of their own, and never come out the same
        return {f"items/{done}": value for done, value in digests(count)}

    def subset(self, indices: Indices) -> Self:
        part = copy.copy(self)
        chosen = np.asarray(indices, np.int64)
        chosen = chosen if isinstance(self._indices, range) else np.asarray(self._indices)[chosen]
        part._indices = array.array("q", chosen.tobytes())  # plain integers, in a quarter of a list's memory
        return part


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count`."""
    wanted = min(count, wanted)
    return [at * count // wanted for at in range(wanted)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)


@contextlib.contextmanager
def _fixed_random_state() -> Iterator[None]:
    """Items may be augmented at random."""
    states = generator_states(shared_generators())
    try:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
    finally:
        set_generator_states(shared_generators(), states)


def _feed(running: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        running.update(f"{value.dtype} {list(value.shape)}".encode())
        running.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        running.update(f"{value.dtype} {value.shape}".encode() + value.tobytes())
    elif "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):  # spares a job the import
        running.update(f"{value.mode} {value.size}".encode() + value.tobytes())
    elif isinstance(value, str | bytes | int | float | None):
        running.update(f"{value!a},".encode())
    elif depth:
        parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).items()
        for part in value.items() if isinstance(value, dict) else parts:
            _feed(running, part, depth - 1)
        running.update(b";")

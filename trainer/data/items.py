"""A task's own data set: anything with `len` and indexing, such as a list, a torch data set or a `datasets` table."""

import contextlib
import io
import math
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from trainer.data.dataset import Dataset
from trainer.data.processes import map_in_processes
from trainer.errors import InputError
from trainer.seeding import Draws, seeded_generators
from trainer.storage.files import digest

_FINGERPRINTED_ITEMS = 64
_MOST_SECONDS = 3.0
_FIRST_COUNT, _TRIED_TWICE, _DEPTH = 64, 4, 6
_ITEMS_A_JOB = 1024
UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, ValueError, RecursionError)


class Items(Dataset):
    def __init__(self, items: Any, *, has_workers: bool = False) -> None:
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise InputError(f"The task's data set is a {type(items).__name__}, which has no length or no indexing.")
        if not len(items):
            raise InputError("The task's data set is empty.")
        super().__init__(len(items))
        self._items, self._has_workers = items, has_workers

    def example(self, index: int, draws: Draws | None = None) -> Any:
        return self._items[self.row_of(index)]

    def content_keys(self) -> np.ndarray:
        """Reads every item, each under the same random numbers, so that copies are augmented alike."""

        rank = os.getpid()

        def keys(start: int) -> np.ndarray:
            if os.getpid() != rank:  # as in a loader's worker
                torch.set_num_threads(1)
            return self._keys(range(start, min(start + _ITEMS_A_JOB, len(self))), seed=0)

        starts = range(0, len(self), _ITEMS_A_JOB)
        return np.concatenate(map_in_processes(keys, starts) if self._has_workers else list(map(keys, starts)))

    def copies_of(self, other: Dataset) -> list[int]:
        keys = self.content_keys()
        # Items that are drawn afresh, as by `torch.randn`, come out alike under one seed, and are no copies.
        if 2 * len(np.unique(keys)) < len(keys) and self._keys([0], seed=1)[0] != keys[0]:
            return []
        return np.flatnonzero(np.isin(keys, other.content_keys())).tolist()

    def _keys(self, indices: Sequence[int], seed: int) -> np.ndarray:
        keys = np.zeros(len(indices), np.uint64)
        with seeded_generators(seed) as seed_again:
            for at, index in enumerate(indices):
                seed_again()
                keys[at] = self._key(index)
        return keys

    def _key(self, index: int) -> int:
        item = self.example(index)
        with contextlib.suppress(*UNPICKLABLE):
            return xxhash.xxh3_64_intdigest(serialized(item))
        return hash((id(self._items), self.row_of(index))) % 2**64  # it is a copy of no other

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
            with seeded_generators(0):  # items may be augmented at random
                for done in range(1, most + 1):
                    _feed(running, self.example(done * stride % count), _DEPTH)
                    if done == most or (done >= _FIRST_COUNT and not done & (done - 1)):
                        yield done, running.hexdigest()
                    if done >= _FIRST_COUNT and time.monotonic() > deadline:
                        return

        if list(digests(min(count, _TRIED_TWICE))) != list(digests(min(count, _TRIED_TWICE))):
            return {}  # they draw from a generator of their own, and never come out the same
        return {f"items/{done}": value for done, value in digests(count)}


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch would write a tensor's address, and all of the tensor that it is a row of."""
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return _tensor_of, (_bytes_of(value), value.dtype, tuple(value.shape))
        return NotImplemented


def serialized(item: Any) -> bytes:
    """A pickle that is the same for equal items."""
    pickler = _ByValue(written := io.BytesIO(), 4)
    pickler.fast = True  # or it would matter which of its strings are one object
    pickler.dump(item)
    return written.getvalue()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def _tensor_of(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | int | float | None)


def _feed(running: Any, value: Any, depth: int) -> None:
    """Checkpoints hold these digests, so they must not depend on a library's version, as a pickle does."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        running.update(f"{value.dtype} {list(value.shape)}".encode() + _bytes_of(value))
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

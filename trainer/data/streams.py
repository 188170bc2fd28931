"""A task's data set that can only be iterated: an `IterableDataset`, a streaming hub set, or a generator.

Rank 0 reads it and sends each rank its items, so it is read once, and gives the same batches on any layout.
"""

import base64
import contextlib
import copy
import itertools
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset

from trainer.checkpoint import objects
from trainer.data.items import UNPICKLABLE, Items, serialized
from trainer.data.order import Slot
from trainer.errors import InputError, RunError
from trainer.seeding import derive_seed, seeded_generators

_HEAD, _ITEMS_AHEAD = 8, 32
_MOST_VALIDATED = 1_000_000


def is_stream(given: object) -> bool:
    return isinstance(given, IterableDataset) or (hasattr(given, "__iter__") and not hasattr(given, "__getitem__"))


def _serialized(item: Any) -> bytes:
    try:
        return serialized(item)
    except UNPICKLABLE as error:
        raise InputError(
            f"An item of the task's stream cannot be pickled, and so cannot reach a rank: {error}"
        ) from None


def _key(item: bytes) -> int:
    return xxhash.xxh3_64_intdigest(item)


def _first_items(source: Any, stop: int, step: int = 1, seed: int = 0) -> list[bytes]:
    with seeded_generators(seed):
        return list(map(_serialized, itertools.islice(source, step - 1, stop, step)))


class _Read(Items):
    """Items of a stream, which keep the keys that they came with."""

    def __init__(self, items: list[bytes]) -> None:
        super().__init__(list(map(pickle.loads, items)))
        self._read_keys = np.array(list(map(_key, items)), np.uint64)

    def content_keys(self) -> np.ndarray:
        return self.of_samples(self._read_keys)


def opened_anew(dataset: Callable[[], Any]) -> Any:
    """A stream is read from its start several times, so one that `dataset` keeps is copied."""
    source = dataset()
    if source is not dataset():
        return source
    try:
        return copy.deepcopy(source)
    except UNPICKLABLE:
        raise InputError("The task's dataset() must make a new stream each time that it is called.") from None


def in_memory(source: Any, most: int | None) -> Items:
    """To validate on."""
    items = _first_items(source, most or _MOST_VALIDATED + 1)
    if len(items) > _MOST_VALIDATED and not most:
        raise InputError(f"The validation stream has over {_MOST_VALIDATED:,} items. Set validation.max_samples.")
    return _Read(items)


class Stream(_Read):
    """As a data set, it is its first few items, which samples and the fingerprint are taken from."""

    def __init__(self, source: Any) -> None:
        self.length = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(source) if isinstance(source, Sized) else None
        self.held_out_keys: frozenset[int] = frozenset()
        """Of the items that training passes over."""
        super().__init__(_first_items(source, _HEAD))

    def fingerprint(self) -> str:
        return f"{self.length} {super().part_digests()} {_key(str(sorted(self.held_out_keys)).encode())}"

    def hold_out(self, make: Callable[[], Any], fraction: float, most: int) -> Items:
        """Evenly spaced items from its start. They are known by their content wherever they come again."""
        if _first_items(make(), _HEAD, seed=1) != _first_items(make(), _HEAD):
            raise InputError(
                "The task's stream draws random numbers, so a held-out item could come again in another form. Move "
                "augmentation to `prepare`, shuffle with a generator of its own, or use validation.path."
            )
        step = max(2, round(1 / fraction))
        held_out = _first_items(make(), most * step, step)
        if not held_out:
            raise InputError(f"The task's stream is too short for validation.fraction={fraction}.")
        self.length = self.length and self.length - len(held_out)
        return _Read(held_out)


@dataclass(frozen=True)
class Bookmark:
    """Where a stream is after a batch."""

    epoch: int = 0
    offset: int = 0
    """The items of this epoch that have been trained on."""
    state: str | None = None
    """Its `state_dict`, as text."""
    following: int | None = None
    """A key of the next items, by which a resumed run knows that it is in the same place."""


Ahead = deque[tuple[list[bytes], list[int], Bookmark]]
"""Batches that are read and not yet given out: the items of each, their keys, and the place after it."""


class StreamOrder:
    """As `Order`. Only the process that reads the stream gets its batches."""

    def __init__(
        self, stream: Stream, make: Callable[[], Any], batch_size: int, seed: int, accepts_changes: bool
    ) -> None:
        self._stream, self._make, self._batch_size, self._seed = stream, make, batch_size, seed
        self._accepts_changes = accepts_changes
        self.samples_per_epoch = stream.length or 0
        """0 if it has no length."""
        self.steps_per_epoch = math.ceil(self.samples_per_epoch / batch_size)
        self.batch_sizes = set(range(1, batch_size + 1))

    def batches(self, position: int = 0, bookmark: dict[str, Any] | None = None) -> Iterator[list[Slot]]:
        reader, ahead = self._resumed(Bookmark(**bookmark or {}))
        while True:
            items, _, after = ahead.popleft()
            noted = asdict(replace(after, following=self._read_ahead(reader, ahead)))
            yield [Slot(position + at, 0, item=item, bookmark=noted) for at, item in enumerate(items)]
            position += len(items)

    def _read_ahead(self, reader: "_Reader", ahead: Ahead) -> int:
        """Returns a key of all that is then ahead."""
        while len(ahead) < math.ceil(_ITEMS_AHEAD / self._batch_size):
            items = reader.take(self._batch_size)
            ahead.append((items, list(map(_key, items)), reader.bookmark()))
        return _key(str([keys for _, keys, _ in ahead]).encode())

    def _resumed(self, wanted: Bookmark) -> tuple["_Reader", Ahead]:
        """By its state if that is exact, which a shuffle buffer's is not. Else by reading the epoch again, or all."""
        starts = [Bookmark(wanted.epoch), Bookmark()]
        for start in dict.fromkeys([wanted, *starts] if wanted.state else starts):
            reader, ahead = _Reader(self._make, self._seed, self._stream.held_out_keys, start), Ahead()
            while (reader.epoch, reader.offset) < (wanted.epoch, wanted.offset):
                left = wanted.offset - reader.offset if reader.epoch == wanted.epoch else self._batch_size
                reader.take(min(left, self._batch_size))
            is_same = wanted.following in (self._read_ahead(reader, ahead), None)
            if is_same or (self._accepts_changes and start == Bookmark()):
                return reader, ahead
        raise InputError(
            f"After {wanted.offset} item(s) of epoch {wanted.epoch + 1}, the task's stream does not go on as it did "
            "when the run was saved. Seed whatever it draws from or, to go on anyway, add "
            "checkpoint.allow_changes=true."
        )


class _Reader:
    def __init__(self, make: Callable[[], Any], seed: int, held_out: frozenset[int], start: Bookmark) -> None:
        self._make, self._seed, self._held_out = make, seed, held_out
        self.epoch, self.offset, self._state = start.epoch, start.offset, start.state
        self._source = make()
        self._items: Iterator[Any] | None = None

    def take(self, count: int) -> list[bytes]:
        """Fewer at the end of an epoch, and never none."""
        for attempt in range(3):
            # Seeded by the place, so that a resumed stream draws what the unbroken one does.
            with seeded_generators(derive_seed(self._seed, "stream", self.epoch, self.offset)):
                items = map(_serialized, self._start_epoch() if self._items is None else self._items)
                taken = list(itertools.islice((item for item in items if _key(item) not in self._held_out), count))
            self.offset += len(taken)
            if len(taken) < count:
                if not self.offset and attempt < 2:  # such as a generator, which runs only once
                    self._source = self._make()
                self.epoch, self.offset, self._items = self.epoch + bool(self.offset), 0, None
            if taken:
                return taken
        raise InputError("The task's stream gives no items to train on.")

    def _start_epoch(self) -> Iterator[Any]:
        source = self._source
        if hasattr(source, "set_epoch"):
            source.set_epoch(self.epoch)
        state = {}
        if self._state:
            packed = torch.frombuffer(bytearray(base64.b64decode(self._state)), dtype=torch.uint8)
            state = objects.unpack(packed, torch.device("cpu"))
        if "stream" in state:
            source.load_state_dict(state["stream"])
        self._items, self._state = iter(source), None
        if "iterator" in state:
            self._items.load_state_dict(state["iterator"])
        return self._items

    def bookmark(self) -> Bookmark:
        holders = {"stream": self._source, "iterator": None if self._items is self._source else self._items}
        states = {name: each.state_dict() for name, each in holders.items() if hasattr(each, "load_state_dict")}
        try:
            state = base64.b64encode(objects.pack(states).numpy().tobytes()).decode() if states else None
        except RunError as error:
            raise InputError(f"The state_dict of the task's {error}") from None
        return Bookmark(self.epoch, self.offset, state)

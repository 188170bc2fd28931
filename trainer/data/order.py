"""Which samples make up each global batch. A function of the seed and the data alone, never of the layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trainer.seeding import derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class Slot:
    """One sample of the stream. Its position counts from the start of the run, and seeds its random draws."""

    position: int
    index: int


@dataclass(frozen=True)
class Group:
    """Samples of one shape that together appear `count` times an epoch, each at least once."""

    indices: np.ndarray
    count: int
    bucket: int = 0


class Order:
    """Each epoch is a new shuffle. A batch holds one bucket, and the last batch of a bucket may be short."""

    def __init__(self, groups: Sequence[Group], batch_size: int, seed: int) -> None:
        self._groups, self._batch_size, self._seed = groups, batch_size, seed
        self._bucket_counts: Counter[int] = Counter()
        for group in groups:
            self._bucket_counts[group.bucket] += group.count
        self.samples_per_epoch = self._bucket_counts.total()
        self.steps_per_epoch = sum(math.ceil(count / batch_size) for count in self._bucket_counts.values())

    def batches(self, position: int = 0) -> Iterator[list[Slot]]:
        """Endless global batches, from any position, without going through the earlier ones."""
        while True:
            epoch, offset = divmod(position, self.samples_per_epoch)
            for run in self._runs(epoch):
                for start in range(offset, len(run), self._batch_size):
                    indices = run[start : start + self._batch_size].tolist()
                    yield [Slot(position + at, index) for at, index in enumerate(indices)]
                    position += len(indices)
                offset = max(0, offset - len(run))

    def _runs(self, epoch: int) -> list[np.ndarray]:
        """The epoch's samples, in stretches that no batch may cross."""
        # RandomState, unlike Generator, promises the same stream in every NumPy version.
        random = np.random.RandomState(derive_seed(self._seed, "epoch", epoch) % 2**32)
        buckets: dict[int, list[np.ndarray]] = defaultdict(list)
        for group in self._groups:
            # Shuffled before it is repeated, so that each epoch gives the odd appearances to other samples.
            stretched = group.count > len(group.indices)
            indices = random.permutation(group.indices) if stretched else group.indices
            buckets[group.bucket].append(np.resize(indices, group.count))
        shuffled = [random.permutation(np.concatenate(parts)) for parts in buckets.values()]
        if len(shuffled) == 1:
            return shuffled
        size = self._batch_size
        batches = [bucket[start : start + size] for bucket in shuffled for start in range(0, len(bucket), size)]
        return [batches[at] for at in random.permutation(len(batches))]


def single_pass(shapes: Iterable[Hashable], batch_size: int) -> list[list[Slot]]:
    """Each index of `shapes` once, unshuffled, in batches of one shape."""
    by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_shape[shape].append(Slot(index, index))
    return [slots[at : at + batch_size] for slots in by_shape.values() for at in range(0, len(slots), batch_size)]


def rank_share(items: Sequence[T], rows: int, rank: int, ranks: int) -> list[list[tuple[T, bool]]]:
    """This rank's micro-batches of `rows` (item, is real) pairs. Padding gives every rank the same number of them."""
    micro_steps = math.ceil(len(items) / (rows * ranks))
    starts = [(micro_step * ranks + rank) * rows for micro_step in range(micro_steps)]
    return [[(items[at % len(items)], at < len(items)) for at in range(start, start + rows)] for start in starts]

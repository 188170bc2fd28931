"""Which samples make up each global batch. A function of the seed and the data alone, never of the layout."""

import math
from collections.abc import Iterator, Sequence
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


class Order:
    """Each epoch is a new shuffle of every sample. Its last batch may be short."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.samples_per_epoch, self._batch_size, self._seed = count, batch_size, seed
        self.steps_per_epoch = math.ceil(count / batch_size)

    def batches(self, position: int = 0) -> Iterator[list[Slot]]:
        """Endless global batches, from any position, without going through the earlier ones."""
        count = self.samples_per_epoch
        while True:
            epoch, offset = divmod(position, count)
            # RandomState, unlike Generator, promises the same stream in every NumPy version.
            shuffled = np.random.RandomState(derive_seed(self._seed, "epoch", epoch) % 2**32).permutation(count)
            for start in range(offset, count, self._batch_size):
                offsets = range(start, min(start + self._batch_size, count))
                yield [Slot(epoch * count + at, int(shuffled[at])) for at in offsets]
            position = (epoch + 1) * count


def rank_share(items: Sequence[T], rows: int, rank: int, ranks: int) -> list[list[tuple[T, bool]]]:
    """This rank's micro-batches of `rows` (item, is real) pairs. Padding gives every rank the same number of them."""
    micro_steps = math.ceil(len(items) / (rows * ranks))
    starts = [(micro_step * ranks + rank) * rows for micro_step in range(micro_steps)]
    return [[(items[at % len(items)], at < len(items)) for at in range(start, start + rows)] for start in starts]

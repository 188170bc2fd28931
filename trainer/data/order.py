"""Which samples make up each global batch. A function of the seed and the data alone, never of the layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainer.seeding import derive_seed


@dataclass(frozen=True)
class Slot:
    """One sample of the stream. Its position counts from the start of the run, and seeds its random draws."""

    position: int
    index: int
    is_straggler: bool = field(default=False, compare=False)
    """It waited for its bucket to fill a batch, and the rest of its block has been read long ago."""
    item: bytes | None = field(default=None, compare=False)
    """Of a data set that has no indices: the sample itself, pickled."""
    bookmark: dict[str, Any] | None = field(default=None, compare=False)
    """Where that data set is after this batch."""


@dataclass(frozen=True, eq=False)
class Blocks:
    """The parts of one source that are read as a whole, such as tar shards."""

    sizes: np.ndarray
    window: float
    """The bytes of the blocks that are being read at any time."""


@dataclass(frozen=True)
class Group:
    """Samples of one shape that together appear `count` times an epoch, as evenly as that allows."""

    indices: np.ndarray
    count: int
    bucket: int = 0
    blocks: Blocks | None = None
    block_of: np.ndarray | None = None
    """For each of `indices`, under `blocks`."""
    chances: np.ndarray | None = None
    """For each of `indices`, if they are drawn with replacement."""


def weighted(groups: Sequence[Group], weights: np.ndarray) -> list[Group]:
    """An epoch of the same length, in which each sample comes in proportion to its weight."""
    own = [weights[group.indices % len(weights)] for group in groups]
    shares = np.cumsum([0, *(group.count * each.mean() for group, each in zip(groups, own, strict=True))])
    counts = np.diff(np.round(shares / shares[-1] * sum(group.count for group in groups))).astype(int).tolist()
    drawn = zip(groups, counts, own, strict=True)
    return [replace(group, count=count, chances=each / each.sum()) for group, count, each in drawn if count]


@dataclass
class _Epoch:
    indices: np.ndarray
    ends: np.ndarray
    """Of the stretches of `indices` that no batch may cross."""
    is_straggler: np.ndarray | None = None


class Order:
    """Each epoch is a new shuffle. A batch holds one bucket, and the last batch of a bucket may be short."""

    def __init__(self, groups: Sequence[Group], batch_size: int, seed: int | None) -> None:
        """With no `seed`, the samples come in the order of their indices."""
        self._groups, self._batch_size, self._seed = groups, batch_size, seed
        self._bucket_counts: Counter[int] = Counter()
        for group in groups:
            self._bucket_counts[group.bucket] += group.count
        self.samples_per_epoch = self._bucket_counts.total()
        self.steps_per_epoch = sum(math.ceil(count / batch_size) for count in self._bucket_counts.values())

    @property
    def batch_sizes(self) -> set[int]:
        counts = self._bucket_counts.values()
        return {size for count in counts for size in (min(count, self._batch_size), count % self._batch_size) if size}

    def batches(self, position: int = 0, bookmark: object = None) -> Iterator[list[Slot]]:
        """Endless global batches, from any position, without going through the earlier ones or needing a bookmark."""
        while True:
            number, offset = divmod(position, self.samples_per_epoch)
            # RandomState, unlike Generator, promises the same stream in every NumPy version.
            random = np.random.RandomState(derive_seed(self._seed or 0, "epoch", number) % 2**32)
            if self._seed is None:
                epoch = self._in_order()
            else:
                epoch = (self._by_blocks if any(group.blocks for group in self._groups) else self._at_random)(random)
            for end in map(int, epoch.ends[np.searchsorted(epoch.ends, offset, "right") :]):
                while offset < end:
                    span = slice(offset, offset := min(offset + self._batch_size, end))
                    indices = epoch.indices[span].tolist()
                    stragglers = (
                        [False] * len(indices) if epoch.is_straggler is None else epoch.is_straggler[span].tolist()
                    )
                    yield [Slot(position + at, index, stragglers[at]) for at, index in enumerate(indices)]
                    position += len(indices)
            del epoch

    def _in_order(self) -> _Epoch:
        """A sample that repeats comes again at once. A batch comes when its last sample does."""
        buckets: dict[int, list[np.ndarray]] = defaultdict(list)
        for group in self._groups:
            buckets[group.bucket].append(np.resize(group.indices, group.count))
        indices = np.concatenate([np.sort(np.concatenate(parts)) for parts in buckets.values()])
        starts, lengths = self._cut([self._bucket_counts[bucket] for bucket in buckets])
        places, ends = _rearranged(starts, lengths, np.argsort(indices[starts + lengths - 1], kind="stable"))
        return _Epoch(indices[places], ends)

    def _at_random(self, random: np.random.RandomState) -> _Epoch:
        buckets: dict[int, list[np.ndarray]] = defaultdict(list)
        for group in self._groups:
            buckets[group.bucket].append(group.indices[_appearances(group, random)])
        shuffled = [random.permutation(np.concatenate(parts)) for parts in buckets.values()]
        if len(shuffled) == 1:
            return _Epoch(shuffled[0], np.array([self.samples_per_epoch]))
        starts, lengths = self._cut(list(map(len, shuffled)))
        places, ends = _rearranged(starts, lengths, random.permutation(len(starts)))
        return _Epoch(np.concatenate(shuffled)[places], ends)

    def _by_blocks(self, random: np.random.RandomState) -> _Epoch:
        """Every sample gets a time from 0 to 1. Each bucket is cut into batches, which follow their last samples."""
        buckets: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for blocks in dict.fromkeys(group.blocks for group in self._groups):
            groups = [group for group in self._groups if group.blocks is blocks]
            shown = [_appearances(group, random) for group in groups]
            times = random.random_sample(sum(group.count for group in groups))
            if blocks:
                block_of = [np.asarray(group.block_of)[at] for group, at in zip(groups, shown, strict=True)]
                _sweep(times, blocks, np.concatenate(block_of), random)
            parts = np.split(times, np.cumsum([group.count for group in groups]))
            for group, at, part in zip(groups, shown, parts, strict=False):
                buckets[group.bucket].append((group.indices[at], part))
        indices, times = map(np.concatenate, zip(*map(_by_time, buckets.values()), strict=True))
        if len(buckets) == 1:
            return _Epoch(indices, np.array([self.samples_per_epoch]))
        starts, lengths = self._cut([self._bucket_counts[bucket] for bucket in buckets])
        due = times[starts + lengths - 1]
        window = min(group.blocks.window / group.blocks.sizes.sum() for group in self._groups if group.blocks)
        is_straggler = np.repeat(due, lengths) - times > window / 2
        places, ends = _rearranged(starts, lengths, np.argsort(due, kind="stable"))
        return _Epoch(indices[places], ends, is_straggler[places])

    def _cut(self, counts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The starts and lengths of the batches of buckets that lie one after another."""
        ends = np.cumsum(counts)
        starts = np.concatenate(
            [np.arange(end - n, end, self._batch_size) for end, n in zip(ends, counts, strict=True)]
        )
        return starts, np.diff(starts, append=ends[-1])


def _appearances(group: Group, random: np.random.RandomState) -> np.ndarray | slice:
    """Places in its indices. Shuffled before they repeat, so each epoch gives the odd appearances to other samples."""
    if group.chances is not None:
        return random.choice(len(group.indices), group.count, p=group.chances)
    if group.count == len(group.indices):
        return slice(group.count)
    return np.resize(random.permutation(len(group.indices)), group.count)


def _sweep(times: np.ndarray, blocks: Blocks, block_of: np.ndarray, random: np.random.RandomState) -> None:
    """Lays the shuffled blocks end to end, and turns uniform `times` into times within a window after each block."""
    shuffled, starts = random.permutation(len(blocks.sizes)), np.empty(len(blocks.sizes))
    starts[shuffled] = np.cumsum(blocks.sizes[shuffled]) - blocks.sizes[shuffled]
    times *= np.maximum(blocks.sizes, blocks.window)[block_of]
    times += starts[block_of]
    # Evenly spaced, so that a source keeps its share of the mix throughout the epoch.
    times[_sorting(times)] = (np.arange(len(times)) + 0.5) / len(times)


def _by_time(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    indices, times = map(np.concatenate, zip(*parts, strict=True))
    order = _sorting(times)
    return indices[order], times[order]


def _sorting(times: np.ndarray) -> np.ndarray:
    """A stable argsort. The unstable one is several times faster, and differs only where there are ties."""
    order = np.argsort(times)
    return order if np.diff(times[order]).all() else np.argsort(times, kind="stable")


def _rearranged(starts: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of the samples, and the ends of the batches, once the batches are in that order."""
    starts, lengths = starts[order], lengths[order]
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1]), ends


def single_pass(shapes: Iterable[Hashable], batch_size: int) -> list[list[Slot]]:
    """Each index of `shapes` once, unshuffled, in batches of one shape."""
    by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_shape[shape].append(Slot(index, index))
    return [slots[at : at + batch_size] for slots in by_shape.values() for at in range(0, len(slots), batch_size)]

"""Which rows of a global batch each rank computes, and in which micro-step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def rank_span(samples: int, rows: int, micro_step: int, rank: int, ranks: int) -> range:
    """A micro-step takes the next `rows` samples for each rank. If fewer are left, the ranks share them evenly."""
    first = micro_step * rows * ranks
    each, extra = divmod(min(samples - first, rows * ranks), ranks)
    start = first + rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def rank_share(
    items: Sequence[T], rows: int, rank: int, ranks: int, *, fixed_shape: bool = False
) -> list[list[tuple[T, bool]]]:
    """This rank's micro-batches of (item, is real) pairs. Every rank has the same number of them.

    A rank with no item gets one row of padding, since it must make the same calls. With `fixed_shape`, for a compiler
    that needs it, each micro-batch is padded to `rows`.
    """
    micro_steps = range(math.ceil(len(items) / (rows * ranks)))
    if fixed_shape:
        starts = [(micro_step * ranks + rank) * rows for micro_step in micro_steps]
        return [[(items[at % len(items)], at < len(items)) for at in range(start, start + rows)] for start in starts]
    spans = [rank_span(len(items), rows, micro_step, rank, ranks) for micro_step in micro_steps]
    return [[(items[at], True) for at in span] or [(items[0], False)] for span in spans]


@dataclass(frozen=True)
class BatchLayout:
    """The global batch is in the order of the micro-steps, then of the ranks."""

    samples: int
    rows: int
    """The most that one rank has in one micro-step."""
    rank: int
    ranks: int
    micro_steps: int

    def span(self, micro_step: int) -> range:
        """The indices in the global batch of this rank's real rows."""
        return rank_span(self.samples, self.rows, micro_step, self.rank, self.ranks)

    def pads(self, samples: int) -> bool:
        """Whether a batch of that size leaves a rank without a row in its last micro-step."""
        return 0 < samples % (self.rows * self.ranks) < self.ranks

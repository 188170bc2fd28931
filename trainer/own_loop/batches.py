"""Which global batch a loss is of. Ranks that have more of its rows weigh more."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from trainer.distributed.parallel_dims import BatchLayout, ParallelDims
from trainer.errors import RunError
from trainer.seeding import global_generators
from trainer.sharding.entry import tensors_in


@dataclass
class _Batch:
    samples: int
    uses_before: int
    """Equal for batches that were taken with no call of a model between them."""
    tensor: weakref.ref | None

    @property
    def is_alive(self) -> bool:
        return bool(self.tensor and self.tensor() is not None)


@dataclass(eq=False)
class Stream:
    """What one loader has given."""

    is_iterating: bool = False
    first: _Batch | None = None
    last: _Batch | None = None
    earlier: list[_Batch] = field(default_factory=list)
    """Those that were taken just before `last`, and may not have been used yet."""
    sizes: set[int] = field(default_factory=set)
    is_read_ahead: bool = False
    computed_rows: int = 0
    """Of this epoch and all ranks, with those that are repeated."""


class Batches:
    def __init__(self, dims: ParallelDims, device: torch.device) -> None:
        self._dims, self._device, self._uses = dims, device, 0
        self._random_state: list[bytes] | None = None
        self._has_told_of_draws = dims.data_size == 1
        self._padded_epoch: Stream | None = None
        self._streams: list[Stream] = []
        """The one that has given the newest batch comes last."""

    def note_use(self) -> None:
        self._uses += 1

    def add(self, stream: Stream, samples: int, batch: Any) -> None:
        tensors = tensors_in(batch)
        new = _Batch(samples, self._uses, weakref.ref(tensors[0]) if tensors else None)
        is_unused = stream.last and stream.last.uses_before == self._uses
        stream.earlier = [each for each in (*stream.earlier, stream.last) if each and is_unused and each.is_alive]
        if stream.first is None:
            stream.is_read_ahead, stream.computed_rows = False, 0
        stream.computed_rows += max(samples, self._dims.data_size)
        stream.first, stream.last = stream.first or new, new
        stream.sizes.add(samples)
        if not self._has_told_of_draws:
            self._random_state = global_generators(self._device)
        self._streams = [*(other for other in self._streams if other is not stream and other.last), stream]

    def has_drawn(self) -> bool:
        """Whether random numbers were drawn between the first loss and its batch. Later calls give False."""
        before, self._random_state, self._has_told_of_draws = self._random_state, None, True
        return before is not None and before != global_generators(self._device)

    def end_epoch(self, stream: Stream) -> None:
        # `itertools.cycle` and `list` keep the batches.
        is_kept = stream.first and stream.first is not stream.last and stream.first.is_alive
        if stream.last and stream.last.uses_before < self._uses and not is_kept:
            stream.last = None
        stream.is_read_ahead |= bool(is_kept) and stream.last is not None
        stream.first = None
        self._padded_epoch = stream if min(stream.sizes, default=math.inf) < self._dims.data_size else None

    def _candidates(self) -> list[Stream]:
        streams = [stream for stream in self._streams if stream.last]
        return [stream for stream in streams if stream.is_iterating] or streams[-1:]

    def current(self) -> BatchLayout | None:
        """That of the newest batch. None if the loop takes its data from elsewhere."""
        streams = self._candidates()
        if not (streams and (batch := streams[-1].last)):
            return None
        return self._dims.batch_layout(batch.samples, -(-batch.samples // self._dims.data_size), 1)

    def weight(self, layout: BatchLayout | None) -> float:
        """Of this rank's mean in the mean over the batch."""
        return len(layout.span(0)) / layout.samples if layout else 1 / self._dims.data_size

    def refuse_totals_with_padding(self, rows: int | None = None) -> None:
        """What a rank has collected over a whole epoch includes any row that it has repeated."""
        is_between_epochs = not any(stream.is_iterating for stream in self._streams)
        if is_between_epochs and self._padded_epoch and rows in (None, self._padded_epoch.computed_rows):
            raise RunError(
                "A batch had fewer rows than there are ranks, so some have repeated a row, which a total over the "
                "epoch would count. Call sharded.mean or sharded.gather on each batch, inside the loop."
            )

    def refuse_ambiguity(self, *, among_loaders: bool = True) -> None:
        """The loss may be of a batch that is not the newest, which matters if the ranks share that one otherwise."""
        streams, sizes = self._candidates()[0 if among_loaders else -1 :], set[int]()
        for stream in streams:
            assert stream.last and streams[-1].last
            stream.is_read_ahead |= any(batch.is_alive for batch in stream.earlier)
            if stream.last.uses_before == streams[-1].last.uses_before:
                sizes |= stream.sizes if stream.is_read_ahead else {stream.last.samples}
        if len(sizes) > 1 and any(size % self._dims.data_size for size in sizes):
            raise RunError(
                f"This loss may be of a batch of {' or '.join(map(str, sorted(sizes)))} samples, which "
                f"{self._dims.data_size} ranks share differently. Take one batch at a time, straight from its loader, "
                "or use drop_last=True and batch sizes that the ranks divide."
            )

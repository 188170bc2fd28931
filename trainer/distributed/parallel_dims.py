"""How the ranks divide the work. Nothing else assumes that a rank is a share of the data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.distributed.network import without_gloo_greetings
from trainer.distributed.shared_memory import Exchange, open_exchange
from trainer.distributed.watchdog import PATIENCE
from trainer.torch_internals import set_timeout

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


@dataclass
class ParallelDims:
    """Makes each mesh once: every one costs process groups, which all ranks must create in the same order."""

    device_type: str
    data_rank: int
    data_size: int
    """How many processes share each global batch."""
    local_devices: int = 1
    """How many devices this process drives. Only XLA's drives several."""
    shared_memory_ranks: Sequence[int] = ()
    """How many ranks each node has, if those of a node may exchange tensors through its memory."""
    watch: Callable[[Any], None] | None = None
    """Is given each new process group and exchange."""
    _meshes: dict[int, DeviceMesh] = field(default_factory=dict)
    _exchanges: dict[int, Exchange | None] = field(default_factory=dict)

    @property
    def device_count(self) -> int:
        return self.data_size * self.local_devices

    @property
    def has_global_tensors(self) -> bool:
        """Under XLA, a tensor holds the rows of all processes, and the compiler divides the work."""
        return self.device_type == "xla"

    @property
    def batch_parts(self) -> int:
        """How many separate tensors the rows of a micro-step are in."""
        return 1 if self.has_global_tensors else self.data_size

    def share(self, items: Sequence[T], rows: int) -> list[list[tuple[T, bool]]]:
        """This process's micro-batches of at most `rows`, as (item, is real) pairs."""
        return rank_share(items, rows, self.data_rank, self.data_size, fixed_shape=self.has_global_tensors)

    def batch_layout(self, samples: int, rows: int, micro_steps: int) -> BatchLayout:
        if self.has_global_tensors:
            return BatchLayout(samples, rows * self.data_size, 0, 1, micro_steps)
        return BatchLayout(samples, rows, self.data_rank, self.data_size, micro_steps)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums, in place, what each rank has computed over its own rows or shards."""
        if self.batch_parts > 1:
            dist.all_reduce(values)
        return values

    def copies(self, shards: int) -> int:
        """How many tensors hold each element of a model that `shards` devices share."""
        return 1 if self.has_global_tensors else self.device_count // shards

    def mesh(self, shards: int) -> DeviceMesh:
        if shards not in self._meshes:
            copies = self.copies(shards)
            shape, names = ((shards,), ("shard",)) if copies == 1 else ((copies, shards), ("replicate", "shard"))
            with without_gloo_greetings():
                self._meshes[shards] = init_device_mesh(self.device_type, shape, mesh_dim_names=names)
            if self.watch:
                for group in self._meshes[shards].get_all_groups():
                    set_timeout(PATIENCE, group)
                    self.watch(group)
        return self._meshes[shards]

    def exchange(self, shards: int) -> Exchange | None:
        """Between the CPU ranks that share a model, or with one shard its copies, if they are on one machine."""
        members = shards if shards > 1 else self.device_count
        if members == 1 or not self.shared_memory_ranks or any(ranks % members for ranks in self.shared_memory_ranks):
            return None
        if shards not in self._exchanges:
            group = self.mesh(shards).get_group("shard" if shards > 1 else "replicate")
            self._exchanges[shards] = open_exchange(group)
            if self._exchanges[shards] and self.watch:
                self.watch(self._exchanges[shards])
        return self._exchanges[shards]

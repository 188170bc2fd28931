"""How the ranks divide the work. Nothing else assumes that a rank is a share of the data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.distributed.collectives import ContextGroup
from trainer.distributed.network import without_gloo_greetings
from trainer.distributed.shared_memory import Exchange, open_exchange
from trainer.distributed.watchdog import PATIENCE
from trainer.errors import InputError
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
    group: dist.ProcessGroup | None = None
    """Of those `ranks`. None if they are all there are."""

    def span(self, micro_step: int) -> range:
        """The indices in the global batch of this rank's real rows."""
        return rank_span(self.samples, self.rows, micro_step, self.rank, self.ranks)

    def pads(self, samples: int) -> bool:
        """Whether a batch of that size leaves a rank without a row in its last micro-step."""
        return 0 < samples % (self.rows * self.ranks) < self.ranks


@dataclass
class ParallelDims:
    """Neighbouring ranks share samples, `context_size` at a time, and these groups share each global batch.

    Weights and gradients are divided among all ranks alike. Each mesh is made once: every one costs process groups,
    which all ranks must create in the same order.
    """

    device_type: str
    rank: int
    size: int
    local_devices: int = 1
    """How many devices this process drives. Only XLA's drives several."""
    shared_memory_ranks: Sequence[int] = ()
    """How many ranks each node has, if those of a node may exchange tensors through its memory."""
    watch: Callable[[Any], None] | None = None
    """Is given each new process group and exchange."""
    context_size: int = 1
    """How many ranks share one sample's tokens."""
    _meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = field(default_factory=dict)
    _exchanges: dict[int, Exchange | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.size % self.context_size:
            raise InputError(f"context_parallel={self.context_size} must divide the number of devices, {self.size}.")
        self.data_rank, context_rank = divmod(self.rank, self.context_size)
        self.data_size = self.size // self.context_size
        """How many parts each global batch is divided into."""
        self.data_group: dist.ProcessGroup | None = None
        """This rank, and one that holds each other part. None if those are all ranks."""
        self.context: ContextGroup | None = None
        if self.context_size > 1:
            mesh = self._mesh(data=self.data_size, context=self.context_size)
            self.data_group = mesh.get_group("data")
            self.context = ContextGroup(context_rank, self.context_size, mesh.get_group("context"))

    @property
    def device_count(self) -> int:
        return self.size * self.local_devices

    @property
    def data_devices(self) -> int:
        """How many devices compute different rows."""
        return self.data_size * self.local_devices

    @property
    def has_global_tensors(self) -> bool:
        """Under XLA, a tensor holds the rows of all processes, and the compiler divides the work."""
        return self.device_type == "xla"

    @property
    def batch_parts(self) -> int:
        """How many separate tensors the rows of a micro-step are in."""
        return 1 if self.has_global_tensors else self.data_size

    def share(self, items: Sequence[T], rows: int, rank: int | None = None) -> list[list[tuple[T, bool]]]:
        """This process's micro-batches of at most `rows`, as (item, is real) pairs, or those of another `rank`."""
        data_rank = self.data_rank if rank is None else rank // self.context_size
        return rank_share(items, rows, data_rank, self.data_size, fixed_shape=self.has_global_tensors)

    def batch_layout(self, samples: int, rows: int, micro_steps: int) -> BatchLayout:
        if self.has_global_tensors:
            return BatchLayout(samples, rows * self.data_size, 0, 1, micro_steps)
        return BatchLayout(samples, rows, self.data_rank, self.data_size, micro_steps, self.data_group)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums, in place, what each rank has computed over its own shards, or any other share that is its alone."""
        if self.size > 1 and not self.has_global_tensors:
            dist.all_reduce(values)
        return values

    def total_of_rows(self, values: torch.Tensor) -> torch.Tensor:
        """Sums, in place, what each rank has computed over its rows. Ranks that share them count once."""
        if self.batch_parts > 1:
            dist.all_reduce(values, group=self.data_group)
        return values

    def copies(self, shards: int) -> int:
        """How many tensors hold each element of a model that `shards` devices share."""
        return 1 if self.has_global_tensors else self.device_count // shards

    def mesh(self, shards: int) -> DeviceMesh:
        copies = self.copies(shards)
        return self._mesh(shard=shards) if copies == 1 else self._mesh(replicate=copies, shard=shards)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        key = tuple(sizes.items())
        if key not in self._meshes:
            with without_gloo_greetings():
                self._meshes[key] = init_device_mesh(self.device_type, (*sizes.values(),), mesh_dim_names=(*sizes,))
            if self.watch:
                for group in self._meshes[key].get_all_groups():
                    set_timeout(PATIENCE, group)
                    self.watch(group)
        return self._meshes[key]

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

"""Models that every rank holds whole: mixed precision and a bucketed all-reduce, with no FSDP and no DTensors."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from trainer.distributed.shared_memory import Exchange
from trainer.distributed.world import World
from trainer.sharding.autograd_graph import nodes_from
from trainer.sharding.buckets import Bucket, homes_of, in_buckets
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES


class Replicas:
    """With `static`, gradients keep their addresses and the passes hold no collective, as a CUDA graph needs."""

    def __init__(self, world: World, *, static: bool) -> None:
        self._world, self._ranks, self._static = world, world.dims.data_size, static
        self._uneven: list[Bucket] = []
        """Those that may get other gradients on another rank, and so wait for the end of the last pass."""
        self._trained: dict[Bucket, str] = {}
        self._frozen: dict[Bucket, str] = {}
        self._inspected: set[tuple[str, ...]] = set()
        self._is_reentrant = False
        self._order: list[Bucket] = []
        self.exchange: Exchange | None = None
        self.is_last_pass = False
        self.keeps_memory = world.backend == "cpu" and world.dims.data_size > 1
        """A GPU's allocator caches what is freed. The host's gives it back, and the page faults cost 4% of a step."""

    @property
    def buckets(self) -> Collection[Bucket]:
        """Those that get gradients."""
        return self._trained.keys()

    def add(self, model: nn.Module, plan: ModelPlan) -> None:
        """A model on one device that computes in its master dtype needs nothing, and trains as in a plain loop."""
        compute, master = TORCH_DTYPES[plan.dtypes.compute], TORCH_DTYPES[plan.dtypes.storage]
        summed_in = TORCH_DTYPES[plan.dtypes.reduce] if self._ranks > 1 else master
        homes = homes_of(model)

        uncast = {p for name, p in model.named_parameters() if name in plan.uncast}

        def buckets_of(parameters: list[nn.Parameter]) -> list[Bucket]:
            by_dtype = {compute: [p for p in parameters if p not in uncast]}
            by_dtype[torch.float32] = [*by_dtype.get(torch.float32, ()), *(p for p in parameters if p in uncast)]
            return [
                Bucket(part, homes, dtype, summed_in, self._on_gradients)
                for dtype, own in by_dtype.items()
                for part in in_buckets(own)
            ]

        frozen = [p for p in model.parameters() if not p.requires_grad]
        for bucket in buckets_of([p for p in frozen if p.dtype != compute and p not in uncast]):
            self._frozen[bucket] = plan.name
        if compute != master or self._ranks > 1 or self._static:
            for bucket in buckets_of([p for p in model.parameters() if p.requires_grad]):
                self._trained[bucket] = plan.name
                self._uneven += [bucket] if plan.unused_parameters and self._ranks > 1 else []
                if self._static:
                    bucket.reserve_total()
                elif self.keeps_memory:
                    bucket.keep_memory()

    def lend_weights(self, updating: Collection[str] = ()) -> None:
        for bucket in self._frozen:
            bucket.lend(training=False)
        for bucket, model in self._trained.items():
            bucket.awaited = 0
            bucket.lend(training=model in updating)

    @contextmanager
    def lending(self, model: str, *, builds_graph: bool) -> Iterator[None]:
        """For one call of one model."""
        buckets = [bucket for bucket, name in (self._frozen | self._trained).items() if name == model]
        for bucket in buckets:
            bucket.lend(training=builds_graph and bucket in self._trained, keep=builds_graph)
        try:
            yield
        finally:
            for bucket in buckets:
                bucket.take_back()

    def lend_weights_again(self) -> None:
        for bucket in (*self._frozen, *self._trained):
            bucket.lend_again()

    def take_weights_back(self) -> None:
        for bucket in (*self._frozen, *self._trained):
            bucket.take_back()

    def before_backward(self, loss: torch.Tensor, updating: Collection[str]) -> None:
        for bucket in self._trained:
            bucket.take_gradients_of_masters()
        if self._trained and tuple(updating) not in self._inspected:
            self._inspected.add(tuple(updating))
            self._is_reentrant |= any("Checkpoint" in node.name() for node in nodes_from([loss]))

    def _on_gradients(self, bucket: Bucket, complete: bool) -> None:
        if self._is_reentrant:  # a backward pass inside this one may still call the modules, and add gradients
            return
        if bucket.casts and complete:
            bucket.take_back()  # frees the copies as the gradients grow
        # The exchange blocks, so inside the pass each bucket would wait for the slowest rank.
        if self.is_last_pass and not (self._static or self.exchange or bucket in self._uneven):
            self._start_all_reduce(bucket)

    def _start_all_reduce(self, bucket: Bucket) -> None:
        assert bucket.total is not None
        self._order.append(bucket)
        if self.exchange:
            self.exchange.average(bucket.total)
        elif self._ranks > 1:
            bucket.reduction = dist.all_reduce(bucket.total, dist.ReduceOp.AVG, async_op=True)

    @torch.no_grad()
    def finish_gradients(self) -> int:
        """Averages them over the ranks. Returns a checksum of which parameters have one, and of their order."""
        for bucket in self._trained:
            bucket.take_gradients_of_masters()
        if self._uneven:
            anywhere = iter(self._world.largest([had for bucket in self._uneven for had in bucket.usage()]))
            for bucket in self._uneven:
                bucket.assume_used([bool(next(anywhere)) for _ in bucket.usage()])
        used = [bucket for bucket in self._trained if bucket.used]
        for bucket in used:
            if bucket.reduction is None:
                self._start_all_reduce(bucket)
        for bucket in used:
            bucket.wait_for_reduction()
            bucket.give_gradients_to_masters()
        places, self._order = {bucket: at for at, bucket in enumerate(self._order)}, []
        checksum = hash(tuple((places.get(bucket, -1), bucket.used) for bucket in self._trained))
        for bucket in () if self._static else self._trained:
            bucket.total, bucket.used, bucket.awaited = None, (), 0
        return checksum

    def zero_gradients(self) -> None:
        for bucket in self._trained:
            if bucket.used and bucket.total is not None:
                bucket.total.zero_()
            bucket.used = ()

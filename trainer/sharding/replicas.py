"""Models that every rank holds whole: mixed precision and a bucketed all-reduce, with no FSDP and no DTensors."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, not_, or_, setitem
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import GradientEdge

from trainer.distributed.shared_memory import Exchange
from trainer.distributed.world import World
from trainer.sharding.autograd_graph import nodes_from
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.shards import are_present, gradients_of
from trainer.sharding.stand_in import unwatched_data
from trainer.torch_internals import unflatten_dense_tensors

BUCKET_PARAMETERS = 8_000_000
_ALIGNMENT = 128
_REQUIRES_GRAD = attrgetter("requires_grad")
_RUN_WHEN_READY = 2**62  # autograd runs later nodes first, and would leave one made before the pass to the very end
Homes = dict[nn.Parameter, list[tuple[dict[str, Any], str]]]
"""Where a model keeps each parameter: a module's table and the name in it. A tied weight has several."""


# For a pass, a bucket puts compute-dtype copies of its master weights into their modules. The copies are the outputs of
# one autograd node, so autograd hands over all of the bucket's gradients in one call, as soon as it has the last of
# them. No parameter needs a hook, and the loops over parameters are `map`s, which run without the interpreter.


def for_each(function: Callable[..., Any], *arguments: Iterable[Any]) -> None:
    deque(map(function, *arguments), maxlen=0)


def homes_of(model: nn.Module) -> Homes:
    homes: Homes = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            homes[parameter].append((module._parameters, name))
    return homes


def in_buckets(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Neighbours stay together, since their gradients are ready at about the same time."""
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for parameter in parameters:
        if parameter.numel() > room:
            buckets.append([])
            room = BUCKET_PARAMETERS
        buckets[-1].append(parameter)
        room -= parameter.numel()
    return buckets


class Bucket:
    """The backward pass calls `on_gradients` after adding to them, and says whether every parameter had one."""

    def __init__(
        self,
        masters: Sequence[nn.Parameter],
        homes: Homes,
        compute: torch.dtype,
        summed_in: torch.dtype,
        on_gradients: Callable[["Bucket", bool], None],
    ) -> None:
        # Odd sizes go last, so that the others start at addresses that vectorised kernels can use.
        self._masters = sorted(masters, key=lambda master: -math.gcd(master.numel(), _ALIGNMENT))
        places = [(table, name, at) for at, master in enumerate(self._masters) for table, name in homes[master]]
        self._tables, self._names, self._indices = zip(*places, strict=True)
        self._size = sum(master.numel() for master in masters)
        self._compute, self._summed_in, self._on_gradients = compute, summed_in, on_gradients
        self.casts, self._is_lent = masters[0].dtype != compute, False
        self.total: torch.Tensor | None = None
        """The gradients so far, as one flat tensor."""
        self._kept: torch.Tensor | None = None
        self.used: tuple[bool, ...] = ()
        """Which parameters have had a gradient. Empty if none has."""
        self.reduction: Any = None
        """The all-reduce of `total`, while one is in flight."""
        self.awaited = 0
        """How many sets of copies may still bring gradients in this backward pass."""
        self._nodes: WeakSet[Any] = WeakSet()
        self._in_graph: Sequence[torch.Tensor] = ()

    def _flat(self, make: Callable[..., torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        return make(self._size, dtype=dtype, device=self._masters[0].device)

    def _install(self, weights: Sequence[torch.Tensor]) -> None:
        for_each(setitem, self._tables, self._names, map(weights.__getitem__, self._indices))

    @torch.no_grad()
    def copies(self) -> tuple[torch.Tensor, ...]:
        if not self.casts:
            return tuple(map(torch.Tensor.detach, self._masters))
        copies = unflatten_dense_tensors(self._flat(torch.empty, self._compute), self._masters)
        torch._foreach_copy_(list(copies), list(self._masters))
        return tuple(map(unwatched_data, copies))  # as views, none could be changed in place

    def lend(self, *, training: bool, keep: bool = False) -> None:
        """With `keep`, `lend_again` can give the same copies to a backward pass that recomputes."""
        trains = tuple(map(_REQUIRES_GRAD, self._masters)) if training else ()
        if any(trains):
            anchor = torch.empty(0, device=self._masters[0].device, requires_grad=True)
            copies = _Copies.apply(anchor, self, trains)
            node = copies[trains.index(True)].grad_fn
            node._set_sequence_nr(_RUN_WHEN_READY)
            self._nodes.add(node)
            self.awaited += 1
        else:
            copies = self.copies()
        if keep:
            self._in_graph = copies
        self._install(copies)
        self._is_lent = True

    def lend_again(self) -> None:
        if self._in_graph:
            self._install(self._in_graph)
            self._is_lent = True

    def edges_of(self, master: torch.Tensor) -> list[GradientEdge]:
        """Where the graphs that are alive have its copies."""
        return [GradientEdge(node, at) for at, own in enumerate(self._masters) if own is master for node in self._nodes]

    def take_back(self) -> None:
        if self._is_lent:
            self._install(self._masters)
            self._is_lent = False

    def add_gradients(self, gradients: Sequence[Any]) -> None:
        """Of one set of copies."""
        self.awaited -= 1
        used = are_present(gradients)
        if any(used):
            self._add(gradients, used)
            if self.awaited <= 0:
                self._in_graph = ()
                self._on_gradients(self, all(used))

    def take_gradients_of_masters(self) -> None:
        """Those of an earlier backward pass, or of a loss that has computed with the masters themselves."""
        used, present = gradients_of(self._masters)
        if present:
            self._add(list(map(attrgetter("grad"), self._masters)), used)
            for_each(setattr, self._masters, repeat("grad"), repeat(None))

    @torch.no_grad()
    def _add(self, gradients: Sequence[Any], used: tuple[bool, ...]) -> None:
        self.wait_for_reduction()
        complete = all(used)
        if complete and self.total is None and self._kept is not None:
            flat = self._kept
        else:
            flat = self._flat(torch.empty if complete else torch.zeros, self._summed_in)
        views = unflatten_dense_tensors(flat, self._masters)
        torch._foreach_copy_(list(compress(views, used)), list(compress(gradients, used)))
        self.total = flat if self.total is None else self.total.add_(flat)
        self.used = tuple(map(or_, used, self.used or used))

    def usage(self) -> tuple[bool, ...]:
        return self.used or (False,) * len(self._masters)

    def assume_used(self, used: Sequence[bool]) -> None:
        """Other ranks have given gradients to these. This rank adds zeros where it has none."""
        if any(used):
            self.used = tuple(used)
            if self.total is None:
                self.reserve_total()

    def wait_for_reduction(self) -> None:
        if self.reduction is not None:
            self.reduction.wait()
            self.reduction = None

    def keep_memory(self) -> None:
        """Each step's gradients then go to the same place."""
        self._kept = self._flat(torch.empty, self._summed_in)

    def reserve_total(self) -> None:
        self.total = self._flat(torch.zeros, self._summed_in)

    def give_gradients_to_masters(self) -> list[nn.Parameter]:
        """Returns those that had one. The others still have none, so that the optimizer leaves them alone."""
        assert self.total is not None
        views = unflatten_dense_tensors(self.total.to(self._masters[0].dtype), self._masters)
        masters = list(compress(self._masters, self.used))
        for_each(setattr, masters, repeat("grad"), compress(views, self.used))
        return masters


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, bucket: Bucket, trains: Sequence[bool]) -> tuple[torch.Tensor, ...]:
        """`anchor` requires a gradient, so that the outputs do."""
        context.bucket = bucket
        context.set_materialize_grads(False)
        copies = bucket.copies()
        context.mark_non_differentiable(*compress(copies, map(not_, trains)))
        return copies

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None, None]:
        context.bucket.add_gradients(gradients)
        return None, None, None


class Replicas:
    """With `static`, gradients keep their addresses and the passes hold no collective, as a CUDA graph needs."""

    def __init__(self, world: World, *, static: bool) -> None:
        self._world, self._ranks, self._static = world, world.dims.size, static
        self._uneven: list[Bucket] = []
        """Those that may get other gradients on another rank, and so wait for the end of the last pass."""
        self._trained: dict[Bucket, str] = {}
        self._frozen: dict[Bucket, str] = {}
        self._inspected: set[tuple[str, ...]] = set()
        self._is_reentrant = False
        self._order: list[Bucket] = []
        self.exchange: Exchange | None = None
        self.is_last_pass = False
        self.takers: dict[str, Callable[[Sequence[nn.Parameter]], None]] = {}
        """By model. On one device, each is given a bucket's masters as soon as they have their gradients."""
        self.before_collective: Callable[[], object] = lambda: None
        self.keeps_memory = world.backend == "cpu" and world.dims.size > 1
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

    def lend_weights(self, updating: Collection[str] = (), skipping: Collection[str] = ()) -> None:
        for bucket in self._frozen:
            bucket.lend(training=False)
        for bucket, model in self._trained.items():
            bucket.awaited = 0
            if model not in skipping:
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
        if take := self.takers.get(self._trained[bucket]):
            masters = bucket.give_gradients_to_masters()
            bucket.total, bucket.used = None, ()
            take(masters)
            return
        # The exchange blocks, so inside the pass each bucket would wait for the slowest rank.
        if self.is_last_pass and not (self._static or self.exchange or bucket in self._uneven):
            self._start_all_reduce(bucket)

    def _start_all_reduce(self, bucket: Bucket) -> None:
        assert bucket.total is not None
        self.before_collective()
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

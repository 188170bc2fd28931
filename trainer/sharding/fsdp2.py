"""The default engine: `fully_shard` for the models that are sharded or offloaded, and plain parameters for the rest."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from trainer.distributed.devices import host_memory_bytes
from trainer.distributed.pinned import pinned_like
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.settings import FsdpConfig
from trainer.sharding import fsdp2_internals
from trainer.sharding.engine import Engine
from trainer.sharding.fsdp2_internals import Fsdp2Unit, Prefetcher
from trainer.sharding.modules import WeightSource, home_of, move_buffers, replace_parameters
from trainer.sharding.on_demand import OnDemand
from trainer.sharding.plan import ModelPlan, shared_parameters
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.quantization import PACKED, QuantizedLinear
from trainer.sharding.replicas import Replicas
from trainer.sharding.shards import gradients_of, local, own_rows
from trainer.sharding.streaming import Streamer, streamed_parameters
from trainer.sharding.transforms import transform

_LARGEST_SHARE = 8  # a merged unit holds at most 1/8 of all the models' parameters


def default_unit_params(*, on_cpu: bool) -> int:
    """Large enough that a unit's arithmetic outweighs its hooks. Any larger would only take memory."""
    return 2_000_000 if on_cpu else 128_000_000


class Fsdp2Engine(Engine):
    shares_bases = True

    def __init__(self, world: World, config: FsdpConfig, *, static_gradients: bool = False) -> None:
        super().__init__(world, config)
        self.replicas = Replicas(world, static=static_gradients)
        self.before_backward: Callable[[torch.Tensor], None] = lambda loss: None

    def unit_limit(self, all_parameters: int) -> int:
        limit = self.config.unit_params
        default = default_unit_params(on_cpu=self.world.backend == "cpu")
        return min(default if limit is None else limit, all_parameters // _LARGEST_SHARE)

    def adapt(self, plan: ModelPlan) -> ModelPlan:
        # A frozen model that would stay gathered takes less memory as plain tensors than with a shard beside them.
        stays_gathered = plan.parameters < self.config.small_params or not plan.reshards_after_forward
        is_constant = not plan.trained and plan.dtypes.storage == plan.dtypes.compute and not plan.base_holder
        is_plain = not plan.offload and (plan.shards == 1 or (is_constant and stays_gathered))
        return dataclasses.replace(plan, shards=1, wrapped=False) if is_plain else plan

    def _shard(self, readers: Mapping[str, WeightSource]) -> None:
        self._shard_on_meta()
        self._check_host_memory()
        self._materialise(readers)

    def _check_host_memory(self) -> None:
        """Pinned memory cannot be swapped out, so the kernel would end the run without a word."""
        sizes = {name: sum(p.nbytes for p in self._streamed(plan)) for name, plan in self.plans.items()}
        needed = self.world.local_size * sum(sizes[name] for name in sizes if not self.plans[name].borrows_base)
        if needed > host_memory_bytes():
            largest = f"models.{max(sizes, key=sizes.__getitem__)}"
            raise InputError(
                f"Offload needs {needed / 1e9:.1f} GB of host memory, and this machine has "
                f"{host_memory_bytes() / 1e9:.1f} GB. Set {largest}.quantize, or raise {largest}.resident_blocks."
            )

    def _shard_on_meta(self) -> None:
        self._units: dict[FSDPModule, ModelPlan] = {}
        self._groups: list[Fsdp2Unit] = []
        self.streamer = Streamer(self.state)
        for name, plan in self.plans.items():
            for parameter_name, parameter in self.root[name].named_parameters():
                parameter.data = parameter.data.to(plan.storage_dtype(parameter, parameter_name))
            transform(self.root, plan, self.state, streamer=self.streamer)
            if plan.wrapped:
                self._wrap(self.root[name], plan)
            else:
                self.state.watch_plain_parameters(name, but=self._streamed(plan))
        if self._units:
            # The root holds no parameters. Sharding it gives all models one set of streams and one end of backward.
            plain = {p for name, plan in self.plans.items() if not plan.wrapped for p in self.root[name].parameters()}
            mesh = self.world.dims.mesh(self.world.dims.device_count)
            policy = MixedPrecisionPolicy(cast_forward_inputs=False)
            fully_shard(self.root, mesh=mesh, mp_policy=policy, ignored_params=plain)
        if any(plan.trained and not plan.wrapped for plan in self.plans.values()):
            self.replicas.exchange = self.world.dims.exchange(1)
        self._on_demand = OnDemand(self.root, self._groups, self.state)
        in_order = [unit for unit, plan in self._units.items() if not plan.skips_modules]
        self._prefetcher = Prefetcher(in_order, self.config.prefetch)

    def _streamed(self, plan: ModelPlan) -> set[nn.Parameter]:
        return {p for block in streamed_parameters(self.root[plan.name], plan).values() for p in block}

    def _wrap(self, model: nn.Module, plan: ModelPlan) -> None:
        exchange = self.world.dims.exchange(plan.shards) if plan.shards > 1 else None
        compute, reduce = TORCH_DTYPES[plan.dtypes.compute], TORCH_DTYPES[plan.dtypes.reduce]
        options: dict[str, Any] = {
            "mesh": self.world.dims.mesh(plan.shards),
            "mp_policy": MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce, cast_forward_inputs=False),
            "reshard_after_forward": plan.reshards_after_forward,
        }
        if plan.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.world.device.type != "cpu")
        names = {
            (module, leaf): f"{path}.{leaf}".lstrip(".")
            for path, module in model.named_modules()
            for leaf, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        for unit in plan.units:
            module: Any = model.get_submodule(unit.path)
            own_class = type(module)
            self._units[fully_shard(module, **options)] = plan
            # FSDP gives the module a subclass. transformers finds hidden states by how that prints, and saves its name.
            for attribute in ("__module__", "__name__", "__qualname__"):
                setattr(type(module), attribute, getattr(own_class, attribute))
            if Fsdp2Unit.has_parameters(module):
                self._groups.append(Fsdp2Unit(module, plan, names))
            if exchange:
                module.set_custom_all_gather(fsdp2_internals.AllGather(exchange))
                module.set_custom_reduce_scatter(fsdp2_internals.ReduceScatter(exchange))
            elif plan.shards == 1 < self.world.dims.device_count:
                # NCCL's average is wrong in a group of one, which torch 2.9 uses.
                module.set_force_sum_reduction_for_comms(True)

    def _materialise(self, readers: Mapping[str, WeightSource]) -> None:
        self._parameters: dict[str, dict[str, nn.Parameter]] = {}
        self.borrowed: dict[str, set[str]] = {}
        """By model, the names of the parameters whose memory is that of its `base_holder`."""
        for name, plan in self.plans.items():
            model = self.root[name]
            lent = shared_parameters(model, self.root[str(plan.base_holder)]) if plan.borrows_base else {}
            self.borrowed[name] = {own for own, parameter in model.named_parameters() if parameter in lent}
            self._allocate(model, plan, lent)
            self._parameters[name] = dict(model.named_parameters())
            if name in readers:
                self._fill(name, readers[name])
            if not plan.wrapped:
                self.replicas.add(model, plan)
                self.streamer.add(model, plan)

    def _allocate(self, model: nn.Module, plan: ModelPlan, lent: Mapping[Any, nn.Parameter]) -> None:
        """The parameters in `lent` become views of another model's, and the others are empty."""
        device = "cpu" if plan.offload else self.world.device

        def allocated(tensor: torch.Tensor) -> torch.Tensor:
            # A module's own `_apply` may pass any tensor, as a torchmetrics metric's does.
            if not (tensor.is_meta or isinstance(tensor, nn.Parameter)):
                return tensor.to(self.world.device)
            return lent[tensor].detach() if tensor in lent else torch.empty_like(tensor, device=device)

        if plan.wrapped:
            padded = {p: shard for unit in self._groups if lent for p, shard in unit.padded_shards().items()}
            shards = {own: padded[other] for own, other in lent.items()}
            for unit in self._groups:
                unit.use_padded_shards(shards)
            model._apply(allocated)
        else:  # `_apply` would untie tied weights
            streamed = self._streamed(plan).difference(lent)
            own = {
                p: nn.Parameter(pinned_like(p, self.world.device), requires_grad=False)
                if p in streamed
                else nn.Parameter(allocated(p).contiguous(), p.requires_grad)
                for p in model.parameters()
            }
            replace_parameters(model, own)
        move_buffers(model, self.world.device)

    @torch.no_grad()
    def _fill(self, model: str, reader: WeightSource) -> None:
        for name, parameter in self.parameters(model).items():
            rows = own_rows(parameter)
            if rows.start == rows.stop or name in self.borrowed[model]:
                continue
            layer, leaf = home_of(self.root[model], name)
            if isinstance(layer, QuantizedLinear) and leaf == PACKED:
                weight = f"{name.removesuffix(PACKED)}weight"
                local(parameter).copy_(layer.read_packed(reader, weight, rows, self.world.device))
            else:
                local(parameter).copy_(reader.read(name, rows))

    def parameters(self, model: str) -> dict[str, nn.Parameter]:
        return self._parameters[model]  # during a pass, the modules hold other tensors

    def run(self, *arguments: Any) -> Any:
        self.replicas.lend_weights()
        self.streamer.start_pass()
        with self._on_demand.forward():
            result = self.root(*arguments)
        self.streamer.end_forward()
        self.abandon()
        return result

    def forward(self, *arguments: Any) -> Any:
        self.replicas.lend_weights(self.root.updating, self.root.skipping)  # until `backward`, which may recompute
        prefetching = self._prefetcher.during(tuple(self.root.updating)) if self.config.prefetch else nullcontext()
        self.streamer.start_pass()
        with prefetching, self._on_demand.forward():
            result = self.root(*arguments)
        self.streamer.end_forward()
        return result

    @contextmanager
    def calling(self, model: str, *, builds_graph: bool) -> Iterator[None]:
        """In place of `forward`, around each call of a model from a loop that does not go through the root."""
        with self.replicas.lending(model, builds_graph=builds_graph), self._on_demand.part_of_forward([model]):
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Around a `torch.autograd.grad` between such calls."""
        self.replicas.lend_weights_again()
        try:
            with self._on_demand.part_of_forward(self.plans):
                yield
        finally:
            self.replicas.take_weights_back()

    def places_in_graph(self, tensor: torch.Tensor) -> list[Any]:
        """What such calls have computed with in place of a master weight. Empty for any other tensor."""
        gathered = [u.gathered(at) for u in self._groups for at, shard in enumerate(u.sharded()) if shard is tensor]
        return gathered or [edge for bucket in self.replicas.buckets for edge in bucket.edges_of(tensor)]

    def end_calls(self, loss: torch.Tensor) -> torch.Tensor:
        """Makes one `forward` of the calls so far, whose result `backward` takes."""
        self.replicas.lend_weights_again()
        if not self._units:
            return loss
        for unit in self._groups:
            if unit.plan.unused_parameters:  # what has been accumulated stays
                unit.had_gradient = list(gradients_of(unit.sharded())[0])
        with self._on_demand.forward():
            loss = self.root(lambda _: loss)
        self._on_demand.hold_for_earlier_passes(loss)
        return loss.clone()  # so that the hook which releases held units runs before FSDP's

    def abandon(self) -> None:
        self._on_demand.end_pass()
        self.streamer.end_pass()
        self.replicas.take_weights_back()

    def begin_micro_step(self, *, last: bool) -> None:
        self.replicas.is_last_pass = last
        for unit, plan in self._units.items():
            if not plan.trained:
                continue
            keeps_weights = not (plan.reshards_after_forward or plan.offload)
            if keeps_weights:  # they are whole through each pass anyway, so one gather serves the step
                unit.set_reshard_after_backward(last, recurse=False)
            if keeps_weights if self.config.reduce_once is None else self.config.reduce_once:
                unit.set_requires_gradient_sync(last, recurse=False)
            elif plan.strategy == "hybrid" and not plan.offload:
                unit.set_requires_all_reduce(last, recurse=False)

    def hand_over_gradients(self, model: str, take: Callable[[Sequence[nn.Parameter]], None]) -> None:
        """For a model on one device. The backward pass calls `take` with the parameters whose gradients are final."""

        def take_one(parameter: Any) -> None:
            # An optimizer may overwrite it, and it may be a view of a gradient that the pass still needs.
            parameter.grad = parameter.grad.clone()
            take([parameter])

        self.replicas.takers[model] = take
        for parameter in self.trained_parameters(model):  # in a bucket, its copy gets the gradient instead
            parameter.register_post_accumulate_grad_hook(take_one)

    def backward(self, loss: torch.Tensor) -> None:
        self.before_backward(loss)
        self.replicas.before_backward(loss, self.root.updating)
        self._on_demand.before_backward(loss)
        self.streamer.before_backward()
        super().backward(loss)
        self.abandon()

    def finish_gradients(self) -> None:
        self._drop_gradients_that_no_rank_gave()
        sharded = [self.trained_parameters(name) for name in self.root.updating if self.plans[name].wrapped]
        present = tuple(gradients_of(parameters)[0] for parameters in sharded)
        self.usage_checksum = hash((self.usage_checksum, self.replicas.finish_gradients(), present)) % 2**50

    def _drop_gradients_that_no_rank_gave(self) -> None:
        """They are zeros that stood in for missing ones. An optimizer leaves a parameter with no gradient alone."""
        if units := [unit for unit in self._groups if unit.plan.unused_parameters]:
            anywhere = self.world.largest([had for unit in units for had in unit.had_gradient])
            for parameter, had in zip((p for unit in units for p in unit.sharded()), anywhere, strict=True):
                parameter.grad = parameter.grad if had else None
            for unit in units:
                unit.had_gradient = [False] * len(unit.had_gradient)

    def end_inference(self) -> None:
        for unit in self._units:
            unit.reshard()

    def zero_gradients(self) -> None:
        super().zero_gradients()
        self.replicas.zero_gradients()

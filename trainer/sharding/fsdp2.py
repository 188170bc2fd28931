"""The default engine: `fully_shard`, on whichever device the ranks use."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.backends.shared_memory import Exchange
from trainer.models.reader import WeightReader
from trainer.models.spec import move_buffers, replace_parameters
from trainer.sharding import cpu_collectives
from trainer.sharding.boundaries import compile_blocks, recompute_blocks
from trainer.sharding.engine import Engine
from trainer.sharding.local_step import ELEMENT_WISE, step_on_local_shards
from trainer.sharding.meshes import Meshes, own_rows
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.prefetch import Prefetcher


class Fsdp2Engine(Engine):
    def _shard(self, readers: Mapping[str, WeightReader]) -> None:
        self._shard_on_meta()
        self._materialise(readers)

    def _shard_on_meta(self) -> None:
        self._meshes = Meshes(self.world)
        for name, plan in self.plans.items():
            self._shard_model(self.root[name], plan)
        # The root holds no parameters. Sharding it gives all models one set of streams and one end of backward.
        plain = {p for name, plan in self.plans.items() if _is_plain(plan) for p in self.root[name].parameters()}
        fully_shard(
            self.root, mesh=self._meshes.with_shards(self.world.size), mp_policy=_policy(None), ignored_params=plain
        )
        self._units = [
            cast(FSDPModule, self.root[name].get_submodule(unit.path))
            for name, plan in self.plans.items()
            if not _is_plain(plan)
            for unit in plan.units
        ]
        self._prefetcher = Prefetcher(self._units, self.config.prefetch)

    def _materialise(self, readers: Mapping[str, WeightReader]) -> None:
        self._parameters: dict[str, dict[str, nn.Parameter]] = {}
        for name in self.plans:
            self._allocate(name)
            self._parameters[name] = dict(self.root[name].named_parameters())
            if name in readers:
                self._fill(name, readers[name])

    def _shard_model(self, model: nn.Module, plan: ModelPlan) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(plan.storage_dtype(parameter))
        compile_blocks(model, plan)
        recompute_blocks(model, plan)
        self._guard_entries(plan.name)
        if _is_plain(plan):
            return
        mesh = self._meshes.with_shards(plan.shards)
        exchange = self._exchange(plan)
        options: dict[str, Any] = {
            # On the shard dimension alone, FSDP leaves the all-reduce to `backward`.
            "mesh": mesh["shard"] if exchange and plan.shards == 1 else mesh,
            "mp_policy": _policy(plan),
            "reshard_after_forward": plan.reshards_after_forward and not self._stays_gathered(plan),
        }
        if plan.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.world.device.type != "cpu")
        for unit in plan.units:
            module = model.get_submodule(unit.path)
            own_class = type(module)
            fully_shard(module, **options)
            # FSDP gives the module a subclass, and transformers finds a model's hidden states by how its class prints.
            type(module).__module__, type(module).__qualname__ = own_class.__module__, own_class.__qualname__
            if exchange and plan.shards > 1:
                cast(Any, module).set_custom_all_gather(cpu_collectives.AllGather(exchange))
                cast(Any, module).set_custom_reduce_scatter(cpu_collectives.ReduceScatter(exchange))
            elif exchange:
                cast(Any, module).set_custom_reduce_scatter(cpu_collectives.NoScatter())
            elif plan.shards == 1 < self.world.size:  # NCCL's average is wrong in a group of one, which torch 2.9 uses
                cast(Any, module).set_force_sum_reduction_for_comms(True)
        if self._stays_gathered(plan):
            cast(FSDPModule, model).set_reshard_after_backward(False)

    def _exchange(self, plan: ModelPlan) -> Exchange | None:
        """Copies are averaged once FSDP has cast their gradients to the master dtype, which must not change them."""
        fits = plan.shards > 1 or plan.dtypes.reduce == plan.dtypes.storage
        return self._meshes.exchange(plan.shards) if fits else None

    def _stays_gathered(self, plan: ModelPlan) -> bool:
        is_small = plan.parameters < self.config.small_params
        return not plan.trained and not plan.offload and (is_small or not plan.reshards_after_forward)

    def _allocate(self, name: str) -> None:
        model = self.root[name]
        # `to_empty` would wipe the buffers, which were built with their real values.
        buffers = dict(model.named_buffers(remove_duplicate=False))
        if _is_plain(self.plans[name]):  # `to_empty` would untie its tied weights
            empty = {p: nn.Parameter(torch.empty_like(p, device=self.world.device), False) for p in model.parameters()}
            replace_parameters(model, empty)
        else:
            model.to_empty(device="cpu" if self.plans[name].offload else self.world.device)
        move_buffers(model, self.world.device, buffers)

    @torch.no_grad()
    def _fill(self, name: str, reader: WeightReader) -> None:
        for parameter_name, parameter in self.parameters(name).items():
            is_sharded = isinstance(parameter, DTensor)
            rows = (
                own_rows(len(parameter), cast(DTensor, parameter).device_mesh)
                if is_sharded
                else slice(0, len(parameter))
            )
            if rows.start < rows.stop:
                self.local(parameter).copy_(reader.read(parameter_name, rows))

    def parameters(self, model: str) -> dict[str, nn.Parameter]:
        return self._parameters[model]  # a step asks several times, and walking a large model takes milliseconds

    def forward(self, *arguments: Any) -> Any:
        with self._prefetcher.during(tuple(self.root.updating)) if self.config.prefetch else nullcontext():
            return self.run(*arguments)

    def begin_micro_step(self, *, last: bool) -> None:
        for name, plan in self.plans.items():
            if not plan.trained:
                continue
            model, keeps_weights = self.root[name], not (plan.reshards_after_forward or plan.offload)
            if keeps_weights:  # they are whole through each pass anyway, so one gather serves the step
                model.set_reshard_after_backward(last)
            if keeps_weights if self.config.reduce_once is None else self.config.reduce_once:
                model.set_requires_gradient_sync(last)
            elif plan.strategy == "hybrid" and not plan.offload:
                model.set_requires_all_reduce(last)

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        # CPU collectives block, so inside the pass each would wait for the slowest rank. What is averaged already
        # stays as it is.
        for name in self.root.updating:
            if self.plans[name].shards == 1 and (exchange := self._exchange(self.plans[name])):
                cpu_collectives.average_gradients(self.local_gradients(name), exchange)

    def end_inference(self) -> None:
        for unit in self._units:
            unit.reshard()

    def zero_gradients(self) -> None:
        for name in self.root.trained:
            for parameter in self._parameters[name].values():
                parameter.grad = None

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) in ELEMENT_WISE:
            step_on_local_shards(optimizer)
        else:
            optimizer.step()


def _is_plain(plan: ModelPlan) -> bool:
    """A frozen model that every rank holds whole has nothing to gather or reduce, and FSDP would hold it twice."""
    return plan.shards == 1 and not plan.trained and not plan.offload and plan.dtypes.storage == plan.dtypes.compute


def _policy(plan: ModelPlan | None) -> MixedPrecisionPolicy:
    if plan is None:
        return MixedPrecisionPolicy(cast_forward_inputs=False)
    compute, reduce = TORCH_DTYPES[plan.dtypes.compute], TORCH_DTYPES[plan.dtypes.reduce]
    return MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce, cast_forward_inputs=False)

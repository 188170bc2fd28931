"""The default engine: `fully_shard`, on whichever device the ranks use."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.models.reader import WeightReader
from trainer.sharding.boundaries import compile_blocks, recompute_blocks
from trainer.sharding.engine import Engine
from trainer.sharding.meshes import Meshes, own_rows
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES


class Fsdp2Engine(Engine):
    def _shard(self, readers: Mapping[str, WeightReader]) -> None:
        self._meshes = Meshes(self.world)
        for name, plan in self.plans.items():
            self._shard_model(self.root[name], plan)
        # The root holds no parameters. Sharding it gives all models one set of streams and one end of backward.
        fully_shard(self.root, mesh=self._meshes.with_shards(self.world.size), mp_policy=_policy(None))
        for name in self.plans:
            self._allocate(name)
            if name in readers:
                self._fill(name, readers[name])

    def _shard_model(self, model: nn.Module, plan: ModelPlan) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(plan.storage_dtype(parameter))
        compile_blocks(model, plan)
        recompute_blocks(model, plan)
        self._guard_entries(plan.name)
        options: dict[str, Any] = {
            "mesh": self._meshes.with_shards(plan.shards),
            "mp_policy": _policy(plan),
            "reshard_after_forward": plan.reshards_after_forward,
        }
        if plan.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.world.device.type != "cpu")
        for unit in plan.units:
            module = model.get_submodule(unit.path)
            own_class = type(module)
            fully_shard(module, **options)
            # FSDP gives the module a subclass, and transformers finds a model's hidden states by how its class prints.
            type(module).__module__, type(module).__qualname__ = own_class.__module__, own_class.__qualname__
        if not (plan.trained or plan.reshards_after_forward or plan.offload):
            cast(FSDPModule, model).set_reshard_after_backward(False)

    def _allocate(self, name: str) -> None:
        model = self.root[name]
        # `to_empty` would wipe the buffers, which were built with their real values.
        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device="cpu" if self.plans[name].offload else self.world.device)
        for buffer_name, value in buffers.items():
            path, _, leaf = buffer_name.rpartition(".")
            setattr(model.get_submodule(path), leaf, value.to(self.world.device))

    @torch.no_grad()
    def _fill(self, name: str, reader: WeightReader) -> None:
        for parameter_name, parameter in self.parameters(name).items():
            sharded = cast(DTensor, parameter)
            rows = own_rows(sharded.shape[0], sharded.device_mesh)
            if rows.start < rows.stop:
                sharded.to_local().copy_(reader.read(parameter_name, rows))

    def _units(self) -> Iterator[FSDPModule]:
        return (module for module in self.root.modules() if isinstance(module, FSDPModule))

    def begin_micro_step(self, *, last: bool) -> None:
        for name, plan in self.plans.items():
            # A replicated model holds whole gradients anyway, so it needs to reduce them only once a step.
            if plan.trained and plan.strategy == "replicate":
                self.root[name].set_requires_gradient_sync(last)
            elif plan.trained and plan.strategy == "hybrid" and not plan.offload:
                self.root[name].set_requires_all_reduce(last)

    def end_inference(self) -> None:
        for unit in self._units():
            unit.reshard()


def _policy(plan: ModelPlan | None) -> MixedPrecisionPolicy:
    if plan is None:
        return MixedPrecisionPolicy(cast_forward_inputs=False)
    compute, reduce = TORCH_DTYPES[plan.dtypes.compute], TORCH_DTYPES[plan.dtypes.reduce]
    return MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce, cast_forward_inputs=False)

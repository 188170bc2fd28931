"""The default engine: `fully_shard`, on whichever device the ranks use."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from trainer.models.reader import WeightReader
from trainer.sharding.boundaries import cast_inputs, recompute_blocks, route_methods
from trainer.sharding.engine import Engine
from trainer.sharding.meshes import Meshes, own_rows, shard_count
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
            parameter.data = parameter.data.to(TORCH_DTYPES[plan.dtypes.storage])
        recompute_blocks(model, plan, functools.partial(checkpoint, use_reentrant=False))
        cast_inputs(model, plan)
        route_methods(model, plan, entry=lambda: model)
        options: dict[str, Any] = {
            "mesh": self._meshes.with_shards(shard_count(plan, self.world.size)),
            "mp_policy": _policy(plan),
            "reshard_after_forward": plan.reshards_after_forward,
        }
        for unit in plan.units:
            fully_shard(model.get_submodule(unit.path), **options)
        if not plan.trained and not plan.reshards_after_forward:
            cast(FSDPModule, model).set_reshard_after_backward(False)

    def _allocate(self, name: str) -> None:
        model = self.root[name]
        # `to_empty` would wipe the buffers, which were built with their real values.
        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device=self.world.device)
        for buffer_name, value in buffers.items():
            model.get_buffer(buffer_name).copy_(value)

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

    def end_inference(self) -> None:
        for unit in self._units():
            unit.reshard()

    @torch.no_grad()
    def local_gradients(self, model: str) -> list[torch.Tensor]:
        return [cast(DTensor, p.grad).to_local() for p in self.root[model].parameters() if p.grad is not None]

    def copies(self, model: str) -> int:
        return self.world.size // shard_count(self.plans[model], self.world.size)


def _policy(plan: ModelPlan | None) -> MixedPrecisionPolicy:
    if plan is None:
        return MixedPrecisionPolicy(cast_forward_inputs=False)
    compute, reduce = TORCH_DTYPES[plan.dtypes.compute], TORCH_DTYPES[plan.dtypes.reduce]
    return MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce, cast_forward_inputs=False)

"""The same plans through XLA's SPMD partitioner. One process sees global tensors, and the compiler splits the work."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as xla_metrics
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.distributed.checkpoint import LoadPlanner, SavePlan, SavePlanner
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner
from torch_xla.experimental.distributed_checkpoint._helpers import _sharded_cpu_state_dict
from torch_xla.utils.checkpoint import checkpoint

from trainer.distributed.world import Runtime, World
from trainer.settings import FsdpConfig
from trainer.sharding.engine import Engine, SavedTensors
from trainer.sharding.entry import Caller, tensors_in
from trainer.sharding.modules import WeightSource, move_buffers, replace_parameters
from trainer.sharding.plan import ModelPlan
from trainer.sharding.transforms import transform
from trainer.torch_internals import tree_flatten, tree_unflatten

Placement = tuple[Any, tuple[Any, ...]]
"""A mesh, and for each dimension of a tensor the axis of the mesh that splits it."""


class _XlaRuntime(Runtime):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._batch_mesh = self.mesh(world.dims.device_count)

    def mesh(self, shards: int) -> Any:
        devices = np.arange(self.world.dims.device_count)
        if shards == len(devices):
            return xs.Mesh(devices, (shards,), ("shard",))
        return xs.Mesh(devices, (len(devices) // shards, shards), ("replicate", "shard"))

    def by_rows(self, tensor: torch.Tensor) -> Placement:
        return self._batch_mesh, ("shard", *[None] * (tensor.ndim - 1))

    def replicated(self, rows: torch.Tensor) -> torch.Tensor:
        """The partitioner aborts on some operators if the devices do not divide the rows."""
        whole = (rows + 0).to(rows.dtype)
        xs.mark_sharding(whole, self._batch_mesh, (None,) * rows.ndim)
        return whole

    def to_device(self, rows: torch.Tensor) -> torch.Tensor:
        """This host's rows go to this host's devices, as its part of one global tensor."""
        sharding = xs.ShardingSpec(*self.by_rows(rows), minibatch=True)
        return xm.send_cpu_data_to_device([rows.contiguous()], self.world.device, input_sharding=sharding)[0]

    def to_host(self, batch: torch.Tensor) -> torch.Tensor:
        by_rows = xs.mark_sharding(batch.detach() + 0, *self.by_rows(batch))  # a clone would keep its sharding
        self.flush()
        xm.wait_device_ops()
        if self.world.dims.device_count == 1:
            return by_rows.global_tensor.cpu()
        return torch.cat([shard.unpadded_data for shard in by_rows.local_shards])

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return self.start_read(scalars).tolist()

    def start_read(self, scalars: Sequence[torch.Tensor]) -> torch.Tensor:
        """torch-xla has no copy that does not wait."""
        stacked = torch.stack(list(scalars))
        self.flush()
        return stacked.cpu()

    def seed(self, seed: int) -> None:
        """Every host runs the same program, so all need the same seed."""
        torch_xla.manual_seed(seed)

    def flush(self) -> None:
        with self.world.watchdog.patient():  # a new graph may compile for many minutes
            torch_xla.sync()

    def metrics(self) -> dict[str, float]:
        return {"compilations": (xla_metrics.metric_data("CompileTime") or [0])[0]}


@functools.cache
def _allow_long_slices() -> torch.library.Library:
    """torch-xla refuses `x[-2:]` where `x` has one row, as in Wan's VAE. This lasts as long as the result does."""
    stock = torch.library.get_kernel("aten::slice_copy.Tensor", "XLA")

    def slice_copy(
        keys: Any, tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Any:
        start, end, _ = slice(start, end).indices(tensor.shape[dim])
        return stock.call_boxed(keys, tensor, dim, start, end, step)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # of replacing a kernel
        library.impl("slice_copy.Tensor", slice_copy, "XLA", with_keyset=True, allow_override=True)
    return library


class XlaEngine(Engine):
    def __init__(self, world: World, config: FsdpConfig) -> None:
        super().__init__(world, config)
        _allow_long_slices()
        self.placements: dict[nn.Parameter, Placement] = {}
        self.runtime: _XlaRuntime = _XlaRuntime(world)

    def _saved_tensors(self) -> SavedTensors:
        return _SavedShards(self)

    def _shard(self, readers: Mapping[str, WeightSource]) -> None:
        self.state.gatherer.replicate = self.runtime.replicated
        for name, plan in self.plans.items():
            model = self.root[name]
            self._move(model, plan, readers.get(name))
            for unit in plan.units:
                self._constrain(model.get_submodule(unit.path), barrier=plan.reshards_after_forward and bool(unit.path))
            transform(self.root, plan, self.state, _checkpoint)
            self.state.watch_plain_parameters(name)
        self.runtime.flush()

    def _move(self, model: nn.Module, plan: ModelPlan, reader: WeightSource | None) -> None:
        """One tensor at a time, and by hand, since `model.to` would untie tied weights."""
        mesh, moved = self.runtime.mesh(plan.shards), {}
        for name, parameter in model.named_parameters():
            value = reader.read(name).reshape(parameter.shape) if reader else torch.zeros(parameter.shape)
            value = value.to(plan.storage_dtype(parameter, name))
            on_device = nn.Parameter(value.to(self.world.device), parameter.requires_grad)
            # Shards of equal size need no padding. A tensor with no such dimension is small, and is replicated.
            dividing = [dim for dim, size in enumerate(value.shape) if size % plan.shards == 0]
            even = dividing[0] if dividing and plan.shards > 1 else None
            self.placements[on_device] = mesh, tuple("shard" if dim == even else None for dim in range(value.ndim))
            xs.mark_sharding(on_device, *self.placements[on_device])
            moved[parameter] = on_device
        replace_parameters(model, moved)
        move_buffers(model, self.world.device)

    def _constrain(self, unit: nn.Module, *, barrier: bool) -> None:
        """Keeps a unit's output split by sample, so that the compiler gathers weights and not activations."""

        def split_output(module: nn.Module, inputs: Any, output: Any) -> None:
            for tensor in tensors_in(output)[:1]:
                if tensor.ndim > 1 and len(tensor) % self.world.dims.device_count == 0:
                    xs.mark_sharding(tensor, *self.runtime.by_rows(tensor))

        # Without it the compiler may run every unit's backward pass before it reduces any gradient.
        def hold_gradients(gradient: torch.Tensor) -> None:
            xm.optimization_barrier_([gradient, *(p.grad for p in unit.parameters() if p.grad is not None)])

        def watch_input(module: nn.Module, args: Any, kwargs: Any) -> None:
            for tensor in [tensor for tensor in tensors_in([*args, *kwargs.values()]) if tensor.requires_grad][:1]:
                tensor.register_hook(hold_gradients)

        unit.register_forward_hook(split_output)
        if barrier:
            unit.register_forward_pre_hook(watch_input, with_kwargs=True)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()
        for parameter, placement in self.placements.items():
            if parameter.grad is not None:
                xs.mark_sharding(parameter.grad, *placement)

    def end_inference(self) -> None:
        self.runtime.flush()


class _SavedShards(SavedTensors):
    _engine: XlaEngine

    def weights(self, model: str) -> dict[str, torch.Tensor]:
        self._engine.runtime.flush()
        xm.wait_device_ops()  # shards cannot be read while a step still runs
        return {name: p for name, p in self._engine.parameters(model).items() if self.is_saved(model, name)}

    def empty_like(self, weight: Any, dtype: torch.dtype) -> torch.Tensor:
        empty = torch.zeros(weight.shape, dtype=dtype).to(self._engine.world.device)
        xs.mark_sharding(empty, *self._engine.placements[weight])
        return empty

    def snapshot(self, tensors: dict[str, torch.Tensor], *, pinned: bool = False) -> dict[str, Any]:
        on_host = {key: tensor.clone() for key, tensor in tensors.items() if tensor.device.type == "cpu"}
        return on_host | _sharded_cpu_state_dict({key: tensors[key] for key in tensors if key not in on_host})

    def save_planner(self) -> SavePlanner:
        return _SavePlanner()

    def load_planner(self) -> LoadPlanner:
        return SPMDLoadPlanner()


class _SavePlanner(SPMDSavePlanner):
    def create_local_plan(self) -> SavePlan:
        """When one host holds several copies of a shard, torch-xla drops them all as duplicates."""
        plan = super().create_local_plan()
        return dataclasses.replace(plan, items=list({item.index: item for item in plan.items}.values()))


def _checkpoint(block: nn.Module, forward: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch-xla's checkpoint takes and returns only flat tensors, and gives no gradients unless an input needs one."""
    leaves, layout = tree_flatten((args, kwargs))
    trains = any(parameter.requires_grad for parameter in block.parameters())
    if not trains and not any(tensor.requires_grad for tensor in tensors_in(leaves)):
        return forward(*args, **kwargs)
    outputs: list[Any] = []

    def run(anchor: torch.Tensor, *flat: Any) -> tuple[torch.Tensor, ...]:
        own_args, own_kwargs = tree_unflatten(list(flat), layout)
        results, result_layout = tree_flatten(forward(*own_args, **own_kwargs))
        outputs[:] = [[_TENSOR if isinstance(r, torch.Tensor) else r for r in results], result_layout]
        return tuple(result for result in results if isinstance(result, torch.Tensor))

    anchor = torch.zeros((), device=tensors_in(leaves)[0].device, requires_grad=True)
    tensors = iter(checkpoint(run, anchor, *leaves))
    return tree_unflatten([next(tensors) if result is _TENSOR else result for result in outputs[0]], outputs[1])


_TENSOR = object()

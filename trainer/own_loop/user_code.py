"""Lets the loop's own lines compute with sharded weights and half-precision outputs as they did with plain ones."""

import functools
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_map_only

from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.own_loop.passes import Passes
from trainer.own_loop.ranks import agree
from trainer.sharding.autocast import MixedOperands, operands
from trainer.sharding.fsdp2 import Fsdp2Engine

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_READ_VALUES = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class UserCode(MixedOperands):
    """It stays on for the thread that has sharded, and is off inside the models and the core."""

    def __init__(self, world: World) -> None:
        super().__init__(world.device.type)
        self._world = world
        self.loops: WeakSet[Passes] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad or func in _BACKWARD:
            return self._differentiate(func, args, kwargs)
        tensors = operands(args, kwargs)
        if not any(isinstance(tensor, DTensor) for tensor in tensors):
            return super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "__reduce_ex__":
            raise RunError("This tensor is one rank's shard. Save it with sharded.save, or from sharded.state_dict.")
        if name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], DTensor):
            # That would leave the shard as it is.
            func, args = Tensor.copy_, (args[0].detach(), args[1].detach())
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and isinstance(tensors[0], DTensor):
            with implicit_replication():
                return func(*args, **kwargs)
        meets_plain = any(not isinstance(each, DTensor) and (each.ndim or each.requires_grad) for each in tensors)
        if not (meets_plain or is_in_place or name in _READ_VALUES):
            try:
                return func(*args, **kwargs)
            except (RuntimeError, NotImplementedError):
                pass  # DTensor has no rule for this operator
        args, kwargs = tree_map_only(DTensor, functools.partial(whole, self._world), (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)

    def _differentiate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for passes in self.loops:
            if passes.in_graph and func in _BACKWARD:
                raise RunError("Call sharded.backward(loss) in place of loss.backward().")
            if passes.in_graph:
                return passes.gradients(*args, **kwargs)
        return func(*args, **kwargs)


def whole(world: World, tensor: DTensor) -> Tensor:
    """Its gradient is averaged over the ranks, as those from inside the models are."""
    agree(world, "computes with a sharded tensor")
    gathered = cast(DTensor, tensor.to(world.device)).full_tensor()
    if gathered.requires_grad:
        gathered.register_hook(lambda gradient: world.dims.total(gradient.clone()) / world.dims.data_size)
    return gathered


def watch_user_code(engine: Fsdp2Engine, passes: Passes) -> None:
    """One plain device in fp32 needs none of it."""
    plans = engine.plans.values()
    if engine.world.size > 1 or any(plan.wrapped or plan.autocast for plan in plans):
        _mode_of(engine.world).loops.add(passes)
    for model in engine.root.trained:
        for master in engine.trained_parameters(model):
            if isinstance(master, DTensor):  # a gradient from the loop's own operators may have another placement
                master.register_hook(functools.partial(DTensor.redistribute, placements=master.placements))


@functools.cache
def _mode_of(world: World) -> UserCode:
    return UserCode(world).__enter__()

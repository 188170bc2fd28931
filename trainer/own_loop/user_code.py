"""Lets the loop's own lines compute with sharded weights and half-precision outputs as they did with plain ones."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.own_loop.passes import Passes
from trainer.own_loop.ranks import agree
from trainer.own_loop.updates import USE_BACKWARD
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.precision import MixedOperands, operands, outside_the_loss
from trainer.sharding.shards import local, sharded_like
from trainer.torch_internals import tree_map_only

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_GRADIENT_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# DTensor would give one rank's part, a copy where a view is expected, or the same draws for every shard.
_NEED_WHOLE_TENSORS = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__format__"),
    *("__getitem__", "__setitem__", "select", "narrow", "chunk", "split", "unbind", "diagonal"),
    *("normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "rand_like", "randn_like"),
    *("view", "view_as", "reshape", "flatten", "squeeze"),
}


class UserCode(MixedOperands):
    """It stays on for the thread that has sharded, and is off inside the models and the core."""

    def __init__(self, world: World) -> None:
        super().__init__(world.device.type)
        self._world = world
        self.is_on = False
        self.loops: WeakSet[Passes] = WeakSet()
        self._sources: WeakKeyDictionary[torch.UntypedStorage, DTensor] = WeakKeyDictionary()
        """Of the gathered tensors."""
        self._with_gradients: dict[Tensor, DTensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.autograd.grad or func in _BACKWARD:
            return self._differentiate(func, args, kwargs)
        if name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], DTensor):
            # That would leave the shard as it is.
            func, name, args = Tensor.copy_, "copy_", (args[0].detach(), args[1].detach())
        if name == "__set__" and func.__self__ is Tensor.grad and isinstance(args[0], DTensor) and args[1] is not None:
            gradient = _own_part(gather_whole(args[1], self._world.device), args[0])
            return func(args[0], sharded_like(args[0], gradient))
        if name in _GRADIENT_HOOKS and any(args[0] in passes.masters for passes in self.loops):
            raise RunError("A hook on a parameter would never be called. Change its .grad after sharded.backward.")
        tensors = operands(args, kwargs)
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            if name == "__reduce_ex__":
                raise RunError("This is one rank's shard. Save it with sharded.save, or from sharded.state_dict.")
            if name not in _NEED_WHOLE_TENSORS and _suit_the_shards(tensors, is_in_place=is_in_place):
                with suppress(RuntimeError, NotImplementedError):  # DTensor may lack a rule
                    return func(*args, **kwargs)
            args, kwargs = tree_map_only(DTensor, self.whole, (args, kwargs))
        targets = (
            operands((args or tuple(kwargs.values()))[:1] if is_in_place else [kwargs.get("out")], {})
            if self._sources
            else []
        )
        with ExitStack() as writes:
            for target in targets:
                if target.layout == torch.strided and target.untyped_storage() in self._sources:
                    writes.enter_context(self._writing_back(target))
            return super().__torch_function__(func, types, args, kwargs)

    def _differentiate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for passes in self.loops:
            if passes.in_graph and func in _BACKWARD:
                raise RunError(USE_BACKWARD)
            if passes.in_graph:
                return passes.gradients(*args, **kwargs)
        return func(*args, **kwargs)

    def whole(self, tensor: DTensor) -> Tensor:
        """A write to it reaches the shards, and so does its gradient."""
        agree(self._world, "computes with a sharded tensor")
        gathered = gather_whole(tensor, self._world.device).clone(memory_format=torch.contiguous_format)
        self._sources[gathered.untyped_storage()] = tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            gathered.requires_grad_()
            gathered.register_post_accumulate_grad_hook(lambda leaf: self._with_gradients.update({leaf: tensor}))
        return gathered

    @contextmanager
    def _writing_back(self, view: Tensor) -> Iterator[None]:
        """Only the elements that change, since the view may be older than the last step."""
        source = self._sources[view.untyped_storage()]
        gathered = view.new_empty(0).set_(view.untyped_storage()).view(source.shape)
        before = gathered.clone()
        yield
        shard = local(source).detach()
        shard.copy_(torch.where(_own_part(gathered != before, source), _own_part(gathered, source), shard))

    def pass_gradients_on(self) -> None:
        """After the backward pass: inside it, FSDP adds to the same gradients on a stream of its own."""
        dims, sources, gradients = self._world.dims, [], []
        while self._with_gradients:
            leaf, source = self._with_gradients.popitem()
            mean, leaf.grad = dims.total(cast(Tensor, leaf.grad)) / dims.data_size, None
            sources.append(source.to(leaf.device))
            gradients.append(DTensor.from_local(mean, source.device_mesh))
        if sources:
            torch.autograd.backward(sources, gradients, retain_graph=True)


def _suit_the_shards(tensors: list[Tensor], *, is_in_place: bool) -> bool:
    if is_in_place and not isinstance(tensors[0], DTensor):
        return False
    return all(isinstance(each, DTensor) or not (each.ndim or each.requires_grad) for each in tensors)


def _own_part(whole: Tensor, like: DTensor) -> Tensor:
    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)).to(
        local(like).device, copy=True
    )


def gather_whole(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain tensor stays where it is."""
    return cast(DTensor, tensor.detach().to(device)).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def watch_user_code(engine: Fsdp2Engine, passes: Passes) -> UserCode:
    """One plain device in fp32 needs none of it."""
    mode = _mode_of(engine.world)
    if engine.world.size > 1 or any(plan.wrapped or plan.autocast for plan in engine.plans.values()):
        mode.loops.add(passes)
        if not mode.is_on:
            mode.__enter__().is_on = True
    with outside_the_loss():
        for master in passes.masters:
            if isinstance(master, DTensor):  # a gradient from the loop's own operators may have another placement
                master.register_hook(functools.partial(DTensor.redistribute, placements=master.placements))
    return mode


_mode_of = functools.cache(UserCode)

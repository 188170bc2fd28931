"""The few changes that we make to how FSDP2 behaves. Its private API is used only here."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter, getitem, is_, setitem
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from trainer.distributed.shared_memory import Exchange
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.replicas import for_each

_SUSPENDED_WHILE_HELD = ("_to_sharded", "_record_post_forward", "post_backward")
# torch 2.16 sums micro-steps in the gathered weight's own `grad`, and evens the dtypes itself.
_ACCUMULATES_IN_GRAD = isinstance(getattr(FSDPParam, "unsharded_accumulated_grad", None), property)


def _state_of(module: nn.Module) -> Any:
    return fully_shard.state(module)  # type: ignore[attr-defined]


def _do_nothing(*arguments: Any) -> None:
    pass


class Fsdp2Unit:
    """`names` are those of the model's parameters, by their module and attribute."""

    def __init__(self, module: nn.Module, plan: ModelPlan, names: dict[tuple[nn.Module, str], str]) -> None:
        self.plan, self._state = plan, _state_of(module)
        self._group = group = self._state._fsdp_param_group
        self._parameters = group.fsdp_params
        infos = [parameter._module_info for parameter in self._parameters]
        homes = [[(i.module, i.param_name), *zip(i.shared_modules, i.shared_param_names, strict=True)] for i in infos]
        places = [(owner._parameters, name, at) for at, own in enumerate(homes) for owner, name in own]
        self.tables, self.names, self._indices = zip(*places, strict=True)
        self._as_stored = [names[own[0]] in plan.uncast for own in homes]
        self._suspended: dict[str, Any] = {}
        self.had_gradient = [False] * len(homes)
        """Kept only for a model with `unused_parameters`."""
        for parameter, as_stored in zip(self._parameters, self._as_stored, strict=True):
            if as_stored:
                _gather_as_stored(parameter)
        for owner in {owner for own in homes for owner, _ in own if isinstance(owner, nn.RNNBase)}:
            # cuDNN would move the weights into a buffer of its own, which no later all-gather fills.
            owner.flatten_parameters = _do_nothing  # type: ignore[method-assign]
        if plan.trained:
            self._wrap("post_backward", self._if_ever_gathered)
        if plan.trained and (plan.unused_parameters or any(self._as_stored)):
            self._wrap("post_backward", self._with_even_gradients)

    @staticmethod
    def has_parameters(module: nn.Module) -> bool:
        return _state_of(module)._fsdp_param_group is not None

    def _wrap(self, method: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` takes the method as it was, and then its arguments."""
        original = getattr(self._group, method)
        setattr(self._group, method, lambda *arguments: wrapper(original, *arguments))

    def watch(
        self, before_call: Callable[..., Any], after_call: Callable[..., Any], on_freed: Callable[[], None]
    ) -> None:
        """The first two are given FSDP's own step to run, and its arguments, of which the last is the output."""

        def free(original: Callable[[], None]) -> None:
            original()
            on_freed()

        def before_backward(original: Callable[..., None], *arguments: Any) -> None:
            original(*arguments)
            self.show_own_tensors()

        self._wrap("pre_backward", before_backward)
        self._wrap("pre_forward", before_call)
        self._wrap("post_forward", after_call)
        self._wrap("_to_sharded", free)

    @property
    def is_sharded(self) -> bool:
        return self._group.is_sharded

    @property
    def is_held(self) -> bool:
        return bool(self._suspended)

    def sharded(self) -> list[nn.Parameter]:
        return [parameter.sharded_param for parameter in self._parameters]

    def padded_shards(self) -> dict[nn.Parameter, torch.Tensor]:
        return {parameter.sharded_param: parameter._sharded_param_data for parameter in self._parameters}

    def use_padded_shards(self, shards: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """FSDP would otherwise copy each shard that it is given and that is short of rows, to pad it."""
        for parameter in self._parameters:
            parameter._sharded_param_data = shards.get(parameter.sharded_param, parameter._sharded_param_data)

    def gathered(self, index: int) -> nn.Parameter:
        return self._parameters[index].unsharded_param

    def compute_dtypes(self) -> list[torch.dtype]:
        compute = TORCH_DTYPES[self.plan.dtypes.compute]
        return [p.dtype if as_stored else compute for p, as_stored in zip(self.sharded(), self._as_stored, strict=True)]

    def install(self, tensors: Sequence[torch.Tensor]) -> None:
        """Puts one tensor for each parameter into the modules, in place of FSDP's."""
        for_each(setitem, self.tables, self.names, map(tensors.__getitem__, self._indices))

    def show_own_tensors(self) -> None:
        """Undoes `install`, unless FSDP has."""
        own = attrgetter("sharded_param" if self._group.is_sharded else "_unsharded_param")
        if self.tables[0][self.names[0]] is not own(self._parameters[0]):
            self.install(list(map(own, self._parameters)))

    def substitutes(self, stand_ins: Sequence[torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
        """The tensors in the modules that are neither FSDP's nor these, with their places."""
        found: list[Any] = list(map(getitem, self.tables, self.names))
        if all(map(is_, found, map(stand_ins.__getitem__, self._indices))):
            return []
        known = {*map(id, stand_ins), *map(id, self.sharded())}
        known |= {id(getattr(parameter, "_unsharded_param", None)) for parameter in self._parameters}
        return [(at, tensor) for at, tensor in enumerate(found) if id(tensor) not in known]

    def put_back(self, substitutes: Sequence[tuple[int, torch.Tensor]]) -> None:
        for at, tensor in substitutes:
            self.tables[at][self.names[at]] = tensor

    def hold(self) -> None:
        """All-gathers the weights, which then stay, with their gradients, until `release`."""
        if self.is_held:
            return
        self._group.unshard()
        self._group.wait_for_unshard()
        self.show_own_tensors()
        self._suspended = {method: getattr(self._group, method) for method in _SUSPENDED_WHILE_HELD}
        for method in _SUSPENDED_WHILE_HELD:
            setattr(self._group, method, _do_nothing)

    def release(self) -> None:
        """FSDP then reduces and frees the unit at the end of the backward pass, like any unit that is unfinished."""
        for method, original in self._suspended.items():
            setattr(self._group, method, original)
        self._suspended = {}

    def free(self) -> None:
        self._group._to_sharded()

    def _if_ever_gathered(self, post_backward: Callable[..., None], *arguments: Any) -> None:
        """In half precision and without gradient sync, FSDP fails on a unit that has never been all-gathered."""
        if hasattr(self._parameters[0], "_unsharded_param"):
            post_backward(*arguments)

    def _with_even_gradients(self, post_backward: Callable[..., None], *arguments: Any) -> None:
        """A reduce-scatter takes gradients of one dtype, and of the same parameters on every rank."""
        dtype, fills = TORCH_DTYPES[self.plan.dtypes.reduce], self.plan.unused_parameters and self._group.reduce_grads
        for at, parameter in enumerate(self._parameters):
            if not (parameter.sharded_param.requires_grad and hasattr(parameter, "_unsharded_param")):
                continue
            whole, total = parameter.unsharded_param, parameter.unsharded_accumulated_grad
            if whole.grad is not None and not _ACCUMULATES_IN_GRAD:
                total, whole.grad = whole.grad.to(dtype) if total is None else total.add_(whole.grad), None
            self.had_gradient[at] |= total is not None
            if total is None and fills:
                total = torch.zeros(whole.shape, dtype=dtype, device=whole.device)
            if not _ACCUMULATES_IN_GRAD:
                parameter.unsharded_accumulated_grad = total
            elif total is not None and whole.grad is None:
                whole.grad = total.to(whole.grad_dtype or dtype)
        post_backward(*arguments)


def _gather_as_stored(parameter: Any) -> None:
    """FSDP2's mixed-precision policy is one for a whole unit."""
    apply_policy = parameter.init_dtype_attrs

    def init_dtype_attrs(policy: Any) -> None:
        apply_policy(policy)
        parameter.param_dtype = None

    parameter.init_dtype_attrs = init_dtype_attrs


@contextmanager
def unnoticed_by_fsdp(root: nn.Module) -> Iterator[None]:
    """For a backward pass inside the forward pass, which FSDP would take for the end of the step."""
    context = _state_of(root)._state_ctx
    parts = [part for state in context.all_states for part in (state, state._fsdp_param_group) if part]
    stages = [part._training_state for part in parts]
    context.post_backward_final_callback_queued = True
    try:
        yield
    finally:
        context.post_backward_final_callback_queued = False
        for part, stage in zip(parts, stages, strict=True):
            part._training_state = stage


class _Collective:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1).unbind()
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()].copy_(input_tensor)
        self._exchange.gather(parts)


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        parts = input_tensor.view(group.size(), -1).unbind()
        self._exchange.reduce(parts, output_tensor, average=op == dist.ReduceOp.AVG)


class Prefetcher:
    """Only the task knows the order of the calls, so each kind of pass follows the order of its last run."""

    def __init__(self, units: Sequence[Any], depth: int) -> None:
        self._units, self._depth = units, depth
        self._orders: dict[Hashable, list[Any]] = {}

    @contextmanager
    def during(self, kind: Hashable) -> Iterator[None]:
        """A backward pass must follow: it drops gathers that no unit came for, which would otherwise go stale."""
        expected, called = self._orders.get(kind, []), []

        def aim(unit: Any, inputs: Any) -> None:
            called.append(unit)
            unit.set_modules_to_forward_prefetch(expected[len(called) : len(called) + self._depth])

        hooks = [unit.register_forward_pre_hook(aim, prepend=True) for unit in self._units]  # before FSDP's own
        try:
            yield
        finally:
            for unit, hook in zip(self._units, hooks, strict=True):
                hook.remove()
                unit.set_modules_to_forward_prefetch([])
        self._orders[kind] = called

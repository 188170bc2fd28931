"""What happens as a call enters a model or a block."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES

Caller = Callable[..., Any]


def cast_inputs(model: nn.Module, plan: ModelPlan) -> None:
    """Casts activations to the compute dtype, and nothing else.

    FSDP's own casting takes every float, so that timestep 997 arrives as 996 in bf16. Here scalars, vectors
    (one number a sample), nested containers and the model's exact inputs pass untouched.
    """
    dtype = TORCH_DTYPES[plan.dtypes.compute]

    def cast(value: Any) -> Any:
        is_activation = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1
        return value.to(dtype) if is_activation else value

    def casting(method: Caller) -> Caller:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            exact = plan.traits.exact_inputs
            return method(*map(cast, args), **{k: v if k in exact else cast(v) for k, v in kwargs.items()})

        return call

    wrap_entries(model, plan, casting)
    if plan.dtypes.storage != plan.dtypes.compute:
        # Some models cast to the dtype of a block's weights before calling it, when they are still master weights.
        for path in plan.casting:
            model.get_submodule(path).register_forward_pre_hook(lambda _, args: (*map(cast, args[:1]), *args[1:]))


def skip_autograd(model: nn.Module, plan: ModelPlan, is_idle: Callable[[], bool]) -> None:
    """A trained model that this phase does not update needs a graph only to pass gradients on.

    Switching `requires_grad` instead would not do: FSDP fixes the gradient dtypes at the first forward pass.
    """

    def skipping(method: Caller) -> Caller:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            skips = is_idle() and not any(t.requires_grad for t in tensors_in([*args, *kwargs.values()]))
            with torch.set_grad_enabled(torch.is_grad_enabled() and not skips):
                return method(*args, **kwargs)

        return call

    if plan.trained:
        wrap_entries(model, plan, skipping)


def wrap_entries(model: nn.Module, plan: ModelPlan, wrap: Callable[[Caller], Caller]) -> None:
    for name in ("forward", *plan.traits.methods):
        setattr(model, name, wrap(getattr(model, name)))


class _Result:
    """Carries a method's result past FSDP, which rebuilds the containers that it knows."""

    def __init__(self, value: Any) -> None:
        self.value = value


def route_methods(model: nn.Module, plan: ModelPlan, entry: Callable[[], Caller]) -> None:
    """Sends methods such as `encode` through `forward`, the only call around which FSDP gathers weights.

    `entry` returns the module that FSDP watches. A method's result may hide its tensors in an object that FSDP
    cannot look into, such as a distribution, so they are returned beside it and get their backward hooks.
    """
    originals = {name: getattr(model, name) for name in ("forward", *plan.traits.methods)}
    depth = 0

    @functools.wraps(model.forward)
    def forward(*args: Any, _method: str | Caller = "forward", **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            result = originals[_method](*args, **kwargs) if isinstance(_method, str) else _method(model, *args)
        finally:
            depth -= 1
        return result if _method == "forward" else (_Result(result), tensors_in(result))

    def routed(name: str) -> Caller:
        @functools.wraps(originals[name])
        def call(*args: Any, **kwargs: Any) -> Any:
            if depth:  # called by the model itself, which is gathered already
                return originals[name](*args, **kwargs)
            return entry()(*args, _method=name, **kwargs)[0].value

        return call

    model.forward = forward
    for name in plan.traits.methods:
        setattr(model, name, routed(name))


def tensors_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, nn.Module):
        return []
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", ())
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]

"""What a module holds in place of a parameter that is not gathered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("__len__", "dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size")
NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.numel,
}
_SET_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]


class StandIn(Tensor):
    """It has the gathered parameter's shape and dtype, and no memory. An operator on it gets the real one instead."""

    _is_param = True  # makes it an instance of nn.Parameter
    _shard: nn.Parameter
    _fetch: Callable[[], Tensor]

    @classmethod
    def of(cls, shard: nn.Parameter, dtype: torch.dtype, device: torch.device, gather: Callable[[], Tensor]) -> Tensor:
        # NaN, so that an extension which reads its memory directly cannot go unnoticed.
        filler = torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
        stand_in: Any = Tensor._make_subclass(cls, filler.expand(shard.shape), shard.requires_grad)
        stand_in._shard, stand_in._fetch = shard, gather
        if shard.requires_grad:
            with torch._C.DisableTorchFunctionSubclass():
                stand_in.register_post_accumulate_grad_hook(_pass_gradient_on)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SET_REQUIRES_GRAD:
            args[0]._shard.requires_grad_(*args[1:], **kwargs)
        elif func not in NEED_NO_VALUES:
            args, kwargs = tree_map_only(StandIn, lambda stand_in: stand_in._fetch(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _pass_gradient_on(stand_in: Any) -> None:
    """A custom autograd function is given the stand-in itself, which so gets the gradient."""
    parameter = stand_in._fetch()
    with torch._C.DisableTorchFunctionSubclass():
        gradient, stand_in.grad = stand_in.grad, None
    parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

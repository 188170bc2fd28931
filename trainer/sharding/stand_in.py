"""What a module holds in place of a parameter that is not gathered, with that parameter's class and attributes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.torch_internals import DisableTorchFunctionSubclass, tree_map_only

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("__len__", "dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size")
NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.numel,
}
_SET_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
_BOOKKEEPING = {"_is_hf_initialized"}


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
            with DisableTorchFunctionSubclass():
                stand_in.register_post_accumulate_grad_hook(_pass_gradient_on)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SET_REQUIRES_GRAD:
            args[0]._shard.requires_grad_(*args[1:], **kwargs)
        elif func not in NEED_NO_VALUES:
            args, kwargs = tree_map_only(StandIn, lambda stand_in: stand_in._fetch(), (args, kwargs))
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _pass_gradient_on(stand_in: Any) -> None:
    """A custom autograd function is given the stand-in itself, which so gets the gradient."""
    parameter = stand_in._fetch()
    with DisableTorchFunctionSubclass():
        gradient, stand_in.grad = stand_in.grad, None
    parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


class ParameterExtras:
    def __init__(self, root: nn.Module) -> None:
        self._by_place: dict[tuple[int, str], tuple[type, dict[str, Any]]] = {}
        self._by_name: dict[str, dict[str, Any]] = {}
        for path, module in root.named_modules():
            for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if type(parameter) is not nn.Parameter or vars(parameter).keys() - _BOOKKEEPING:
                    for table in (module._parameters, vars(module)):  # FSDP1 uses the second
                        self._by_place[id(table), leaf] = type(parameter), vars(parameter)
                    self._by_name[f"{path}.{leaf}"] = vars(parameter)

    def give_to_master(self, name: str, master: Tensor) -> None:
        """For an optimizer that reads them."""
        if name in self._by_name:
            vars(master).update(self._by_name[name])

    def give(self, tables: Iterable[dict[str, Any]], names: Iterable[str]) -> None:
        """To the tensors that are in these places now."""
        for table, name in zip(tables, names, strict=True) if self._by_place else ():
            if (id(table), name) not in self._by_place or (tensor := table.get(name)) is None:
                continue
            kind, attributes = self._by_place[id(table), name]
            if isinstance(tensor, StandIn):
                vars(tensor).update(attributes)
                kind = _stand_in_class(kind)
            else:
                tensor.__dict__ = attributes  # shared, so that a change outlives a copy
            if kind is not nn.Parameter:
                tensor.__class__ = kind


@functools.cache
def _stand_in_class(kind: type) -> type:
    return kind if kind is nn.Parameter else type(kind.__name__, (StandIn, kind), {})

"""Sees how a pass uses a module's tensors: stand-ins for parameters that are not gathered, and a watch for writes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, is_, ne
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from trainer.torch_internals import DATA_PROPERTY, DisableTorchFunctionSubclass, preserve_version_counter, tree_map_only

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
Place = tuple[dict[str, Any], str]
"""A module's table of parameters, buffers or attributes, and a name in it."""
unwatched_data = DATA_PROPERTY.__get__
_version_of = attrgetter("_version")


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


class _DataUses:
    """`tensor.data` has a version counter of its own, so a write to it leaves no mark on the tensor."""

    def __init__(self) -> None:
        self.is_recording = False
        self._forgotten = 0
        self._uses: list[tuple[Tensor, Tensor | None]] = []
        """Each tensor with its `.data`, or with None if that was assigned."""

    def get(self, tensor: Tensor) -> Tensor:
        alias = DATA_PROPERTY.__get__(tensor)
        self._record(tensor, alias)
        return alias

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        DATA_PROPERTY.__set__(tensor, values)
        if values is not tensor:
            self._record(tensor, None)

    def _record(self, tensor: Tensor, alias: Tensor | None) -> None:
        if self.is_recording and not (isinstance(tensor, StandIn) or tensor.is_inference()):
            self._uses.append((tensor, alias))

    def count(self) -> int:
        return self._forgotten + len(self._uses)

    def forget(self) -> None:
        self._forgotten, self._uses = self.count(), []

    def versions(self, tensors: Sequence[Tensor], first_use: int) -> list[int]:
        """As if those writes were ordinary ones, which also mark a tensor's base and what it was detached from."""
        uses = self._uses[max(first_use - self._forgotten, 0) :]
        if not (written := tuple(tensor for tensor, alias in uses if alias is None or alias._version)):
            return list(map(_version_of, tensors))
        with preserve_version_counter(written):  # or the backward pass would refuse them
            increment_version(written)
            return list(map(_version_of, tensors))


@functools.cache
def _data_uses() -> _DataUses:
    """`Tensor.data` stays replaced: changing a class for each pass would slow every call of its methods."""
    uses = _DataUses()
    Tensor.data = property(uses.get, uses.assign)  # type: ignore[assignment]
    return uses


@contextmanager
def recording_data_writes() -> Iterator[None]:
    """Inside, a `Watch` also sees writes through `.data`."""
    uses = _data_uses()
    uses.is_recording = True
    try:
        yield
    finally:
        uses.is_recording = False
        uses.forget()


class Watch:
    """Of some places, from now on. The loops are `map`s, which run without the interpreter."""

    def __init__(self, tables: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
        self._tables, self._names, self._first_use = tables, names, _data_uses().count()
        self._values: list[Any] = list(map(dict.get, tables, names))
        self._tensors = list(compress(self._values, map(isinstance, self._values, repeat(Tensor))))
        try:
            self._versions = list(map(_version_of, self._tensors))
        except RuntimeError:  # those that were made under `inference_mode` have no version
            self._tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
            self._versions = list(map(_version_of, self._tensors))

    def changes(self) -> list[tuple[Place, Any]]:
        """The places that have changed, each with the object that it held."""
        versions = _data_uses().versions(self._tensors, self._first_use)
        values = list(map(dict.get, self._tables, self._names))
        if versions == self._versions and all(map(is_, values, self._values)):
            return []
        written = set(map(id, compress(self._tensors, map(ne, versions, self._versions))))
        return [
            ((table, name), old)
            for table, name, old, now in zip(self._tables, self._names, self._values, values, strict=True)
            if id(old) in written or not (now is old or isinstance(now, StandIn))
        ]

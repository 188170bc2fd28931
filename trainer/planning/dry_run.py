"""Runs operators for the shapes of their results, without their arithmetic and without memory.

torch's fake tensors do that too, but take a minute for a step of SDXL. Here a result is an ordinary CPU tensor, so
views, autograd and FSDP run at their usual speed. Its storage lies in one mapping that all such tensors share and that
no kernel writes to. Small results of real inputs, such as masks and position ids, are really computed, so that code
that branches on them goes its usual way.
"""

import mmap
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

_MOST_REAL_ELEMENTS = 1 << 14
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE only from 3.13 on
_WITHOUT_VALUES = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class _Outcome(NamedTuple):
    layouts: Any
    is_small: bool
    is_view: bool


def tensors_among(values: Any) -> list[torch.Tensor]:
    """Operators nest their tensors in lists, two deep at most."""
    if isinstance(values, torch.Tensor):
        return [values]
    return [t for value in values for t in tensors_among(value)] if isinstance(values, list | tuple) else []


class DryRun:
    """Call it from a dispatch mode, in place of the operator."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._mappings: dict[int, torch.UntypedStorage] = {}
        self._largest = self._map(1 << 30)

    def _map(self, nbytes: int) -> torch.UntypedStorage:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self._mappings[storage.data_ptr()] = storage
        return storage

    def has_values(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() not in self._mappings

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        inputs = tensors_among([args, list(kwargs.values())])
        if any(tensor.is_meta for tensor in inputs) and kwargs.get("device") is None:
            return func(*args, **kwargs)
        is_real = all(tensor.is_meta or self.has_values(tensor.untyped_storage()) for tensor in inputs)
        if func.namespace == "c10d":
            return _without_transfer(func, args, kwargs)
        if func._schema.is_mutable and all(result.alias_info for result in func._schema.returns):
            return func(*args, **kwargs) if is_real else _mutated(func, args, kwargs)
        if _depends_on_values(func, inputs):
            return func(*args, **kwargs)  # it reads zeros where there are no values
        key = func, _described(args), _described(list(kwargs.items()))
        if key not in self._outcomes:
            self._outcomes[key] = _on_meta(func, args, kwargs)
        outcome = self._outcomes[key]
        if outcome.is_view or (is_real and outcome.is_small and func not in _WITHOUT_VALUES):
            return func(*args, **kwargs)
        return self._allocate(outcome.layouts)

    def _allocate(self, layouts: Any) -> Any:
        if not isinstance(layouts, _Layout):
            return type(layouts)(map(self._allocate, layouts)) if isinstance(layouts, list | tuple) else layouts
        if layouts.nbytes > self._largest.nbytes():
            self._largest = self._map(2 * layouts.nbytes)
        storage: Any = self._largest[: layouts.nbytes]
        return torch.empty(0, dtype=layouts.dtype).set_(storage, 0, layouts.shape, layouts.strides)


def _depends_on_values(func: Any, inputs: list[torch.Tensor]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _described(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> _Outcome:
    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def layout(tensor: torch.Tensor) -> _Layout:
        return _Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    result = func(*args, **kwargs)
    results, given = tensors_among(result), [tensor.untyped_storage() for tensor in tensors_among(args)]
    return _Outcome(
        tree_map_only(torch.Tensor, layout, result),
        is_small=all(tensor.numel() <= _MOST_REAL_ELEMENTS for tensor in results),
        is_view=any(tensor.untyped_storage() is storage for tensor in results for storage in given),
    )


def _mutated(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an in-place operator returns: the arguments that it would have written to."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    count = len(func._schema.returns)
    return None if not count else written[0] if count == 1 else tuple(written[:count])


def _without_transfer(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake process group copies what it is given, so it is given empty tensors."""
    originals: dict[int, torch.Tensor] = {}

    def emptied(tensor: torch.Tensor) -> torch.Tensor:
        originals[id(empty := tensor.new_empty(0))] = tensor
        return empty

    given = tree_map_only(torch.Tensor, emptied, args)
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), func(*given, **kwargs))

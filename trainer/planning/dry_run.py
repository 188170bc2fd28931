"""Runs operators for the shapes of their results, without their arithmetic and without memory.

torch's fake tensors do that too, but take a minute for a step of SDXL. Here a result is an ordinary CPU tensor, so
views, autograd and FSDP run at their usual speed. Its storage lies in one mapping that all such tensors share and that
no kernel writes to. Small results of real inputs, such as masks and position ids, are really computed, so that code
that branches on them goes its usual way.
"""

import mmap
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.torch_internals import tree_map_only

_MOST_REAL_ELEMENTS = 1 << 14
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE only from 3.13 on
_WITHOUT_VALUES = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default)
Runner = Callable[[Any, Any, dict[str, Any]], Any]


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    view_of: int | None
    """Which of the inputs it shares its storage with."""


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            found += tensors_among(value)
    return found


class DryRun:
    def __init__(self, *, computes_batch: bool = False) -> None:
        """With `computes_batch`, results of any size are computed if their inputs are real, which no weight is."""
        self._computes_batch = computes_batch
        self._computes_integers = False
        self._outcomes: dict[Hashable, tuple[Any, bool]] = {}
        self._mappings: dict[int, torch.UntypedStorage] = {}
        self._largest = self._map(1 << 30)

    def _map(self, nbytes: int) -> torch.UntypedStorage:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self._mappings[storage.data_ptr()] = storage
        return storage

    @contextmanager
    def computing_integers(self) -> Iterator[None]:
        """Of any size, for code that reads the lengths of a large batch from its token ids."""
        self._computes_integers = True
        try:
            yield
        finally:
            self._computes_integers = False

    def has_values(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() not in self._mappings

    def _are_real(self, tensors: list[Tensor]) -> bool:
        return all(self.has_values(tensor.untyped_storage()) for tensor in tensors)

    def runner(self, func: Any) -> Runner:
        """What a dispatch mode calls in place of an operator that is not a view."""
        if func.namespace == "c10d":
            return _without_transfer
        if func is torch.ops.aten.index.Tensor:
            return self._index
        # Those whose result depends on values read zeros where there are none.
        as_they_are = torch.Tag.inplace_view, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        if func.namespace == "profiler" or any(tag in func.tags for tag in as_they_are):
            return _call
        is_in_place = func._schema.is_mutable and all(result.alias_info for result in func._schema.returns)
        return self._in_place if is_in_place else self._allocating

    def _index(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_among(args[1]))
        return (_call if by_mask else self._allocating)(func, args, kwargs)

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._are_real(tensors_among((*args, *kwargs.values()))):
            return func(*args, **kwargs)
        # It returns what it writes to: its `out` arguments, or else its first.
        schema = func._schema
        written = [kwargs[a.name] for a in schema.arguments if a.is_out] if kwargs else []
        results = (written or args)[: len(schema.returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _allocating(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_among((*args, *kwargs.values()))
        if inputs and inputs[0].is_meta and kwargs.get("device") is None:
            return func(*args, **kwargs)
        key = func, _described(args), _described(kwargs.items())
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = _on_meta(func, args, kwargs)
        layouts, is_small = outcome
        of_integers = self._computes_integers and not any(tensor.is_floating_point() for tensor in inputs)
        is_wanted = is_small or (bool(inputs) and (self._computes_batch or of_integers))
        return func(*args, **kwargs) if is_wanted and self._are_real(inputs) else self._make(layouts, inputs)

    def _make(self, layout: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(layout, _Layout):
            return type(layout)(self._make(one, inputs) for one in layout) if type(layout) in (list, tuple) else layout
        if layout.view_of is not None:
            base = inputs[layout.view_of]
            return base.as_strided(layout.shape, layout.strides, base.storage_offset() + layout.offset)
        if layout.nbytes > self._largest.nbytes():
            self._largest = self._map(2 * layout.nbytes)
        storage: Any = self._largest[: layout.nbytes]
        return torch.empty(0, dtype=layout.dtype).set_(storage, layout.offset, layout.shape, layout.strides)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _described(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that decides the layout of a result. A number's type does: 2 and 2.0 are equal, but promote differently."""
    return tuple(
        [
            (value.shape, value.stride(), value.dtype)
            if isinstance(value, Tensor)
            else _described(value)
            if isinstance(value, (list, tuple))
            else (type(value), value)
            for value in values
        ]
    )


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The layouts of the results, and whether they are worth computing."""

    def to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    given = {tensor.untyped_storage(): at for at, tensor in enumerate(tensors_among((*args, *kwargs.values())))}

    def layout(tensor: Tensor) -> _Layout:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        return _Layout(tensor.shape, tensor.stride(), offset, tensor.dtype, storage.nbytes(), given.get(storage))

    result = func(*args, **kwargs)
    is_small = all(tensor.numel() <= _MOST_REAL_ELEMENTS for tensor in tensors_among([result]))
    return tree_map_only(Tensor, layout, result), is_small and func not in _WITHOUT_VALUES


def _without_transfer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake process group copies what it is given, so it is given empty tensors."""
    originals: dict[int, Tensor] = {}

    def emptied(tensor: Tensor) -> Tensor:
        originals[id(empty := tensor.new_empty(0))] = tensor
        return empty

    given = tree_map_only(Tensor, emptied, args)
    if func is torch.ops.c10d.alltoall_base_.default:  # its split sizes must add up to the tensors' own
        given = (*given[:3], [], [], *given[5:])
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), func(*given, **kwargs))

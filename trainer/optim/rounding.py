"""Stochastic rounding for bf16 master weights and moments, in any optimizer.

bf16 has 8 bits of precision, so rounding to the nearest value drops every update below about 1/500 of its weight, and
the decay of Adam's second moment. Here an optimizer's arithmetic is done in fp32, a piece at a time, and each result is
rounded up or down with the probabilities that make it right on average.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.torch_internals import (
    TorchDispatchMode,
    disable_dispatch_modes,
    is_tracing_shapes,
    unflatten_dense_tensors,
)

_ELEMENT_WISE = {"add", "sub", "rsub", "mul", "div", "lerp", "addcmul", "addcdiv", "copy"}
_ON_WHOLE_TENSORS = {"addmm_", "addr_", "index_add_"}
# A piece takes up to 20 bytes an element. A small one costs the host as much as a large one.
_PIECES, _SMALLEST_PIECE, _LARGEST_PIECE = 16, 1 << 16, 1 << 23
_RESULT = "result"

Call = dict[str, Any]
"""An operator's arguments, by name."""


@contextmanager
def stochastic_rounding(seed: int, elements: int) -> Iterator[None]:
    """`elements` is how many weights this rank steps. Copies of a model stay equal if their ranks give one `seed`."""
    piece_size = min(max(elements // _PIECES, _SMALLEST_PIECE), _LARGEST_PIECE)
    # An optimizer that compiles its step would hide its operators.
    with torch.compiler.set_stance("force_eager"), _Rounding(seed, piece_size):
        yield


@contextmanager
def rounding_paused() -> Iterator[None]:
    """For a compiled step on fp32 copies, which its optimizer then copies back."""
    with torch.compiler.set_stance("default"), disable_dispatch_modes():
        yield


class _Rounding(TorchDispatchMode):
    def __init__(self, seed: int, piece_size: int) -> None:
        super().__init__()
        self._seed, self._piece_size = seed, piece_size
        self._generator = functools.cache(torch.Generator)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        kwargs, written = kwargs or {}, _written_by(func)
        if written is None or types or is_tracing_shapes():
            return func(*args, **kwargs)
        call = {argument.name: value for argument, value in zip(func._schema.arguments, args, strict=False)} | kwargs
        if written == [_RESULT]:
            call[_RESULT] = func(*args, **kwargs)  # for its shape, strides and dtype
        target = call[written[0]]
        targets = [target] if isinstance(target, Tensor) else target
        if not any(tensor.dtype == torch.bfloat16 for tensor in targets):
            return target if _RESULT in call else func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default:
            self._compute(torch.ops.aten.copy_.default, {"self": target, "src": args[0]}, ["self"])
        else:
            self._compute(func, call, written)
        return target if func._schema.returns else None

    def _compute(self, func: Any, call: Call, written: list[str]) -> None:
        target = call[written[0]]
        if isinstance(target, Tensor):
            lists = {name: [value] for name, value in call.items() if isinstance(value, Tensor)}
        else:
            lists = {name: list(value) for name, value in call.items() if _has_one_for_each(value, target)}
        lists = {written[0]: lists[written[0]]} | lists
        # A seed for each operator, so that what all ranks compute alike is rounded alike, whatever their shards' sizes.
        self._seed += 1
        generator = self._generator(lists[written[0]][0].device).manual_seed(self._seed)
        size = math.inf if func.overloadpacket.__name__ in _ON_WHOLE_TENSORS else self._piece_size
        for rows in _pieces(list(zip(*lists.values(), strict=True)), size):
            piece = dict(zip(lists, map(list, zip(*rows, strict=True)), strict=True))
            _compute_piece(func, call, piece, written, generator)


@functools.cache
def _written_by(func: Any) -> list[str] | None:
    """The arguments that it updates. None for an operator through which no small change reaches a large value."""
    name = func.overloadpacket.__name__
    is_element_wise = name.removeprefix("_foreach_").removesuffix("_") in _ELEMENT_WISE or name == "_to_copy"
    is_fused_step = name.startswith("_fused_") and name.endswith("_")
    if not (is_element_wise or is_fused_step or name in _ON_WHOLE_TENSORS):
        return None
    mutable = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [name for name in mutable if name not in ("grads", "state_steps")] or [_RESULT]


def _has_one_for_each(value: Any, targets: Sequence[Tensor]) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim == 1)
    return is_list and len(value) == len(targets)


def _pieces(rows: list[tuple[Any, ...]], size: float) -> Iterator[list[tuple[Any, ...]]]:
    """A row is a target and its operands. Those of a piece have the same dtypes."""
    piece: list[tuple[Any, ...]] = []
    room, dtypes = 0.0, None
    for row in rows:
        own_dtypes = [getattr(value, "dtype", None) for value in row]
        for part in _split(row, size):
            if part[0].numel() > room or own_dtypes != dtypes:
                if piece:
                    yield piece
                piece, room, dtypes = [], size, own_dtypes
            piece.append(part)
            room -= part[0].numel()
    if piece:
        yield piece


def _split(row: tuple[Any, ...], size: float) -> list[tuple[Any, ...]]:
    """Along the target's longest dimension. An empty shard gives no part."""
    shape, elements = row[0].shape, row[0].numel()
    if elements <= size:
        return [row] if elements else []
    dim = shape.index(max(shape))
    length = max(1, int(size * shape[dim] / elements))
    count = math.ceil(shape[dim] / length)
    columns = [
        value.expand(shape).split(length, dim) if isinstance(value, Tensor) and value.ndim else [value] * count
        for value in row
    ]
    return list(zip(*columns, strict=True))


def _compute_piece(
    func: Any, call: Call, piece: dict[str, list[Any]], written: list[str], generator: torch.Generator
) -> None:
    is_single = isinstance(call[written[0]], Tensor)
    widened = {name: _in_fp32(own) for name, own in piece.items() if getattr(own[0], "dtype", None) == torch.bfloat16}
    lists = piece | {name: views for name, (_, views) in widened.items()}
    arguments = call | {name: _as_given(values, call[name], is_single=is_single) for name, values in lists.items()}
    arguments.pop(_RESULT, None)
    result = func(**arguments)
    if not (rounded := [name for name in written if name in widened]):
        return
    if _RESULT in piece:
        torch._foreach_copy_(widened[_RESULT][1], [result] if is_single else result)
    first = widened[rounded[0]][0]
    noise = torch.randint(1 << 16, first.shape, generator=generator, dtype=torch.int32, device=first.device)
    for name in rounded:
        flat, views = widened[name]
        # bf16 is the upper half of fp32, so noise in the lower half carries into it with the right probability.
        flat.nan_to_num_(math.nan, math.inf, -math.inf)  # a NaN with all bits set would carry into its sign
        flat.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16))
        torch._foreach_copy_(piece[name], views)


def _in_fp32(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One flat copy, so that a few kernels round all of them, and its views."""
    flat = torch.empty(sum(map(Tensor.numel, tensors)), dtype=torch.float32, device=tensors[0].device)
    views = list(unflatten_dense_tensors(flat, tensors))
    torch._foreach_copy_(views, tensors)
    return flat, views


def _as_given(values: list[Any], given: Any, *, is_single: bool) -> Any:
    if is_single:
        return values[0]
    return torch.stack(values) if isinstance(given, Tensor) else values

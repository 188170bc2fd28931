"""Compares the values that several ranks and micro-batches have left, or makes one of them by a declared rule."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from trainer.errors import RunError

Values = dict[str, Any]
Number = Tensor | np.ndarray | np.generic | int | float
_ROUNDING = 1e-4  # of a change: a GPU's kernels may add in any order


def outline(value: Any, *, with_numbers: bool = True) -> str:
    """All of a value but the contents of its tensors, which are on the device."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype
        if isinstance(leaf, np.ndarray):
            return leaf.shape, leaf.tobytes() * with_numbers
        if isinstance(leaf, set):
            return sorted(map(repr, leaf))
        return "number" if isinstance(leaf, int | float | np.number) and not with_numbers else leaf

    return repr(tree_map(describe, value))


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _norm(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0).norm()


def differs(found: Any, wanted: Any, start: Any, device: torch.device) -> Tensor:
    """By more than the rounding of the change from `start`. The answer stays on the device."""
    has_other_outline = outline(found) != outline(wanted)
    is_different = torch.full((), has_other_outline, device=device)
    if has_other_outline:
        return is_different
    has_start = outline(start, with_numbers=False) == outline(wanted, with_numbers=False)
    starts = tensors_of(start if has_start else wanted)
    for own, other, before in zip(tensors_of(found), tensors_of(wanted), starts, strict=True):
        is_far = (own != other).any()
        if own.is_floating_point():
            slack = _ROUNDING * _norm(other - before) + torch.finfo(own.dtype).eps * _norm(other)
            is_far = (_norm(own - other) > slack) | (own.isfinite() != other.isfinite()).any()
        is_different = is_different | is_far.to(device)
    return is_different


class Reduction:
    """Of one declared tensor or number, over passes that each started from `start`."""

    def __init__(self, rule: str, start: Any) -> None:
        self._rule, self._start = rule, start
        self._total: Tensor | None = None
        self._like: Any = None

    def add(self, value: Number, share_of_rows: float) -> None:
        """A row of padding repeats a real one, so it changes no maximum."""
        self._like, now = value, _exact(value)
        if self._rule in ("max", "min"):
            extreme = torch.maximum if self._rule == "max" else torch.minimum
            self._total = now.clone() if self._total is None else extreme(self._total, now)
            return
        before = self._before(now)
        if before.numel() != 1 and before.shape != now.shape:
            raise RunError(f"A tensor whose shape changes, from {list(before.shape)}, has no {self._rule}. Use gather.")
        change = torch.where(now == before, 0, now - before)  # a mask may hold infinities
        weight = share_of_rows if self._rule == "mean" else 1
        own = change * weight if share_of_rows else torch.zeros_like(change * weight)
        self._total = own if self._total is None else self._total + own

    def _before(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like) if self._start is None else _exact(self._start).to(like.device)

    def result(self, ranks: int) -> Any:
        assert self._total is not None
        total = self._total.contiguous()
        if ranks > 1:
            dist.all_reduce(
                total, {"max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}.get(self._rule, dist.ReduceOp.SUM)
            )
        if self._rule in ("sum", "mean"):
            total = self._before(total) + total
        if total.is_floating_point() and not _exact(self._like).is_floating_point():
            total = total.round()
        if isinstance(self._like, np.ndarray):
            return total.numpy().astype(self._like.dtype)
        return total.to(self._like.dtype) if isinstance(self._like, Tensor) else type(self._like)(total.item())


def _exact(value: Number) -> Tensor:
    tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.long)

"""Makes one value of the state that ranks and micro-batches have left: by a declared rule, or because all agree."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.sharding import state_rules
from trainer.sharding.modules import tensors_of
from trainer.sharding.state.slots import Attribute, Entry, Slot, copy_of
from trainer.torch_internals import tree_map, tree_map_only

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


def have_one_form(first: Any, second: Any) -> bool:
    return outline(first, with_numbers=False) == outline(second, with_numbers=False)


def _norm(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0).norm()


def differs(found: Any, wanted: Any, start: Any, device: torch.device) -> Tensor:
    """By more than the rounding of the change from `start`. The answer stays on the device."""
    has_other_outline = outline(found) != outline(wanted)
    is_different = torch.full((), has_other_outline, device=device)
    if has_other_outline:
        return is_different
    starts = tensors_of(start if have_one_form(start, wanted) else wanted)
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
        change = (now - before) * (share_of_rows if self._rule == "mean" else 1)
        own = change if share_of_rows else torch.zeros_like(change)
        self._total = own if self._total is None else self._total + own

    def _before(self, like: Tensor) -> Tensor:
        """Zero where the start is not finite, as in a mask or a first guess: no change could be added to that."""
        if self._start is None:
            return torch.zeros_like(like)
        start = _exact(self._start).to(like.device)
        return start.nan_to_num(0, 0, 0) if start.is_floating_point() else start

    def result(self, dims: ParallelDims) -> Any:
        assert self._total is not None
        total = self._total.contiguous()
        if dims.batch_parts > 1:
            extremes = {"max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
            dist.all_reduce(total, extremes.get(self._rule, dist.ReduceOp.SUM), dims.data_group)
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


@dataclass
class Agreement:
    """All ranks call its methods together."""

    _world: World
    _ranks: int
    _slots: Mapping[str, Slot]
    _rules: Mapping[str, str]
    _is_saved_by_torch: Callable[[str], bool]

    def unread(self) -> set[str]:
        """The attributes that passes have only written so far. They need not agree."""
        attributes = {name: slot for name, slot in self._slots.items() if isinstance(slot, Attribute)}
        own = {name for name, slot in attributes.items() if not slot.is_read}
        return own.intersection(*self._world.gather(own)) if attributes and self._ranks > 1 else own

    def _unequal(self, names: Collection[str]) -> tuple[set[str], set[str]]:
        """Over the hosts: the names whose Python values or shapes differ, and those whose shapes do."""
        values = {name: self._slots[name].get() for name in names}
        own = {name: (outline(value), outline(tensors_of(value))) for name, value in values.items()}
        of_ranks = self._world.gather(own)
        if odd := sorted(set().union(*of_ranks).difference(set(own).intersection(*of_ranks))):
            raise state_rules.disagreement(odd, self._rules)
        in_value, in_shape = (
            {name for name in names if len({each[name][at] for each in of_ranks}) > 1} for at in (0, 1)
        )
        return in_value, in_shape

    def check_shapes(self, names: Collection[str]) -> None:
        """So that the collectives that follow match."""
        values = {name: self._slots[name].get() for name in names}
        of_ranks = self._world.gather({name: outline(value, with_numbers=False) for name, value in values.items()})
        if unequal := [name for name in names if len({each.get(name) for each in of_ranks}) > 1]:
            raise state_rules.disagreement(unequal, self._rules)

    def unsaved(self) -> list[str]:
        return [
            name for name, slot in self._slots.items() if isinstance(slot, Entry) and not self._is_saved_by_torch(name)
        ]

    def caches(self, reshaped: Collection[str]) -> set[str]:
        """A tensor that torch does not save, and whose shape varies, is a cache. So is a whole number beside it."""
        unsaved = self.unsaved()
        tensors = {name for name in unsaved if name in reshaped}
        owners = {name.rpartition(".")[0] for name in tensors}
        beside = [name for name in unsaved if name.rpartition(".")[0] in owners]
        return tensors | {name for name in beside if isinstance(self._slots[name].get(), int)}

    def reach(self, names: Collection[str], start: Values) -> dict[str, Tensor]:
        """Gives all ranks the first one's tensors. Returns, on the device, whether this rank's were others."""
        if self._ranks == 1 or not names:
            return {}
        in_value, in_shape = self._unequal([*names, *self.unsaved()])
        caches, differences = self.caches(in_shape), {}
        for name in (name for name in names if name not in caches):
            if name in in_value:
                differences[name] = torch.ones((), dtype=torch.bool, device=self._world.device)
            elif tensors_of(own := self._slots[name].get()):
                first = _of_first_rank(own)
                differences[name] = differs(own, first, start.get(name), self._world.device)
                self._slots[name].set(first)
        return differences

    def refuse(self, differences: Mapping[str, Tensor]) -> None:
        """It waits for the device."""
        of_ranks = self._world.gather([name for name, is_different in differences.items() if is_different])
        if names := list(dict.fromkeys(name for own in of_ranks for name in own)):
            raise state_rules.disagreement(names, self._rules)


def _of_first_rank(value: Any) -> Any:
    shared = tree_map_only(Tensor, Tensor.contiguous, copy_of(value))
    for tensor in tensors_of(shared):
        dist.broadcast(tensor, 0)
    return shared

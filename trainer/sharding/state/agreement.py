"""State that has no rule to combine it must be the same on all ranks."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.distributed.world import World
from trainer.sharding.state import messages
from trainer.sharding.state.combining import Values, differs, outline, tensors_of
from trainer.sharding.state.slots import Attribute, Entry, Slot, copy_of


class Agreement:
    """All ranks call its methods together."""

    def __init__(
        self,
        world: World,
        ranks: int,
        slots: Mapping[str, Slot],
        rules: Mapping[str, str],
        is_saved_by_torch: Callable[[str], bool],
    ) -> None:
        self._world, self._ranks, self._slots, self._rules = world, ranks, slots, rules
        self._is_saved_by_torch = is_saved_by_torch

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
            raise messages.disagreement(odd, self._rules)
        in_value, in_shape = (
            {name for name in names if len({each[name][at] for each in of_ranks}) > 1} for at in (0, 1)
        )
        return in_value, in_shape

    def check_shapes(self, names: Collection[str]) -> None:
        """So that the collectives that follow match."""
        values = {name: self._slots[name].get() for name in names}
        of_ranks = self._world.gather({name: outline(value, with_numbers=False) for name, value in values.items()})
        if unequal := [name for name in names if len({each.get(name) for each in of_ranks}) > 1]:
            raise messages.disagreement(unequal, self._rules)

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
            raise messages.disagreement(names, self._rules)


def _of_first_rank(value: Any) -> Any:
    shared = tree_map_only(Tensor, Tensor.contiguous, copy_of(value))
    for tensor in tensors_of(shared):
        dist.broadcast(tensor, 0)
    return shared

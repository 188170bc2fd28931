"""State that has no rule to combine it must be the same on all ranks."""

from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.backends.world import World
from trainer.sharding.state import messages
from trainer.sharding.state.combining import Values, differs, outline, tensors_of
from trainer.sharding.state.names import REDUCTIONS
from trainer.sharding.state.slots import Attribute, Slot, copy_of


class Agreement:
    """All ranks call its methods together."""

    def __init__(self, world: World, ranks: int, slots: Mapping[str, Slot], rules: Mapping[str, str]) -> None:
        self._world, self._ranks, self._slots, self._rules = world, ranks, slots, rules

    def unread(self) -> set[str]:
        """The attributes that passes have only written so far. They need not agree."""
        attributes = {name: slot for name, slot in self._slots.items() if isinstance(slot, Attribute)}
        own = {name for name, slot in attributes.items() if not slot.is_read}
        return own.intersection(*self._world.gather(own)) if attributes and self._ranks > 1 else own

    def check_outlines(self, names: Collection[str]) -> None:
        """Over the hosts, so that the collectives that follow match."""
        own = {
            name: outline(self._slots[name].get(), with_numbers=self._rules[name] not in REDUCTIONS) for name in names
        }
        of_ranks = self._world.gather(own)
        if unequal := [
            name for name in sorted(set().union(*of_ranks)) if len({each.get(name) for each in of_ranks}) > 1
        ]:
            raise messages.disagreement(unequal, self._rules)

    def reach(self, names: Collection[str], start: Values) -> dict[str, Tensor]:
        """Gives all ranks the first one's tensors. Returns, on the device, whether this rank's were others."""
        if self._ranks == 1 or not names:
            return {}
        self.check_outlines(names)
        differences = {}
        for name in names:
            if tensors_of(own := self._slots[name].get()):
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

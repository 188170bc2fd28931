"""The class and the attributes of a parameter, which each tensor that stands for it in a module is given too."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from trainer.sharding.stand_in import StandIn

_BOOKKEEPING = {"_is_hf_initialized"}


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

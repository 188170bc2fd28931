"""Finds the entries of the models and of the task that passes change. It costs the device nothing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.sharding.stand_in import Place, Watch
from trainer.sharding.state_rules import is_of_library, is_plain_value, joined, watched_attributes
from trainer.torch_internals import preserve_version_counter, tree_leaves

_SUMMABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool)


@dataclass
class _Candidate:
    name: str
    place: Place
    owner: Any
    is_saved_by_torch: bool


class Discovery:
    """Names are whole: `<model>.<path>.<entry>`."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self.known: Collection[str] = ()
        self._parameters: dict[tuple[int, str], str] = {}
        self._candidates: dict[tuple[int, str], _Candidate] = {}
        self._modules: dict[str, nn.Module] = {}
        self._replaced: dict[str, tuple[Place, Any]] = {}
        """Of what is found, the entries whose earlier object is whole."""
        self._sums: dict[str, tuple[str, str]] = {}
        self._watch: Watch | None = None

    def add_model(self, name: str, model: nn.Module) -> None:
        first_names = {parameter: joined(name, own) for own, parameter in model.named_parameters()}
        for path, module in model.named_modules(prefix=name):
            self._modules[path] = module
            if isinstance(module, nn.RNNBase):
                _move_weights_unnoticed(module)
            for leaf, parameter in module._parameters.items():
                if parameter is not None:
                    for table in (module._parameters, vars(module)):  # FSDP1 uses the second
                        self._parameters[id(table), leaf] = first_names[parameter]
            self.add_attributes(path, module, watched_attributes(module))

    def add_attributes(self, path: str, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            candidate = _Candidate(joined(path, name), (vars(owner), name), owner, is_saved_by_torch=False)
            self._candidates[id(vars(owner)), name] = candidate

    def _add_buffers(self) -> list[_Candidate]:
        """Returns those that are new."""
        added = []
        for path, module in self._modules.items():
            for name in module._buffers:
                is_saved = name not in module._non_persistent_buffers_set
                is_watched = is_saved or not is_of_library(module)
                if is_watched and (id(module._buffers), name) not in self._candidates:
                    added.append(_Candidate(joined(path, name), (module._buffers, name), module, is_saved))
                    self._candidates[id(module._buffers), name] = added[-1]
        self._buffer_tables = [module._buffers for module in self._modules.values()]
        self._buffer_count = sum(map(len, self._buffer_tables))
        return added

    def start(self, *, with_sums: bool) -> None:
        """Once the models are loaded. Later calls do nothing."""
        if self._watch is None:
            self._add_buffers()
            self.watch_anew()
            self._sums = self._current_sums() if with_sums else {}

    def stop(self) -> None:
        """What changes until the next `start` is not the work of a pass."""
        self._watch = None

    def watch_anew(self) -> None:
        places = [each.place for each in self._candidates.values() if each.name not in self.known]
        self._watch = Watch([table for table, _ in places], [name for _, name in places])

    def note_parameters(self, places: Sequence[Place]) -> None:
        names = (self._parameters.get((id(table), name)) for table, name in places)
        self.found |= {name for name in names if name and name not in self.known}

    def look(self) -> None:
        if self._watch is None:
            return
        changes = self._watch.changes()
        is_grown = sum(map(len, self._buffer_tables)) != self._buffer_count
        for (table, name), before in changes:
            candidate = self._candidates[id(table), name]
            if self._is_state(candidate, before, table.get(name)):
                if table.get(name) is not before and candidate.name not in self.found:
                    self._replaced[candidate.name] = candidate.place, before
                self.found.add(candidate.name)
        if is_grown:
            new = [each.name for each in self._add_buffers() if each.is_saved_by_torch]
            self.found |= set(new).difference(self.known)
        if changes or is_grown:
            self.watch_anew()

    def forget(self) -> None:
        self.found, self._replaced = set(), {}

    def put_back_replaced(self) -> None:
        """After a pass that should leave no trace."""
        for name, ((table, leaf), before) in self._replaced.items():
            table[leaf] = before
            self.found.remove(name)
        if self._replaced:
            self._replaced = {}
            self.watch_anew()

    def _is_state(self, candidate: _Candidate, before: Any, now: Any) -> bool:
        if now is not before and _is_equal(before, now):
            return False
        if type(now) is bool and not candidate.is_saved_by_torch:
            return not self._has_built_an_object(candidate.owner)
        return candidate.is_saved_by_torch or is_plain_value(now)

    def _has_built_an_object(self, owner: Any) -> bool:
        """A flag beside it says that it is there, and must not be saved without it."""
        values = [each.place[0].get(each.place[1]) for each in self._candidates.values() if each.owner is owner]
        return any(not (isinstance(leaf, Tensor) or is_plain_value(leaf)) for leaf in tree_leaves(values))

    def _current_sums(self) -> dict[str, tuple[str, str]]:
        """Each array's kind, and its shape with its sum."""
        sums = {}
        for candidate in self._candidates.values():
            table, name = candidate.place
            value: Any = table.get(name)
            is_tensor = type(value) is Tensor and value.dtype in _SUMMABLE and not value.is_meta
            is_summable = (is_tensor or isinstance(value, np.ndarray)) and is_plain_value(value)
            if is_summable and candidate.name not in self.known:
                kind = f"{value.dtype} {getattr(value, 'device', '')}"
                sums[candidate.name] = kind, f"{value.shape} {value.sum().item()}"
        return sums

    def compare_sums(self) -> set[str]:
        """Finds writes that leave no mark, such as those of `F.batch_norm`. It waits for the device."""
        sums, changed = self._current_sums() if self._sums else {}, set()
        for name in (sums.keys() & self._sums.keys()) - self.found:
            (kind, content), (first_kind, first_content) = sums[name], self._sums[name]
            if kind == first_kind and content != first_content:
                changed.add(name)
        self.found |= changed
        return changed


def _move_weights_unnoticed(layer: nn.RNNBase) -> None:
    """cuDNN moves them into one buffer, which is no write."""
    flatten = layer.flatten_parameters

    def flatten_parameters() -> None:
        weights: list[Any] = [weight for weight in layer._flat_weights if type(weight) in (Tensor, nn.Parameter)]
        with preserve_version_counter(tuple(weight for weight in weights if not weight.is_inference())):
            flatten()

    layer.flatten_parameters = flatten_parameters  # type: ignore[method-assign]


def _is_equal(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        # As after `self.mask = self.mask.to(device)`. That happens once, so it may wait for the device.
        is_moved = (before.dtype, before.device) != (now.dtype, now.device)
        return is_moved and before.shape == now.shape and torch.equal(before.to(now), now)
    return isinstance(now, int | float) and type(before) is type(now) and before == now

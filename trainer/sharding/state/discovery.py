"""Finds the entries of the models and of the task that passes change. It costs the device nothing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.sharding.state.names import is_of_library, is_plain_value, joined, watched_attributes
from trainer.sharding.state.writes import Place, Watch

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
        self._first_values: dict[int, dict[str, Any]] = {}
        self._sums: dict[str, str] = {}
        self._watch: Watch | None = None

    def add_model(self, name: str, model: nn.Module) -> None:
        first_names = {parameter: joined(name, own) for own, parameter in model.named_parameters()}
        for path, module in model.named_modules(prefix=name):
            self._modules[path] = module
            # cuDNN moves a recurrent layer's weights, and leaves their values.
            for leaf, parameter in () if isinstance(module, nn.RNNBase) else module._parameters.items():
                if parameter is not None:
                    for table in (module._parameters, vars(module)):  # FSDP1 uses the second
                        self._parameters[id(table), leaf] = first_names[parameter]
            self.add_attributes(path, module, watched_attributes(module))

    def add_attributes(self, path: str, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            self._add(_Candidate(joined(path, name), (vars(owner), name), owner, is_saved_by_torch=False))

    def _add(self, candidate: _Candidate) -> None:
        table, name = candidate.place
        self._candidates[id(table), name] = candidate
        if not (candidate.is_saved_by_torch or id(candidate.owner) in self._first_values):
            self._first_values[id(candidate.owner)] = _unsaved_values(candidate.owner)

    def _add_buffers(self) -> list[_Candidate]:
        """Returns those that are new."""
        added = []
        for path, module in self._modules.items():
            for name, buffer in module._buffers.items():
                is_saved = name not in module._non_persistent_buffers_set
                is_watched = is_saved or not (buffer is None or is_of_library(module))
                if is_watched and (id(module._buffers), name) not in self._candidates:
                    added.append(_Candidate(joined(path, name), (module._buffers, name), module, is_saved))
                    self._add(added[-1])
        self._buffer_tables = [module._buffers for module in self._modules.values()]
        self._buffer_count = sum(map(len, self._buffer_tables))
        return added

    def start(self, *, with_sums: bool) -> None:
        """Once the models are loaded. Later calls do nothing."""
        if self._watch is None:
            self._add_buffers()
            self.watch_anew()
            self._sums = self._current_sums() if with_sums else {}

    def watch_anew(self) -> None:
        places = [each.place for each in self._candidates.values() if each.name not in self.known]
        self._watch = Watch([table for table, _ in places], [name for _, name in places])

    def note_parameters(self, places: Sequence[Place]) -> None:
        names = (self._parameters.get((id(table), name)) for table, name in places)
        self.found |= {name for name in names if name and name not in self.known}

    def look(self) -> None:
        assert self._watch
        changes = self._watch.changes()
        is_grown = sum(map(len, self._buffer_tables)) != self._buffer_count
        for (table, name), before in changes:
            candidate = self._candidates[id(table), name]
            if self._is_state(candidate, before, table.get(name)):
                self.found.add(candidate.name)
        if is_grown:
            new = [each.name for each in self._add_buffers() if each.is_saved_by_torch]
            self.found |= set(new).difference(self.known)
        if changes or is_grown:
            self.watch_anew()

    def _is_state(self, candidate: _Candidate, before: Any, now: Any) -> bool:
        if now is not before and _is_equal(before, now):
            return False
        if candidate.is_saved_by_torch:
            return True
        first = self._first_values[id(candidate.owner)]
        if not is_plain_value(now) or _is_cache(first.get(candidate.place[1]), now):
            return False
        # A length or a flag beside a cache describes it, and must not be saved without it.
        values = _unsaved_values(candidate.owner).items()
        return type(now) not in (int, bool) or not any(_is_cache(first.get(name), value) for name, value in values)

    def _current_sums(self) -> dict[str, str]:
        values = {each.name: each.place[0].get(each.place[1]) for each in self._candidates.values()}
        tensors = {
            name: v for name, v in values.items() if type(v) is Tensor and v.dtype in _SUMMABLE and not v.is_meta
        }
        return {name: f"{t.shape} {t.dtype} {t.device}={t.sum().item()}" for name, t in tensors.items()}

    def compare_sums(self) -> set[str]:
        """Finds writes that leave no mark, such as those of `F.batch_norm`. It waits for the device."""
        sums, changed = self._current_sums() if self._sums else {}, set()
        for name in (sums.keys() & self._sums.keys()).difference(self.known, self.found):
            (kind, total), (first_kind, first_total) = sums[name].split("="), self._sums[name].split("=")
            if kind == first_kind and total != first_total:
                changed.add(name)
        self.found |= changed
        return changed


def _unsaved_values(owner: Any) -> dict[str, Any]:
    if not isinstance(owner, nn.Module):
        return dict(vars(owner))
    attributes = {name: value for name, value in vars(owner).items() if name not in owner._parameters}
    return attributes | {name: owner._buffers.get(name) for name in owner._non_persistent_buffers_set}


def _is_cache(first: Any, now: Any) -> bool:
    """A tensor that appears, grows or is part of a graph holds a table or the last activations."""
    if not isinstance(now, Tensor) or now is first:
        return False
    return (
        first is None
        or now.requires_grad
        or (isinstance(first, Tensor) and first.numel() != 1 and first.shape != now.shape)
    )


def _is_equal(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        # As after `self.mask = self.mask.to(device)`. That happens once, so it may wait for the device.
        is_moved = (before.dtype, before.device) != (now.dtype, now.device)
        return is_moved and before.shape == now.shape and torch.equal(before.to(now), now)
    return type(before) is type(now) and before == now

"""The weights of a pretrained model as another class or config needs them: one tower of it, or one with a new head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainer.models import internals
from trainer.models.weights import Weights, WeightsView
from trainer.sharding.modules import canonical_names

_ROWS_COMPARED_AT_ONCE = 4096


class SelectedWeights(WeightsView):
    """Only the tensors that a model uses, with `new` ones for those that the files lack."""

    def __init__(self, base: Weights, stored_names: Mapping[str, str], new: Weights | None = None) -> None:
        super().__init__(base)
        self._new, self._new_shapes = new, new.shapes if new else {}
        kept = {own: stored for own, stored in stored_names.items() if own not in self._new_shapes}
        used = set(kept.values())
        self.stored_names = kept | {name: name for name in self._new_shapes}
        self.shapes = {name: shape for name, shape in base.shapes.items() if name in used} | self._new_shapes

    def _source(self, name: str) -> Weights:
        return self._new if self._new and name in self._new_shapes else self.base

    def sources(self, name: str) -> list[str]:
        return [name] if name in self.base.shapes else []

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return self._source(name).read(name, rows)

    def dtype(self, name: str) -> torch.dtype:
        return self._source(name).dtype(name)

    def release(self) -> None:
        super().release()
        if self._new:
            self._new.release()

    def joins_previous(self, name: str) -> bool:
        return self.base.needs_one_file or self._source(name).joins_previous(name)

    def as_stored(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        new = {name: tensor for name, tensor in tensors.items() if name in self._new_shapes}
        return self.base.as_stored({name: tensor for name, tensor in tensors.items() if name not in new}) | new


class TowerWeights(WeightsView):
    """The tensors of one tower of a larger model, under the tower's own names, by which its class loads them."""

    def __init__(self, base: WeightsView, whole: Any, path: str, tower: Any) -> None:
        super().__init__(base)
        part = whole.get_submodule(path)
        # A causal language model's body is the tower, and its head is the whole model's.
        body = "" if type(part) is type(tower) else f"{tower.base_model_prefix}."
        self._sources = {}
        for own in tower.state_dict():
            in_whole = f"{path}.{own.removeprefix(body)}" if own.startswith(body) else own
            if in_whole in base.stored_names:
                self._sources[own] = base.stored_names[in_whole]
        self.stored_names = {own: own for own in self._sources}
        self.shapes = {own: base.shapes[source] for own, source in self._sources.items()}

    def sources(self, name: str) -> list[str]:
        return [self._sources[name]]

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return self.base.read(self._sources[name], rows)

    def dtype(self, name: str) -> torch.dtype:
        return self.base.dtype(self._sources[name])


def tower_paths(whole: nn.Module, tower: Any) -> list[str]:
    """Where a transformers model has the class `tower`, or else the class of its body."""
    for kind in (type(tower), type(tower.base_model)):
        if paths := [path for path, module in whole.named_modules() if path and type(module) is kind]:
            return paths
    return []


def unfit_parameters(
    model: nn.Module, weights: Weights, stored_names: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Those that the weights lack, and those that they hold in another shape."""
    canonical = canonical_names(model)
    shapes = {canonical[own]: weights.shapes[stored] for own, stored in stored_names.items() if own in canonical}
    parameters = dict(model.named_parameters())
    missing = [name for name in parameters if name not in shapes]
    return missing, [name for name, p in parameters.items() if name in shapes and (shapes[name] or (1,)) != p.shape]


def differing_ties(model: Any, weights: WeightsView) -> list[str]:
    """`from_pretrained` unties a weight that is stored with values of its own, as Flan-T5's output layer is."""
    names = weights.stored_names

    def differ(first: str, second: str) -> bool:
        if weights.shapes[first] != weights.shapes[second]:
            return True
        starts = range(0, (weights.shapes[first] or (1,))[0], _ROWS_COMPARED_AT_ONCE)
        blocks = (slice(start, start + _ROWS_COMPARED_AT_ONCE) for start in starts)
        return any(not torch.equal(weights.read(first, r).float(), weights.read(second, r).float()) for r in blocks)

    ties = internals.tied_weights(model).items()
    return [tied for tied, source in ties if tied in names and source in names and differ(names[tied], names[source])]

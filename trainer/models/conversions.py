"""The weights of a pretrained model, as another version, class or config needs them.

The only file that knows how transformers' rules for that are run. It imports the library only where it is used, since a
job may have no such model.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models import internals
from trainer.models.weights import Weights, WeightsView, copy_of_rows
from trainer.sharding.modules import canonical_names

_ROWS_COMPARED_AT_ONCE = 4096


def is_of_transformers(module: nn.Module) -> bool:
    return hasattr(module, "base_model_prefix") and hasattr(getattr(module, "config", None), "save_pretrained")


def _run(
    rule: Any, first_name: str, inputs: list[tuple[str, str, torch.Tensor]], model: Any
) -> dict[str, torch.Tensor]:
    """Each input is a name, the pattern of the rule that matched it, and its tensor."""
    rule = copy.deepcopy(rule)
    for name, pattern, tensor in inputs:
        rule.add_tensor(first_name, name, pattern, tensor)
    results = rule.convert(first_name, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


@dataclass
class _Conversion:
    """One use of a rule: some stored tensors become some of the model's own."""

    rule: Any
    model: Any
    first_name: str
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The stored names, by the pattern that matched them."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The stored names, by what the rules that only rename made of them."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the results."""

    def convert(self, read: Callable[[str], torch.Tensor], part: slice = slice(None)) -> dict[str, torch.Tensor]:
        inputs = [(name, pattern, read(name)) for pattern, names in self.sources.items() for name in names[part]]
        return _run(self.rule, self.first_name, inputs, self.model)

    @property
    def stacks_rows(self) -> bool:
        """Whether each stored tensor goes into one row, as an expert does. A rank then reads only its own experts."""
        from transformers import core_model_loading as library

        first, *later = self.rule.operations
        keep_rows = all(type(operation) is library.Concatenate and operation.dim > 0 for operation in later)
        return type(first) is library.MergeModulelist and first.dim == 0 and keep_rows

    def revert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Where the library cannot get the stored names back, the model's own stay, and it loads those as well."""
        from transformers import core_model_loading as library

        try:
            rule = self.rule.reverse_transform()
        except NotImplementedError:
            return tensors
        matches = {name: rule.rename_source_key(name) for name in sorted(tensors, key=library.dot_natural_key)}
        first_names = {first_name for first_name, _ in matches.values()}
        if len(first_names) > 1 or not all(pattern for _, pattern in matches.values()):
            return tensors
        inputs = [(name, pattern, tensors[name]) for name, (_, pattern) in matches.items()]
        results = _run(rule, first_names.pop(), inputs, self.model)
        prefix = f"{self.model.base_model_prefix}."
        stored = {}
        for name, tensor in results.items():
            spellings = (name, name.removeprefix(prefix), prefix + name)
            stored[next((self.renamed[s] for s in spellings if s in self.renamed), name)] = tensor
        if stored.keys() != set(self.renamed.values()):
            return tensors
        # The parts of a split tensor are views of it, which safetensors refuses.
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in stored.items()}


def renamer(model: Any) -> Callable[[str], str]:
    """From the name that any release of transformers gave a tensor of this model, to its own."""
    if not is_of_transformers(model):
        return str
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, library.WeightRenaming)]
    own_tensors = model.state_dict()

    def rename(stored: str) -> str:
        own = library.rename_source_key(stored, renamings, [], model.base_model_prefix, own_tensors)[0]
        return own if own in own_tensors and stored not in own_tensors else stored

    return rename


class ConvertedWeights(WeightsView):
    """A tensor that is only renamed keeps its stored name here. A converted one has the model's own."""

    def __init__(self, base: Weights, model: Any) -> None:
        super().__init__(base)
        self._conversions: dict[str, _Conversion] = {}
        sources: dict[str, _Conversion] = {}
        for conversion in self._match(model):
            self._measure(conversion)
            sources |= dict.fromkeys(conversion.renamed.values(), conversion)
            self._conversions |= dict.fromkeys(conversion.shapes, conversion)
        self.stored_names |= {name: name for name in self._conversions}
        for name, shape in base.shapes.items():
            self.shapes |= sources[name].shapes if name in sources else {name: shape}

    def _match(self, model: Any) -> list[_Conversion]:
        """In the library's order, which some rules depend on."""
        from transformers import core_model_loading as library
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        own_tensors, conversions = model.state_dict(), {}
        for stored in sorted(self.base.shapes, key=library.dot_natural_key):
            renamed = library.apply_renamings(stored, renamings)
            own, pattern = library.rename_source_key(renamed, [], converters, model.base_model_prefix, own_tensors)
            if own not in own_tensors and stored in own_tensors:
                own, pattern = stored, None
            if own in own_tensors and pattern is None:
                self.stored_names[own] = stored
            elif own in own_tensors:
                if own not in conversions:
                    # Rules for different parts of a model may share a pattern. Reverting needs the right part's scope.
                    rule = copy.deepcopy(by_pattern[pattern])
                    matched = next(each for each in converters if each.rename_source_key(renamed)[1])
                    rule.scope_prefix, rule.base_model_prefix = matched.scope_prefix, matched.base_model_prefix
                    conversions[own] = _Conversion(rule, model, own)
                conversions[own].sources.setdefault(pattern, []).append(stored)
                conversions[own].renamed[renamed] = stored
        return list(conversions.values())

    def _measure(self, conversion: _Conversion) -> None:
        try:
            results = conversion.convert(lambda name: torch.empty(self.base.shapes[name], device="meta"))
        except (RuntimeError, ValueError, KeyError) as error:
            sources = some_of(list(conversion.renamed.values()), 3)
            raise InputError(
                f"The weights do not fit {type(conversion.model).__name__}: {conversion.first_name} cannot be made "
                f"from {sources}: {error}"
            ) from None
        conversion.shapes = {name: tuple(tensor.shape) for name, tensor in results.items()}

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        if not (conversion := self._conversions.get(name)):
            return self.base.read(name, rows)
        if rows and conversion.stacks_rows:
            return conversion.convert(self.base.read, rows)[name]
        return copy_of_rows(conversion.convert(self.base.read)[name], rows)

    def sources(self, name: str) -> list[str]:
        return list(self._conversions[name].renamed.values()) if name in self._conversions else [name]

    def joins_previous(self, name: str) -> bool:
        return name in self._conversions and name != next(iter(self._conversions[name].shapes))

    def as_stored(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        stored = {name: tensor for name, tensor in tensors.items() if name not in self._conversions}
        for conversion in {id(c): c for name, c in self._conversions.items() if name in tensors}.values():
            own = {name: tensors[name] for name in conversion.shapes if name in tensors}
            stored |= conversion.revert(own) if len(own) == len(conversion.shapes) else own
        return stored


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

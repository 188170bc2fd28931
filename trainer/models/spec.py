"""A model's architecture, the parts of it that train, and the reader of its base weights."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainer.errors import InputError, some_of, suggest
from trainer.models import internals
from trainer.models.settings import PartConfig
from trainer.models.weights import Weights, WeightsView
from trainer.sharding.meta_device import build_without_weights
from trainer.sharding.modules import (
    EXTRA_STATE,
    Traits,
    base_name,
    canonical_names,
    covers,
    paths_by_parameter,
    persistent_buffers,
)

EXTRA_STATE_FILE = "extra_state.pt"
"""Beside a model's weights, with the entries of its `state_dict` that are no tensors."""


class ModelSpec(ABC):
    """A model's architecture and the files that hold its base weights."""

    origin: str
    traits: Traits
    old_names: ClassVar[Mapping[str, str]] = {}
    """Parts of names that files may spell otherwise."""

    @functools.cached_property
    def weights(self) -> Weights:
        return self.find_weights()

    @abstractmethod
    def find_weights(self) -> Weights:
        """May download. `plan` never calls it."""

    @abstractmethod
    def construct(self) -> nn.Module: ...

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        """Maps the model's own names to the names in its files."""
        if isinstance(self.weights, WeightsView):
            return self.weights.stored_names
        return self.names_in(self.weights, model)

    def names_in(self, weights: Weights, model: nn.Module) -> dict[str, str]:
        names = {}
        for own in model.state_dict():
            spellings = [own, *(own.replace(new, old) for new, old in self.old_names.items())]
            if stored := next((name for name in spellings if name in weights.shapes), None):
                names[own] = stored
        return names

    @abstractmethod
    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes whatever the stock loader needs beside the weights."""

    def config_files(self) -> list[Path]:
        """Those beside the weights that decide what the model computes."""
        return []

    def added_weights(self, model: nn.Module) -> Mapping[str, torch.Tensor]:
        """Start values, by the model's own names, of the parameters that `weights` does not have."""
        return {}

    def late_state(self, model: nn.Module) -> dict[str, Any]:
        """What the files hold for extra state, and for buffers that are None in a new model."""
        return {}

    def follow_checkpoint(self, names: Collection[str]) -> None:  # noqa: B027 (most are built in one way only)
        """From now on, builds the model as the version did that saved these parameters and buffers."""

    def notices(self) -> list[str]:
        """What a run says about these weights when it starts."""
        return []

    def build_empty(self) -> nn.Module:
        return build_without_weights(self.construct)


class WeightReader:
    """Checks on creation that the files fit the model, so that a wrong file is refused before anything loads."""

    def __init__(self, spec: ModelSpec, model: nn.Module) -> None:
        self._files = spec.weights
        canonical = canonical_names(model)
        self.own_name = {stored: canonical[own] for own, stored in spec.stored_names(model).items() if own in canonical}
        self.stored_name = {own: stored for stored, own in self.own_name.items()}
        self._added = spec.added_weights(model)
        stored = {name: parameter for name, parameter in model.named_parameters() if name not in self._added}
        if missing := [name for name in stored if name not in self.stored_name]:
            raise InputError(f"{spec.origin} does not fit {type(model).__name__}: it lacks {some_of(missing)}.")
        for name, parameter in stored.items():
            stored_shape = self._files.shapes[self.stored_name[name]]
            if (stored_shape or (1,)) != tuple(parameter.shape):
                raise InputError(
                    f"{spec.origin} does not fit its config: {name} has shape {list(stored_shape)}, "
                    f"not {list(parameter.shape)}."
                )
            dtype = self._files.dtype(self.stored_name[name])
            if parameter.is_floating_point() and not dtype.is_floating_point:
                raise InputError(
                    f"{spec.origin} holds quantised weights: {name} is stored as {dtype}. Use the model that they "
                    "were made from."
                )
        self._late_state = spec.late_state(model)
        self._files.check_unread({*self.own_name, *self._late_state}, _harmless(model, spec.weights))

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        if name in self._added:
            return self._added[name][rows or slice(None)]
        return self._files.read(self.stored_name[name], rows)

    def release(self) -> None:
        self._added = {}
        self._files.release()

    def load_buffers(self, model: nn.Module) -> None:
        for name, buffer in persistent_buffers(model).items():
            if name in self.stored_name:
                buffer.copy_(self.read(name))
        for name, value in self._late_state.items():
            path, _, leaf = name.rpartition(".")
            if leaf == EXTRA_STATE:
                model.get_submodule(path).set_extra_state(value)
            else:
                model.get_submodule(path).register_buffer(leaf, value)


def _harmless(model: nn.Module, weights: Weights) -> set[str]:
    """Stored tensors that the model computes for itself, or that its class says to pass over."""
    while isinstance(weights, WeightsView):
        weights = weights.base
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers()} - {"weight"}
    patterns = internals.ignored_weights(model)
    return {
        name
        for name in weights.shapes
        if name.rpartition(".")[2] in computed or any(re.search(pattern, name) for pattern in patterns)
    }


def is_in(part: PartConfig, *paths: str) -> bool:
    return any(covers(pattern, name) for pattern in part.match for path in paths for name in {path, base_name(path)})


def part_of(parts: Mapping[str, PartConfig], *paths: str) -> PartConfig:
    """The settings of one module or parameter, which has several paths if it is tied. A later part wins."""
    merged = PartConfig()
    for part in parts.values():
        if is_in(part, *paths):
            vars(merged).update({key: value for key, value in vars(part).items() if value is not None})
    return merged


def check_patterns(key: str, patterns: Iterable[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if not any(covers(pattern, path) for path in paths):
            names = {name for path in paths for name in path.split(".") if not name.isdigit()}
            raise InputError(f"{key}: '{pattern}' matches no module with parameters. {suggest(pattern, names)}")


def apply_parts(name: str, model: nn.Module, parts: Mapping[str, PartConfig]) -> None:
    """Freezes the frozen parts. Adapters and the trained parts beside them are set up when the model is built."""
    if not parts:
        return
    paths = paths_by_parameter(model)
    own_names = [path for own in paths.values() for path in own]
    base_names = [base_name(path) for path in own_names]
    for label, part in parts.items():
        # The two sides of an adapter may differ in their rates, but not in their mode.
        check_patterns(f"models.{name}.parts.{label}.match", part.match, base_names + ([] if part.mode else own_names))
    for parameter, own in paths.items():
        if part_of(parts, *map(base_name, own)).mode == "frozen":
            parameter.requires_grad_(False)
    trained = [own for parameter, own in paths.items() if parameter.requires_grad]
    if not trained:
        raise InputError(
            f"models.{name}.parts leave nothing of {name} to train. A later part overrides an earlier one."
        )
    for label, part in parts.items():
        if (part.lr or part.weight_decay is not None) and not any(is_in(part, *own) for own in trained):
            raise InputError(
                f"models.{name}.parts.{label} has its own lr or weight_decay, but nothing in it is trained. "
                f"Set models.{name}.parts.{label}.mode=train, or lora."
            )

"""A model's architecture and base weights, and the reader that gives those by the model's own names."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models import internals
from trainer.models.weights import Weights, WeightsView
from trainer.sharding.meta_device import build_without_weights
from trainer.sharding.modules import EXTRA_STATE, Traits, canonical_names, persistent_buffers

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

    def added_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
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

"""What the core needs to know about a model, whichever library it comes from."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.models.weights import Weights
from trainer.sharding.blocks import Traits
from trainer.sharding.meta_device import build_without_weights

EXTRA_STATE_FILE = "extra_state.pt"
"""Beside a model's weights, with the entries of its `state_dict` that are no tensors."""


class ModelSpec(ABC):
    """A model's architecture and the files that hold its base weights."""

    origin: str
    traits: Traits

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
        return {name: name for name in model.state_dict()}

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

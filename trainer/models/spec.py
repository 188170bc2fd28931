"""What the core needs to know about a model, whichever library it comes from."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.models.building import build_without_weights
from trainer.models.building import parameters_on_meta as parameters_on_meta
from trainer.models.building import replace_parameters as replace_parameters
from trainer.models.weights import Weights

EXTRA_STATE = "_extra_state"
EXTRA_STATE_FILE = "extra_state.pt"
"""Beside a model's weights, with the entries of its `state_dict` that are no tensors."""


@dataclass(frozen=True)
class Traits:
    """How a model may be cut into units and called."""

    block_classes: tuple[str, ...] = ()
    """The default for `wrap.classes`, and the blocks that activation checkpointing recomputes."""
    methods: tuple[str, ...] = ()
    """Entry points other than `forward`."""
    exact_inputs: tuple[str, ...] = ()
    """Keyword inputs that must not be rounded to the compute dtype."""
    overflows_in_fp16: bool = False
    lora_targets: tuple[str, ...] = ()
    """The default for `lora.targets`; every linear layer if empty."""
    stage_classes: tuple[str, ...] = ()
    """Modules around several blocks, or the model itself, which may be one unit if they are small enough.

    Each must be called as a whole, and return everything of it that a loss may read.
    """
    constant_buffers: tuple[str, ...] = ()
    """Buffers that training never changes. The checkpoint of a LoRA leaves them to the base's files."""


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

    @abstractmethod
    def stored_names(self, model: nn.Module) -> dict[str, str]:
        """Maps the model's own names to the names in its files."""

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


class AdaptedSpec(ModelSpec):
    """A frozen base model with small trained additions. A checkpoint holds only those."""

    base: ModelSpec

    def config_files(self) -> list[Path]:
        return self.base.config_files()

    def late_state(self, model: nn.Module) -> dict[str, Any]:
        return self.base.late_state(model)

    @abstractmethod
    def merge(self, own_name: str, weight: torch.Tensor, adapter: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A base weight with the adapter's change added."""

    @abstractmethod
    def export_adapter(self, adapter: Mapping[str, torch.Tensor], folder: Path) -> None: ...


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    saved = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def unset_buffers(model: nn.Module) -> list[str]:
    """Those that are None, and that `state_dict` holds once a pass has set them."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is None and name not in module._non_persistent_buffers_set
        if not type(module).__module__.startswith("torch.")  # a norm that keeps no statistics
    ]


def canonical_names(model: nn.Module) -> dict[str, str]:
    """Maps every state-dict name to the first name of its tensor; the two differ only for tied weights."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for name, buffer in dict(model.named_buffers(remove_duplicate=False)).items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer.to(device))

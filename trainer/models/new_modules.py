"""Models that a `_target_` builds: new modules, and users' own classes with weights from a folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.config.schema import ModelConfig
from trainer.config.targets import find
from trainer.errors import InputError
from trainer.models.hub import Location
from trainer.models.pretrained import DiffusersSpec, LoadableSpec, stock_loading_lines
from trainer.models.spec import Traits, canonical_names
from trainer.models.weights import MadeWeights, WeightFiles, Weights
from trainer.seeding import derive_seed


def seeded_weights(construct: Callable[[], nn.Module], seed: int, name: str) -> dict[str, torch.Tensor]:
    """Every rank builds the same whole module and takes its rows, so the start is the same on any layout."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "init", name))
        module = construct()
    state = module.state_dict()
    return {key: state[key] for key in canonical_names(module).values()}


class TargetSpec(LoadableSpec):
    def __init__(self, name: str, config: ModelConfig, seed: int, traits: Traits, location: Location | None) -> None:
        self._name, self._target, self._arguments = name, str(config._target_), config.args
        self.traits, self.is_new = traits, location is None
        self.origin = location.path if location else self._target
        self._empty: Any = self.build_empty()
        self._location, self._seed, self._is_trained = location, seed, config.trained

    def find_weights(self) -> Weights:
        stem = DiffusersSpec.stem if hasattr(self._empty, "save_config") else "model"
        if self._location:
            return WeightFiles(self._location.fetch_weights("", stem, None), stem)
        # A checkpoint holds a trained module whole, so its start need not be the same bits on another machine.
        recipe = f"{self._target} {sorted(self._arguments.items())}" if self._is_trained else None
        return MadeWeights(lambda: seeded_weights(self.construct, self._seed, self._name), stem, recipe)

    def construct(self) -> nn.Module:
        key, kind = f"models.{self._name}", find(f"models.{self._name}._target_", self._target)
        try:
            takes_config = getattr(kind, "config_class", None)  # transformers
            module = kind(takes_config(**self._arguments)) if takes_config else kind(**self._arguments)
        except (TypeError, ValueError, OSError) as error:
            raise InputError(f"{key}: cannot build {self._target} from {key}.args: {error}") from None
        if not isinstance(module, nn.Module):
            raise InputError(f"{key}._target_={self._target} gives a {type(module).__name__}, not an nn.Module.")
        return module

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        return {name: name for name in model.state_dict() if name in self.weights.shapes}

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        if hasattr(self._empty, "save_config"):
            self._empty.save_config(folder)
        elif hasattr(self._empty, "save_pretrained"):
            self._empty.config.architectures, self._empty.config.dtype = [type(self._empty).__name__], dtype
            self._empty.config.save_pretrained(folder)
        else:
            (folder / "config.json").write_text(
                json.dumps({"_target_": self._target, "args": self._arguments}, indent=2)
            )

    def loading_lines(self, variable: str, path: str) -> list[str]:
        kind = type(self._empty)
        if hasattr(kind, "from_pretrained"):
            return stock_loading_lines(kind.__module__, kind.__name__, variable, path)
        module, _, name = self._target.rpartition(".")
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._arguments.items())
        return [
            "from safetensors.torch import load_model",
            f"from {module} import {name}",
            f"{variable} = {name}({arguments})",
            f"load_model({variable}, {f'{path}/model.safetensors'!r})",
        ]

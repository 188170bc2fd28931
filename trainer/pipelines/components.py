"""Model specs for diffusers and transformers classes."""

import importlib
import json
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainer.errors import InputError
from trainer.models.spec import ModelSpec, Traits
from trainer.models.weights import WeightFiles, read_json
from trainer.pipelines.hub import Location


def library_class(library: str, name: str) -> Any:
    """Only classes that ship with the two libraries: code in a model's folder is never run."""
    found = getattr(importlib.import_module(library), name, None) if library in SPECS else None
    if found is None:
        raise InputError(f"{library}.{name} is not a class of the installed diffusers or transformers.")
    return found


class PretrainedSpec(ModelSpec):
    library: ClassVar[str]
    stem: ClassVar[str]

    def __init__(
        self, class_name: str, location: Location, subfolder: str, variant: str | None, traits: Traits
    ) -> None:
        self.class_name, self.traits = class_name, traits
        self.origin = str(Path(location.path, subfolder))
        self.config = read_json(location.root / subfolder / "config.json")
        self.weights = WeightFiles(location.fetch_weights(subfolder, self.stem, variant), self.stem, variant)

    @abstractmethod
    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]: ...

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        (folder / "config.json").write_text(json.dumps(self._exported_config(dtype), indent=2) + "\n")


class DiffusersSpec(PretrainedSpec):
    library, stem = "diffusers", "diffusion_pytorch_model"
    # The attention blocks of early VAEs, Stable Diffusion 1.5's among them, are stored under these names.
    _OLD_ATTENTION = (("query", "to_q"), ("key", "to_k"), ("value", "to_v"), ("proj_attn", "to_out.0"))

    def construct(self) -> nn.Module:
        return library_class(self.library, self.class_name).from_config(self.config)

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        names: dict[str, str] = {}
        for own in model.state_dict():
            spellings = [own, *(own.replace(f".{new}.", f".{old}.") for old, new in self._OLD_ATTENTION)]
            if stored := next((name for name in spellings if name in self.weights.tensors), None):
                names[own] = stored
        return names

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.config


class TransformersSpec(PretrainedSpec):
    library, stem = "transformers", "model"

    def construct(self) -> nn.Module:
        kind = library_class(self.library, self.class_name)
        return kind(kind.config_class.from_dict(dict(self.config)))

    def stored_names(self, model: Any) -> dict[str, str]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        own_names, names = model.state_dict(), {}
        for stored in self.weights.tensors:
            renamed, _ = rename_source_key(stored, renamings, [], model.base_model_prefix, own_names)
            if renamed in own_names or stored in own_names:
                names[renamed if renamed in own_names else stored] = stored
        return names

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        # transformers loads weights in the dtype that the config names.
        config = {key: value for key, value in self.config.items() if key != "torch_dtype"}
        return config | {"dtype": str(dtype).removeprefix("torch.")}


SPECS: dict[str, type[PretrainedSpec]] = {"diffusers": DiffusersSpec, "transformers": TransformersSpec}

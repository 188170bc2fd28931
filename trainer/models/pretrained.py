"""Model specs for diffusers and transformers classes."""

import importlib
import json
import shutil
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainer.errors import InputError
from trainer.models.hub import Location
from trainer.models.spec import ModelSpec, Traits
from trainer.models.weights import WeightFiles, Weights, read_json

_COMPANIONS = (
    "*token*.json",
    "*processor_config.json",
    "generation_config.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.jinja",
)


def library_class(library: str, name: str) -> Any:
    """Only classes that ship with the two libraries: code in a model's folder is never run."""
    found = getattr(importlib.import_module(library), name, None) if library in SPECS else None
    if found is None:
        raise InputError(f"{library}.{name} is not a class of the installed diffusers or transformers.")
    return found


def stock_loading_lines(module: str, class_name: str, variable: str, path: str) -> list[str]:
    module = library if (library := module.split(".")[0]) in SPECS else module
    return [f"from {module} import {class_name}", f"{variable} = {class_name}.from_pretrained({path!r})"]


class LoadableSpec(ModelSpec):
    is_new = False
    """True if its weights are in no file."""

    @abstractmethod
    def loading_lines(self, variable: str, path: str) -> list[str]:
        """Python that opens the model in `path`."""


class PretrainedSpec(LoadableSpec):
    library: ClassVar[str]
    stem: ClassVar[str]

    def __init__(
        self, class_name: str, location: Location, subfolder: str, variant: str | None, traits: Traits
    ) -> None:
        self.class_name, self.location, self.traits = class_name, location, traits
        self.folder = location.root / subfolder
        self.origin = str(Path(location.path, subfolder))
        self.config = read_json(self.folder / "config.json")
        self._subfolder, self._variant = subfolder, variant

    def find_weights(self) -> Weights:
        return WeightFiles(
            self.location.fetch_weights(self._subfolder, self.stem, self._variant), self.stem, self._variant
        )

    def _companions(self) -> list[Path]:
        """A model that stands alone has its tokenizer and processor beside it."""
        return sorted({file for pattern in _COMPANIONS for file in self.folder.glob(pattern)})

    def config_files(self) -> list[Path]:
        return [self.folder / "config.json", *self._companions()]

    @abstractmethod
    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]: ...

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        (folder / "config.json").write_text(json.dumps(self._exported_config(dtype), indent=2) + "\n")
        for file in self._companions():
            shutil.copyfile(file, folder / file.name)

    def loading_lines(self, variable: str, path: str) -> list[str]:
        return stock_loading_lines(self.library, self.class_name, variable, path)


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
            if stored := next((name for name in spellings if name in self.weights.shapes), None):
                names[own] = stored
        return names

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.config


class TransformersSpec(PretrainedSpec):
    library, stem = "transformers", "model"

    def construct(self) -> nn.Module:
        kind = library_class(self.library, self.class_name)
        if self.class_name.startswith("Auto"):
            config = library_class(self.library, "AutoConfig").for_model(**self.config)
            return kind.from_config(config, trust_remote_code=False)
        return kind(kind.config_class.from_dict(dict(self.config)))

    def stored_names(self, model: Any) -> dict[str, str]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        own_names, names = model.state_dict(), {}
        for stored in self.weights.shapes:
            renamed, _ = rename_source_key(stored, renamings, [], model.base_model_prefix, own_names)
            if renamed in own_names or stored in own_names:
                names[renamed if renamed in own_names else stored] = stored
        return names

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        # transformers loads weights in the dtype that the config names.
        config = {key: value for key, value in self.config.items() if key != "torch_dtype"}
        return config | {"dtype": str(dtype).removeprefix("torch.")}


SPECS: dict[str, type[PretrainedSpec]] = {"diffusers": DiffusersSpec, "transformers": TransformersSpec}


def pretrained_spec(name: str, location: Location, target: str | None, traits: Traits) -> PretrainedSpec | None:
    """None unless the folder is of a diffusers or transformers model, and `target` leaves it to that library."""
    subfolder = name if (location.root / name / "config.json").is_file() else ""
    file = location.root / subfolder / "config.json"
    config = read_json(file) if file.is_file() else {}
    library = "diffusers" if "_class_name" in config else "transformers" if "model_type" in config else None
    if not library or (target and not target.startswith(f"{library}.")):
        return None
    stated = config.get("_class_name") or (config.get("architectures") or ["AutoModel"])[0]
    class_name = target.rpartition(".")[2] if target else stated
    library_class(library, class_name)
    return SPECS[library](class_name, location, subfolder, None, traits)

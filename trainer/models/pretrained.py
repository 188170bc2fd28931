"""Model specs for diffusers and transformers classes."""

import copy
import functools
import importlib
import inspect
import json
import re
import shutil
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from trainer.errors import InputError, some_of, suggest
from trainer.models import internals
from trainer.models.conversions import (
    ConvertedWeights,
    SelectedWeights,
    TowerWeights,
    differing_ties,
    tower_paths,
    unfit_parameters,
)
from trainer.models.float8 import decoded
from trainer.models.hub import Location
from trainer.models.single_files import SingleFileWeights
from trainer.models.spec import ModelSpec
from trainer.models.weights import MadeWeights, WeightFiles, Weights, WeightsView, read_json
from trainer.seeding import derive_seed
from trainer.sharding.meta_device import parameters_on_meta, seeded
from trainer.sharding.modules import Traits, persistent_buffers, replace_parameters

_ALLOW_RESIZING = "ignore_mismatched_sizes"
_QUANTISED = "holds quantised weights. Use the model that they were made from."
_REFUSED_FIELDS = {
    "quantization_config": _QUANTISED,
    "compression_config": _QUANTISED,
    "transformers_weights": "names its own weight file. Load it in transformers, and save it again.",
}
_COMPANIONS = (
    "*token*.json",
    "*processor_config.json",
    "*vocab*.json",
    "*.spm",
    "*.codes",
    "*.tokenizer",
    "byte_maps.json",
    "chat_template.json",
    "dict.txt",
    "emoji.json",
    "normalizer.json",
    "word_*.json",
    "generation_config.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.jinja",
)


def library_class(library: str, name: str) -> Any:
    """Only classes that ship with the two libraries: code in a model's folder is never run."""
    found = getattr(importlib.import_module(library), name, None) if library in SPECS else None
    if not isinstance(found, type):
        raise InputError(f"{library}.{name} is not a class of the installed diffusers or transformers.")
    return found


def stock_loading_lines(module: str, class_name: str, variable: str, path: str) -> list[str]:
    module = library if (library := module.split(".")[0]) in SPECS else module
    return [f"from {module} import {class_name}", f"{variable} = {class_name}.from_pretrained({path!r})"]


@dataclass(frozen=True)
class Request:
    """What `models.<name>` asks of the model at its `path`. A pipeline's own component must fit its files as it is."""

    name: str
    seed: int = 0
    args: Mapping[str, Any] = field(default_factory=dict)


class LoadableSpec(ModelSpec):
    is_new = False
    """True if some of its weights are in no file, so that an export must hold it even if it is frozen."""

    def is_pretrained(self) -> bool:
        return not self.is_new

    @abstractmethod
    def loading_lines(self, variable: str, path: str) -> list[str]:
        """Python that opens the model in `path`."""


class PretrainedSpec(LoadableSpec):
    library: ClassVar[str]
    stem: ClassVar[str]
    single_file: SingleFileWeights | None = None
    """Holds the weights, in place of the folder that has the config."""

    def __init__(
        self,
        class_name: str,
        location: Location,
        subfolder: str,
        variant: str | None,
        traits: Traits,
        request: Request | None = None,
    ) -> None:
        self.class_name, self.location, self.traits = class_name, location, traits
        self.folder = location.root / subfolder
        self.origin = str(Path(location.path, subfolder))
        self.config = read_json(self.folder / "config.json")
        self._subfolder, self._variant, self._request = subfolder, variant, request
        self._overrides = dict(request.args) if request else {}
        self._overrides.pop(_ALLOW_RESIZING, None)
        self._new_parameters: list[str] = []
        for part in (self.config, *(value for value in self.config.values() if isinstance(value, dict))):
            for key in (key for key in _REFUSED_FIELDS if part.get(key)):
                raise InputError(f"{self.origin} {_REFUSED_FIELDS[key]} Its config.json sets {key}.")
        if request:
            self._apply(request)

    @abstractmethod
    def _apply(self, request: Request) -> None:
        """Makes `config` that of the model that was asked for."""

    def is_pretrained(self) -> bool:
        return True

    def use_single_file(self, weights: SingleFileWeights) -> None:
        weights.stem = self.stem
        self.single_file = self.weights = weights
        self.origin = str(weights.files[0])

    def find_weights(self) -> Weights:
        folder = self.location.fetch_weights(self._subfolder, self.stem, self._variant)
        return decoded(WeightFiles(folder, self.stem, self._variant))

    def _refuse_unknown(self, request: Request, keys: Iterable[str], valid: Iterable[str]) -> None:
        for key in keys:
            raise InputError(f"models.{request.name}.args: {self.class_name} has no '{key}'. {suggest(key, valid)}")

    def _completed(self, weights: Weights, stored_names: Mapping[str, str], model: nn.Module) -> Weights:
        """With new tensors for a head, or for what `args` added. Other gaps stay, and the reader refuses them."""
        missing, resized = unfit_parameters(model, weights, stored_names)
        if not (request := self._request) or not stored_names:
            return weights
        if not (missing or resized):  # `args` may have left tensors out, as fewer layers do
            return SelectedWeights(weights, stored_names) if self._overrides else weights
        if not self._overrides and (resized or not all(self._may_be_missing(name, model) for name in missing)):
            return weights
        inner = [name for name in resized if not self._is_head(name, model)]
        if inner and not request.args.get(_ALLOW_RESIZING):
            raise InputError(
                f"models.{request.name}.args change the shape of {some_of(inner)}. To start those anew, add "
                f"models.{request.name}.args.{_ALLOW_RESIZING}=true."
            )
        self._new_parameters, self.is_new = [*missing, *resized], True

        def make() -> dict[str, torch.Tensor]:
            with seeded(derive_seed(request.seed, "init", request.name)):
                started = self._initialised(self._new_parameters)
            state, buffers = started.state_dict(), persistent_buffers(started)
            stored_shapes = {own: weights.shapes[stored] for own, stored in stored_names.items()}
            new_buffers = [name for name, buffer in buffers.items() if stored_shapes.get(name) != buffer.shape]
            return {name: state[name] for name in (*self._new_parameters, *new_buffers)}

        return SelectedWeights(weights, stored_names, MadeWeights(make, self.stem, recipe=None))

    def _is_head(self, name: str, model: Any) -> bool:
        return False

    def _may_be_missing(self, name: str, model: Any) -> bool:
        return False

    def _initialised(self, names: list[str]) -> nn.Module:
        """The model, with at least these parameters at the values that its library starts them with."""
        return self.construct()

    def notices(self) -> list[str]:
        if self.single_file:
            return self.single_file.notices()
        if not (self._request and self._new_parameters):
            return []
        return [
            f"{self._request.name}: {self.origin} has no weights that fit {some_of(self._new_parameters)}. "
            "They are newly initialised, and of no use until they are trained."
        ]

    def _companions(self) -> list[Path]:
        """A model that stands alone has its tokenizer and processor beside it."""
        return sorted({file for pattern in _COMPANIONS for file in self.folder.glob(pattern)})

    def config_files(self) -> list[Path]:
        return [self.folder / "config.json", *self._companions()]

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        return self.config

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        (folder / "config.json").write_text(json.dumps(self._exported_config(dtype), indent=2) + "\n")
        for file in self._companions():
            shutil.copyfile(file, folder / file.name)

    def loading_lines(self, variable: str, path: str) -> list[str]:
        return stock_loading_lines(self.library, self.class_name, variable, path)


class DiffusersSpec(PretrainedSpec):
    library, stem = "diffusers", "diffusion_pytorch_model"
    # Of the attention blocks of early VAEs, Stable Diffusion 1.5's among them.
    old_names: ClassVar = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}

    def _apply(self, request: Request) -> None:
        valid = list(inspect.signature(library_class(self.library, self.class_name).__init__).parameters)[1:]
        self._refuse_unknown(request, self._overrides.keys() - valid, valid)
        self.config = internals.override_config(self.config, self._overrides)

    def construct(self) -> nn.Module:
        try:
            return library_class(self.library, self.class_name).from_config(self.config)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"Cannot build {self.class_name} from the config of {self.origin}: {error}") from None

    def find_weights(self) -> Weights:
        files = super().find_weights()
        if any(".proj_attn." in name for name in files.shapes):
            files.needs_one_file = True  # diffusers knows the old names only in a model that is not split
        if not self._overrides:
            return files
        model = self.build_empty()
        return self._completed(files, self.names_in(files, model), model)


class TransformersSpec(PretrainedSpec):
    library, stem = "transformers", "model"
    _is_tower = False
    _untied: tuple[str, ...] = ()

    @functools.cached_property
    def _settings(self) -> tuple[Any, dict[str, Any]]:
        """The config as `from_pretrained` reads it, and those of `args` that go to the constructor."""
        kind, is_auto = library_class(self.library, self.class_name), self.class_name.startswith("Auto")
        try:
            if is_auto:
                config = library_class(self.library, "AutoConfig").from_pretrained(self.folder, trust_remote_code=False)
            else:
                config = kind.config_class.from_pretrained(self.folder)
            if not self._overrides:
                return config, {}
            return type(config).from_dict(config.to_dict(), return_unused_kwargs=True, **self._overrides)
        except Exception as error:  # the checks of a config raise classes of their own
            raise InputError(f"{self.origin} has no valid config for {self.class_name}: {error}") from None

    def _apply(self, request: Request) -> None:
        if self._overrides.keys() & {"dtype", "torch_dtype"}:
            raise InputError(
                f"models.{request.name}.args takes no dtype. Set precision or models.{request.name}.dtype."
            )
        config, unused = self._settings
        options = inspect.signature(library_class(self.library, self.class_name).__init__).parameters
        self._refuse_unknown(request, unused.keys() - options.keys(), [*config.to_dict(), "num_labels"])
        if not self._overrides and self.class_name in (self.config.get("architectures") or ()):
            return
        model: Any = self.build_empty()
        own_type, inner = model.config.model_type, [part for part in self.config.values() if isinstance(part, dict)]
        self._is_tower = model.config.base_config_key in self.config or (
            own_type != self.config["model_type"] and any(part.get("model_type") == own_type for part in inner)
        )
        if self._is_tower or self._overrides:
            self.config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}

    def construct(self) -> nn.Module:
        kind, (config, options) = library_class(self.library, self.class_name), self._settings
        if self.class_name.startswith("Auto"):
            build = functools.partial(kind.from_config, trust_remote_code=False)
        else:
            build = functools.partial(internals.build_from_config, kind)
        try:  # in the config's own dtype, buffers would be rounded for good
            model = build(copy.deepcopy(config), dtype=torch.float32, **options)
        except (TypeError, ValueError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"Cannot build {self.class_name} from the config of {self.origin}: {reason}") from None
        for name in self._untied:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, copy.deepcopy(model.get_parameter(name)))
            del internals.tied_weights(model)[name]
        return model

    def find_weights(self) -> Weights:
        files, model = super().find_weights(), self.build_empty()
        weights: WeightsView = ConvertedWeights(files, model)
        if self._is_tower:
            weights = self._of_tower(files, weights, model)
        if untied := differing_ties(model, weights):
            self._untied = tuple(untied)
            model = self.build_empty()
        complete = self._completed(weights, weights.stored_names, model)
        if self.is_new:
            self.config["architectures"] = [type(model).__name__]
        return complete

    def follow_checkpoint(self, names: Collection[str]) -> None:
        """Version 0.1 tied whatever the config ties, even where the files hold two different tensors."""
        if self.weights:  # finding them decides what is untied
            self._untied = tuple(name for name in self._untied if name in names)

    def _of_tower(self, files: Weights, found: WeightsView, tower: nn.Module) -> WeightsView:
        """The library finds CLIP's towers by itself, but not those of most vision-language models."""
        missing, _ = unfit_parameters(tower, found, found.stored_names)
        if all(self._may_be_missing(name, tower) for name in missing) and found.stored_names:
            return SelectedWeights(found, found.stored_names)
        class_name = _stated_class(read_json(self.folder / "config.json"))
        whole = TransformersSpec(class_name, self.location, self._subfolder, self._variant, self.traits).build_empty()
        if len(paths := tower_paths(whole, tower)) != 1:
            count = f"several, at {some_of(paths)}" if paths else "none"
            raise InputError(f"{self.origin} must have one {type(tower).__name__} in it, and has {count}.")
        return TowerWeights(ConvertedWeights(files, whole), whole, paths[0], tower)

    def _is_head(self, name: str, model: Any) -> bool:
        return model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")

    def _may_be_missing(self, name: str, model: Any) -> bool:
        """Files that lack a part of the body's numbered blocks are damaged, or of another model."""
        is_optional = any(re.search(pattern, name) for pattern in internals.optional_weights(model))
        return is_optional or self._is_head(name, model) or not any(part.isdigit() for part in name.split("."))

    def _initialised(self, names: list[str]) -> nn.Module:
        """Only these parameters take memory."""
        with parameters_on_meta():
            model: Any = self.construct()
        new = [model.get_parameter(name) for name in names]
        replace_parameters(model, {p: nn.Parameter(torch.zeros(p.shape, dtype=p.dtype)) for p in new})
        internals.initialise_again(model)
        return model

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        # transformers loads weights in the dtype that the config names.
        config = {key: value for key, value in self.config.items() if key != "torch_dtype"}
        return config | {"dtype": str(dtype).removeprefix("torch.")}


SPECS: dict[str, type[PretrainedSpec]] = {"diffusers": DiffusersSpec, "transformers": TransformersSpec}


def _stated_class(config: dict[str, Any]) -> str:
    return config.get("_class_name") or (config.get("architectures") or ["AutoModel"])[0]


def pretrained_spec(request: Request, location: Location, target: str | None, traits: Traits) -> PretrainedSpec | None:
    """None unless the folder is of a diffusers or transformers model, and `target` leaves it to that library."""
    subfolder = request.name if (location.root / request.name / "config.json").is_file() else ""
    file = location.root / subfolder / "config.json"
    config = read_json(file) if file.is_file() else {}
    library = "diffusers" if "_class_name" in config else "transformers" if "model_type" in config else None
    if not library or (target and not target.startswith(f"{library}.")):
        return None
    class_name = target.rpartition(".")[2] if target else _stated_class(config)
    library_class(library, class_name)
    return SPECS[library](class_name, location, subfolder, None, traits, request)

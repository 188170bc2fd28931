"""The pipeline of no family: each model is what its own `path` or `_target_` says."""

import copy
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from trainer.config.copies import DENOISER, inherit, resolve_sources
from trainer.config.layouts import apply_layout
from trainer.config.references import stored
from trainer.config.schema import Config
from trainer.errors import InputError, some_of, suggest
from trainer.families.base import Adapters, Pipeline
from trainer.models.hub import Location
from trainer.models.lora import LoraSpec
from trainer.models.lora_files import PEFT_FILE, find_adapter_file
from trainer.models.lora_names import KnownNames
from trainer.models.lora_settings import PEFT_CONFIG
from trainer.models.new_modules import TargetSpec
from trainer.models.pretrained import LoadableSpec, PretrainedSpec, TransformersSpec, pretrained_spec
from trainer.models.settings import WIDTH_OF, ModelConfig
from trainer.models.spec import AdaptedSpec, ModelSpec
from trainer.redaction import redact
from trainer.sharding.blocks import Traits


class ListedModels(Pipeline):
    traits: ClassVar[dict[str, Traits]] = {}
    options: ClassVar[tuple[str, ...]] = ()
    """The `pipeline.*` keys that this family reads."""
    has_single_file: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for key, value in vars(config.pipeline).items():
            if value not in (None, {}) and key not in ("_target_", *self.options):
                raise InputError(f"pipeline.{key} does not apply to this pipeline.{self.why_no_option(key)}")
        if config.export.single_file and not self.has_single_file:
            raise InputError("export.single_file applies to the pipelines sd15, sd21 and sdxl.")
        self.open()
        self.bases: dict[str, LoadableSpec] = {}
        self.specs = {}
        resolve_sources(config, getattr(self, "denoiser", None))
        for name in config.models:
            self._add(name)

    def _add(self, name: str, waiting: tuple[str, ...] = ()) -> None:
        """After the models that it refers to."""
        if name in waiting:
            raise InputError(f"models.{name}.args need the width of {name} itself.")
        if name in self.specs:
            return
        model = self.config.models[name]
        for other in filter(None, [model.source, *self._width_references(name).values()]):
            self._add(other, (*waiting, name))
        if model.source:
            inherit(name, model, self.config.models[model.source])
        self.bases[name] = self.bases[model.source] if model.source else self.base_spec(name)
        if model.ema_of:
            self.specs[name] = self.specs[model.ema_of]
        else:
            self.specs[name] = self._adapted(name) if model.mode == "lora" else self.bases[name]

    def _width_references(self, name: str) -> dict[str, str]:
        """The arguments of a model that are written `width_of:<model>`, with those models."""
        references = {}
        for key, value in self.config.models[name].args.items():
            if isinstance(value, str) and value.startswith(WIDTH_OF):
                other = value.removeprefix(WIDTH_OF)
                other = getattr(self, "denoiser", other) if other == DENOISER else other
                if other not in self.config.models:
                    known = suggest(other, self.config.models)
                    raise InputError(f"models.{name}.args.{key}: there is no model '{other}'. {known}")
                references[key] = other
        return references

    def width_of(self, name: str) -> int:
        """The channels of a model's features."""
        config = getattr(self.bases[name].build_empty(), "config", None)
        if not isinstance(width := getattr(config, "hidden_size", None), int):
            tower = f"Set models.{name}._target_ to one of its towers, such as transformers.CLIPVisionModel."
            advice = tower if hasattr(config, "vision_config") else "Give a number."
            raise InputError(f"width_of:{name} is not known, since {name} has no config.hidden_size. {advice}")
        return width

    def why_no_option(self, key: str) -> str:
        """A sentence, after a space, for a `pipeline.*` key that is not among `options`."""
        return ""

    def open(self) -> None:
        """Finds the files that `base_spec` needs."""

    def built_in_traits(self, name: str) -> Traits:
        return self.traits.get(name, Traits())

    def traits_of(self, name: str) -> Traits:
        traits = self.built_in_traits(name)
        return dataclasses.replace(
            traits, methods=tuple(dict.fromkeys([*traits.methods, *self.config.models[name].methods]))
        )

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        """`arguments` for a new module come before the user's own."""
        return self.spec_of(name, self.config.models[name], arguments)

    def spec_of(self, name: str, model: ModelConfig, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        traits = self.traits_of(name)
        if model.path and find_adapter_file(model.path) and not Path(model.path, name).expanduser().is_dir():
            raise InputError(
                f"models.{name}.path: {model.path} is a LoRA. Give it as models.{name}.lora.path, and its base here."
            )
        file = Path(model.path or "").expanduser()
        weight_file = file if model._target_ and file.is_file() else None
        location = Location(f"models.{name}.path", model.path) if model.path and not weight_file else None
        if location and (spec := pretrained_spec(name, location, model._target_, traits, model.args, self.config.seed)):
            return spec
        if not model._target_:
            found = f"{model.path} is not a diffusers or transformers model" if model.path else "it has no path"
            raise InputError(f"models.{name}._target_ is not set, and {found}.")
        widths = {key: self.width_of(other) for key, other in self._width_references(name).items()}
        model = dataclasses.replace(model, args=(arguments or {}) | model.args | widths)
        written = stored(dataclasses.replace(self.config, models={name: model})).models[name].args
        return TargetSpec(name, model, self.config.seed, traits, location or weight_file, written)

    def adapter_path(self, name: str) -> str | None:
        return self.config.models[name].lora.path

    def _adapted(self, name: str) -> LoraSpec:
        if not self.bases[name].is_pretrained():
            raise InputError(f"models.{name}.mode=lora needs pretrained weights, and {name} is a new module.")
        model = self.config.models[name]
        options = dataclasses.replace(model.lora, path=self.adapter_path(name))
        known_names = self.known_lora_names(self.config.origin_of(name))
        spec = LoraSpec(name, self.bases[name], options, self.config.seed, model.parts, known_names)
        layers = {path: [size.rank, size.alpha] for path, size in spec.recorded_sizes.items()}
        model.lora = dataclasses.replace(model.lora, rank=spec.usual.rank, layers=layers)
        return spec

    def copy_adapters(self, name: str, like: ModelConfig, source: ModelSpec | None = None) -> None:
        """Gives a copy the adapters of a model with the settings `like`, and the LoRA file of its `source`."""
        model, own = self.config.models[name], self.specs[name]
        for option in ("rank", "alpha", "targets") if isinstance(own, LoraSpec) else ():
            if getattr(own.options, option) not in (None, getattr(like.lora, option)):  # type: ignore[attr-defined]
                raise InputError(
                    f"{name} starts with the adapters of {model.copy_of}, so leave models.{name}.lora.{option} unset. "
                    f"To start it from the base, set models.{name}.from_base=true."
                )
        sizes = source.sizes if isinstance(source, LoraSpec) else like.lora.layers
        layers = {path: list(size) for path, size in sizes.items()}
        model.lora = dataclasses.replace(model.lora, layers=layers, frozen=not model.trained)
        model.mode, model.parts = "lora", model.parts or copy.deepcopy(like.parts)
        self.specs[name] = spec = self._adapted(name)
        if isinstance(source, LoraSpec):
            spec.start = source.start
        self.specs |= {average: spec for average, followed in self.config.ema_models.items() if followed == name}
        apply_layout(self.config, {})  # an EMA of the copy mirrors it again

    def check_new_run(self) -> None:
        for name, spec in self.bases.items():
            is_given = self.config.models[name].source or self.adapter_path(name) or self.config.checkpoint.init_from
            if isinstance(spec, TransformersSpec) and (spec.folder / PEFT_CONFIG).is_file() and not is_given:
                raise InputError(
                    f"{spec.origin} also has an {PEFT_CONFIG}, whose adapter transformers would load with it. Set "
                    f"models.{name}.mode=lora, and models.{name}.lora.path to its {PEFT_FILE}. Or move those two away."
                )

    def known_lora_names(self, name: str) -> KnownNames:
        return KnownNames()

    def warnings(self) -> list[str]:
        notices = dict.fromkeys(line for spec in self.bases.values() for line in spec.notices())
        return [*notices, *self._unused_lora_layers()]

    def _unused_lora_layers(self) -> list[str]:
        """Of what is in a LoRA file, and taken by none of the models that start from it."""
        starts = [spec.start for spec in self.specs.values() if isinstance(spec, LoraSpec) and spec.start]
        left = {start.file.path.resolve(): {*start.file.layers, *start.file.others} for start in starts}
        for start in starts:
            left[start.file.path.resolve()] -= start.taken
        return [
            f"{len(names)} layer(s) of {file} are left out, such as {some_of(sorted(names), 2)}. To keep them, give "
            "the model that they are for mode=lora and the same path, and lora.frozen=true if it is not to train."
            for file, names in left.items()
            if names
        ]

    def hub_ids(self) -> list[str]:
        locations = [spec.location for spec in self.bases.values() if isinstance(spec, PretrainedSpec)]
        return sorted(
            {location.path for location in locations if location.on_hub and redact(location.path) == location.path}
        )

    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """A frozen pretrained model is not copied."""
        return [name for name, spec in self.bases.items() if name in changed or spec.is_new]

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        for name, tensors in adapters.items():
            spec = self.specs[name]
            assert isinstance(spec, AdaptedSpec)
            spec.export_adapter(tensors, folder / f"{name}_lora")

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        return "\n".join(dict.fromkeys(self.loading_lines(self.bases, folder, shown_as)))

    def loading_lines(self, names: Collection[str], folder: Path, shown_as: str | None) -> list[str]:
        lines, shown = [], Path(shown_as or folder)
        for name in names:
            spec = self.bases[name]
            if (folder / name).is_dir():
                lines += spec.loading_lines(name, str(shown / name))
            elif (folder / f"{name}_lora").is_dir():
                is_public = isinstance(spec, PretrainedSpec) and spec.location.on_hub
                lines += spec.loading_lines(name, "THE_BASE_MODEL" if shown_as and not is_public else spec.origin)
            if (folder / f"{name}_lora").is_dir():
                adapter = str(shown / f"{name}_lora")
                lines += ["from peft import PeftModel", f"{name} = PeftModel.from_pretrained({name}, {adapter!r})"]
        return lines

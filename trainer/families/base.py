"""The models of a run, each from its own `path` or `_target_`. This is `pipeline=none`, and every family's base."""

import copy
import dataclasses
from abc import ABC
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from trainer.data.cache import Cache
from trainer.errors import InputError, some_of, suggest
from trainer.families.components import choices_that
from trainer.fields import find_class
from trainer.models.hub import Location
from trainer.models.lora import LoraSpec
from trainer.models.lora_files import PEFT_CONFIG, PEFT_FILE, find_adapter_file
from trainer.models.lora_helper import HelperLora
from trainer.models.lora_layers import left_out
from trainer.models.lora_names import KnownNames
from trainer.models.new_modules import TargetSpec
from trainer.models.pretrained import LoadableSpec, PretrainedSpec, Request, TransformersSpec, pretrained_spec
from trainer.models.settings import (
    DENOISER,
    WIDTH_OF,
    ModelConfig,
    check_model_arguments,
    inherit,
    mirror_averages,
    resolve_sources,
)
from trainer.models.spec import ModelSpec
from trainer.redaction import redact
from trainer.sharding.modules import Traits

if TYPE_CHECKING:
    from trainer.config.schema import Config
    from trainer.families.new_tokens import NewTokens

DEMO_MODELS = Path(__file__).resolve().parent.parent / "demo"
Adapters = Mapping[str, Mapping[str, torch.Tensor]]
"""By model, then by the model's own parameter name."""


class Pipeline(ABC):
    """Creating one finds or downloads its configs and checks them against the run's."""

    description: ClassVar[str]
    """What a task that needs this class asks the user for."""
    published: ClassVar[Mapping[str, Mapping[str, tuple[str, str, dict[str, Any]]]]] = {}
    """For `plan` without a download. By hub id, then by model: its library, its class and its config."""
    traits: ClassVar[dict[str, Traits]] = {}
    options: ClassVar[tuple[str, ...]] = ()
    """The `pipeline.*` keys that this family reads."""
    denoiser: str = ""
    has_single_file: ClassVar[bool] = False
    bundled_models: ClassVar[tuple[str, ...]] = ()
    real_command: ClassVar[str | None] = None
    """A demo has its `bundled_models` from the package. These settings train real ones."""
    skipped: Collection[str] = ()
    """Models whose weights neither the run nor its export needs."""
    has_image_processor = False
    """Its stock processor scales the images, so by default it is given them at their full size."""

    edits_images: ClassVar[bool] = False
    """Each prompt comes with a source image: the conditioning image of its example."""
    makes_video: ClassVar[bool] = False
    """Its pixels and latents have an axis of time, after the channels."""
    absent: Collection[str] = ()
    """Models that the family's config lists, and that this one of its pipelines does not have."""
    masks_prompts: ClassVar[bool] = False
    """The denoiser ignores the padding of a `TemplateTokenizer`, so a micro-batch is cut to its longest prompt."""
    new_tokens: "NewTokens | None" = None

    def __init__(self, config: "Config") -> None:
        self.config = config
        self.caches: dict[str, Cache] = {}
        """By model: the outputs to read instead of calling it."""
        self.specs: dict[str, ModelSpec] = {}
        """One for each model in `config.models`."""
        self.bases: dict[str, LoadableSpec] = {}
        """The same models without their adapters."""
        self.helper_loras: dict[str, HelperLora] = {}
        for key, value in vars(config.pipeline).items():
            if value not in (None, {}) and key not in ("_target_", *self.options):
                raise InputError(f"pipeline.{key} does not apply to this pipeline.{self.why_no_option(key)}")
        if config.export.single_file and not self.has_single_file:
            able = choices_that(lambda family: family.has_single_file)
            raise InputError(f"export.single_file applies to the pipelines {able}.")
        self.open()
        resolve_sources(config.models, self.denoiser)
        for name in config.models:
            self._add(name)
        self.finish_open()
        if config.data.resolution % self.size_multiple:
            raise InputError(f"data.resolution={config.data.resolution} must be a multiple of {self.size_multiple}.")

    @classmethod
    def accepts(cls, pipeline: "Pipeline") -> bool:
        """Whether a task that needs this class can run on `pipeline`."""
        return isinstance(pipeline, cls)

    @property
    def denoisers(self) -> tuple[str, ...]:
        """Several, if each has timesteps of its own."""
        return (self.denoiser,) if self.denoiser else ()

    @property
    def inpaints(self) -> bool:
        """Whether each prompt comes with a mask, and with the rest of its example."""
        return False

    @property
    def is_conditioned(self) -> bool:
        """Whether each prompt comes with pixels from an example, such as the source of an edit or a first frame."""
        return self.edits_images or self.inpaints

    @property
    def size_multiple(self) -> int:
        """What each side of an image must be a multiple of."""
        return 1

    # The models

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
        self._open_helper_lora(name)

    def _open_helper_lora(self, name: str) -> None:
        model = self.config.models[name]
        options = model.helper_lora
        if not options.path:
            options.fingerprint = None
            return
        if not (model.trained or model.source):
            raise InputError(f"models.{name}.helper_lora applies to a model that trains, and {name} is frozen.")
        if model.source and options == self.config.models[model.source].helper_lora:
            self.helper_loras[name] = self.helper_loras[model.source]
            return
        known_names = self.known_lora_names(self.config.origin_of(name))
        self.helper_loras[name] = HelperLora(name, self.bases[name], options, known_names)
        options.fingerprint = self.helper_loras[name].fingerprint()

    def _width_references(self, name: str) -> dict[str, str]:
        """The arguments of a model that are written `width_of:<model>`, with those models."""
        references = {}
        for key, value in self.config.models[name].args.items():
            if isinstance(value, str) and value.startswith(WIDTH_OF):
                other = value.removeprefix(WIDTH_OF)
                other = self.denoiser if other == DENOISER and self.denoiser else other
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

    def open(self) -> None:  # noqa: B027
        """Finds the files that `base_spec` needs."""

    def finish_open(self) -> None:  # noqa: B027
        """Checks the models in `bases`, and loads what goes with them, such as tokenizers."""

    def transformers_spec(self, name: str) -> TransformersSpec:
        spec = self.bases[name]
        if not isinstance(spec, TransformersSpec):
            raise InputError(f"models.{name}.path must be a transformers model.")
        return spec

    def built_in_traits(self, name: str) -> Traits:
        return self.traits.get(name, Traits())

    def traits_of(self, name: str) -> Traits:
        traits = self.built_in_traits(name)
        return dataclasses.replace(
            traits, methods=tuple(dict.fromkeys([*traits.methods, *self.config.models[name].methods]))
        )

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        """`arguments` for a new module come before the user's own."""
        model, traits = self.config.models[name], self.traits_of(name)
        if name in self.bundled_models:
            if model.path:
                raise InputError(f"The demo's learning rates and data would ruin {model.path}. Use {self.real_command}")
            model = dataclasses.replace(model, path=str(DEMO_MODELS / name))
        if model.path and find_adapter_file(model.path) and not Path(model.path, name).expanduser().is_dir():
            raise InputError(
                f"models.{name}.path: {model.path} is a LoRA. Give it as models.{name}.lora.path, and its base here."
            )
        file = Path(model.path or "").expanduser()
        weight_file = file if model._target_ and file.is_file() else None
        location = Location(f"models.{name}.path", model.path) if model.path and not weight_file else None
        request = Request(name, self.config.seed, model.args)
        if location and (spec := pretrained_spec(request, location, model._target_, traits)):
            return spec
        if not model._target_:
            found = f"{model.path} is not a diffusers or transformers model" if model.path else "it has no path"
            raise InputError(f"models.{name}._target_ is not set, and {found}.")
        widths = {key: self.width_of(other) for key, other in self._width_references(name).items()}
        model = dataclasses.replace(model, args=(arguments or {}) | model.args | widths)
        return TargetSpec(name, model, self.config.seed, traits, location or weight_file)

    def adapter_path(self, name: str) -> str | None:
        return self.config.models[name].lora.path

    def _adapted(self, name: str) -> LoraSpec:
        if not self.bases[name].is_pretrained():
            raise InputError(f"models.{name}.mode=lora needs pretrained weights, and {name} is a new module.")
        model = self.config.models[name]
        options = dataclasses.replace(model.lora, path=self.adapter_path(name))
        known_names = self.known_lora_names(self.config.origin_of(name))
        spec = LoraSpec(name, self.bases[name], options, self.config.seed, model.parts, known_names)
        if self.merges_adapters:
            spec.check_mergeable()
        layers = {path: [size.rank, size.alpha] for path, size in spec.recorded_sizes.items()}
        model.lora = dataclasses.replace(model.lora, kind=spec.kind, factor=spec.factor, rank=spec.usual.rank)
        model.lora.layers = layers
        return spec

    def copy_adapters(self, name: str, like: ModelConfig, source: ModelSpec | None = None) -> None:
        """Gives a copy the adapters of a model with the settings `like`, and the LoRA file of its `source`."""
        model, own = self.config.models[name], self.specs[name]
        for option in ("kind", "factor", "rank", "alpha", "targets") if isinstance(own, LoraSpec) else ():
            if getattr(own.options, option) not in (None, getattr(like.lora, option)):  # type: ignore[attr-defined]
                raise InputError(
                    f"{name} starts with the adapters of {model.copy_of}, so leave models.{name}.lora.{option} unset. "
                    f"To start it from the base, set models.{name}.from_base=true."
                )
        sizes = source.sizes if isinstance(source, LoraSpec) else like.lora.layers
        layers = {path: list(size) for path, size in sizes.items()}
        model.lora = dataclasses.replace(model.lora, layers=layers, frozen=not model.trained)
        model.lora.kind, model.lora.factor = like.lora.kind, like.lora.factor
        model.mode, model.parts = "lora", model.parts or copy.deepcopy(like.parts)
        self.specs[name] = spec = self._adapted(name)
        if isinstance(source, LoraSpec):
            spec.start = source.start
        self.specs |= {average: spec for average, followed in self.config.ema_models.items() if followed == name}
        mirror_averages(self.config.models)

    def known_lora_names(self, name: str) -> KnownNames:
        return KnownNames()

    def follow_adapters(self, saved: Mapping[str, ModelConfig]) -> None:
        """A run that recorded no `lora.layers` had those of its settings, whichever file it started from."""
        for name, model in saved.items():
            spec = self.specs.get(name)
            has_none = model.mode == "lora" and not model.lora.layers
            if has_none and isinstance(spec, LoraSpec) and spec.options.path and not spec.options.layers:
                spec.use_configured_sizes()
                lora = self.config.models[name].lora
                lora.rank, lora.layers = spec.usual.rank, {}

    # Before a run

    def skip_all_but(self, used: Collection[str]) -> None:  # noqa: B027 (most exports need every model)
        """Called before `fetch`. It may set `skipped`."""

    def limit_captions(self, tokens: int) -> None:  # noqa: B027
        """For `plan`, in a family that `masks_prompts`: no caption is longer."""

    def used_specs(self) -> dict[str, ModelSpec]:
        return {name: spec for name, spec in self.specs.items() if name not in self.skipped}

    def fetch(self) -> None:
        """Finds or downloads every weight file, so that nothing later in a long run needs the network."""
        for spec in self.used_specs().values():
            spec.weights  # noqa: B018 (found on first use)

    def config_files(self) -> dict[str, Path]:
        """The bases' files, other than weights, that decide what is learned. A name starts with its model's."""
        return {f"{name}/{file.name}": file for name, spec in self.specs.items() for file in spec.config_files()}

    def check_new_run(self) -> None:
        """Refuses files that a run which has already been trained on them may go on with."""
        for name, spec in self.bases.items():
            is_given = self.config.models[name].source or self.adapter_path(name) or self.config.checkpoint.init_from
            if isinstance(spec, TransformersSpec) and (spec.folder / PEFT_CONFIG).is_file() and not is_given:
                raise InputError(
                    f"{spec.origin} also has an {PEFT_CONFIG}, whose adapter transformers would load with it. Set "
                    f"models.{name}.mode=lora, and models.{name}.lora.path to its {PEFT_FILE}. Or move those two away."
                )

    def notice(self) -> str | None:
        """Shown when a run starts."""
        if not self.real_command:
            return None
        command = f"python -m trainer {self.real_command}"
        return f"This is the demo: tiny models learn about shapes. For real ones, run\n  {command}"

    def sample_warnings(self) -> list[str]:
        """Of `sample.*` settings that this family, with these models, cannot obey."""
        return []

    def warnings(self) -> list[str]:
        notices = dict.fromkeys(line for spec in self.bases.values() for line in spec.notices())
        return [*notices, *self._unused_lora_layers()]

    def _unused_lora_layers(self) -> list[str]:
        """Of what is in a LoRA file, and taken by none of the models that read it."""
        starts = [spec.start for spec in self.specs.values() if isinstance(spec, LoraSpec) and spec.start]
        by_remedy = {
            "mode=lora and the same path, and lora.frozen=true if it is not to train": starts,
            "the same helper_lora.path": [helper.start for helper in self.helper_loras.values()],
        }
        return [
            f"{len(names)} layer(s) of {file} are left out, such as {some_of(sorted(names), 2)}. To keep them, give "
            f"the model that they are for {remedy}."
            for remedy, own in by_remedy.items()
            for file, names in left_out(own).items()
        ]

    # Exports

    @property
    def merges_adapters(self) -> bool:
        return self.config.export.merge_lora or self.config.export.single_file

    def hub_ids(self) -> list[str]:
        """The base models that came from the hub."""
        locations = [spec.location for spec in self.bases.values() if isinstance(spec, PretrainedSpec)]
        return sorted(
            {location.path for location in locations if location.on_hub and redact(location.path) == location.path}
        )

    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """Writes what belongs to no model, such as an index. Returns the models to write, the `changed` among them.

        A frozen pretrained model is not copied.
        """
        return [name for name, spec in self.bases.items() if name in changed or spec.is_new]

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        for name, tensors in adapters.items():
            spec = self.specs[name]
            assert isinstance(spec, LoraSpec)
            spec.export_adapter(tensors, folder / f"{name}_lora")

    def finish_export(self, folder: Path) -> None:  # noqa: B027 (few families have a second form)
        """Adds whatever is made from the exported models."""

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        """Python that opens the export in `folder`. With `shown_as` for its path, no local path appears."""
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


def open_pipeline(config: "Config", *, with_weights: bool = True) -> Pipeline:
    check_model_arguments(config.models)
    pipeline = find_class("pipeline._target_", config.pipeline._target_, Pipeline)(config)
    if with_weights:
        pipeline.fetch()
    return pipeline

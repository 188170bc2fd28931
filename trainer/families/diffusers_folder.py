"""A pipeline that is stored as diffusers stores one: `model_index.json`, and a folder for each component."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file

from trainer.errors import InputError, some_of
from trainer.families import single_file
from trainer.families.base import Adapters, Pipeline
from trainer.families.components import built_in_families, is_built_in
from trainer.models.hub import CONFIG_FILES, Location
from trainer.models.lora import LoraSpec, has_only_adapters, stored_form
from trainer.models.lora_files import (
    DIFFUSERS_FILE,
    DIFFUSERS_SETTINGS,
    DISTILLED_FROM,
    EXPERTS,
    KOHYA_FILE,
    OUR_METADATA,
    find_adapter_file,
    of_expert,
)
from trainer.models.lora_names import KnownNames, KohyaNaming, Originals, no_originals
from trainer.models.pretrained import SPECS, LoadableSpec, PretrainedSpec, library_class
from trainer.models.single_files import OF_TEXT_ENCODERS, Misfit, open_file
from trainer.models.weights import Weights, file_patterns, read_json
from trainer.storage.files import EXPORT_MARKER, digest, write_atomically


class DiffusersFolder(Pipeline):
    stock_class: ClassVar[str]
    other_stock_classes: ClassVar[tuple[str, ...]] = ()
    """Further pipelines that it trains. Once one is open, `stock_class` is that one."""
    optional_models: ClassVar[tuple[str, ...]] = ()
    """Those of `traits` that only some of its pipelines have. Once one is open, the run knows only its own."""
    options: ClassVar[tuple[str, ...]] = ("path", "revision", "variant", "config_path")
    stock_lora_models: ClassVar[tuple[str, ...]]
    """Those whose adapters the stock `load_lora_weights` reads."""
    kohya_naming: ClassVar[KohyaNaming | None] = None
    """For `lora_kohya.safetensors`. None is the usual one for the denoiser's class."""
    denoiser_spec: ClassVar[type[PretrainedSpec] | None] = None
    """For a denoiser that must be built in a way of its own."""
    single_file_sign: ClassVar[str | None] = None
    """A part of a tensor's name by which a file in the original layout is known to be of this family."""

    def path(self) -> str:
        if not self.config.pipeline.path:
            raise InputError("pipeline.path is not set.")
        return self.config.pipeline.path

    def open(self) -> None:
        path, options = self.path(), self.config.pipeline
        self._file = self.open_single_file(path)
        """Holds the denoiser, and perhaps the other models. The rest of the pipeline is at `_location`."""
        if self._file:
            path = options.config_path or single_file.configs_for(self._file, type(self))
            self._location = _configs_at(path, options.revision)
        elif options.config_path:
            raise InputError("pipeline.config_path applies only when pipeline.path is a single file.")
        else:
            self._location = Location("pipeline.path", path, options.revision)
        index_file = self._location.root / "model_index.json"
        if not index_file.is_file():
            raise InputError(f"{self._location.key}: {path} is not a diffusers pipeline: it has no model_index.json.")
        self.index = index = read_json(index_file)
        if index.get("_class_name") not in (self.stock_class, *self.other_stock_classes):
            raise self._other_family(self._location.key, path, str(index.get("_class_name")))
        self.stock_class = index["_class_name"]  # type: ignore[misc]
        if self._file and "safety_checker" in index:  # as `from_single_file` leaves it out
            self.index = index | {"safety_checker": [None, None], "requires_safety_checker": False}
        self._components = {name: entry for name, entry in self.index.items() if _is_component(entry)}
        self._leave_out([name for name in self.optional_models if name not in self._components])
        if withheld := [
            name for name in self.traits if name in self.config.models and not self.config.models[name].export
        ]:
            raise InputError(f"models.{withheld[0]}.export=false does not apply: a pipeline needs all its own models.")
        # The first pipelines on the hub have no folders: all their files lie beside the index.
        self._is_flat = (self._location.root / "scheduler_config.json").is_file()
        self._marked: dict[str, Any] = {}
        """The settings of the scheduler that a single file has changed."""
        if self.denoiser == "unet" and (file := self._file_of(self.denoiser) or self._file):
            self._obey_marks(file)

    def _obey_marks(self, file: Weights) -> None:
        """A UNet's file may say how it is to be sampled. The scheduler that does so is kept in the cache."""
        scheduler = self.load("scheduler")
        if single_file.is_edm(file) and not type(scheduler).__name__.startswith("EDM"):
            raise InputError(
                f"{file.files[0]} is marked as an EDM model, but its configs give it a {type(scheduler).__name__}. "
                f"Set {self._location.key} to a pipeline with its EDM scheduler."
            )
        if not single_file.marked_scheduler(file):
            return
        scheduler, self._marked = single_file.with_settings(scheduler, single_file.marked_scheduler(file))
        text = scheduler.to_json_string()
        self._marked_folder = self.config.data.cache_root / "schedulers" / digest(text)
        self._marked_folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._marked_folder / scheduler.config_name, text)
        self._components["scheduler"] = entry = ["diffusers", type(scheduler).__name__]
        self.index = self.index | {"scheduler": entry}

    def _leave_out(self, absent: Collection[str]) -> None:
        self.absent = absent
        self.traits = {name: traits for name, traits in self.traits.items() if name not in absent}  # type: ignore[misc]
        for name in absent:
            self.config.models.pop(name, None)
        if absent and not self.config.trained_models:
            raise InputError(f"Every model is frozen, since {self.path()} has no {' and no '.join(absent)}.")

    def _subfolder(self, component: str) -> str:
        return "" if self._is_flat and not (self._location.root / component).is_dir() else component

    def _folder_of(self, component: str) -> Path:
        if component == "scheduler" and self._marked:
            return self._marked_folder
        return self._location.root / self._subfolder(component)

    def _files_of(self, component: str, pattern: str) -> list[Path]:
        """Of a component that is not one of the family's models."""
        if self._subfolder(component):
            return [file for file in self._folder_of(component).glob(pattern) if not file.name.startswith(".")]
        return [file for file in self._location.root.glob(f"{component}_config.json") if file.match(pattern)]

    def skip_all_but(self, used: Collection[str]) -> None:
        """A run that leaves the denoiser alone does not download it only to copy it into the export."""
        is_idle = self.denoiser in self.traits and not any(name in used for name in self.denoisers)
        if is_idle and self._location.on_hub and not (self._file or self.config.export.single_file):
            self.skipped = {name for name in self.traits if name not in used and not self._replacement(name)}

    def fetch(self) -> None:
        variant = self.config.pipeline.variant
        if variant and not any(map(self._variant, self.traits)):
            raise InputError(f"pipeline.variant: no model of {self.path()} has weights of a variant '{variant}'.")
        super().fetch()
        for name in () if self.skipped else self._other_components():
            if (self._location.root / name / "config.json").is_file():
                self._location.fetch_weights(name, "model", None)

    def _variant(self, name: str) -> str | None:
        """As in diffusers, a component that lacks the variant loads its usual weights."""
        variant = self.config.pipeline.variant
        return variant if variant and self._location.has_variant(self._subfolder(name), variant) else None

    def config_files(self) -> dict[str, Path]:
        files = {"model_index.json": self._location.root / "model_index.json"}
        for name in self._other_components():
            for file in (file for kind in CONFIG_FILES for file in self._files_of(name, kind)):
                if not file.name.startswith("model."):
                    files[Path(self._subfolder(name), file.name).as_posix()] = file
        return super().config_files() | dict(sorted(files.items()))

    @classmethod
    def _other_family(cls, key: str, path: object, found: str) -> InputError:
        families = built_in_families().items()
        choices = [f"pipeline={name}" for name, f in families if found in (f.stock_class, *f.other_stock_classes)]
        advice = f"Use {' or '.join(choices)}." if choices else "No pipeline= trains that."
        return InputError(f"{key}: {path} is a {found}, not a {cls.stock_class}. {advice}")

    @classmethod
    def _of_another_family(cls, file: Weights, key: str) -> InputError | None:
        family = single_file.family_of(file, cls)
        if not family or family.single_file_sign == cls.single_file_sign:
            return None
        return cls._other_family(key, file.files[0], family.stock_class)

    @classmethod
    def open_single_file(cls, path: str) -> Weights | None:
        """The file that `pipeline.path` names, if it names one."""
        if not Path(path).expanduser().is_file():
            return None
        file = open_file("pipeline.path", Path(path).expanduser())
        if not single_file.family_of(file, cls):
            raise InputError(
                f"pipeline.path: {path} does not hold a whole pipeline. Give one of its models as "
                "models.<name>.path, and a LoRA as models.<name>.lora.path."
            )
        if error := cls._of_another_family(file, "pipeline.path"):
            raise error
        if not cls.has_single_file:
            raise InputError(f"pipeline.path: this family loads from a diffusers folder or a hub id, not from {path}.")
        return file

    @classmethod
    def finish_skeleton(cls, folder: Path) -> None:
        """For `plan`: adds what the family loads besides its models, their tokenizers and a scheduler."""

    def load(self, component: str, kind: Any = None) -> Any:
        kind = kind or library_class(*self._entry(component))
        if kind.__module__.startswith("diffusers.") and "Pipeline" in kind.__name__:  # they import their folder's code
            raise InputError(f"pipeline.path: the {component} of {self.path()} is a {kind.__name__}.")
        # Or transformers would offer to run the code in that folder.
        options = {"trust_remote_code": False} if kind.__module__.startswith("transformers.") else {}
        try:
            return kind.from_pretrained(self._folder_of(component), **options)
        except (OSError, ValueError) as error:
            raise InputError(f"pipeline.path: cannot load the {component} of {self.path()}: {error}") from None

    def model_config(self, name: str) -> dict[str, Any]:
        return self.bases[name].config  # type: ignore[attr-defined]

    def _entry(self, component: str) -> list[str]:
        if component not in self._components:
            raise InputError(f"pipeline.path: {self.path()} has no {component}.")
        return self._components[component]

    def class_name(self, component: str) -> str:
        return self._entry(component)[1]

    def _relatives(self) -> Iterator[type["DiffusersFolder"]]:
        """This family. One that is not made from a built-in one then borrows from those with its class of denoiser."""
        yield type(self)
        if any(map(is_built_in, type(self).__mro__)) or self.denoiser not in self.traits:
            return
        for family in built_in_families().values():
            if any(each[family.denoiser][1] == self.class_name(self.denoiser) for each in family.published.values()):
                yield family

    @classmethod
    def usual_naming(cls, config: Mapping[str, Any]) -> KohyaNaming | None:
        """In place of `kohya_naming`, where it depends on the denoiser's config."""
        return None

    def naming(self) -> KohyaNaming:
        return self._naming_for(self.model_config(self.denoiser) if self.denoiser in self.traits else {})

    def _naming_for(self, config: Mapping[str, Any]) -> KohyaNaming:
        namings = (family.kohya_naming or family.usual_naming(config) for family in self._relatives())
        return next(filter(None, namings), KohyaNaming())

    def kohya_models(self) -> dict[str, LoraSpec]:
        """For the file of ComfyUI and the web UIs: the denoiser and the text encoders, if they have a LoRA."""
        named = [name for name in self.traits if name in self.denoisers or name.startswith("text_encoder")]
        return {name: spec for name in named if isinstance(spec := self.specs.get(name), LoraSpec)}

    def known_lora_names(self, name: str) -> KnownNames:
        if name in self.traits and name.startswith("text_encoder"):
            return KnownNames.of_text_encoder(name, self.class_name(name))
        return KnownNames.of_denoiser(self.naming()) if name in self.denoisers else KnownNames()

    def lora_file(self, usual: str, model: str) -> str:
        """Each of several experts has its own. A text encoder's adapters go with the first that trains."""
        if len(self.denoisers) < 2:
            return usual
        return of_expert(usual, model if model in self.denoisers else self.denoiser)

    def stock_reads(self, name: str, spec: LoraSpec) -> bool:
        """Whether `load_lora_weights` loads these adapters. It would drop the magnitudes of a text encoder's DoRA."""
        is_known_kind = spec.kind == "lora" or (spec.kind == "dora" and name in self.denoisers)
        return name in self.stock_lora_models and is_known_kind

    def warnings(self) -> list[str]:
        return [*super().warnings(), *self._not_in_the_file()] + [
            f"{name} has a trained part beside its LoRA, which only PEFT's form can hold: the export will have "
            f"{name}_lora/, and no {self.lora_file(KOHYA_FILE, name)}. "
            "For ComfyUI or a web UI, add export.merge_lora=true."
            for name, spec in self.kohya_models().items()
            if spec.trained_whole and not self.config.export.merge_lora
        ]

    def _not_in_the_file(self) -> list[str]:
        others = [name for name in self.traits if name not in self._from_files() and not self._replacement(name)]
        if not self._file:
            return self._unread_text_encoders([name for name in others if name.startswith("text_encoder")])
        if not others:
            return []
        return [
            f"{self.path()} holds no {', '.join(others)}, so they come from {self._location.path}. To use files of "
            f"your own, set models.{others[0]}.path."
        ]

    def _unread_text_encoders(self, from_base: list[str]) -> list[str]:
        """A fine-tune such as Pony has changed them too, and its denoiser does not work with the base's."""
        spec = self._from_files().get(self.denoiser)
        file = spec.single_file.base if spec and spec.single_file else None
        if not (from_base and file and any(name.startswith(OF_TEXT_ENCODERS) for name in file.shapes)):
            return []
        return [
            f"{file.files[0]} also holds a text encoder, but the run takes {', '.join(from_base)} from "
            f"{self.path()}. To use all of its models, give it as pipeline.path."
        ]

    def _from_files(self) -> dict[str, PretrainedSpec]:
        """The pipeline's own models that are read from single files."""
        own = {name: spec for name, spec in self.bases.items() if name in self.traits}
        return {name: spec for name, spec in own.items() if isinstance(spec, PretrainedSpec) and spec.single_file}

    def adapter_path(self, name: str) -> str | None:
        model = self.config.models[name]
        if model.lora.path or not (name in self.traits and model.path and model.mode == "lora"):
            return model.lora.path
        return model.path if find_adapter_file(model.path, name) and not _is_merged_export(model.path) else None

    def _replacement(self, name: str) -> str | None:
        path = self.config.models[name].path
        return None if path == self.adapter_path(name) else path

    def _file_of(self, name: str) -> Weights | None:
        """The single file that `models.<name>.path` names, if it names one."""
        path = self._replacement(name) if name in self.config.models else None
        if not path or not Path(path).expanduser().is_file() or find_adapter_file(path, name):
            return None
        return open_file(f"models.{name}.path", Path(path).expanduser(), sees_images=self.edits_images)

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name not in self.traits:
            return super().base_spec(name, arguments)
        if self.config.models[name]._target_ or self.config.models[name].args:
            raise InputError(
                f"models.{name}._target_ and .args do not apply: {name} is the pipeline's own, and takes a path."
            )
        (library, class_name), traits = self._entry(name), self.traits_of(name)
        library_class(library, class_name)
        kind = SPECS[library]
        if name in self.denoisers:
            kind = next((family.denoiser_spec for family in self._relatives() if family.denoiser_spec), kind)
        replacement, file = self._replacement(name), self._file_of(name)
        if file or not replacement:
            spec = kind(class_name, self._location, self._subfolder(name), self._variant(name), traits)
            if file:
                self._read_from(file, name, spec, f"models.{name}.path")
            elif self._file and len(self.denoisers) > 1:
                raise InputError(
                    f"pipeline.path: a file holds one expert, and {self._location.path} has several. Set pipeline.path "
                    f"to that, and give the files as {' and '.join(f'models.{each}.path' for each in self.denoisers)}."
                )
            elif self._file:
                self._read_from(self._file, name, spec, "pipeline.path")
            return spec
        # The model's own folder, or a pipeline to take it from.
        local = Path(replacement).expanduser()
        if find_adapter_file(replacement, name) and not (local / name).is_dir():
            raise InputError(
                f"models.{name}.path: {replacement} is a LoRA. To train it on, add models.{name}.mode=lora."
            )
        location = Location(f"models.{name}.path", replacement)
        subfolder = name if (location.root / name / "config.json").is_file() else ""
        spec = kind(class_name, location, subfolder, None, traits)
        held = spec.config.get("_class_name") or (spec.config.get("architectures") or [class_name])[0]
        if held != class_name:
            raise InputError(f"models.{name}.path: {replacement} holds a {held}, not a {class_name}.")
        return spec

    def originals_of(self, spec: PretrainedSpec) -> Originals:
        is_denoiser = self.denoiser in self.traits and spec.class_name == self.class_name(self.denoiser)
        return self._naming_for(spec.config).originals if is_denoiser else no_originals

    def _read_from(self, file: Weights, name: str, spec: PretrainedSpec, key: str) -> None:
        """The pipeline's own file need hold only the denoiser."""
        dtype = single_file.common_dtype(file) if file is self._file else None
        originals = self.originals_of(spec)
        try:
            weights = single_file.weights_in(file, name, spec, originals, sees_images=self.edits_images, dtype=dtype)
        except Misfit as misfit:
            advice = f"Its config comes from {self._location.key}: set that to the pipeline that it was made from."
            raise self._of_another_family(file, key) or InputError(f"{key}: {misfit} {advice}") from None
        if weights:
            spec.use_single_file(weights)
        elif name == self.denoiser or file is not self._file:
            raise self._of_another_family(file, key) or InputError(
                f"{key}: {file.files[0]} holds no {spec.class_name}, which the {name} of this pipeline is. Its tensors "
                f"are {some_of(sorted(file.shapes), 3)}."
            )

    def _other_components(self) -> list[str]:
        return [name for name in self._components if name not in self.traits]

    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """The pipeline is written whole, unless it is still exactly its base, or that with the user's single files."""
        added = [name for name in super().start_export(folder, changed) if name not in self.traits]
        replaced = [name for name in self.traits if self._replacement(name) and name not in self._from_files()]
        own = [name for name in self.traits if name in changed or name in replaced]
        if self.skipped or not (own or self.config.export.single_file):
            return [*own, *added]
        # A cache that diffusers filled lacks what its user switched off, such as the safety checker.
        absent = [name for name in self._other_components() if not self._files_of(name, "*.*")]
        index = self.index | {name: [None, None] for name in absent}
        (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
        for name in (name for name in self._other_components() if name not in absent):
            (folder / name).mkdir()
            for file in self._files_of(name, "*.*"):
                shutil.copyfile(file, folder / name / file.name)
            # The export loads without `variant=`, so a component that has only a variant takes the plain name.
            plain = folder / name / file_patterns("model", None)[0]
            for variant in (folder / name).glob(file_patterns("model", "*")[0]):
                variant.unlink() if plain.exists() else variant.rename(plain)
        return [*self.traits, *added]

    def lora_metadata(self) -> dict[str, str]:
        if not self.config.pipeline.few_step:
            return OUR_METADATA
        teachers = [model for model in self.config.models.values() if model.copy_of and not model.trained]
        return OUR_METADATA | {DISTILLED_FROM: "tuned" if any(each.mode == "lora" for each in teachers) else "base"}

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        tensors: dict[str, dict[str, torch.Tensor]] = {}
        settings: dict[str, dict[str, Any]] = {}
        others = dict(adapters)
        for name, spec in self.specs.items():
            if isinstance(spec, LoraSpec) and self.stock_reads(name, spec) and has_only_adapters(adapters[name]):
                file = self.lora_file(DIFFUSERS_FILE, name)
                prefix = f"{self.denoisers[0] if name in self.denoisers else name}."  # the same for any expert
                tensors.setdefault(file, {}).update(stored_form(others.pop(name), prefix))
                # Dropout is a setting of training, and this file is loaded to generate.
                fields = spec.peft_config().to_dict() | {"lora_dropout": 0.0}
                settings.setdefault(file, {}).update({prefix + field: value for field, value in fields.items()})
        for file, own in tensors.items():
            metadata = {DIFFUSERS_SETTINGS: json.dumps(settings[file], default=sorted, sort_keys=True)}
            save_file(own, folder / file, metadata=self.lora_metadata() | metadata)
        super().export_adapters(folder, others)

    def all_in_one_prefixes(self) -> dict[str, str]:
        """By model, in a family whose export is one file for all of them."""
        return {}

    def comfyui_notes(self) -> list[str]:
        """For the model card: what ComfyUI cannot tell from the files of `export.single_file`."""
        return []

    def lora_notes(self, folder: Path) -> list[str]:
        """For the model card: how ComfyUI takes the files of several experts."""
        files = {name: self.lora_file(KOHYA_FILE, name) for name in self.denoisers}
        return [
            f"`{file}` goes into ComfyUI's `models/loras`, for the {EXPERTS[name].replace('_', '-')} model alone."
            for name, file in files.items()
            if file != KOHYA_FILE and (folder / file).is_file()
        ]

    def lines_for_base(self) -> list[str]:
        """Python that gives the base `pipe` the settings that a whole export holds itself."""
        return []

    def _lines_to_open_base(self, folder: Path, shown_as: str | None) -> list[str]:
        """For an export that is not a whole pipeline. `pipe` has the models that it does hold."""
        base = self._location.path
        if shown_as and not self._location.on_hub:
            base = "THE_BASE_CONFIGS" if self._file else "THE_BASE_MODEL"
        given = [name for name in self.traits if (folder / name).is_dir()]
        lines = self.loading_lines(given, folder, shown_as)
        in_files = {name: spec for name, spec in self._from_files().items() if name not in given}
        opening = f"from_pretrained({base!r}"
        if self._file and self.all_in_one_prefixes() and not self._file.decoding:
            opening = f"from_single_file({'THE_BASE_MODEL' if shown_as else self.path()!r}, config={base!r}"
            in_files = {name: spec for name, spec in in_files.items() if self._replacement(name)}
        for name, spec in in_files.items():
            lines += single_file.loading_lines(name, spec, base, hides_folder=bool(shown_as))
            given += [name] * single_file.opens_in_diffusers(spec)
        arguments = "".join(f", {name}={name}" for name in given)
        lines += [f"from diffusers import {self.stock_class}", f"pipe = {self.stock_class}.{opening}{arguments})"]
        if self._marked:
            scheduler, settings = self.class_name("scheduler"), self._marked
            lines += [f"from diffusers import {scheduler}"]
            lines += [f"pipe.scheduler = {scheduler}.from_config(pipe.scheduler.config, **{settings})"]
        return lines + self.lines_for_base()

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        shown, is_whole = shown_as or str(folder), (folder / "model_index.json").is_file()
        if is_whole:
            lines = [
                f"from diffusers import {self.stock_class}",
                f"pipe = {self.stock_class}.from_pretrained({shown!r})",
            ]
        else:
            lines = self._lines_to_open_base(folder, shown_as)
        is_merged = self.merges_adapters and is_whole  # the LoRA files beside it are for the base
        for name in self.stock_lora_models:
            file = self.lora_file(DIFFUSERS_FILE, name)
            target = f", load_into_{name}=True" if name in self.denoisers[1:] else ""
            if (folder / file).is_file() and not is_merged:
                lines.append(f"pipe.load_lora_weights({shown!r}, weight_name={file!r}{target})")
        for name in (name for name in self.traits if (folder / f"{name}_lora").is_dir() and not is_merged):
            lines += [
                "from peft import PeftModel",
                f"PeftModel.from_pretrained(pipe.{name}, {f'{shown}/{name}_lora'!r})",
            ]
        lines += self.loading_lines([name for name in self.bases if name not in self.traits], folder, shown_as)
        return "\n".join(dict.fromkeys(lines))


def _configs_at(path: str, revision: str | None) -> Location:
    try:
        return Location("pipeline.config_path", path, revision)
    except InputError as error:
        raise InputError(f"{error} A single file has no configs or tokenizers, so those come from there.") from None


def _is_merged_export(path: str) -> bool:
    """With `export.single_file`, a pipeline has its LoRA merged in, and also beside it."""
    folder = Path(path).expanduser()
    is_export = (folder / EXPORT_MARKER).is_file() and (folder / "model_index.json").is_file()
    return is_export and bool(read_json(folder / EXPORT_MARKER).get("single_file"))


def _is_component(entry: object) -> bool:
    """A library and a class. Other lists in the index are settings of the pipeline, such as which layers it reads."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(part, str) for part in entry)

"""A pipeline that is stored as diffusers stores one: `model_index.json`, and a folder for each component."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from trainer.errors import InputError
from trainer.models import single_file
from trainer.models.hub import CONFIG_FILES, Location
from trainer.models.lora import DIFFUSERS_FILE, LoraSpec, find_adapter_file, stored_form
from trainer.models.pretrained import SPECS, LoadableSpec, library_class
from trainer.models.weights import file_patterns, read_json
from trainer.pipelines.base import Adapters
from trainer.pipelines.listed import ListedModels

_FAMILIES = {
    "StableDiffusionPipeline": "pipeline=sd15 or pipeline=sd21",
    "StableDiffusionXLPipeline": "pipeline=sdxl",
    "StableDiffusion3Pipeline": "pipeline=sd3",
    "FluxPipeline": "pipeline=flux",
    "Flux2KleinPipeline": "pipeline=flux2_klein",
    "QwenImagePipeline": "pipeline=qwen_image",
    "QwenImageEditPlusPipeline": "pipeline=qwen_image_edit",
    "ZImagePipeline": "pipeline=z_image",
}


class DiffusersFolder(ListedModels):
    stock_class: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ("path", "revision", "variant", "config_path")
    stock_lora_models: ClassVar[tuple[str, ...]]
    """Those whose adapters the stock `load_lora_weights` reads."""

    def path(self) -> str:
        if not self.config.pipeline.path:
            raise InputError("pipeline.path is not set.")
        return self.config.pipeline.path

    def open(self) -> None:
        path, options = self.path(), self.config.pipeline
        self._is_single_file = Path(path).expanduser().is_file()
        if self._is_single_file:
            self._refuse_other_family(single_file.stock_class_of(Path(path).expanduser()))
            if not self.has_single_file:
                raise InputError(
                    f"pipeline.path: this family loads from a diffusers folder or a hub id, not from {path}."
                )
            path = str(single_file.convert(Path(path).expanduser(), self.stock_class, self.config))
        elif options.config_path:
            raise InputError("pipeline.config_path applies only when pipeline.path is a single file.")
        self._location = Location("pipeline.path", path, options.revision)
        index_file = self._location.root / "model_index.json"
        if not index_file.is_file():
            raise InputError(f"pipeline.path: {path} is not a diffusers pipeline: it has no model_index.json.")
        self.index = index = read_json(index_file)
        self._refuse_other_family(str(index.get("_class_name")))
        self._components = {name: entry for name, entry in index.items() if isinstance(entry, list) and entry[0]}

    def fetch(self) -> None:
        super().fetch()
        for name in self._other_components():
            if (self._location.root / name / "config.json").is_file():
                self._location.fetch_weights(name, "model", None)

    def config_files(self) -> dict[str, Path]:
        root = self._location.root
        found = (
            file for name in self._other_components() for kind in CONFIG_FILES for file in (root / name).glob(kind)
        )
        own = [root / "model_index.json", *(file for file in found if not file.name.startswith((".", "model.")))]
        return super().config_files() | {file.relative_to(root).as_posix(): file for file in sorted(own)}

    def _refuse_other_family(self, found: str) -> None:
        if found != self.stock_class:
            advice = f"Use {_FAMILIES[found]}." if found in _FAMILIES else "No pipeline= trains that."
            raise InputError(f"pipeline.path: {self.path()} is a {found}, not a {self.stock_class}. {advice}")

    def load(self, component: str, kind: Any = None) -> Any:
        kind = kind or library_class(*self._entry(component))
        try:
            return kind.from_pretrained(self._location.root / component)
        except (OSError, ValueError) as error:
            raise InputError(f"pipeline.path: cannot load the {component} of {self.path()}: {error}") from None

    def model_config(self, name: str) -> dict[str, Any]:
        return self.bases[name].config  # type: ignore[attr-defined]

    def _entry(self, component: str) -> list[str]:
        if component not in self._components:
            raise InputError(f"pipeline.path: {self.path()} has no {component}.")
        return self._components[component]

    def adapter_path(self, name: str) -> str | None:
        model = self.config.models[name]
        is_adapter = name in self.traits and model.path and model.mode == "lora" and find_adapter_file(model.path)
        return model.lora.path or (model.path if is_adapter else None)

    def _replacement(self, name: str) -> str | None:
        path = self.config.models[name].path
        return None if path == self.adapter_path(name) else path

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name not in self.traits:
            return super().base_spec(name, arguments)
        if self.config.models[name]._target_ or self.config.models[name].args:
            raise InputError(f"models.{name} is the pipeline's own, and takes no _target_ or args. It takes a path.")
        (library, class_name), traits = self._entry(name), self.traits_of(name)
        library_class(library, class_name)
        if not (replacement := self._replacement(name)):
            return SPECS[library](class_name, self._location, name, self.config.pipeline.variant, traits)
        # The model's own folder, or a pipeline to take it from.
        local = Path(replacement).expanduser()
        if find_adapter_file(replacement) and not (local / name).is_dir():
            raise InputError(
                f"models.{name}.path: {replacement} is a LoRA. To train it on, add models.{name}.mode=lora."
            )
        location = Location(f"models.{name}.path", replacement)
        subfolder = name if (location.root / name / "config.json").is_file() else ""
        spec = SPECS[library](class_name, location, subfolder, None, traits)
        held = spec.config.get("_class_name") or (spec.config.get("architectures") or [class_name])[0]
        if held != class_name:
            raise InputError(f"models.{name}.path: {replacement} holds a {held}, not a {class_name}.")
        return spec

    def _other_components(self) -> list[str]:
        return [name for name in self._components if name not in self.traits]

    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """The pipeline is written whole, unless it is still exactly its base."""
        added = [name for name in super().start_export(folder, changed) if name not in self.traits]
        if not (
            self.config.export.single_file or any(name in changed or self._replacement(name) for name in self.traits)
        ):
            return added
        root = self._location.root
        shutil.copyfile(root / "model_index.json", folder / "model_index.json")
        for name in self._other_components():
            (folder / name).mkdir()
            for file in (root / name).glob("*.*"):
                shutil.copyfile(file, folder / name / file.name)
            # The export loads without `variant=`, so a component that has only a variant takes the plain name.
            plain = folder / name / file_patterns("model", None)[0]
            for variant in (folder / name).glob(file_patterns("model", "*")[0]):
                variant.unlink() if plain.exists() else variant.rename(plain)
        return [*self.traits, *added]

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        stock: dict[str, Any] = {}
        for name, spec in self.specs.items():
            if isinstance(spec, LoraSpec) and name in self.stock_lora_models:
                stock[f"{name}_lora_layers"] = stored_form(adapters[name])
                stock[f"{name}_lora_adapter_metadata"] = spec.peft_config().to_dict()
        if stock:
            library_class("diffusers", self.stock_class).save_lora_weights(folder, **stock)
        super().export_adapters(
            folder, {name: own for name, own in adapters.items() if name not in self.stock_lora_models}
        )

    def finish_export(self, folder: Path) -> None:
        if self.config.export.single_file:
            single_file.write(folder)

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        shown, opener = shown_as or str(folder), "from_pretrained"
        if not (folder / "model_index.json").is_file():
            base = "THE_BASE_MODEL" if shown_as and not self._location.on_hub else self.path()
            opener = "from_single_file" if self._is_single_file else opener
        else:
            base = shown
        lines = [f"from diffusers import {self.stock_class}", f"pipe = {self.stock_class}.{opener}({base!r})"]
        if (folder / DIFFUSERS_FILE).is_file():
            lines.append(f"pipe.load_lora_weights({shown!r}, weight_name={DIFFUSERS_FILE!r})")
        for name in (name for name in self.traits if (folder / f"{name}_lora").is_dir()):
            lines += [
                "from peft import PeftModel",
                f"PeftModel.from_pretrained(pipe.{name}, {f'{shown}/{name}_lora'!r})",
            ]
        lines += self.loading_lines([name for name in self.bases if name not in self.traits], folder, shown_as)
        return "\n".join(dict.fromkeys(lines))

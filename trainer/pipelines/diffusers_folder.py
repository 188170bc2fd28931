"""A pipeline that is stored as diffusers stores one: `model_index.json`, and a folder for each component."""

import shutil
from pathlib import Path
from typing import Any, ClassVar

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.spec import Traits
from trainer.models.weights import file_patterns, read_json
from trainer.pipelines.base import Pipeline
from trainer.pipelines.components import SPECS, PretrainedSpec, library_class
from trainer.pipelines.hub import Location


class DiffusersFolder(Pipeline):
    stock_class: ClassVar[str]
    traits: ClassVar[dict[str, Traits]]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._location = Location("pipeline.path", self.path(), config.pipeline.revision)
        index_file = self._location.root / "model_index.json"
        if not index_file.is_file():
            raise InputError(f"pipeline.path: {self.path()} is not a diffusers pipeline: it has no model_index.json.")
        index = read_json(index_file)
        if index.get("_class_name") != self.stock_class:
            raise InputError(f"pipeline.path: {self.path()} is a {index.get('_class_name')}, not a {self.stock_class}.")
        self._components = {name: entry for name, entry in index.items() if isinstance(entry, list) and entry[0]}
        specs = {name: self._spec(name) for name in config.models}
        self.specs = dict(specs)
        self.model_configs = {name: spec.config for name, spec in specs.items()}
        # Fetched now, so that an export at the end of a long run needs no network.
        for name in self._other_components():
            if (self._location.root / name / "config.json").is_file():
                self._location.fetch_weights(name, "model", None)

    def path(self) -> str:
        if not self.config.pipeline.path:
            raise InputError("pipeline.path is not set.")
        return self.config.pipeline.path

    def load(self, component: str) -> Any:
        kind = library_class(*self._entry(component))
        try:
            return kind.from_pretrained(self._location.root / component)
        except (OSError, ValueError) as error:
            raise InputError(f"pipeline.path: cannot load the {component} of {self.path()}: {error}") from None

    def _entry(self, component: str) -> list[str]:
        if component not in self._components:
            raise InputError(f"pipeline.path: {self.path()} has no {component}.")
        return self._components[component]

    def _spec(self, name: str) -> PretrainedSpec:
        library, class_name = self._entry(name)
        library_class(library, class_name)
        replacement = self.config.models[name].path
        if not replacement:
            return SPECS[library](class_name, self._location, name, self.config.pipeline.variant, self.traits[name])
        # The model's own folder, or a pipeline to take it from.
        location = Location(f"models.{name}.path", replacement)
        subfolder = name if (location.root / name / "config.json").is_file() else ""
        spec = SPECS[library](class_name, location, subfolder, None, self.traits[name])
        held = spec.config.get("_class_name") or (spec.config.get("architectures") or [class_name])[0]
        if held != class_name:
            raise InputError(f"models.{name}.path: {replacement} holds a {held}, not a {class_name}.")
        return spec

    def _other_components(self) -> list[str]:
        return [name for name in self._components if name not in self.specs]

    def export_shared_files(self, folder: Path) -> None:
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

    def how_to_load(self, folder: Path) -> str:
        return f"from diffusers import {self.stock_class}\npipe = {self.stock_class}.from_pretrained({str(folder)!r})"

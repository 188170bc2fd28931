"""A vision tower and a language model from transformers, with new modules between them."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models.pretrained import LoadableSpec, TransformersSpec
from trainer.models.weights import read_json
from trainer.pipelines.base import Pipeline
from trainer.pipelines.listed import ListedModels

BUNDLED = Path(__file__).resolve().parent.parent / "mini"


class VisionLanguage(ListedModels):
    description = "a vision tower and a language model, such as pipeline=vlm"

    @classmethod
    def accepts(cls, pipeline: Pipeline) -> bool:
        """A family of another class will do if it has the two things that a task uses."""
        has_both = hasattr(pipeline, "tokenizer") and hasattr(pipeline, "normalised")
        return super().accepts(pipeline) or (cls is VisionLanguage and has_both)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        language, vision = self._pretrained("language_model"), self._pretrained("vision_tower")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(language.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"models.language_model.path: cannot load its tokenizer: {error}") from None
        processor = vision.folder / "preprocessor_config.json"
        levels = read_json(processor) if processor.is_file() else {}
        self._mean, self._deviation = (torch.tensor(levels.get(f"image_{key}", [0.5] * 3)) for key in ("mean", "std"))
        if config.data.resolution % self.size_multiple:
            raise InputError(f"data.resolution={config.data.resolution} must be a multiple of {self.size_multiple}.")

    def _pretrained(self, name: str) -> TransformersSpec:
        spec = self.bases[name]
        if not isinstance(spec, TransformersSpec):
            raise InputError(f"models.{name}.path must be a transformers model.")
        return spec

    def _width(self, name: str) -> int:
        return AutoConfig.for_model(**self._pretrained(name).config).hidden_size

    @property
    def size_multiple(self) -> int:
        return self._pretrained("vision_tower").config.get("patch_size", 1)

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name == "projector":
            arguments = {"inputs": self._width("vision_tower"), "outputs": self._width("language_model")}
        elif name == "encoder":
            arguments = {"width": self._width("language_model")}
        return super().base_spec(name, arguments)

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """From -1 to 1, to what the vision tower was trained on."""
        return ((pixels + 1) / 2 - self._mean[:, None, None]) / self._deviation[:, None, None]


class TinyVisionLanguage(VisionLanguage):
    """The bundled pair, with random weights."""

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        model = self.config.models[name]
        if not (BUNDLED / name).is_dir():
            return super().base_spec(name, arguments)
        if model.path:
            raise InputError(f"The demo's learning rates and data would ruin {model.path}. Add pipeline=vlm.")
        return self.spec_of(name, dataclasses.replace(model, path=str(BUNDLED / name)))

    def notice(self) -> str | None:
        return (
            "This is the demo: tiny random models learn to caption shapes. For real ones, run\n"
            "  python -m trainer +experiment=llava pipeline=vlm data.path=<folder of captioned images>"
        )

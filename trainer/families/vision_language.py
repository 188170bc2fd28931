"""A vision tower and a language model from transformers, with new modules between them."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

from trainer.data.example import Example
from trainer.errors import InputError
from trainer.families import processors
from trainer.families.base import Pipeline
from trainer.models.pretrained import LoadableSpec, TransformersSpec, stock_loading_lines


class VisionLanguage(Pipeline):
    description = "a vision tower and a language model, such as pipeline=vlm"

    def finish_open(self) -> None:
        language, vision = self.transformers_spec("language_model"), self.transformers_spec("vision_tower")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(language.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"models.language_model.path: cannot load its tokenizer: {error}") from None
        self.has_image_processor = any(vision.folder.glob("*processor_config.json"))
        if self.has_image_processor:
            self._image_processor = _open_image_processor(vision, self.config.data.trained_resolutions[0])

    def _width(self, name: str) -> int:
        return AutoConfig.for_model(**self.transformers_spec(name).config).hidden_size

    @property
    def size_multiple(self) -> int:
        return self.transformers_spec("vision_tower").config.get("patch_size", 1)

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name == "projector":
            arguments = {"inputs": self._width("vision_tower"), "outputs": self._width("language_model")}
        elif name == "encoder":
            arguments = {"width": self._width("language_model")}
        return super().base_spec(name, arguments)

    def pixel_values(self, example: Example) -> torch.Tensor:
        if not self.has_image_processor:
            return example.pixels
        return processors.pixel_values(self._image_processor, example, self.config.data)

    def finish_export(self, folder: Path) -> None:
        if self.has_image_processor:
            self._image_processor.save_pretrained(folder / "image_processor")
            processors.replace_processor(self._image_processor, folder / "vision_tower")

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        lines = [super().how_to_load(folder, shown_as)]
        if (folder / "image_processor").is_dir():
            path = str(Path(shown_as or folder, "image_processor"))
            lines += stock_loading_lines("transformers", "AutoImageProcessor", "image_processor", path)
        return "\n".join(lines)


def _open_image_processor(tower: TransformersSpec, side: int) -> Any:
    """The tower's own. If that gives another size, it scales to `side` instead, and still crops or squeezes."""
    try:
        processor = AutoImageProcessor.from_pretrained(tower.folder, trust_remote_code=False)
        if not processors.gives_squares_of(processor, side):
            square = {"height": side, "width": side}
            size = {"shortest_edge": side} if "shortest_edge" in dict(processor.size) else square
            sizes = {"size": size, "crop_size": square}
            processor = AutoImageProcessor.from_pretrained(tower.folder, trust_remote_code=False, **sizes)
        if processors.gives_squares_of(processor, side):
            return processor
    except Exception as error:  # each processor raises what it likes
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot use the image processor of {tower.origin}: {reason}") from None
    raise InputError(f"The image processor of {tower.origin} cannot give squares of data.resolution={side}.")


class TinyVisionLanguage(VisionLanguage):
    """The bundled pair, with random weights."""

    bundled_models = ("vision_tower", "language_model")
    real_command = "+experiment=llava pipeline=vlm data.path=<folder of captioned images>"

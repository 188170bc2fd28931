"""Stock transformers processors: what they make of captioned images, and the family of one model with its own."""

import re
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image

from trainer.data.example import Example
from trainer.data.settings import DataConfig
from trainer.errors import InputError, suggest
from trainer.families.base import Adapters, Pipeline
from trainer.models.pretrained import library_class, stock_loading_lines

_MOST_ASPECT_RATIO = 64


def pixel_values(image_processor: Any, example: Example, data: DataConfig) -> torch.Tensor:
    """The processor sizes the image, unless the user has asked for crops or shapes that it does not make."""
    if data.crop == "random" or data.buckets or len(data.trained_resolutions) > 1:
        return normalised(image_processor, example.pixels)
    return processed(image_processor, example.image())


def processed(image_processor: Any, image: Image.Image) -> torch.Tensor:
    longest = _MOST_ASPECT_RATIO * min(image.size)
    if getattr(image_processor, "do_center_crop", False) and max(image.size) > longest:
        # It would scale the whole of a long thin image before it crops, which could fill the memory.
        left, top = (max(0, side - longest) // 2 for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    return image_processor([image], return_tensors="pt").pixel_values[0]


def normalised(image_processor: Any, pixels: torch.Tensor) -> torch.Tensor:
    """From -1 to 1, to the processor's levels."""
    levels = (pixels + 1) / 2 * (255 * image_processor.rescale_factor if image_processor.do_rescale else 255)
    if not image_processor.do_normalize:
        return levels
    mean = torch.tensor(image_processor.image_mean).reshape(-1, 1, 1)
    return (levels - mean) / torch.tensor(image_processor.image_std).reshape(-1, 1, 1)


def gives_squares_of(image_processor: Any, side: int) -> bool:
    return processed(image_processor, Image.new("RGB", (96, 64))).shape == (3, side, side)


def caption_options(tokenizer: Any, caption: str) -> dict[str, bool]:
    """A caption that spells a token which starts, ends or pads a text is all plain text. Other tokens are kept."""
    frames = filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
    return {"split_special_tokens": any(re.search(re.escape(token), caption, re.IGNORECASE) for token in frames)}


def replace_processor(processor: Any, model_folder: Path) -> None:
    """If an export has that model: the processor as it was in training, in place of the copies of the base's files."""
    if model_folder.is_dir():
        for file in model_folder.glob("*processor_config.json"):
            file.unlink()
        processor.save_pretrained(model_folder)


class ModelWithProcessor(Pipeline):
    has_image_processor = True
    model_name: ClassVar[str]
    """Its key under `models`."""

    def open(self) -> None:
        if self.model_name not in self.config.models:
            raise InputError(f"This pipeline needs models.{self.model_name}.")

    def finish_open(self) -> None:
        self.spec = self.transformers_spec(self.model_name)
        self.model: Any = self.spec.build_empty()
        """On the meta device."""
        self.processor = self._open_processor()

    def _open_processor(self) -> Any:
        auto, options = library_class("transformers", "AutoProcessor"), self.config.pipeline.processor_args
        try:
            processor = auto.from_pretrained(self.spec.folder, trust_remote_code=False, **options)
        except Exception as error:  # each part of a processor raises what it likes
            reason = " ".join(str(error).split())[:400]
            raise InputError(f"Cannot load the processor of {self.spec.origin}: {reason}") from None
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise InputError(f"{self.spec.origin} needs a processor with a tokenizer and an image processor.")
        valid = {*processor.to_dict(), *processor.image_processor.to_dict(), "chat_template"}
        for key in options.keys() - valid:  # `from_pretrained` drops them without a word
            raise InputError(f"pipeline.processor_args: the processor has no '{key}'. {suggest(key, valid)}")
        return processor

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        super().export_adapters(folder, adapters)
        if self.model_name in adapters:
            self.processor.save_pretrained(folder / f"{self.model_name}_lora")

    def finish_export(self, folder: Path) -> None:
        replace_processor(self.processor, folder / self.model_name)

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        lines = [super().how_to_load(folder, shown_as)]
        for name in [name for name in (self.model_name, f"{self.model_name}_lora") if (folder / name).is_dir()][:1]:
            path = str(Path(shown_as or folder, name))
            lines += stock_loading_lines("transformers", "AutoProcessor", "processor", path)
        return "\n".join(lines)

"""Captioned images as a stock image processor and tokenizer give them, for a tower that takes one square size."""

import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from trainer.data.example import Example
from trainer.data.settings import DataConfig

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

"""Decodes a picture to what an image viewer shows, and fits it to the training size."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from trainer.errors import InputError


def decode(file: Path) -> Image.Image:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {file}: {error}") from None
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.LANCZOS)


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Channels first, from -1 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 127.5 - 1


def to_images(pixels: torch.Tensor) -> list[Image.Image]:
    levels = ((pixels.float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    return [Image.fromarray(picture.permute(1, 2, 0).numpy()) for picture in levels]

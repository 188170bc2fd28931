"""Decodes a picture to what an image viewer shows, and turns pictures into tensors and back."""

import contextlib
import importlib
import io

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

_EXTENSIONS = "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png ppm tga tif tiff webp"
SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())
ERRORS = (OSError, ValueError, SyntaxError, EOFError)
_PLUGIN_HINT = "HEIC needs `pip install pillow-heif`, and JPEG XL needs `pip install pillow-jxl-plugin`"
_SRGB = ImageCms.createProfile("sRGB")
_QUARTER_TURNS = (5, 6, 7, 8)
_ORIENTATION_TAG = 0x0112

with contextlib.suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()
with contextlib.suppress(ImportError):
    importlib.import_module("pillow_jxl")
Image.init()
Image.MAX_IMAGE_PIXELS = None  # data.max_megapixels is the limit, and `measure` holds every picture to it
# Pillow would hand a file that holds PostScript to Ghostscript, whatever its name.
_FORMATS = [name for name in Image.ID if name not in ("EPS", "WMF")]


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        needs_plugin = data[4:8] in (b"ftyp", b"JXL ") or data[:2] == b"\xff\x0a"
        raise ValueError(_PLUGIN_HINT if needs_plugin else "not an image" if data else "empty") from None


def measure(data: bytes, max_megapixels: float) -> tuple[int, int]:
    """The upright size of a picture that decodes to its end."""
    with _open(data) as image:
        width, height = image.size
        if width * height > max_megapixels * 1e6:
            raise ValueError(f"{width}x{height} is above data.max_megapixels={max_megapixels:g}")
        if image.format not in ("JPEG", "MPO"):
            return _as_shown(image).size
        image.draft(None, (1, 1))  # reads every byte, at an eighth of the size
        image.load()
        return (height, width) if image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS else (width, height)


def decode(data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
    """A JPEG of at least twice the upright size `needed` comes back at that size, several times sooner."""
    with _open(data) as image:
        if needed is None or image.format not in ("JPEG", "MPO"):
            return _as_shown(image)
        full = image.size
        size = needed[::-1] if image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS else needed
        _, box = image.draft(None, size) or (None, None)
        # A reduced picture is rounded up to whole pixels, and `box` is the part of it that the full one covers.
        return _as_shown(image if image.size == full else image.resize(size, Image.Resampling.LANCZOS, box))


def _as_shown(opened: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(opened)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these to 0..255
        levels = np.asarray(image, dtype=np.float32)
        white = 1.0 if image.mode == "F" and levels.max() <= 1 else 255.0 if image.mode == "F" else 65535.0
        image = Image.fromarray((levels / white * 255).clip(0, 255).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers ignore a profile that is broken or does not fit
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), _SRGB, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Channels first, from -1 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 127.5 - 1


def to_images(pixels: torch.Tensor) -> list[Image.Image]:
    levels = ((pixels.float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    return [Image.fromarray(picture.permute(1, 2, 0).numpy()) for picture in levels]

"""Measures an image, decodes it to what an image viewer shows, and turns images into tensors and back."""

import contextlib
import functools
import importlib
import io
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import PIL
import torch
from PIL import Image, ImageChops, ImageCms, UnidentifiedImageError

from trainer.data import videos

_EXTENSIONS = "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png ppm tga tif tiff webp"
SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())
ERRORS = (OSError, ValueError)
_PLUGIN_HINT = "HEIC needs `pip install pillow-heif`, and JPEG XL needs `pip install pillow-jxl-plugin`"
_SRGB = ImageCms.createProfile("sRGB")
_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_MEGAPIXELS = 1000.0
_QUARTER_TURNS = (5, 6, 7, 8)
_LEVELS_OF_SHALLOW_PNG = {"L;2": 3, "L;4": 15}

with contextlib.suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()
with contextlib.suppress(ImportError):
    importlib.import_module("pillow_jxl")
Image.init()
Image.MAX_IMAGE_PIXELS = None  # data.max_megapixels is the limit, and `measure` holds every image to it
# Pillow would hand a file that holds PostScript to Ghostscript, whatever its name.
_FORMATS = [name for name in Image.ID if name not in ("EPS", "WMF")]
DECODERS = f"{PIL.__version__} {sorted(_FORMATS)}"
"""What decoded an image yesterday may have been upgraded or removed since."""
_HEAD_BYTES = 4096
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_SHORTEST_DELAY, _DEFAULT_DELAY = 10, 100
"""Milliseconds. Browsers and FFmpeg show a frame that asks for no more than the first for the second."""


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        if videos.container_of(data):
            raise ValueError("it is a clip, which only a video job with data.frames reads") from None
        needs_plugin = (data[4:8] in (b"ftyp", b"JXL ") and data[8:11] != b"avi") or data[:2] == b"\xff\x0a"
        raise ValueError(_PLUGIN_HINT if needs_plugin else "not an image" if data else "empty") from None
    except Exception as error:  # on a damaged file, each decoder raises what it likes
        raise ValueError(str(error) or type(error).__name__) from error


def measure(data: bytes, max_megapixels: float) -> tuple[int, int]:
    """The upright size of an image that `decode` can read. A JPEG is read to its end at an eighth of its size."""
    with _open(data) as image:
        size = check_size(image.size, max_megapixels)
        shown = _decode(image, (1, 1))
        return _turned(image, size) if _is_jpeg(image) else shown.size


def upright_size(data: bytes, max_megapixels: float = _MOST_MEGAPIXELS) -> tuple[int, int]:
    """As `measure`, but from the header where that is enough. The rest may still be damaged."""
    with _open(data) as image:
        size = check_size(image.size, max_megapixels)
        if image.format == "PNG" and not any(word in data for word in (b"eXIf", b"exif", b"XML:com.adobe.xmp")):
            return size  # Pillow would decode it to look for these
        return _turned(image, size) if _is_jpeg(image) or image.format == "WEBP" else _decode(image, None).size


def check_size(size: tuple[int, int], max_megapixels: float) -> tuple[int, int]:
    width, height = size
    if width * height > max_megapixels * 1e6:
        raise ValueError(f"{width}x{height} is above data.max_megapixels={max_megapixels:g}")
    return width, height


def decode(data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
    """A JPEG of at least twice the upright size `needed` comes back at that size, several times sooner."""
    with _open(data) as image:
        return _decode(image, needed)


def decode_mask(data: bytes, *, of_alpha: bool) -> Image.Image | None:
    """Upright grey levels: the alpha channel, if there is one, or else the brightest channel, on black."""
    with _open(data) as image:
        _scale_colour_key(image)
        image.load()
        turn = _TO_UPRIGHT.get(_orientation(image))
        colours, mask = _split_alpha(image)
        if not of_alpha:
            levels = functools.reduce(ImageChops.lighter, colours.convert("RGB").split())
            mask = levels if mask is None else ImageChops.multiply(levels, mask)
        return mask if mask is None or turn is None else mask.transpose(turn)


def is_animated(data: bytes) -> bool:
    """A GIF, PNG, WebP or AVIF of several frames. The other pictures in a JPEG or a TIFF are not a motion."""
    head = data[:_HEAD_BYTES]
    is_png = head[:4] == b"\x89PNG" and (b"acTL" in head or b"IDAT" not in head)
    if not (is_png or head[:3] == b"GIF" or head[8:16] == b"WEBPVP8X" or head[4:12] == b"ftypavis"):
        return False
    with contextlib.suppress(ValueError), _open(data) as image:
        return getattr(image, "is_animated", False)
    return False


@contextlib.contextmanager
def open_animation(data: bytes) -> Iterator["Animation"]:
    with _open(data) as image:
        yield Animation(image)


class Animation:
    """An animated image, with the methods of a `Video`."""

    time_step = 0.0

    def __init__(self, image: Image.Image) -> None:
        self._image, self.coded_size = image, image.size
        self._first = int(bool(image.info.get("default_image")))  # an APNG's picture for viewers that cannot play it

    @functools.cached_property
    def _borders(self) -> np.ndarray:
        delays = []
        for place in range(self._first, getattr(self._image, "n_frames", 1)):
            self._image.seek(place)
            self._image.load()
            delay = self._image.info.get("duration") or 0
            delays.append(delay if delay > _SHORTEST_DELAY else _DEFAULT_DELAY)
        return np.cumsum([0, *delays]) / 1000

    @property
    def times(self) -> np.ndarray:
        return self._borders[:-1]

    @property
    def seconds(self) -> float:
        return float(self._borders[-1])

    def size(self) -> tuple[int, int]:
        return _turned(self._image, self.coded_size)

    def verify(self) -> None:
        """Finding the times has decoded every frame."""

    def frames(self, places: Sequence[int], size: tuple[int, int]) -> Iterator[np.ndarray]:
        turn = _TO_UPRIGHT.get(_orientation(self._image))
        for place in places:
            self._image.seek(self._first + place)
            frame, alpha = _to_srgb(self._image)
            if alpha is not None:
                frame = Image.merge("RGBA", (*frame.split(), alpha))
            frame = frame if turn is None else frame.transpose(turn)
            yield np.asarray(frame.resize(size, Image.Resampling.LANCZOS)).transpose(2, 0, 1)


def _decode(opened: Image.Image, needed: tuple[int, int] | None) -> Image.Image:
    image = opened
    if needed and _is_jpeg(opened):
        full, size = opened.size, _turned(opened, needed)
        _, box = opened.draft(None, size) or (None, None)
        if opened.size != full:
            # A reduced image is rounded up to whole pixels, and `box` is the part of it that the full one covers.
            image = opened.resize(size, Image.Resampling.LANCZOS, box)
    _scale_colour_key(opened)
    opened.load()  # a TIFF turns itself as it loads, and then has no orientation
    turn = _TO_UPRIGHT.get(_orientation(opened))
    image = _to_srgb_on_white(image)
    return image if turn is None else image.transpose(turn)


def _is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def _orientation(image: Image.Image) -> int:
    """Not `ImageOps.exif_transpose`, which writes the other tags back, and fails on those of the wrong type."""
    with contextlib.suppress(Exception):  # viewers ignore EXIF that they cannot parse
        if (orientation := image.getexif().get(_ORIENTATION_TAG)) in _TO_UPRIGHT:
            return int(orientation)
    return 1


def _turned(image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    return size[::-1] if _orientation(image) in _QUARTER_TURNS else size


def _scale_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves the colour that is transparent at the file's depth."""
    tiles, key = getattr(image, "tile", None), image.info.get("transparency")
    if image.format != "PNG" or not tiles or key is None:
        return
    if (stored := tiles[0][3]) == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif stored in _LEVELS_OF_SHALLOW_PNG and key <= _LEVELS_OF_SHALLOW_PNG[stored]:
        image.info["transparency"] = key * 255 // _LEVELS_OF_SHALLOW_PNG[stored]


def _to_srgb_on_white(image: Image.Image) -> Image.Image:
    colours, alpha = _to_srgb(image)
    return colours if alpha is None else Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def _to_srgb(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    colours, alpha = _split_alpha(image)
    if profile := image.info.get("icc_profile"):
        # Viewers ignore a profile that is broken or does not fit.
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
            colours = _through_profile(colours, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    return colours.convert("RGB"), alpha


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours in a mode that a profile can apply to, and the opacity."""
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these to 0..255
        levels, key = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=1), image.info.get("transparency")
        white = 1.0 if image.mode == "F" and levels.max() <= 1 else 255.0 if image.mode == "F" else 65535.0
        grey = Image.fromarray((levels / white * 255).clip(0, 255).round().astype(np.uint8))
        return grey, None if key is None else Image.fromarray(levels != key)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return image, alpha


def _through_profile(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    # Pillow opens some grey images as RGB: 16-bit ones with alpha, palettes, and all in WebP and AVIF.
    is_grey_profile = image.mode == "RGB" and profile.profile.xcolor_space == "GRAY"
    if is_grey_profile and not np.ptp(np.asarray(image), axis=2).any():
        image = image.convert("L")
    return ImageCms.profileToProfile(image, profile, _SRGB, outputMode="RGB") or image


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Channels first, from -1 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 127.5 - 1


def to_images(pixels: torch.Tensor) -> list[Image.Image]:
    levels = ((pixels.float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in levels]


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Of a JPEG or a PNG, ten times sooner than through Pillow. None if its start does not settle the upright size."""
    head = data[:_HEAD_BYTES]
    try:
        if head[:4] == b"\x89PNG":
            is_plain = b"IDAT" in head and b"eXIf" not in head and b"Orientation" not in head and b"exif" not in head
            size = struct.unpack_from(">II", head, 16)
            return size if is_plain and all(size) and max(size) < 2**31 else None
        at = 2
        while head[:2] == b"\xff\xd8" and head[at] == 0xFF and (marker := head[at + 1]) != 0xE1:  # EXIF or XMP
            if marker in _FRAME_MARKERS:
                size = struct.unpack_from(">HH", head, at + 5)[::-1]
                return size if all(size) else None
            at += 2 + (head[at + 2] << 8 | head[at + 3])
    except (IndexError, struct.error):
        pass
    return None

"""Lays samples out as one image or one video: a row for each label, under its text."""

import io
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from trainer.data.samples import Video

_SMALLEST_CELL = 96
_GAP, _LINE_HEIGHT, _CHARACTER_WIDTH, _MOST_LINES = 6, 16, 7, 3
_WIDEST = 1024
_FRAMES_IN_A_STRIP = 5


def grid_files(stem: str, labels: Sequence[str], samples: Sequence[Image.Image | Video]) -> dict[str, bytes]:
    """By name. Videos also get an image, with a strip of frames for each."""
    files = {f"{stem}.png": as_png(make_grid(labels, samples))}
    if videos := [sample for sample in samples if isinstance(sample, Video)]:
        frames = zip(*(video.frames for video in videos), strict=True)
        files[f"{stem}.mp4"] = Video([make_grid(labels, cells) for cells in frames], videos[0].fps).as_mp4()
    return files


def sample_file(stem: str, sample: Image.Image | Video) -> dict[str, bytes]:
    return {f"{stem}.mp4": sample.as_mp4()} if isinstance(sample, Video) else {f"{stem}.png": as_png(sample)}


def _still(sample: Image.Image | Video) -> Image.Image:
    """Of a video, evenly spaced frames side by side."""
    if not isinstance(sample, Video):
        return sample
    count, (width, height) = min(_FRAMES_IN_A_STRIP, len(sample.frames)), sample.frames[0].size
    strip = Image.new("RGB", (count * width, height))
    for at in range(count):
        strip.paste(sample.frames[at * (len(sample.frames) - 1) // max(count - 1, 1)], (at * width, 0))
    return strip


def make_grid(labels: Sequence[str], samples: Sequence[Image.Image | Video]) -> Image.Image:
    rows: dict[str, list[Image.Image]] = {}
    for label, image in zip(labels, map(_still, samples), strict=True):
        zoom = -(-_SMALLEST_CELL // min(image.size))
        enlarged = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        rows.setdefault(label, []).append(enlarged)
    strips = [_strip(label, cells) for label, cells in rows.items()]
    width, height = max(strip.width for strip in strips), max(strip.height for strip in strips)
    # Narrow rows go side by side.
    across = max(count for count in range(1, 4) if count == 1 or (count * width <= _WIDEST and count <= len(strips)))
    grid = Image.new("RGB", (across * width, -(-len(strips) // across) * height), "white")
    for index, strip in enumerate(strips):
        grid.paste(strip, (index % across * width, index // across * height))
    return grid


def _strip(label: str, cells: Sequence[Image.Image]) -> Image.Image:
    width = sum(cell.width + _GAP for cell in cells) + _GAP
    lines = textwrap.wrap(label, width // _CHARACTER_WIDTH, max_lines=_MOST_LINES, placeholder="...")
    top = _GAP + _LINE_HEIGHT * max(1, len(lines))
    strip = Image.new("RGB", (width, top + max(cell.height for cell in cells) + _GAP), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(strip).text((_GAP, _GAP + number * _LINE_HEIGHT), line, "black", ImageFont.load_default(12))
    left = _GAP
    for cell in cells:
        strip.paste(cell, (left, top))
        left += cell.width + _GAP
    return strip


def as_png(image: Image.Image) -> bytes:
    image.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()

"""Lays samples out as one image: a row for each label, under its text."""

import io
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_SMALLEST_CELL = 96
_GAP, _LINE_HEIGHT, _CHARACTER_WIDTH, _MOST_LINES = 6, 16, 7, 3
_WIDEST = 1024


def make_grid(labels: Sequence[str], images: Sequence[Image.Image]) -> Image.Image:
    rows: dict[str, list[Image.Image]] = {}
    for label, image in zip(labels, images, strict=True):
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

"""Masks for inpainting, like those that people draw: boxes, ellipses, brush strokes, and borders to paint outwards."""

import math
from collections.abc import Callable
from random import Random

import numpy as np
import torch
from PIL import Image, ImageDraw

Uniform = Callable[[float, float], float]
_WHITE = 255
_SHARE_OF_WHOLE, _SHARE_OF_BORDERS = 0.1, 0.2


def random_mask(size: tuple[int, int], random: Random) -> torch.Tensor:
    """One channel, which is 1 where the image is to be painted. It is never all 0."""
    mask = Image.new("L", size)
    pen, kind = ImageDraw.Draw(mask), random.random()
    if kind < _SHARE_OF_WHOLE:  # so that the model goes on making whole images
        pen.rectangle((0, 0, *size), _WHITE)
    elif kind < _SHARE_OF_WHOLE + _SHARE_OF_BORDERS:
        _draw_border(pen, size, random.uniform)
    else:
        for _ in range(int(random.uniform(1, 4))):
            draw = _draw_stroke if random.random() < 0.5 else _draw_patch
            draw(pen, size, random.uniform)
    return torch.from_numpy(np.array(mask))[None] / _WHITE


def _draw_patch(pen: ImageDraw.ImageDraw, size: tuple[int, int], uniform: Uniform) -> None:
    width, height = (max(1, side * uniform(0.15, 0.7)) for side in size)
    left, top = uniform(0, size[0] - width), uniform(0, size[1] - height)
    draw = pen.rectangle if uniform(0, 1) < 0.5 else pen.ellipse
    draw((left, top, left + width, top + height), _WHITE)


def _draw_stroke(pen: ImageDraw.ImageDraw, size: tuple[int, int], uniform: Uniform) -> None:
    radius, angle = max(1, min(size) * uniform(0.03, 0.12)), uniform(0, math.tau)
    points = [(uniform(0, size[0] - 1), uniform(0, size[1] - 1))]
    for _ in range(int(uniform(2, 7))):
        length, angle = min(size) * uniform(0.1, 0.35), angle + uniform(-2, 2)
        x, y = points[-1][0] + length * math.cos(angle), points[-1][1] + length * math.sin(angle)
        points.append((min(max(x, 0), size[0] - 1), min(max(y, 0), size[1] - 1)))
    pen.line(points, _WHITE, round(2 * radius))
    for point in points:
        pen.circle(point, radius, _WHITE)


def _draw_border(pen: ImageDraw.ImageDraw, size: tuple[int, int], uniform: Uniform) -> None:
    """On one side or more."""
    width, height = size
    left, top, right, bottom = (side * uniform(0.1, 0.4) for side in size * 2)
    sides = [(0, 0, left, height), (0, 0, width, top), (width - right, 0, *size), (0, height - bottom, *size)]
    chosen = int(uniform(1, 2 ** len(sides)))
    for number, side in enumerate(sides):
        if chosen >> number & 1:
            pen.rectangle(side, _WHITE)

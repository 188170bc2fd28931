"""Aspect-ratio buckets: a fixed set of sizes with about the same area."""

import functools
import math

import numpy as np

from trainer.data.settings import DataConfig
from trainer.errors import InputError

Size = tuple[int, int]
"""Width, height."""
_LARGEST_DEFAULT_STEP = 64
_STEPS_OF_A_SOURCE = 32
_MOST_ROUNDING = 0.04
"""How far rounding each side of a megapixel to 32 pixels, as the stock pipelines do, can change its proportions."""


def bucket_sizes(config: DataConfig, multiple: int, resolution: int | None = None) -> tuple[Size, ...]:
    """Depends on the config alone. `multiple` is what the models need each side to be a multiple of."""
    side = resolution or config.resolution
    if not config.buckets:
        return ((side, side),)
    step = config.bucket_step or max(1, min(side // 8, _LARGEST_DEFAULT_STEP) // multiple) * multiple
    if step % multiple:
        raise InputError(f"data.bucket_step={step} must be a multiple of {multiple}.")
    sizes = {(side, side)}
    for short in range(step, side + 1, step):
        long = side * side // short // step * step
        if long <= short * config.max_aspect_ratio:
            sizes |= {(short, long), (long, short)}
    # Of two sizes with one shape, the larger comes first, and so is the one that is chosen.
    return tuple(sorted(sizes, key=lambda size: (-size[0] * size[1], size)))


def have_one_shape(first: Size, second: Size) -> bool:
    return abs(math.log(first[0] * second[1] / (first[1] * second[0]))) <= _MOST_ROUNDING


def source_size(source: Size, side: int, multiple: int) -> Size:
    """The size of those proportions with the area of a square of `side`. At 1024 it is the stock pipelines' own."""
    step = max(1, side // _STEPS_OF_A_SOURCE // multiple) * multiple
    stretch = math.sqrt(source[0] / source[1])
    return max(1, round(side * stretch / step)) * step, max(1, round(side / stretch / step)) * step


@functools.lru_cache(maxsize=4096)
def nearest_bucket(width: int, height: int, sizes: tuple[Size, ...]) -> Size:
    """The one that crops least."""
    return min(sizes, key=lambda size: abs(math.log(size[0] * height / (size[1] * width))))


def nearest_buckets(widths: np.ndarray, heights: np.ndarray, sizes: tuple[Size, ...]) -> np.ndarray:
    """The place in `sizes` of each `nearest_bucket`."""
    if len(sizes) == 1:
        return np.zeros(len(widths), np.int16)
    widths, heights = np.maximum(widths, 1), np.maximum(heights, 1)
    shapes, firsts = np.unique([width / height for width, height in sizes], return_index=True)
    borders, ratios = np.sqrt(shapes[:-1] * shapes[1:]), widths / heights
    below, above = (np.searchsorted(borders * scale, ratios).astype(np.int16) for scale in (1 + 1e-9, 1 - 1e-9))
    places = firsts.astype(np.int16)[below]
    for at in np.flatnonzero(below != above):  # on a border, rounding decides, and must decide as it does there
        places[at] = sizes.index(nearest_bucket(int(widths[at]), int(heights[at]), sizes))
    return places

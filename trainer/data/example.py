"""One captioned image or clip as a task is given it, and the aspect-ratio buckets that it is cropped to."""

import functools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageOps

from trainer.data import clips, images
from trainer.data.records import Mask, Record, StoredImage, reading
from trainer.data.settings import DataConfig
from trainer.errors import InputError
from trainer.seeding import Draws

Size = tuple[int, int]
"""Width, height."""
_LARGEST_DEFAULT_STEP = 64
_STEPS_OF_A_SOURCE = 32
_MOST_ROUNDING = 0.04
"""How far rounding each side of a megapixel to 32 pixels, as the stock pipelines do, can change its proportions."""


def bucket_sizes(
    config: DataConfig, multiple: int, resolution: int | None = None, sides: Size | None = None
) -> tuple[Size, ...]:
    """Depends on the config alone. `multiple` is what the models need each side to be a multiple of.

    `sides` are the least and the most that a side may be, in the place of `data.max_aspect_ratio`.
    """
    side = resolution or config.resolution
    if not config.buckets:
        return ((side, side),)
    step = config.bucket_step or max(1, min(side // 8, _LARGEST_DEFAULT_STEP) // multiple) * multiple
    if step % multiple:
        raise InputError(f"data.bucket_step={step} must be a multiple of {multiple}.")
    sizes = {(side, side)}
    for short in range(step, side + 1, step):
        long = side * side // short // step * step
        long = min(long, sides[1] // step * step) if sides else long
        if sides[0] <= short <= long if sides else long <= short * config.max_aspect_ratio:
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
    widths, heights = np.maximum(widths, 1), np.maximum(heights, 1)
    shapes, firsts = np.unique([width / height for width, height in sizes], return_index=True)
    borders, ratios = np.sqrt(shapes[:-1] * shapes[1:]), widths / heights
    below, above = (np.searchsorted(borders * scale, ratios).astype(np.int16) for scale in (1 + 1e-9, 1 - 1e-9))
    places = firsts.astype(np.int16)[below]
    for at in np.flatnonzero(below != above):  # on a border, rounding decides, and must decide as it does there
        places[at] = sizes.index(nearest_bucket(int(widths[at]), int(heights[at]), sizes))
    return places


def covering_size(width: int, height: int, size: Size) -> Size:
    """The smallest size of that shape that covers `size`."""
    scale = max(size[0] / width, size[1] / height)
    return max(size[0], round(width * scale)), max(size[1], round(height * scale))


@dataclass(frozen=True)
class Example:
    record: Record
    caption: str
    size: Size
    crop: tuple[int, int]
    """Left and top, in the image once it is scaled and flipped."""
    flipped: bool = False
    reduced: bool = False
    """Whether a large JPEG is decoded at a reduced size."""
    source_size: Size | None = None
    """Of the source of an edit, if it has another shape than its target, and so cannot share its crop."""
    window: clips.Window | None = None
    """Of a clip. The row's other clips are read at the same times."""
    draws: Draws | None = field(default=None, compare=False, repr=False)
    """Those that chose its crop. There are none in validation and in samples."""

    @property
    def frames(self) -> int:
        return self.window.frames if self.window else 1

    @property
    def original_size(self) -> Size:
        return self.record.info[0].size

    @property
    def key(self) -> str:
        """Equal for two examples only if their pixels are."""
        if self.window:
            return f"{self.record.info[0].digest} {self.size} {self.crop} {self.flipped} {tuple(self.window)}"
        is_large = all(full >= 2 * side for full, side in zip(self.original_size, self.size, strict=True))
        reduced = " reduced" if self.reduced and is_large else ""
        return f"{self.record.info[0].digest} {self.size} {self.crop} {self.flipped}{reduced}"

    @cached_property
    def pixels(self) -> torch.Tensor:
        """Channels first, from -1 to 1."""
        self._require_one_frame()
        return self.clip[:, 0] if self.window else self._view(0)

    @cached_property
    def clip(self) -> torch.Tensor:
        """Channels, frames, height and width, from -1 to 1. An image is a clip of one frame."""
        return self._clip(0) if self.window else self.pixels[:, None]

    def image(self) -> Image.Image:
        """Flipped but not cropped, for a processor that does its own sizing. Of a clip, its window's first frame."""
        return self._flip(self._decoded(0, reduced=self.reduced))

    @cached_property
    def conditioning(self) -> torch.Tensor:
        """The conditioning image, under the same crop and flip. With a `source_size`, it is scaled to that instead."""
        if not self.source_size:
            return self._view(1)
        image = self._flip(self._decoded(1, reduced=False))
        if have_one_shape(image.size, self.source_size):
            return images.to_tensor(image.resize(self.source_size, Image.Resampling.LANCZOS))
        return images.to_tensor(ImageOps.fit(image, self.source_size, Image.Resampling.LANCZOS))

    @cached_property
    def conditioning_clip(self) -> torch.Tensor:
        """As `clip`. A conditioning image is the same in every frame."""
        if self.record.info[1].is_clip:
            return self._clip(1)
        return self.conditioning[:, None].expand(-1, self.frames, -1, -1)

    @property
    def rejected(self) -> "Example":
        """Under `data.pairs`, the other image of the pair. Its crop lies as far along its own spare room."""
        other = replace(self.record, images=self.record.images[::-1], info=self.record.info[::-1], mask=None)
        own, its = (covering_size(*info.size, self.size) for info in self.record.info)

        def start(axis: int) -> int:
            own_room, its_room = own[axis] - self.size[axis], its[axis] - self.size[axis]
            return self.crop[axis] * its_room // own_room if own_room else its_room // 2

        return replace(self, record=other, crop=(start(0), start(1)))

    @cached_property
    def mask(self) -> torch.Tensor:
        """One channel from 0 to 1, under the same crop and flip. All ones for an image that has no mask."""
        self._require_one_frame()
        return self.clip_mask[:, 0]

    @cached_property
    def clip_mask(self) -> torch.Tensor:
        """As `mask`, with frames after the channel. A mask that is one picture holds for every frame."""
        mask, shape = self.record.mask, (1, self.frames, *self.size[::-1])
        if not mask:
            return torch.ones(shape)
        with reading(mask.stored, mask.digest, f"the mask of {self.record.name}") as data:
            if mask.is_clip:
                return self._cropped_window(mask.stored, data, mask=mask)
            levels = images.decode_mask(data, of_alpha=mask.is_alpha)
        assert levels is not None
        picture = torch.from_numpy(np.array(self._cropped(levels, Image.Resampling.BILINEAR))) / 255
        return picture.expand(shape).contiguous()

    def _require_one_frame(self) -> None:
        if self.frames > 1:
            raise InputError(
                f"{self.record.name} is a clip of {self.frames} frames, and this job trains on images. Leave "
                "data.frames unset. A task of your own reads a clip from example.clip and example.clip_mask."
            )

    def _clip(self, which: int) -> torch.Tensor:
        stored = self.record.images[which]
        with reading(stored, self.record.info[which].digest, f"the clip {self.record.name}") as data:
            return self._cropped_window(stored, data)

    def _cropped_window(self, stored: StoredImage, data: bytes, *, mask: Mask | None = None) -> torch.Tensor:
        assert self.window
        (width, height), (left, top) = self.size, self.crop
        frames = stored.decode_window(data, self.window, covering_size(*self.original_size, self.size))
        values = np.empty((1 if mask else 3, self.frames, height, width), np.float32)  # NumPy asks for huge pages
        for frame, own in zip(frames, values.swapaxes(0, 1), strict=True):
            levels = (frame[..., ::-1] if self.flipped else frame)[:, top : top + height, left : left + width]
            own[:] = clips.mask_levels(levels, of_alpha=mask.is_alpha) if mask else clips.on_white(levels)
            own /= 255 if mask else 127.5  # frame by frame, while it is in the processor's cache
            own -= 0 if mask else 1
        return torch.from_numpy(values)

    def _view(self, which: int) -> torch.Tensor:
        return images.to_tensor(self._cropped(self._decoded(which, reduced=self.reduced), Image.Resampling.LANCZOS))

    def _decoded(self, which: int, *, reduced: bool) -> Image.Image:
        stored, info = self.record.images[which], self.record.info[which]
        if self.window and info.is_clip:
            with reading(stored, info.digest, f"the clip {self.record.name}") as data:
                [frame] = stored.decode_window(data, self.window._replace(frames=1), info.size)
            return Image.fromarray(clips.on_white(frame).transpose(1, 2, 0))
        return self.record.decoded(which, covering_size(*self.original_size, self.size) if reduced else None)

    def _flip(self, image: Image.Image) -> Image.Image:
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else image

    def _cropped(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        scaled, (left, top) = covering_size(*self.original_size, self.size), self.crop
        image = self._flip(image)
        # Only the crop is scaled: the whole of a long thin image could fill the memory.
        x, y = image.width / scaled[0], image.height / scaled[1]
        right, bottom = min((left + self.size[0]) * x, image.width), min((top + self.size[1]) * y, image.height)
        return image.resize(self.size, resampling, (left * x, top * y, right, bottom))

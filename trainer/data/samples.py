"""Generated pixels as images or videos, the form that reports and scorers take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from trainer.data.clips import encode_mp4
from trainer.data.images import to_images

_USUAL_FPS = 16


@dataclass
class Video:
    frames: Sequence[Image.Image]
    fps: float

    def as_mp4(self) -> bytes:
        return encode_mp4(np.stack([np.asarray(frame) for frame in self.frames]), self.fps)


def to_samples(pixels: torch.Tensor, fps: float | None = None) -> list[Image.Image] | list[Video]:
    """From -1 to 1. A batch with an axis of time, after the channels, gives videos."""
    if pixels.ndim == 4:
        return to_images(pixels)
    return [Video(to_images(clip.transpose(0, 1)), fps or _USUAL_FPS) for clip in pixels]

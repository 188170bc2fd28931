"""What a user might write for a video model."""

import os
from dataclasses import dataclass

import numpy as np

from trainer import Diffusion


@dataclass
class Own(Diffusion):
    pass


def brightness(images, prompts):
    return [np.asarray(image).mean() / 255 for image in images]


def fickle(images, prompts):
    return [value + 1e-3 * int(os.environ["RANK"]) for value in brightness(images, prompts)]


def change(videos, prompts):
    return [np.abs(np.diff(np.stack(video.frames) / 255, axis=0)).mean() for video in videos]

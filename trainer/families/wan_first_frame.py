"""Image to video: what Wan's denoiser is told of a clip's first frame."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad

from trainer.data.cache import CacheInput
from trainer.data.example import Example
from trainer.data.images import to_images
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.prompt_encoder import PromptEncoder, prefixed, unprefixed
from trainer.sharding.composite import Composite

if TYPE_CHECKING:
    from trainer.families.wan import Wan

_PREFIXES = {"vae": "start", "image_encoder": "image_encoder"}


class FirstFrameEncoder(PromptEncoder):
    """A prompt is a caption with the first frame of its example. The VAE encodes it and, in Wan 2.1, so does CLIP."""

    family: "Wan"

    def __init__(self, family: "Wan") -> None:
        super().__init__(family)
        self.image_processor: Any = family.load("image_processor") if "image_encoder" in family.traits else None

    def inputs(self, caption: str | None) -> Batch:
        raise InputError("An image-to-video model needs a first frame with each prompt, and this task gives none.")

    def inputs_for(self, caption: str | None, example: Example | None) -> Batch:
        return self._inputs(caption, example, example.frames) if example else self.inputs(caption)

    def sample_inputs(self, caption: str | None, example: Example | None, *, is_negative: bool) -> Batch:
        return self._inputs(caption, example, self.family.sample_frames) if example else self.inputs(caption)

    def _inputs(self, caption: str | None, example: Example, frames: int) -> Batch:
        inputs = super().inputs(caption)
        for model, entry in self.entries(example, frames).items():
            cache = self.family.caches.get(model)
            inputs |= prefixed(_PREFIXES[model], cache.read(entry.key) if cache else entry.load())
        return inputs

    def entries(self, example: Example, frames: int) -> dict[str, CacheInput]:
        """What each model is given, for a clip of so many `frames`."""
        first = dataclasses.replace(example, window=example.window and example.window._replace(frames=1))
        name, encoded = example.record.name, 1 if self.family.is_given_first_frame else frames
        for_vae = functools.partial(_followed_by_zeros, first, encoded)
        entries = {"vae": CacheInput(f"start {first.key} {encoded}", name, for_vae, (example.size, encoded))}
        if self.image_processor:
            entries["image_encoder"] = CacheInput(first.key, name, functools.partial(self._for_clip, first))
        return entries

    def _for_clip(self, first: Example) -> Batch:
        images = to_images(_pixels(first).transpose(0, 1))
        return {"pixels": self.image_processor(images=images, return_tensors="pt").pixel_values[0]}

    def features(self, models: Composite, batch: Batch) -> Batch:
        if "hidden" in batch:
            return batch
        layers = models["image_encoder"](pixel_values=batch["pixels"], output_hidden_states=True).hidden_states
        return {"hidden": layers[-2]}

    def encode(self, models: Composite, batch: Batch) -> dict[str, Any]:
        codec, prompts = self.family.codec, super().encode(models, batch)
        prompts["start"] = codec.scale(codec.encode(models, unprefixed("start", batch))["latent_mean"])
        if self.image_processor:
            prompts["image"] = self.features(models, unprefixed("image_encoder", batch))["hidden"]
        return prompts


def _pixels(example: Example) -> torch.Tensor:
    return dataclasses.replace(example).clip  # of a copy, or the example would keep them


def _followed_by_zeros(first: Example, frames: int) -> Batch:
    return {"pixels": pad(_pixels(first), (0, 0, 0, 0, 0, frames - 1))}

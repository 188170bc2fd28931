"""Inpainting: the denoiser is also given a mask, and the latents of what that leaves of the image."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.nn.functional import interpolate

from trainer.data.cache import CacheInput, Encoding
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.data.random_masks import random_mask
from trainer.errors import InputError
from trainer.families.components import NO_LATENT_STATISTICS, check_fields
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.families.prompt_encoder import Edit, PromptEncoder, prefixed, unprefixed
from trainer.models.weights import read_json
from trainer.seeding import Draws
from trainer.sharding.composite import Composite

_MASKED = "masked"


class InpaintingEncoder(PromptEncoder):
    """A prompt is a caption with a mask, which is 1 where the model paints, and with the rest of its example."""

    family: "Inpainting"

    def inputs(self, caption: str | None) -> Batch:
        raise InputError("An inpainting model needs an image with each prompt, and this task gives none.")

    def inputs_for(self, caption: str | None, example: Example | None) -> Batch:
        if example is None:
            return self.inputs(caption)
        family, mask = self.family, self.family.mask_of(example)
        cache = family.caches.get("vae")
        masked = cache.read(self.entry(example).key) if cache else {"pixels": example.pixels * (1 - mask)}
        noise = (example.draws or _fixed_draws(example)).normal("masked_latent", family.codec.shape_of(example))
        return super().inputs(caption) | prefixed(_MASKED, masked | {"mask": family.latent_mask(mask), "noise": noise})

    def entry(self, example: Example) -> CacheInput:
        """What the VAE is given, where the mask is the same each time."""

        def load() -> Batch:
            own = dataclasses.replace(example)  # a copy, or the example would keep its pixels
            return {"pixels": own.pixels * (1 - self.family.mask_of(own))}

        mask = example.record.mask.digest if example.record.mask else "random"
        return CacheInput(f"masked {example.key} {mask}", example.record.name, load, example.size)

    def encode(self, models: Composite, batch: Batch) -> dict[str, Any]:
        codec, own = self.family.codec, unprefixed(_MASKED, batch)
        posterior = codec.encode(models, own)
        latents = codec.scale(posterior["latent_mean"] + posterior["latent_deviation"] * own["noise"])
        return super().encode(models, batch) | {_MASKED: self.family.join_masked(latents, own["mask"])}


class Inpainting(LatentDiffusion):
    """A family that also has models for inpainting. The defaults are those of the nine-channel UNets."""

    inpainting_class: ClassVar[str]
    """The stock pipeline of those models. It is among `other_stock_classes`."""
    draws_before_noise: ClassVar[int] = 0
    """How many tensors of the latents' shape that pipeline draws before its noise."""

    @functools.cached_property
    def inpaints(self) -> bool:
        """Unless the user names an inpainting pipeline, their own task fills the extra channels in its own way."""
        is_built_in = str(self.config.task.get("_target_")).startswith("trainer.")
        is_named = self.stock_class == self.inpainting_class and not self._file
        has_channels = self.model_config(self.denoiser).get("in_channels") == self._inpainting_channels
        return has_channels and (is_built_in or is_named)

    def finish_open(self) -> None:
        if self.inpaints:
            self.stock_class = self.inpainting_class  # type: ignore[misc]
            self.index = self.index | {"_class_name": self.inpainting_class}
        if self.inpaints and self.config.data.mask == "alpha":
            raise InputError(
                "data.mask=alpha does not apply to inpainting, which must see what is under the mask. Give the masks "
                "as files, white where the model is to paint."
            )
        super().finish_open()

    def check_model_configs(self) -> None:
        super().check_model_configs()
        if self.inpaints:
            check_fields(self.bases["vae"].origin, self.model_config("vae"), NO_LATENT_STATISTICS)
            check_fields(self.path(), self.index, {"requires_aesthetics_score": [False]})

    # What the denoiser is given

    @property
    def mask_channels(self) -> int:
        return 1

    def latent_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """One sample's `mask_channels`, at the size of its latents."""
        return interpolate(mask[None], scale_factor=1 / self.codec.downscale)[0]

    def join_masked(self, latents: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The channels that follow the noisy ones."""
        return torch.cat([mask, latents], dim=1)

    @property
    def _inpainting_channels(self) -> int:
        return (2 * self.codec.channels + self.mask_channels) * self.latents_per_token

    @property
    def input_channels(self) -> int:
        return self._inpainting_channels if self.inpaints else super().input_channels

    def mask_of(self, example: Example) -> torch.Tensor:
        """A new random one, or the example's own, or else a random one that is always the same for it."""
        draws = example.draws
        if draws and draws.random("is_mask_random").random() < self.config.data.random_mask_share:
            return random_mask(example.size, draws.random("mask"))
        if example.record.mask:
            return (example.mask >= 0.5).float()
        return random_mask(example.size, _fixed_draws(example).random("mask"))

    def make_prompt_encoder(self) -> PromptEncoder:
        return InpaintingEncoder(self) if self.inpaints else super().make_prompt_encoder()

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, model: str | None = None
    ) -> torch.Tensor:
        if self.inpaints:
            if noisy.shape[1] != self.codec.channels:
                raise InputError("An inpainting pipeline adds the mask itself. Give `denoise` the noisy latents alone.")
            prompts = dict(prompts)
            noisy = torch.cat([noisy, prompts.pop(_MASKED)], dim=1)
        return super().denoise(models, noisy, timesteps, prompts, model)

    # Samples

    def shown_source(self, example: Example) -> torch.Tensor:
        return example.pixels * (1 - self.mask_of(example))

    def _stock_draws(self, shape: tuple[int, ...], generator: torch.Generator) -> list[torch.Tensor]:
        """The noise that a sample starts from, and that with which the masked image's latents are sampled."""
        return [torch.randn(shape, generator=generator) for _ in range(self.draws_before_noise + 2)][-2:]

    def starting_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        return self._stock_draws(shape, generator)[0] if self.inpaints else super().starting_noise(shape, generator)

    def seeded_inputs(self, shape: tuple[int, ...], seeds: Sequence[int]) -> Batch:
        if not self.inpaints:
            return {}
        noise = [self._stock_draws(shape, torch.Generator().manual_seed(seed))[1] for seed in seeds]
        return prefixed(_MASKED, {"noise": torch.stack(noise)})

    # Caches and plans

    def encodings(
        self, datasets: Sequence[ImageDataset], prompts: Sequence[str], edits: Sequence[Edit] = ()
    ) -> list[Encoding]:
        vae, *text = super().encodings(datasets, prompts)
        encoder = self.prompt_encoder
        if not isinstance(encoder, InpaintingEncoder):
            return [vae, *text]

        def images() -> Iterator[CacheInput]:
            views = (view for dataset in datasets for view in dataset.views())
            yield from vae.inputs()
            yield from map(encoder.entry, itertools.chain(views, (example for _, example in edits)))

        changing = "random masks give it new pixels at every step" if self.config.data.random_mask_share else None
        return [dataclasses.replace(vae, inputs=images, obstacle=vae.obstacle or changing), *text]

    @classmethod
    def finish_skeleton(cls, folder: Path) -> None:
        denoiser = read_json(folder / cls.denoiser / "config.json")
        if denoiser.get("in_channels", 0) > denoiser.get("out_channels", math.inf):
            index = read_json(folder / "model_index.json") | {"_class_name": cls.inpainting_class}
            (folder / "model_index.json").write_text(json.dumps(index))


def _fixed_draws(example: Example) -> Draws:
    return Draws("inpainting", example.record.info[0].digest)

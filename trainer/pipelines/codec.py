"""Images to latents and back, through the model `vae`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trainer.data.cache import Cache, CacheInput
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.models.composite import Composite


class Codec:
    """The VAE's own latents are unscaled. The denoiser works on scaled ones, whose variance is about 1."""

    def __init__(self, config: Mapping[str, Any], downscale: int, caches: Mapping[str, Cache]) -> None:
        self.config, self.downscale, self._caches = config, downscale, caches

    @staticmethod
    def downscale_of(config: Mapping[str, Any]) -> int:
        """Pixels to a latent, along each side."""
        return 2 ** (len(config["block_out_channels"]) - 1)

    @property
    def channels(self) -> int:
        return self.config.get("latent_channels", 4)

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        return self.channels, height // self.downscale, width // self.downscale

    def inputs(self, example: Example) -> Batch:
        """For a task's `prepare`: the pixels or, if they are cached, what `encode` makes of them."""
        return self._caches["vae"].read(example.key) if "vae" in self._caches else {"pixels": example.pixels}

    def encode(self, models: Composite, batch: Batch) -> Batch:
        """The `latent_mean` and `latent_deviation` of a batch of `inputs`, unscaled."""
        if "latent_mean" in batch:
            return batch
        mean, log_variance = self.posterior(models, batch["pixels"])
        return {"latent_mean": mean.float(), "latent_deviation": (0.5 * log_variance.float()).exp()}

    def posterior(self, models: Composite, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Its mean and log variance."""
        distribution = models["vae"].encode(pixels).latent_dist
        return distribution.mean, distribution.logvar

    def decode(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return models["vae"].decode(unscaled).sample.float()

    def scale(self, unscaled: torch.Tensor) -> torch.Tensor:
        return (unscaled - (self.config.get("shift_factor") or 0.0)) * self.config.get("scaling_factor", 0.18215)

    def unscale(self, latents: torch.Tensor) -> torch.Tensor:
        return latents / self.config.get("scaling_factor", 0.18215) + (self.config.get("shift_factor") or 0.0)

    def cache_inputs(self, datasets: Sequence[ImageDataset]) -> Iterator[CacheInput]:
        for view in (view for dataset in datasets for view in dataset.views()):
            yield CacheInput(view.key, view.record.name, functools.partial(_pixels, view), view.size)


def _pixels(example: Example) -> Batch:
    return {"pixels": dataclasses.replace(example).pixels}  # a copy, or the example would keep them

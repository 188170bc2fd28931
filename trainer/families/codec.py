"""Images to latents and back, through the model `vae`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.nn.functional import avg_pool2d, pixel_shuffle, pixel_unshuffle

from trainer.data.cache import Cache, CacheInput
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits


class Codec:
    """The VAE's own latents are unscaled. The denoiser works on scaled ones, whose variance is about 1."""

    default_scaling_factor: ClassVar[float] = 0.18215
    axes: ClassVar[int] = 2
    """Of a sample's latents, after the channels."""
    methods: ClassVar[tuple[str, ...]] = ("encode", "decode")
    """Those of the VAE that it calls, which a family's `traits` need not list."""

    def __init__(self, config: Mapping[str, Any], downscale: int, caches: Mapping[str, Cache]) -> None:
        self.config, self.downscale, self._caches = config, downscale, caches
        self._scaling_factor: float = config.get("scaling_factor", self.default_scaling_factor)
        self._shift: float = config.get("shift_factor") or 0.0
        self._statistics: torch.Tensor | None = None
        mean, std = config.get("latents_mean"), config.get("latents_std")
        if mean is not None or std is not None:
            self.set_statistics(*(torch.tensor(values or [], dtype=torch.float32) for values in (mean, std)))

    def set_statistics(self, mean: torch.Tensor, std: torch.Tensor) -> None:
        """Those of each channel of the unscaled latents. They take the place of `shift_factor`."""
        if not mean.numel() == std.numel() == self.channels:
            raise InputError(
                f"The VAE has {mean.numel()} latents_mean and {std.numel()} latents_std, for {self.channels} channels."
            )
        self._statistics = torch.stack([mean, std]).view(2, -1, *[1] * self.axes)

    @staticmethod
    def downscale_of(config: Mapping[str, Any]) -> int:
        """Pixels to a latent, along each side."""
        return 2 ** (len(config["block_out_channels"]) - 1)

    @property
    def channels(self) -> int:
        return self.config.get("latent_channels", 4)

    def latent_shape(self, width: int, height: int) -> tuple[int, ...]:
        return self.channels, height // self.downscale, width // self.downscale

    def shape_of(self, example: Example) -> tuple[int, ...]:
        """Of its latents."""
        return self.latent_shape(*example.size)

    def pixels(self, example: Example) -> torch.Tensor:
        """As the VAE takes them."""
        return example.pixels

    def latent_mask(self, example: Example) -> torch.Tensor:
        """The mean of its mask over the pixels of each latent."""
        return avg_pool2d(example.mask, self.downscale)

    def inputs(self, example: Example) -> Batch:
        """For a task's `prepare`: the pixels or, if they are cached, what `encode` makes of them."""
        return self._caches["vae"].read(example.key) if "vae" in self._caches else {"pixels": self.pixels(example)}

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
        if self._statistics is None:
            return (unscaled - self._shift) * self._scaling_factor
        mean, std = kept_on(unscaled.device, self._statistics)
        return (unscaled - mean) * self._scaling_factor / std

    def unscale(self, latents: torch.Tensor) -> torch.Tensor:
        if self._statistics is None:
            return latents / self._scaling_factor + self._shift
        mean, std = kept_on(latents.device, self._statistics)
        return latents * std / self._scaling_factor + mean

    def cache_inputs(self, datasets: Sequence[ImageDataset]) -> Iterator[CacheInput]:
        for view in (view for dataset in datasets for view in dataset.views()):
            yield CacheInput(view.key, view.record.name, functools.partial(self._load, view), self.shape_of(view))

    def _load(self, example: Example) -> Batch:
        return {"pixels": self.pixels(dataclasses.replace(example))}  # a copy, or the example would keep them


class PixelCodec(Codec):
    """For a denoiser that works on the pixels themselves. It calls no model."""

    def __init__(self) -> None:
        super().__init__({"latent_channels": 3, "scaling_factor": 1.0}, downscale=1, caches={})

    def encode(self, models: Composite, batch: Batch) -> Batch:
        return {"latent_mean": batch["pixels"], "latent_deviation": torch.zeros_like(batch["pixels"])}

    def decode(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return unscaled


@functools.cache
def kept_on(device: torch.device, constant: torch.Tensor) -> torch.Tensor:
    """A copy from the host in every step would wait for the device. Pass the same object: tensors hash by identity."""
    return constant.to(device)


class VideoCodec(Codec):
    """Qwen-Image's VAE, which was made for video: an image is a clip of one frame.

    The stock `encode` and `decode` pass a list of earlier frames from block to block, and each block changes it.
    One frame needs no such list, and a recomputed block would find it changed, so the halves are called directly.
    """

    traits: ClassVar[Traits] = Traits(block_classes=("QwenImageResidualBlock",), overflows_in_fp16=True)
    default_scaling_factor = 1.0

    @staticmethod
    def downscale_of(config: Mapping[str, Any]) -> int:
        return 2 ** len(config["temperal_downsample"])  # diffusers' spelling

    @property
    def channels(self) -> int:
        return self.config["z_dim"]

    def posterior(self, models: Composite, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        clip = pixels[:, :, None].to(models.compute_dtypes["vae"])
        moments = models.within("vae", lambda vae, clip: vae.quant_conv(vae.encoder(clip)), clip)
        mean, log_variance = moments[:, :, 0].chunk(2, dim=1)
        return mean, log_variance.clamp(-30, 20)  # the bounds of the stock distribution

    def decode(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        latents = unscaled[:, :, None].to(models.compute_dtypes["vae"])
        clip = models.within("vae", lambda vae, latents: vae.decoder(vae.post_quant_conv(latents)), latents)
        return clip[:, :, 0].float().clamp(-1, 1)


def to_tokens(latents: torch.Tensor, patch: int = 2) -> torch.Tensor:
    """A token for each square of `patch` latents a side, row by row."""
    return pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2)


def from_tokens(tokens: torch.Tensor, like: torch.Tensor, patch: int = 2) -> torch.Tensor:
    """`like` has the height and width of the result."""
    rows, columns = (side // patch for side in like.shape[2:])
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (rows, columns)), patch)


@functools.cache
def position_ids(sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """For rotary embeddings: a row of coordinates for each cell of a grid. It is copied to a device once."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in sizes)).to(device)

"""Clips to latents and back, through Wan's causal VAE."""

from collections import UserList
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, patchify, unpatchify
from torch.nn.functional import avg_pool3d

from trainer.data.cache import Cache
from trainer.data.example import Example
from trainer.families.codec import Codec
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits

STRIDE = 4
"""Frames to a latent. The first frame has one to itself, so a clip has 4n + 1."""


class WanCodec(Codec):
    traits: ClassVar[Traits] = Traits(block_classes=("WanResidualBlock",), overflows_in_fp16=True)
    default_scaling_factor = 1.0
    axes = 3

    def __init__(self, config: Mapping[str, Any], caches: Mapping[str, Cache], usual_frames: int) -> None:
        super().__init__(config, config["scale_factor_spatial"], caches)
        self._usual_frames = usual_frames

    @property
    def channels(self) -> int:
        return self.config["z_dim"]

    def latent_shape(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """By default, of the run's longest clips."""
        length = 1 + ((frames or self._usual_frames) - 1) // STRIDE
        return self.channels, length, height // self.downscale, width // self.downscale

    def shape_of(self, example: Example) -> tuple[int, ...]:
        return self.latent_shape(*example.size, example.frames)

    def pixels(self, example: Example) -> torch.Tensor:
        return example.clip

    def latent_mask(self, example: Example) -> torch.Tensor:
        mask = example.clip_mask
        evened = torch.cat([mask[:, :1]] * (STRIDE - 1) + [mask], dim=1)
        return avg_pool3d(evened, (STRIDE, self.downscale, self.downscale))

    def posterior(self, models: Composite, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_variance = models.within("vae", _encode, pixels.to(models.compute_dtypes["vae"])).chunk(2, dim=1)
        return mean, log_variance.clamp(-30, 20)  # the bounds of the stock distribution

    def decode(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return models.within("vae", _decode, unscaled.to(models.compute_dtypes["vae"])).float().clamp(-1, 1)


# The stock `encode` and `decode` do the same, a latent frame at a time. But their blocks leave each chunk's last frames
# in a plain list, and FSDP hands a block a copy of such a list, so that the next chunk would not find them.


def _encode(vae: Any, clips: torch.Tensor) -> torch.Tensor:
    clips, earlier = patchify(clips, vae.config.patch_size or 1), _room_for_frames(vae.encoder)
    chunks = clips.tensor_split(list(range(1, clips.shape[2], STRIDE)), dim=2)
    encoded = [vae.encoder(chunk, feat_cache=earlier, feat_idx=UserList([0])) for chunk in chunks]
    return vae.quant_conv(torch.cat(encoded, dim=2))


def _decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    earlier = _room_for_frames(vae.decoder)
    decoded = [
        vae.decoder(chunk, feat_cache=earlier, feat_idx=UserList([0]), first_chunk=at == 0)
        for at, chunk in enumerate(vae.post_quant_conv(latents).split(1, dim=2))
    ]
    return unpatchify(torch.cat(decoded, dim=2), vae.config.patch_size or 1)


def _room_for_frames(half: torch.nn.Module) -> UserList[torch.Tensor | None]:
    return UserList(None for module in half.modules() if isinstance(module, WanCausalConv3d))

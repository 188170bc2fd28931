"""Qwen-Image's VAE, which was made for video: an image is a clip of one frame."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from trainer.families.codec import Codec
from trainer.sharding.blocks import Traits
from trainer.sharding.composite import Composite


class VideoCodec(Codec):
    """The stock `encode` and `decode` pass a list of earlier frames from block to block, and each block changes it.

    One frame needs no such list, and a recomputed block would find it changed, so the halves are called directly.
    """

    traits: ClassVar[Traits] = Traits(
        block_classes=("QwenImageResidualBlock",), methods=("encode", "decode"), overflows_in_fp16=True
    )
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

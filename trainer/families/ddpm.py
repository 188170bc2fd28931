"""DDPM (Ho et al. 2020): an unconditional UNet on pixels, with no autoencoder and no text encoder."""

from typing import Any, ClassVar

import torch

from trainer.data.loader import Batch
from trainer.families.codec import PixelCodec
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.models.lora import LoraSpec
from trainer.sharding.modules import Traits

_UNET_TRAITS = Traits(
    block_classes=("ResnetBlock2D", "Attention"),
    lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
    stage_classes=("DownBlock2D", "AttnDownBlock2D", "UNetMidBlock2D", "AttnUpBlock2D", "UpBlock2D"),
)

_CIFAR_UNET = {
    "block_out_channels": [128, 256, 256, 256],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": None,
    "downsample_padding": 0,
}


class Ddpm(LatentDiffusion):
    """Its latents are the pixels, so the jobs of the latent families run on it unchanged."""

    stock_class = "DDPMPipeline"
    denoiser = "unet"
    codec = PixelCodec()
    text_encoders: ClassVar[tuple[str, ...]] = ()
    stock_lora_models: ClassVar[tuple[str, ...]] = ()
    options: ClassVar[tuple[str, ...]] = ("path", "revision", "variant")
    traits: ClassVar = {"unet": _UNET_TRAITS}
    supported_config: ClassVar[dict[str, Any]] = {
        "unet": {"in_channels": [3], "out_channels": [3], "class_embed_type": [None], "num_class_embeds": [None]}
    }
    published: ClassVar = {"google/ddpm-cifar10-32": {"unet": ("diffusers", "UNet2DModel", _CIFAR_UNET)}}

    def finish_open(self) -> None:
        super().finish_open()
        self.check_sample_steps()
        # The stock pipeline takes no size: it draws images of this one.
        self.model_config("unet")["sample_size"] = self.config.data.resolution

    @property
    def size_multiple(self) -> int:
        return 2 ** (len(self.model_config("unet")["block_out_channels"]) - 1)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        raise NotImplementedError(f"{type(self).__name__} has a text encoder, and no `encode_text`.")

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return {}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        return model(noisy, timesteps, **prompts).sample

    def is_guided(self, scale: float) -> bool:
        return bool(self.text_encoders) and super().is_guided(scale)

    def kohya_models(self) -> dict[str, LoraSpec]:
        """No web UI runs this family."""
        return {}

"""Stable Diffusion 1 and 2: a UNet, one CLIP text encoder and a VAE."""

from typing import Any, ClassVar

import torch

from trainer.config.schema import Config
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families import new_tokens
from trainer.families.clip_skip import normalising_layer
from trainer.families.latent_diffusion import CLIP_TRAITS, NO_LATENT_STATISTICS, VAE_TRAITS, LatentDiffusion
from trainer.families.noise_schedule import DdpmSchedule
from trainer.models.controlnet import NewControlNet
from trainer.models.pretrained import LoadableSpec
from trainer.sharding.blocks import Traits

UNET_TRAITS = Traits(
    block_classes=("ResnetBlock2D", "Transformer2DModel"),
    lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
    stage_classes=(
        *("DownBlock2D", "CrossAttnDownBlock2D", "UNetMidBlock2DCrossAttn", "CrossAttnUpBlock2D", "UpBlock2D"),
        "Transformer2DModel",
    ),
)
UNET_CONFIG = {
    "time_cond_proj_dim": [None],  # a guidance-distilled UNet, such as an LCM, embeds the guidance scale
    "class_embed_type": [None],
    "num_class_embeds": [None],
    "encoder_hid_dim_type": [None, "text_proj"],
}


class StableDiffusion(LatentDiffusion):
    stock_class = "StableDiffusionPipeline"
    denoiser = "unet"
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    stock_lora_models: ClassVar[tuple[str, ...]] = ("unet", "text_encoder")
    clip_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    options = (*LatentDiffusion.options, "clip_skip", *new_tokens.OPTIONS)
    has_single_file = True
    traits: ClassVar = {"unet": UNET_TRAITS, "text_encoder": CLIP_TRAITS, "vae": VAE_TRAITS}
    supported_config: ClassVar[dict[str, Any]] = {
        "unet": UNET_CONFIG | {"addition_embed_type": [None, "text"]},
        "text_encoder": {"use_attention_mask": [False, None]},
        "vae": NO_LATENT_STATISTICS,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.sample.steps > (most := self.scheduler.config.num_train_timesteps):
            raise InputError(f"sample.steps={config.sample.steps} must be at most {most}.")
        if config.export.single_file and (
            not DdpmSchedule.fits(self.scheduler) or self.codec.config.get("latents_std")
        ):
            raise InputError(
                "export.single_file: the original layout has no place for latents_mean and latents_std, or for a "
                "scheduler other than DDPM's, so this pipeline's file would be sampled wrongly."
            )

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        model = self.config.models[name]
        if name != "controlnet" or model.path or model._target_:
            return super().base_spec(name, arguments)
        return NewControlNet(self.bases["unet"], self.downscale, self.config.seed, self.traits_of(name))

    def built_in_traits(self, name: str) -> Traits:
        return super().built_in_traits("unet" if name == "controlnet" else name)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor, unskipped: torch.Tensor | None = None) -> Batch:
        with normalising_layer(model, self.config.pipeline.clip_skip, unskipped):
            return {"hidden": model(ids)[0]}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return {"encoder_hidden_states": encoded["text_encoder"]["hidden"]}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        return model(noisy, timesteps, **prompts).sample

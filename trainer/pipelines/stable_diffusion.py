"""Stable Diffusion 1 and 2: a UNet, one CLIP text encoder and a VAE."""

import math
from typing import Any, ClassVar

import torch
from diffusers import DDPMScheduler

from trainer.config.schema import Config
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.composite import Composite
from trainer.models.controlnet import NewControlNet
from trainer.models.pretrained import LoadableSpec
from trainer.models.spec import Traits
from trainer.pipelines.latent_diffusion import CLIP_TRAITS, VAE_TRAITS, LatentDiffusion
from trainer.seeding import Draws

UNET_TRAITS = Traits(
    block_classes=("ResnetBlock2D", "Transformer2DModel"),
    lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
    stage_classes=(
        *("DownBlock2D", "CrossAttnDownBlock2D", "UNetMidBlock2DCrossAttn", "CrossAttnUpBlock2D", "UpBlock2D"),
        "Transformer2DModel",
    ),
)


class StableDiffusion(LatentDiffusion):
    stock_class = "StableDiffusionPipeline"
    denoiser = "unet"
    text_encoders: ClassVar[tuple[str, ...]] = ("text_encoder",)
    stock_lora_models: ClassVar[tuple[str, ...]] = ("unet", "text_encoder")
    has_single_file = True
    traits: ClassVar = {"unet": UNET_TRAITS, "text_encoder": CLIP_TRAITS, "vae": VAE_TRAITS}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # A pipeline names the sampler that it prefers; training needs only the noise levels that they all share.
        noising = DDPMScheduler.from_config(self.scheduler.config)
        self._alphas_cumprod: list[float] = noising.alphas_cumprod.tolist()
        self._prediction = noising.config.prediction_type
        if self._prediction not in ("epsilon", "v_prediction"):
            raise InputError(f"The scheduler's prediction_type is '{self._prediction}', not epsilon or v_prediction.")
        if config.sample.steps > len(self._alphas_cumprod):
            raise InputError(f"sample.steps={config.sample.steps} must be at most {len(self._alphas_cumprod)}.")

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        model = self.config.models[name]
        if name != "controlnet" or model.path or model._target_:
            return super().base_spec(name, arguments)
        return NewControlNet(self.bases["unet"], self.downscale, self.config.seed, self.traits_of(name))

    def built_in_traits(self, name: str) -> Traits:
        return super().built_in_traits("unet" if name == "controlnet" else name)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        return {"hidden": model(ids)[0]}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return {"encoder_hidden_states": encoded["text_encoder"]["hidden"]}

    def draw_noise_level(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None) -> Batch:
        timestep = draws.below("timestep", len(self._alphas_cumprod))
        power = self._alphas_cumprod[timestep]
        signal, noise, snr = math.sqrt(power), math.sqrt(1 - power), power / (1 - power)
        predicts_noise = self._prediction == "epsilon"
        weight = 1.0
        if min_snr_gamma and snr:  # Hang et al. 2023, "Efficient Diffusion Training via Min-SNR Weighting Strategy"
            weight = min(snr, min_snr_gamma) / (snr if predicts_noise else snr + 1)
        return {
            "timestep": torch.tensor(timestep),
            "input_mix": torch.tensor([signal, noise]),
            "target_mix": torch.tensor([0.0, 1.0] if predicts_noise else [-noise, signal]),
            "loss_weight": torch.tensor(weight),
        }

    def denoise(self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        return models["unet"](noisy, timesteps, **prompts).sample.float()

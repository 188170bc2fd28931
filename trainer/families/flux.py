"""Flux: CLIP's pooled output, a T5, and a transformer over latents that are packed into 2x2 patches."""

from typing import Any, ClassVar

import torch

from trainer.data.loader import Batch
from trainer.families import new_tokens
from trainer.families.constants import position_ids
from trainer.families.flow_matching import ATTENTION_LAYERS, T5_TRAITS, FlowMatching
from trainer.families.latent_diffusion import CLIP_TRAITS, VAE_TRAITS
from trainer.families.noise_schedule import FlowSchedule, NoiseSchedule
from trainer.families.patches import from_tokens, to_tokens
from trainer.sharding.blocks import Traits


class Flux(FlowMatching):
    stock_class = "FluxPipeline"
    t5 = "text_encoder_2"
    text_encoders = ("text_encoder", t5)
    stock_lora_models = ("transformer", "text_encoder")
    options = (*FlowMatching.options, *new_tokens.OPTIONS)
    token_file_keys: ClassVar = {"text_encoder": "clip_l", t5: "t5xxl"}
    traits: ClassVar = {
        "transformer": Traits(
            block_classes=("FluxTransformerBlock", "FluxSingleTransformerBlock"),
            exact_inputs=("img_ids", "txt_ids"),
            lora_targets=ATTENTION_LAYERS,
        ),
        "text_encoder": CLIP_TRAITS,
        t5: T5_TRAITS,
        "vae": VAE_TRAITS,
    }
    embeds_guidance = True
    latents_per_token = 4

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        return {"hidden": model(ids)[0]} if encoder == self.t5 else {"pooled": model(ids).pooler_output}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        hidden, pooled = encoded[self.t5]["hidden"], encoded["text_encoder"]["pooled"]
        inputs = {"encoder_hidden_states": hidden, "pooled_projections": pooled}
        if self.model_config("transformer").get("guidance_embeds"):
            # Training data is unguided, which is a scale of 1.
            inputs["guidance"] = batch.get("guidance", torch.ones(len(pooled), device=pooled.device))
        return inputs

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        (height, width), words = noisy.shape[2:], prompts["encoder_hidden_states"].shape[1]
        positions = {
            "img_ids": position_ids((1, height // 2, width // 2), noisy.device),
            "txt_ids": position_ids((1, 1, 1), noisy.device).expand(words, 3),
        }
        # The transformer rounds the timestep to its own dtype, so its embedding is handed the exact one.
        with model.time_text_embed.register_forward_pre_hook(lambda _, args: (timesteps.float(), *args[1:])):
            packed = model(to_tokens(noisy), timestep=timesteps / 1000, **prompts, **positions)
        return from_tokens(packed.sample, noisy)

    def make_noise_schedule(self) -> NoiseSchedule:
        return FlowSchedule(self.scheduler, even_sigmas=True)

    def notice(self) -> str | None:
        embeds = self.model_config("transformer").get("guidance_embeds")
        return None if embeds else "This transformer takes no guidance scale, so sample.guidance has no effect."

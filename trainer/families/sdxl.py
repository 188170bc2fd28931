"""Stable Diffusion XL: two CLIP text encoders, and a UNet that is told the size and crop of its image."""

import dataclasses
from typing import Any, ClassVar

import torch

from trainer.data.loader import Batch
from trainer.families.components import CLIP_G, CLIP_L, CLIP_TRAITS, VAE_TRAITS, vae
from trainer.families.inpainting import InpaintingEncoder
from trainer.families.prompt_encoder import PromptEncoder
from trainer.families.prompts import chosen_layer
from trainer.families.stable_diffusion import UNET_CONFIG, UNET_TRAITS, StableDiffusion, for_inpainting, unet

_UNET = unet(
    block_out_channels=[320, 640, 1280],
    down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    transformer_layers_per_block=[1, 2, 10],
    attention_head_dim=[5, 10, 20],
    cross_attention_dim=2048,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=2816,
)
_BASE = {"unet": _UNET, "text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "vae": vae(4)}


class SdxlPromptEncoder(PromptEncoder):
    """The unconditional prompt is zeros, unless the pipeline's own config says otherwise."""

    def inputs(self, caption: str | None) -> Batch:
        zeroed = caption is None and self.family.index.get("force_zeros_for_empty_prompt", True)
        return super().inputs(caption) | {"has_prompt": torch.tensor(not zeroed)}


class SdxlInpaintingEncoder(InpaintingEncoder, SdxlPromptEncoder):
    pass


class Sdxl(StableDiffusion):
    stock_class = "StableDiffusionXLPipeline"
    inpainting_class = "StableDiffusionXLInpaintPipeline"
    other_stock_classes = (inpainting_class,)
    text_encoders = ("text_encoder", "text_encoder_2")
    stock_lora_models = ("unet", *text_encoders)
    clip_encoders = text_encoders
    usual_clip_skip = 2
    token_file_keys: ClassVar = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
    traits: ClassVar = {
        # One of its Transformer2DModels holds ten layers, which is too large a unit.
        "unet": dataclasses.replace(UNET_TRAITS, block_classes=("ResnetBlock2D", "BasicTransformerBlock")),
        "text_encoder": CLIP_TRAITS,
        "text_encoder_2": CLIP_TRAITS,
        "vae": VAE_TRAITS,
    }
    supported_config: ClassVar = {"unet": UNET_CONFIG | {"addition_embed_type": ["text_time"]}}
    single_file_sign = "conditioner.embedders.1."
    published: ClassVar = {
        "stabilityai/stable-diffusion-xl-base-1.0": _BASE,
        "diffusers/stable-diffusion-xl-1.0-inpainting-0.1": for_inpainting(_BASE),
    }

    def all_in_one_prefixes(self) -> dict[str, str]:
        return super().all_in_one_prefixes() | {
            "text_encoder": "conditioner.embedders.0.transformer.",
            "text_encoder_2": "conditioner.embedders.1.model.",
        }

    def is_sampled_rightly_in_comfyui(self, sampling: str, *, zero_snr: bool) -> bool:
        """It reads the file's marks, but that of zero SNR only beside that of v-prediction."""
        return sampling == "v_prediction" or not zero_snr

    def make_prompt_encoder(self) -> PromptEncoder:
        return SdxlInpaintingEncoder(self) if self.inpaints else SdxlPromptEncoder(self)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor, unskipped: torch.Tensor | None = None) -> Batch:
        output = model(ids, output_hidden_states=True)
        pooled = {"pooled": output.text_embeds} if encoder == "text_encoder_2" else {}
        return {"hidden": chosen_layer(output.hidden_states, self.config.pipeline.clip_skip, unskipped), **pooled}

    def size_inputs(self, original: tuple[int, int], crop: tuple[int, int], size: tuple[int, int]) -> Batch:
        return {"time_ids": torch.tensor([*original[::-1], *crop[::-1], *size[::-1]], dtype=torch.float32)}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        hidden = torch.cat([encoded[name]["hidden"] for name in self.text_encoders], dim=-1)
        pooled = encoded["text_encoder_2"]["pooled"]
        return {
            "encoder_hidden_states": hidden * batch["has_prompt"][:, None, None],
            "added_cond_kwargs": {"text_embeds": pooled * batch["has_prompt"][:, None], "time_ids": batch["time_ids"]},
        }

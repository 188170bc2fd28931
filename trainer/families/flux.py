"""Flux: CLIP's pooled output, a T5, and a transformer over latents that are packed into 2x2 patches."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import pixel_unshuffle

from trainer.data.loader import Batch
from trainer.errors import no_effect
from trainer.families import new_tokens
from trainer.families.codec import from_tokens, position_ids, to_tokens
from trainer.families.components import ATTENTION_LAYERS, CLIP_L, CLIP_TRAITS, FLOW_VAE, T5_TRAITS, T5_XXL, VAE_TRAITS
from trainer.families.flow_matching import FlowMatching
from trainer.families.inpainting import Inpainting
from trainer.models.lora_names import FINAL_LAYER, QKV, TEXT_QKV, KohyaNaming, embedder, originals_from
from trainer.sharding.modules import Traits

# Flux.1 and Flux.2 have the same original names.
ORIGINALS = originals_from(
    {
        **embedder(
            ("time_in.in_layer", "time_in.out_layer"),
            *("time_text_embed.timestep_embedder", "time_guidance_embed.timestep_embedder"),
        ),
        **embedder(
            ("guidance_in.in_layer", "guidance_in.out_layer"),
            *("time_text_embed.guidance_embedder", "time_guidance_embed.guidance_embedder"),
        ),
        **embedder(("vector_in.in_layer", "vector_in.out_layer"), "time_text_embed.text_embedder"),
        **FINAL_LAYER,
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    },
    {
        ("double_blocks", "transformer_blocks"): {
            "img_attn.qkv": QKV,
            "img_attn.proj": "attn.to_out.0",
            "img_attn.norm.query_norm": "attn.norm_q",
            "img_attn.norm.key_norm": "attn.norm_k",
            "img_mlp.0": "ff.net.0.proj ff.linear_in",
            "img_mlp.2": "ff.net.2 ff.linear_out",
            "img_mod.lin": "norm1.linear",
            "txt_attn.qkv": TEXT_QKV,
            "txt_attn.proj": "attn.to_add_out",
            "txt_attn.norm.query_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm": "attn.norm_added_k",
            "txt_mlp.0": "ff_context.net.0.proj ff_context.linear_in",
            "txt_mlp.2": "ff_context.net.2 ff_context.linear_out",
            "txt_mod.lin": "norm1_context.linear",
        },
        ("single_blocks", "single_transformer_blocks"): {
            "linear1": f"{QKV} proj_mlp attn.to_qkv_mlp_proj",
            "linear2": "proj_out attn.to_out",
            "modulation.lin": "norm.linear",
            "norm.query_norm": "attn.norm_q",
            "norm.key_norm": "attn.norm_k",
        },
    },
)
_ENCODERS = {"text_encoder": CLIP_L, "text_encoder_2": T5_XXL, "vae": FLOW_VAE}
_FILL = {"guidance_embeds": True, "in_channels": 384, "out_channels": 64}


class Flux(Inpainting, FlowMatching):
    stock_class = "FluxPipeline"
    inpainting_class = "FluxFillPipeline"
    other_stock_classes = (inpainting_class,)
    draws_before_noise = 1  # it encodes the whole image first, even where nothing of that is kept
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
    kohya_naming = KohyaNaming(
        "lora_transformer_",
        True,
        ORIGINALS,
        only_for=r".*\.(attn|self_attn|mlp)\..*",  # of this form, diffusers reads only attention and CLIP
        version="flux1",
        architecture="flux-1-dev",
    )
    has_single_file = True
    single_file_sign = "double_blocks."
    published: ClassVar = {
        "black-forest-labs/FLUX.1-dev": {
            "transformer": ("diffusers", "FluxTransformer2DModel", {"guidance_embeds": True}),
            **_ENCODERS,
        },
        "black-forest-labs/FLUX.1-Fill-dev": {
            "transformer": ("diffusers", "FluxTransformer2DModel", _FILL),
            **_ENCODERS,
        },
    }

    @property
    def mask_channels(self) -> int:
        """Fill sees every pixel of the mask."""
        return self.codec.downscale**2

    def latent_mask(self, mask: torch.Tensor) -> torch.Tensor:
        return pixel_unshuffle(mask, self.codec.downscale)

    def join_masked(self, latents: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return torch.cat([latents, mask], dim=1)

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

    def notice(self) -> str | None:
        embeds = self.model_config("transformer").get("guidance_embeds")
        return None if embeds else no_effect("sample.guidance", "this transformer takes no guidance scale")

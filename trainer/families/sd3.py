"""Stable Diffusion 3 and 3.5: two CLIP text encoders and a T5."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from trainer.data.loader import Batch
from trainer.families.components import (
    ATTENTION_LAYERS,
    CLIP_G,
    CLIP_TRAITS,
    FLOW_VAE,
    T5_TRAITS,
    T5_XXL,
    VAE_TRAITS,
    clip,
)
from trainer.families.flow_matching import FlowMatching
from trainer.families.prompts import chosen_layer
from trainer.models.lora_names import FINAL_LAYER, QKV, TEXT_QKV, KohyaNaming, embedder, originals_from
from trainer.models.pretrained import DiffusersSpec
from trainer.sharding.modules import Traits

_CLIPS = ("text_encoder", "text_encoder_2")

_SD35_MEDIUM = {
    **{"num_layers": 24, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 384},
    **{"qk_norm": "rms_norm", "dual_attention_layers": list(range(13))},
}
_ORIGINALS = originals_from(
    {
        **embedder(("t_embedder.mlp.0", "t_embedder.mlp.2"), "time_text_embed.timestep_embedder"),
        **embedder(("y_embedder.mlp.0", "y_embedder.mlp.2"), "time_text_embed.text_embedder"),
        **FINAL_LAYER,
        "x_embedder.proj": "pos_embed.proj",
        "pos_embed": "pos_embed.pos_embed",
    },
    {
        ("joint_blocks", "transformer_blocks"): {
            "x_block.attn.qkv": QKV,
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn.ln_q": "attn.norm_q",
            "x_block.attn.ln_k": "attn.norm_k",
            "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.attn2.ln_q": "attn2.norm_q",
            "x_block.attn2.ln_k": "attn2.norm_k",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "x_block.adaLN_modulation.1": "norm1.linear",
            "context_block.attn.qkv": TEXT_QKV,
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.attn.ln_q": "attn.norm_added_q",
            "context_block.attn.ln_k": "attn.norm_added_k",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
        }
    },
)
_TABLE = "pos_embed.pos_embed"


class Sd3TransformerSpec(DiffusersSpec):
    """Its table of position embeddings has 906 MB in SD3.5 medium, and never changes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.traits = dataclasses.replace(self.traits, constant_buffers=(_TABLE,))

    def _stores_table(self) -> bool:
        """As whatever diffusers has saved does. This does not download the weights to find out."""
        is_persistent = bool(self.config.get("pos_embed_max_size", True))
        return is_persistent and ("weights" not in vars(self) or _TABLE in self.weights.shapes)

    def construct(self) -> torch.nn.Module:
        """diffusers would compute the table, in four times its size, only for the stored one to replace it."""
        if not self._stores_table():
            return super().construct()
        with torch.device("meta"):
            model: Any = super().construct()
        model.pos_embed.pos_embed = torch.empty(model.get_buffer(_TABLE).shape)  # takes no memory until it is filled
        return model


class Sd3(FlowMatching):
    stock_class = "StableDiffusion3Pipeline"
    t5 = "text_encoder_3"
    text_encoders = (*_CLIPS, t5)
    stock_lora_models = ("transformer", *_CLIPS)
    clip_encoders = _CLIPS
    usual_clip_skip = 2
    even_sigmas = False
    options = (*FlowMatching.options, "clip_skip")
    traits: ClassVar = {
        "transformer": Traits(block_classes=("JointTransformerBlock",), lora_targets=ATTENTION_LAYERS),
        **dict.fromkeys(_CLIPS, CLIP_TRAITS),
        t5: T5_TRAITS,
        "vae": VAE_TRAITS,
    }
    denoiser_spec = Sd3TransformerSpec
    kohya_naming = KohyaNaming(originals=_ORIGINALS, version="sd3", architecture="stable-diffusion-3")
    has_single_file = True
    single_file_sign = "joint_blocks."
    published: ClassVar = {
        "stabilityai/stable-diffusion-3.5-medium": {
            "transformer": ("diffusers", "SD3Transformer2DModel", _SD35_MEDIUM),
            "text_encoder": clip("CLIPTextModelWithProjection", 768, 12, 12, "quick_gelu"),
            "text_encoder_2": CLIP_G,
            t5: T5_XXL,
            "vae": FLOW_VAE,
        }
    }

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor, unskipped: torch.Tensor | None = None) -> Batch:
        if encoder == self.t5:
            return {"hidden": model(ids)[0]}
        output = model(ids, output_hidden_states=True)
        hidden = chosen_layer(output.hidden_states, self.config.pipeline.clip_skip, unskipped)
        return {"hidden": hidden, "pooled": output.text_embeds}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        clips, pooled = (torch.cat([encoded[name][part] for name in _CLIPS], dim=-1) for part in ("hidden", "pooled"))
        t5 = encoded[self.t5]["hidden"]
        hidden = torch.cat([pad(clips, (0, t5.shape[-1] - clips.shape[-1])), t5], dim=1)
        return {"encoder_hidden_states": hidden, "pooled_projections": pooled}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        return model(noisy, timestep=timesteps, **prompts).sample

"""The published Wan models, for `plan` without a download."""

from collections.abc import Mapping
from typing import Any

from trainer.families.components import Component

NARROWEST = 12 * 128
_UMT5_SIZES = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "vocab_size": 256384}
_CLIP_H_SIZES = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
_CLIP_H: Component = "transformers", "CLIPVisionModel", {**_CLIP_H_SIZES, "patch_size": 14, "hidden_act": "gelu"}
_VAE_OF_5B = {
    **{"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "scale_factor_spatial": 16},
    **{"patch_size": 2, "in_channels": 12, "out_channels": 12, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
}


def _models(experts: int = 1, vae: dict[str, Any] | None = None, **transformer: Any) -> dict[str, Component]:
    """The defaults of diffusers' classes are those of Wan 2.1 14B."""
    names = ("transformer", "transformer_2")[:experts]
    return {
        **dict.fromkeys(names, ("diffusers", "WanTransformer3DModel", transformer)),
        "text_encoder": ("transformers", "UMT5EncoderModel", _UMT5_SIZES),
        "vae": ("diffusers", "AutoencoderKLWan", vae or {}),
    }


_WITH_CLIP = _models(in_channels=36, image_dim=1280, added_kv_proj_dim=5120) | {"image_encoder": _CLIP_H}
_SIZES_OF_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48}
PUBLISHED = {
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _models(experts=2),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": _models(experts=2, in_channels=36),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": _models(1, _VAE_OF_5B, **_SIZES_OF_5B),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _models(num_attention_heads=12, ffn_dim=8960, num_layers=30),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": _models(),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _WITH_CLIP,
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": _WITH_CLIP,
}


def index_entries(transformer: Mapping[str, Any], components: Mapping[str, Any]) -> dict[str, Any]:
    """What the `model_index.json` of such a pipeline holds besides its models."""
    takes_image = transformer.get("in_channels") == 36
    boundary = 0.9 if takes_image else 0.875
    return {
        "_class_name": "WanImageToVideoPipeline" if takes_image else "WanPipeline",
        "boundary_ratio": boundary if "transformer_2" in components else None,
        "expand_timesteps": transformer.get("in_channels") == 48,
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "image_processor": ["transformers", "CLIPImageProcessorPil"],
    }

"""Qwen-Image: the last layer of Qwen2.5-VL under a system prompt, a video VAE, and a transformer over 2x2 patches."""

from typing import Any, ClassVar

import torch
from diffusers.models.transformers import transformer_qwenimage
from torch.nn.functional import pad

from trainer.data.loader import Batch
from trainer.families.codec import VideoCodec, from_tokens, to_tokens
from trainer.families.components import ATTENTION_LAYERS, Component
from trainer.families.flow_matching import LanguageModelFamily
from trainer.families.prompts import TemplateTokenizer
from trainer.models.lora_names import KohyaNaming
from trainer.patching import replaced
from trainer.sharding.modules import Traits

_QWEN_VL_TEXT = {
    **{"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064},
    **{"num_attention_heads": 28, "num_key_value_heads": 4},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
_QWEN_VL_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "out_hidden_size": 3584}
ARCHITECTURE: dict[str, Component] = {
    "transformer": ("diffusers", "QwenImageTransformer2DModel", {}),
    "text_encoder": (
        "transformers",
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": _QWEN_VL_TEXT, "vision_config": _QWEN_VL_VISION},
    ),
    "vae": ("diffusers", "AutoencoderKLQwenImage", {"z_dim": 16, "temperal_downsample": [False, True, True]}),
}


class QwenImage(LanguageModelFamily):
    stock_class = "QwenImagePipeline"
    codec_class = VideoCodec
    latents_per_token = 4
    masks_prompts = True
    traits: ClassVar = {
        "transformer": Traits(
            block_classes=("QwenImageTransformerBlock",), overflows_in_fp16=True, lora_targets=ATTENTION_LAYERS
        ),
        "text_encoder": LanguageModelFamily.text_traits,
        "vae": VideoCodec.traits,
    }
    supported_config: ClassVar = {
        "transformer": {
            "patch_size": [2],
            **{key: [False] for key in ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope")},
        }
    }
    kohya_naming = KohyaNaming("lora_unet_", True)
    has_single_file = True
    single_file_sign = "transformer_blocks.0.img_mod."
    published: ClassVar = {"Qwen/Qwen-Image": ARCHITECTURE}

    def template_tokenizer(self) -> TemplateTokenizer:
        length = self.stock.prompt_template_encode_start_idx + self.prompt_tokens
        return TemplateTokenizer(self.tokenizer, self.stock.prompt_template_encode.format, length)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor, **images: torch.Tensor) -> Batch:
        layers, mask = self.hidden_states(model, ids, **images)
        start = self.stock.prompt_template_encode_start_idx  # the system prompt ends here
        return {"hidden": layers[-1][:, start:], "mask": mask[:, start:]}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        text = encoded["text_encoder"]
        mask = {} if "unpadded" in text else {"encoder_hidden_states_mask": text["mask"]}
        return {"encoder_hidden_states": text["hidden"], **mask}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        """The tokens of `noisy` also attend to those of the `source` image of an edit."""
        images = [noisy, prompts["source"]] if "source" in prompts else [noisy]
        text = {key: value for key, value in prompts.items() if key != "source"}
        tokens, sigmas = [to_tokens(latents) for latents in images], timesteps.float() / 1000
        shapes = [[(1, latents.shape[2] // 2, latents.shape[3] // 2) for latents in images]] * len(sigmas)

        def exact_timesteps(module: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
            # The transformer rounds them to its own dtype. Under `zero_cond_t` it appends zeros, for the sources.
            return pad(sigmas, (0, len(args[0]) - len(sigmas)))

        with (
            model.time_text_embed.time_proj.register_forward_pre_hook(exact_timesteps),
            replaced(transformer_qwenimage, "compute_text_seq_len_from_mask", _padded_length),
        ):
            packed = model(torch.cat(tokens, dim=1), timestep=sigmas, img_shapes=shapes, **text).sample
        return from_tokens(packed[:, : tokens[0].shape[1]], noisy)

    def guide(self, unconditional: torch.Tensor, prompted: torch.Tensor, scale: float) -> torch.Tensor:
        """Each token keeps the norm of its prompted prediction."""
        guided = to_tokens(super().guide(unconditional, prompted, scale))
        ratio = to_tokens(prompted).norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return from_tokens(guided * ratio, prompted)


def _padded_length(text: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, None, torch.Tensor | None]:
    """The stock function also finds each prompt's own length, which nothing reads, with a copy from the host."""
    return text.shape[1], None, mask

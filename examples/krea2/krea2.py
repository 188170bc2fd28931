"""Krea 2 as a family outside the package: twelve layers of Qwen3-VL, Qwen-Image's VAE, and one stream of tokens."""

import functools
from typing import Any, ClassVar

import torch
from diffusers import Krea2Pipeline

from trainer import (
    Batch,
    FlowSchedule,
    LanguageModelFamily,
    TemplateTokenizer,
    Traits,
    VideoCodec,
    from_tokens,
    to_tokens,
)

DISTILLED_SHIFT = 1.15
QWEN3_VL_4B = {
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    },
}
# Kept for each shape, so that a step does not build them again.
position_ids = functools.cache(Krea2Pipeline.prepare_position_ids)


class DistilledSchedule(FlowSchedule):
    def dynamic_shift(self, shape: tuple[int, ...], steps: int | None = None) -> float:
        return DISTILLED_SHIFT


class Krea2(LanguageModelFamily):
    stock_class = "Krea2Pipeline"
    codec_class = VideoCodec
    unguided_scale = 0.0
    latents_per_token = 4
    masks_prompts = True
    traits: ClassVar = {
        "transformer": Traits(
            block_classes=("Krea2TransformerBlock", "Krea2TextFusionBlock"),
            exact_inputs=("position_ids",),
            lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
        ),
        "text_encoder": LanguageModelFamily.text_traits,
        "vae": VideoCodec.traits,
    }
    supported_config: ClassVar = {"model_index": {"patch_size": [2]}}
    published: ClassVar = {
        "krea/Krea-2-Raw": {
            "transformer": ("diffusers", "Krea2Transformer2DModel", {}),
            "text_encoder": ("transformers", "Qwen3VLModel", QWEN3_VL_4B),
            "vae": ("diffusers", "AutoencoderKLQwenImage", {"z_dim": 16, "temperal_downsample": [False, True, True]}),
        }
    }

    def make_noise_schedule(self) -> FlowSchedule:
        kind = DistilledSchedule if self.stock.config.is_distilled else FlowSchedule
        return kind(self.scheduler, even_sigmas=True)

    def template_tokenizer(self) -> TemplateTokenizer:
        """The stock pipeline pads before the suffix. Masked text has no position, so padding last gives the same."""
        stock = self.stock
        prefix, suffix = stock.prompt_template_encode_prefix, stock.prompt_template_encode_suffix
        room = self.prompt_tokens - stock.prompt_template_encode_num_suffix_tokens
        length = stock.prompt_template_encode_start_idx + room
        return TemplateTokenizer(self.tokenizer, lambda caption: prefix + caption, length, suffix)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        layers, mask = self.hidden_states(model, ids)
        start = self.stock.prompt_template_encode_start_idx
        hidden = torch.stack([layers[index][:, start:] for index in self.stock.text_encoder_select_layers], dim=2)
        return {"hidden": hidden, "mask": mask[:, start:]}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        text = encoded["text_encoder"]
        mask = {} if "unpadded" in text else {"encoder_attention_mask": text["mask"]}
        return {"encoder_hidden_states": text["hidden"], **mask}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        words, (height, width) = prompts["encoder_hidden_states"].shape[1], noisy.shape[2:]
        positions = position_ids(words, height // 2, width // 2, noisy.device)
        sigmas = timesteps / self.scheduler.config.num_train_timesteps
        return from_tokens(model(to_tokens(noisy), timestep=sigmas, position_ids=positions, **prompts).sample, noisy)

"""What SD3 and Flux share: a transformer that predicts velocity on the straight path from latents to noise, and T5."""

import math
from typing import Any, ClassVar

import torch

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.pretrained import LoadableSpec
from trainer.models.spec import Traits
from trainer.pipelines.latent_diffusion import LatentDiffusion
from trainer.pipelines.prompts import PromptTokenizer
from trainer.seeding import Draws

T5_TRAITS = Traits(block_classes=("T5Block",), overflows_in_fp16=True, lora_targets=("q", "k", "v", "o"))
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")


class FlowMatching(LatentDiffusion):
    denoiser = "transformer"
    options = (*LatentDiffusion.options, "t5_tokens")
    t5: ClassVar[str]

    @property
    def size_multiple(self) -> int:
        return 2 * self.downscale  # a token is a 2x2 patch of latents

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name == "controlnet":
            raise InputError("A ControlNet is made from a UNet. Use pipeline=sd15, sd21 or sdxl.")
        return super().base_spec(name, arguments)

    def prompt_tokenizer(self, encoder: str) -> PromptTokenizer:
        if self.config.data.caption_chunks > 1:
            raise InputError("data.caption_chunks does not apply to this family. Its T5 takes pipeline.t5_tokens.")
        if encoder != self.t5:
            return super().prompt_tokenizer(encoder)
        tokenizer = self.load(encoder.replace("text_encoder", "tokenizer"))
        return PromptTokenizer(tokenizer, self.config.pipeline.t5_tokens or tokenizer.model_max_length)

    def _log_shift(self, shape: tuple[int, ...]) -> float:
        """Larger images need more noise to lose their content."""
        config = self.scheduler.config
        if not config.get("use_dynamic_shifting"):
            return math.log(config.get("shift", 1.0))
        tokens = shape[-2] * shape[-1] // 4
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + slope * (tokens - config.base_image_seq_len)

    def draw_noise_level(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None) -> Batch:
        """Logit-normal (Esser et al. 2024), under the shift that the family's sampler uses."""
        sigma = 1 / (1 + math.exp(-draws.normal("timestep", ()).item() - self._log_shift(shape)))
        return {
            "timestep": torch.tensor(sigma * self.scheduler.config.num_train_timesteps),
            "input_mix": torch.tensor([1 - sigma, sigma]),
            "target_mix": torch.tensor([-1.0, 1.0]),
            "loss_weight": torch.tensor(1.0),
        }

    def schedule_options(self, shape: tuple[int, ...]) -> dict[str, Any]:
        return {"mu": self._log_shift(shape)} if self.scheduler.config.get("use_dynamic_shifting") else {}

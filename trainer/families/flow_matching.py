"""A transformer that predicts velocity on the straight path from latents to noise, and the T5 of SD3 and Flux."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trainer.errors import InputError
from trainer.families.components import NO_LATENT_STATISTICS
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.families.noise_schedule import FlowSchedule, NoiseSchedule
from trainer.families.prompts import PromptTokenizer
from trainer.models.pretrained import LoadableSpec


class FlowMatching(LatentDiffusion):
    denoiser = "transformer"
    options = (*LatentDiffusion.options, "t5_tokens")
    supported_config: ClassVar[Mapping[str, Any]] = {"vae": NO_LATENT_STATISTICS}
    sampled_prompts = 2  # an image costs these large models as much as several training steps
    patch_size = 2
    even_sigmas: ClassVar[bool] = True
    """Samples take sigmas from 1 to 1/steps, as all but the oldest stock pipelines do."""
    t5: ClassVar[str]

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

    def make_noise_schedule(self) -> NoiseSchedule:
        return FlowSchedule(self.scheduler, self.patch_size, even_sigmas=self.even_sigmas)

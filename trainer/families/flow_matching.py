"""What the families share whose transformer predicts the velocity on the straight path from latents to noise."""

import functools
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from trainer.errors import InputError
from trainer.families.components import NO_LATENT_STATISTICS
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.families.noise_schedule import FlowSchedule, NoiseSchedule
from trainer.families.prompts import PADDING, PromptTokenizer, TemplateTokenizer
from trainer.models.pretrained import LoadableSpec, library_class
from trainer.sharding.modules import Traits

_STOCK_PROMPT_TOKENS = 512


class FlowMatching(LatentDiffusion):
    denoiser = "transformer"
    options = (*LatentDiffusion.options, "t5_tokens")
    supported_config: ClassVar[Mapping[str, Any]] = {"vae": NO_LATENT_STATISTICS}
    sampled_prompts = 2  # an image costs these large models as much as several training steps
    patch_size = 2
    even_sigmas: ClassVar[bool] = True
    """Samples take sigmas from 1 to 1/steps, as all but the oldest stock pipelines do."""
    schedule_class: ClassVar[type[FlowSchedule]] = FlowSchedule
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
        return self.schedule_class(self.scheduler, self.patch_size, even_sigmas=self.even_sigmas)


class LanguageModelFamily(FlowMatching):
    """The text encoder is a decoder-only language model, prompted through a template.

    Prompts are padded to one length and masked, so that none depends on the others in its batch.
    """

    text_encoders = ("text_encoder",)
    stock_lora_models = ("transformer",)
    options = (*LatentDiffusion.options, "prompt_tokens")
    supported_config: ClassVar = {}
    text_traits: ClassVar[Traits] = Traits(
        block_classes=(
            "Qwen3DecoderLayer",
            *("Qwen2_5_VLDecoderLayer", "Qwen2_5_VLVisionBlock"),
            *("Qwen3VLTextDecoderLayer", "Qwen3VLVisionBlock"),
        ),
        overflows_in_fp16=True,
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"),
    )

    @functools.cached_property
    def stock(self) -> Any:
        """The stock pipeline with no models, for its templates and helpers."""
        kind = library_class("diffusers", self.stock_class)
        parameters = inspect.signature(kind).parameters.values()
        return kind(**{p.name: None if p.default is p.empty else self.index.get(p.name, p.default) for p in parameters})

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.load("tokenizer")

    @property
    def prompt_tokens(self) -> int:
        """The stock pipeline's `max_sequence_length`."""
        return self.config.pipeline.prompt_tokens or _STOCK_PROMPT_TOKENS

    @abstractmethod
    def template_tokenizer(self) -> TemplateTokenizer: ...

    def prompt_tokenizer(self, encoder: str) -> TemplateTokenizer:
        if self.config.data.caption_chunks > 1:
            raise InputError("data.caption_chunks does not apply to this family. It takes pipeline.prompt_tokens.")
        config = self.model_config(encoder)
        if config.get("text_config", config).get("use_sliding_window"):
            raise InputError(f"The config of {encoder} sets use_sliding_window, which this family cannot obey.")
        return self.template_tokenizer()

    def limit_captions(self, tokens: int) -> None:
        """A micro-batch is cut to its longest caption, so that has the shapes of a lower limit."""
        spare = min(tokenizer.limit for tokenizer in self.prompt_encoder.tokenizers.values()) - tokens
        self.config.pipeline.prompt_tokens = self.prompt_tokens - max(spare, 0)
        self.prompt_encoder = self.make_prompt_encoder()

    def chat_template(self, *, thinking: bool) -> Callable[[str], str]:
        """The tokenizer's own, with the caption as the user's message."""
        if not self.tokenizer.chat_template:
            raise InputError(f"pipeline.path: the tokenizer of {self.path()} has no chat template.")
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        return lambda caption: self.tokenizer.apply_chat_template([{"role": "user", "content": caption}], **options)

    def hidden_states(
        self, model: Any, ids: torch.Tensor, **inputs: Any
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        """Those of every layer, and the mask of the tokens that are not padding."""
        mask = ids != PADDING
        # Given the usual mask of two dimensions, transformers would wait for the device to see if it can be dropped.
        visible = mask[:, None, None, :].expand(-1, 1, ids.shape[1], -1).tril()
        inputs["attention_mask"] = visible.float().log()
        if hasattr(model, "lm_head"):
            inputs["logits_to_keep"] = 1  # nothing reads them, and 0 means all
        ids = ids.masked_fill(~mask, self.tokenizer.pad_token_id)
        return model(input_ids=ids, output_hidden_states=True, use_cache=False, **inputs).hidden_states, mask

    def cache_settings(self, model: str) -> str:
        """The pipeline's own config may choose the layers that are read."""
        options = {key: value for key, value in self.index.items() if not key.startswith("_")}
        return f"{super().cache_settings(model)} {json.dumps(options, sort_keys=True)} {self.tokenizer.pad_token_id}"

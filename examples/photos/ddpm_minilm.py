"""A text-to-image family from two pretrained models that have never met: a DDPM and a sentence encoder."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import DDIMScheduler
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from trainer import Batch, Composite, Config, Ddpm, PromptTokenizer

PROMPT_TOKENS = 16


def zero_projection(inputs: int, outputs: int) -> torch.nn.Linear:
    """It starts at zero, so training starts from the pretrained UNet's own predictions."""
    projection = torch.nn.Linear(inputs, outputs, bias=False)
    torch.nn.init.zeros_(projection.weight)
    return projection


def pooled(encoder: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """As sentence-transformers pools MiniLM: the mean of the tokens, at unit length."""
    tokens = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
    return normalize((tokens.float() * mask[..., None]).sum(1), dim=-1)


def sampler(scheduler: Any) -> DDIMScheduler:
    """DDIM needs far fewer steps than DDPM's own sampler."""
    return DDIMScheduler.from_config(scheduler.config)


class DdpmWithMiniLm(Ddpm):
    text_encoders = ("text_encoder",)
    supported_config: ClassVar = {"unet": {"in_channels": [3], "out_channels": [3], "num_class_embeds": [None]}}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # With this, the stock UNet adds `class_labels` to its timestep embedding. It needs no new weights.
        self.model_config("unet")["class_embed_type"] = "identity"
        self.scheduler = sampler(self.scheduler)

    def prompt_tokenizer(self, encoder: str) -> PromptTokenizer:
        return PromptTokenizer(AutoTokenizer.from_pretrained(self.bases[encoder].folder), PROMPT_TOKENS)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        return {"pooled": pooled(model, ids, ids != self.model_config(encoder)["pad_token_id"])}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return encoded["text_encoder"]

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, model: str | None = None
    ) -> torch.Tensor:
        projected = {"class_labels": models["projection"](prompts["pooled"])}
        return super().denoise(models, noisy, timesteps, projected, model)

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        usage = "# `pipe` itself takes no prompt: see `draw` in examples/photos/score.py"
        return f"{super().how_to_load(folder, shown_as)}\n{usage}"

"""Stable Diffusion 3 and 3.5: two CLIP text encoders and a T5."""

from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from trainer.data.loader import Batch
from trainer.families.clip_skip import chosen_layer
from trainer.families.flow_matching import ATTENTION_LAYERS, T5_TRAITS, FlowMatching
from trainer.families.latent_diffusion import CLIP_TRAITS, VAE_TRAITS
from trainer.sharding.blocks import Traits

_CLIPS = ("text_encoder", "text_encoder_2")


class Sd3(FlowMatching):
    stock_class = "StableDiffusion3Pipeline"
    t5 = "text_encoder_3"
    text_encoders = (*_CLIPS, t5)
    stock_lora_models = ("transformer", *_CLIPS)
    clip_encoders = _CLIPS
    usual_clip_skip = 2
    options = (*FlowMatching.options, "clip_skip")
    traits: ClassVar = {
        "transformer": Traits(block_classes=("JointTransformerBlock",), lora_targets=ATTENTION_LAYERS),
        **dict.fromkeys(_CLIPS, CLIP_TRAITS),
        t5: T5_TRAITS,
        "vae": VAE_TRAITS,
    }

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor, unskipped: torch.Tensor | None = None) -> Batch:
        if encoder == self.t5:
            return {"hidden": model(ids)[0]}
        output = model(ids, output_hidden_states=True)
        hidden = chosen_layer(output.hidden_states, self.config.pipeline.clip_skip, unskipped)
        return {"hidden": hidden, "pooled": output.text_embeds}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        clip, pooled = (torch.cat([encoded[name][part] for name in _CLIPS], dim=-1) for part in ("hidden", "pooled"))
        t5 = encoded[self.t5]["hidden"]
        hidden = torch.cat([pad(clip, (0, t5.shape[-1] - clip.shape[-1])), t5], dim=1)
        return {"encoder_hidden_states": hidden, "pooled_projections": pooled}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        return model(noisy, timestep=timesteps, **prompts).sample

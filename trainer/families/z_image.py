"""Z-Image: Qwen3's last layer but one, and a single-stream transformer whose time runs from noise to image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from diffusers.models.transformers.transformer_z_image import SEQ_MULTI_OF
from torch.nn.functional import pad

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.components import FLOW_VAE, NO_LATENT_STATISTICS, QWEN3_4B, VAE_TRAITS, Component
from trainer.families.flow_matching import LanguageModelFamily
from trainer.families.prompts import TemplateTokenizer
from trainer.models.lora_names import KohyaNaming, originals_from
from trainer.patching import replaced
from trainer.sharding.modules import Traits

_ORIGINALS = originals_from(
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    },
    {
        (blocks, blocks): {
            "attention.qkv": "attention.to_q attention.to_k attention.to_v",
            "attention.out": "attention.to_out.0",
            "attention.q_norm": "attention.norm_q",
            "attention.k_norm": "attention.norm_k",
        }
        for blocks in ("layers", "noise_refiner", "context_refiner")
    },
)
_ARCHITECTURE: dict[str, Component] = {
    "transformer": ("diffusers", "ZImageTransformer2DModel", {}),
    "text_encoder": ("transformers", "Qwen3Model", QWEN3_4B),
    "vae": FLOW_VAE,
}


class ZImage(LanguageModelFamily):
    stock_class = "ZImagePipeline"
    unguided_scale = 0.0
    image_tokens_first = True
    masks_prompts = True
    prompt_multiple = SEQ_MULTI_OF
    traits: ClassVar = {
        "transformer": Traits(
            block_classes=("ZImageTransformerBlock",),
            overflows_in_fp16=True,
            lora_targets=("to_q", "to_k", "to_v", "to_out.0"),
        ),
        "text_encoder": LanguageModelFamily.text_traits,
        "vae": VAE_TRAITS,
    }
    supported_config: ClassVar = {"vae": NO_LATENT_STATISTICS}
    kohya_naming = KohyaNaming("diffusion_model.", True, _ORIGINALS)
    has_single_file = True
    single_file_sign = "noise_refiner."
    published: ClassVar = {"Tongyi-MAI/Z-Image": _ARCHITECTURE, "Tongyi-MAI/Z-Image-Turbo": _ARCHITECTURE}

    def template_tokenizer(self) -> TemplateTokenizer:
        # The image takes the rotary position after the caption's last.
        positions = self.model_config("transformer").get("axes_lens", [1024])[0]
        if self.prompt_tokens > (most := (positions - 2) // SEQ_MULTI_OF * SEQ_MULTI_OF):
            raise InputError(f"pipeline.prompt_tokens={self.prompt_tokens} must be at most {most} for this model.")
        return TemplateTokenizer(self.tokenizer, self.chat_template(thinking=True), self.prompt_tokens)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        layers, mask = self.hidden_states(model, ids)
        return {"hidden": layers[-2], "mask": mask}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        text = encoded["text_encoder"]
        spare = -text["mask"].shape[1] % SEQ_MULTI_OF
        return text | {"hidden": pad(text["hidden"], (0, 0, 0, spare)), "mask": pad(text["mask"], (0, spare))}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        with _masked_captions(model, prompts["mask"], attends_to_all="unpadded" in prompts):
            clips = model(noisy[:, :, None].contiguous(), (1000 - timesteps) / 1000, prompts["hidden"]).sample
        return -torch.stack(clips)[:, :, 0]


@contextmanager
def _masked_captions(model: Any, mask: torch.Tensor, *, attends_to_all: bool) -> Iterator[None]:
    """Makes the transformer treat padded captions exactly as it would the unpadded ones.

    It takes no mask, and cutting each caption to its length would wait for the device. An unpadded caption is filled
    up to a multiple of 32 with a learned token, which is attended to, and the image takes the next rotary position.
    """
    lengths = (mask.sum(1) + SEQ_MULTI_OF - 1) // SEQ_MULTI_OF * SEQ_MULTI_OF
    attended = torch.arange(mask.shape[1], device=mask.device) < lengths[:, None]
    stock_patchify = model.patchify_and_embed

    def patchify(*args: Any) -> tuple[Any, ...]:
        images, captions, sizes, image_positions, caption_positions, image_padding, _ = stock_patchify(*args)
        for positions, is_padding, length in zip(image_positions, image_padding, lengths, strict=True):
            positions[:, 0] = (length + 1) * ~is_padding
        return images, captions, sizes, image_positions, caption_positions, image_padding, list(~mask)

    def add_mask(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, _, *rest = args  # the image's, if any, and then the caption's
        return tokens, pad(attended, (tokens.shape[1] - mask.shape[1], 0), value=True), *rest

    with ExitStack() as stack:
        stack.enter_context(replaced(stock_patchify.__self__, "patchify_and_embed", patchify))
        for block in () if attends_to_all else (*model.context_refiner, *model.layers):
            stack.enter_context(block.register_forward_pre_hook(add_mask))
        yield

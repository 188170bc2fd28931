"""FLUX.2 klein: three layers of Qwen3, and latents that are 2x2 patches, normalised by the VAE's batch norm."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from trainer.data.loader import Batch
from trainer.errors import InputError, no_effect
from trainer.families.codec import Codec, from_tokens, position_ids, to_tokens
from trainer.families.components import ATTENTION_LAYERS, QWEN3_4B, QWEN3_8B, VAE_TRAITS, Component
from trainer.families.flow_matching import LanguageModelFamily
from trainer.families.flux import ORIGINALS
from trainer.families.noise_schedule import FlowSchedule
from trainer.families.prompts import TemplateTokenizer
from trainer.models.lora_names import KohyaNaming
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits

_TEXT_LAYERS = (9, 18, 27)
_STOCK_STEPS = 50


def _architecture(double_blocks: int, single_blocks: int, heads: int, qwen3: dict[str, Any]) -> dict[str, Component]:
    sizes = {"num_layers": double_blocks, "num_single_layers": single_blocks, "num_attention_heads": heads}
    options = {**sizes, "joint_attention_dim": 3 * qwen3["hidden_size"], "guidance_embeds": False}
    return {
        "transformer": ("diffusers", "Flux2Transformer2DModel", options),
        "text_encoder": ("transformers", "Qwen3ForCausalLM", qwen3),
        "vae": ("diffusers", "AutoencoderKLFlux2", {"block_out_channels": [128, 256, 512, 512]}),
    }


class PatchCodec(Codec):
    default_scaling_factor = 1.0

    @staticmethod
    def downscale_of(config: Mapping[str, Any]) -> int:
        return 2 * Codec.downscale_of(config)

    @property
    def channels(self) -> int:
        return 4 * self.config.get("latent_channels", 32)

    def posterior(self, models: Composite, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_variance = super().posterior(models, pixels)
        return pixel_unshuffle(mean, 2), pixel_unshuffle(log_variance, 2)

    def decode(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return super().decode(models, pixel_shuffle(unscaled, 2))


class KleinSchedule(FlowSchedule):
    """The stock shift also depends on the number of steps. Training takes that of the stock default."""

    def dynamic_shift(self, shape: tuple[int, ...], steps: int | None = None) -> float:
        return compute_empirical_mu(self.tokens(shape), steps or _STOCK_STEPS)


class Flux2Klein(LanguageModelFamily):
    stock_class = "Flux2KleinPipeline"
    codec_class = PatchCodec
    schedule_class = KleinSchedule
    patch_size = 1  # the codec has packed the patches
    traits: ClassVar = {
        "transformer": Traits(
            block_classes=("Flux2TransformerBlock", "Flux2SingleTransformerBlock"),
            exact_inputs=("img_ids", "txt_ids"),
            lora_targets=(*ATTENTION_LAYERS, "to_qkv_mlp_proj", "to_out"),
        ),
        "text_encoder": LanguageModelFamily.text_traits,
        "vae": VAE_TRAITS,
    }
    supported_config: ClassVar = {"transformer": {"patch_size": [1]}, "vae": {"patch_size": [[2, 2]]}}
    kohya_naming = KohyaNaming("lora_unet_", True, ORIGINALS, writes_originals=True)
    has_single_file = True
    single_file_sign = "double_stream_modulation_img."
    published: ClassVar = {
        "black-forest-labs/FLUX.2-klein-base-4B": _architecture(5, 20, 24, QWEN3_4B),
        "black-forest-labs/FLUX.2-klein-4B": _architecture(5, 20, 24, QWEN3_4B),
        "black-forest-labs/FLUX.2-klein-base-9B": _architecture(8, 24, 32, QWEN3_8B),
        "black-forest-labs/FLUX.2-klein-9B": _architecture(8, 24, 32, QWEN3_8B),
    }

    def fetch(self) -> None:
        """The mean and variance of the latents are among the VAE's weights."""
        super().fetch()
        weights, names = self.bases["vae"].weights, ("bn.running_mean", "bn.running_var")
        if not weights.shapes.keys() >= set(names):
            raise InputError(f"{self.bases['vae'].origin} lacks {' and '.join(names)}, which normalise its latents.")
        mean, variance = (weights.read(name).float() for name in names)
        self.codec.set_statistics(mean, (variance + self.codec.config.get("batch_norm_eps", 1e-4)).sqrt())

    def template_tokenizer(self) -> TemplateTokenizer:
        if (layers := self.model_config("text_encoder").get("num_hidden_layers", 32)) < max(_TEXT_LAYERS):
            raise InputError(f"This family reads layer {max(_TEXT_LAYERS)} of text_encoder, which has only {layers}.")
        if self.tokenizer.padding_side != "right":  # the transformer has no mask, so it sees the padding
            raise InputError("The tokenizer's padding_side is left, which this family cannot obey.")
        return TemplateTokenizer(self.tokenizer, self.chat_template(thinking=False), self.prompt_tokens)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        layers, _ = self.hidden_states(model, ids)
        return {"hidden": torch.cat([layers[index] for index in _TEXT_LAYERS], dim=-1)}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return {"encoder_hidden_states": encoded["text_encoder"]["hidden"]}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        positions = {
            "img_ids": position_ids((1, *noisy.shape[2:], 1), noisy.device),
            "txt_ids": position_ids((1, 1, 1, prompts["encoder_hidden_states"].shape[1]), noisy.device),
        }
        # The transformer rounds the timestep to its own dtype, so its embedding is handed the exact one.
        with model.time_guidance_embed.time_proj.register_forward_pre_hook(lambda *_: timesteps.float()):
            tokens = model(to_tokens(noisy, 1), timestep=timesteps / 1000, **prompts, **positions).sample
        return from_tokens(tokens, noisy, 1)

    def is_guided(self, scale: float) -> bool:
        return super().is_guided(scale) and not self.index.get("is_distilled")

    def notice(self) -> str | None:
        distilled = no_effect("sample.guidance", "this checkpoint is distilled, and is made for sample.steps=4")
        return distilled if self.index.get("is_distilled") else None

"""A tiny random pipeline of each family, and its training loss written with the stock pipeline's own methods."""

import math

import torch
from diffusers import (
    EulerDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
    StableDiffusionXLPipeline,
)
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch.nn.functional import mse_loss
from transformers import AutoTokenizer, CLIPTextModel, CLIPTextModelWithProjection, T5Config, T5EncoderModel

from benchmarks.miniature.recipe import make_tokenizer
from tests.support import reference, tiny

T5_TOKENS = 7
REAL_T5 = "google/flan-t5-small"


def sdxl(**unet_options):
    tokenizer = make_tokenizer(tiny.WORDS, 10)
    wider = tiny.tiny_text_config(tokenizer, hidden_size=12, projection_dim=12, hidden_act="gelu")
    unet = tiny.tiny_unet(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=20,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=36,
        **unet_options,
    )
    encoders = CLIPTextModel(tiny.tiny_text_config(tokenizer)), CLIPTextModelWithProjection(wider)
    return StableDiffusionXLPipeline(tiny.tiny_vae(), *encoders, tokenizer, tokenizer, unet, EulerDiscreteScheduler())


def _flow_vae():
    return tiny.tiny_vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)


def _t5():
    tokenizer = AutoTokenizer.from_pretrained(REAL_T5)
    sizes = {"d_model": 24, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    return T5EncoderModel(T5Config(vocab_size=len(tokenizer), **sizes)), tokenizer


def sd3(**transformer_options):
    tokenizer = make_tokenizer(tiny.WORDS, 10)
    first, second = (CLIPTextModelWithProjection(tiny.tiny_text_config(tokenizer)) for _ in range(2))
    sizes = {"num_layers": 2, "attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8}
    transformer = SD3Transformer2DModel(
        4,
        in_channels=4,
        out_channels=4,
        joint_attention_dim=24,
        pooled_projection_dim=16,
        **{"pos_embed_max_size": 8} | sizes | transformer_options,
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    return StableDiffusion3Pipeline(transformer, scheduler, _flow_vae(), first, tokenizer, second, tokenizer, *_t5())


def flux(*, real_t5=False, **transformer_options):
    tokenizer = make_tokenizer(tiny.WORDS, 10)
    t5, t5_tokenizer = _t5()
    t5 = T5EncoderModel.from_pretrained(REAL_T5) if real_t5 else t5
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    transformer = FluxTransformer2DModel(
        joint_attention_dim=t5.config.d_model,
        pooled_projection_dim=8,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
        **{"in_channels": 16} | sizes | transformer_options,
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    clip = CLIPTextModel(tiny.tiny_text_config(tokenizer))
    return FluxPipeline(scheduler, _flow_vae(), clip, tokenizer, t5, t5_tokenizer, transformer)


def sdxl_loss(pipe, pixels, captions, positions):
    def denoise(noisy, timesteps, texts):
        hidden, _, pooled, _ = pipe.encode_prompt(texts, do_classifier_free_guidance=False)
        size = tuple(pixels.shape[2:])
        time_ids = pipe._get_add_time_ids(size, (0, 0), size, torch.float32, 12).repeat(len(noisy), 1)
        return pipe.unet(
            noisy, timesteps, hidden, added_cond_kwargs={"text_embeds": pooled, "time_ids": time_ids}
        ).sample

    return reference.diffusion_loss(pipe, pixels, captions, positions, denoise=denoise)


def _flow(pipe, pixels, positions, shift):
    posterior, config = pipe.vae.encode(pixels).latent_dist, pipe.vae.config
    shape = posterior.mean.shape[1:]
    latents = posterior.mean + posterior.std * reference.normal(positions, "latent", shape)
    latents, noise = (
        (latents - config.shift_factor) * config.scaling_factor,
        reference.normal(positions, "noise", shape),
    )
    level = reference.normal(positions, "timestep", ()).sigmoid()
    sigma = shift * level / (1 + (shift - 1) * level)
    return torch.lerp(latents, noise, sigma[:, None, None, None]), sigma, noise - latents


def sd3_loss(pipe, pixels, captions, positions):
    noisy, sigma, target = _flow(pipe, pixels, positions, 3.0)
    hidden, _, pooled, _ = pipe.encode_prompt(
        captions, None, None, do_classifier_free_guidance=False, max_sequence_length=T5_TOKENS
    )
    return mse_loss(pipe.transformer(noisy, hidden, pooled, sigma * 1000).sample, target)


def flux_loss(pipe, pixels, captions, positions):
    noisy, sigma, target = _flow(pipe, pixels, positions, math.exp(calculate_shift(4)))
    hidden, pooled, text_ids = pipe.encode_prompt(captions, None, max_sequence_length=T5_TOKENS)
    image_ids = pipe._prepare_latent_image_ids(1, 2, 2, "cpu", torch.float32)
    packed = pipe._pack_latents(noisy, *noisy.shape)
    prediction = pipe.transformer(packed, hidden, pooled, sigma, image_ids, text_ids, torch.ones(len(noisy))).sample
    return mse_loss(prediction, pipe._pack_latents(target, *target.shape))


FAMILIES = {
    "sd15": (tiny.tiny_pipeline, reference.diffusion_loss),
    "sdxl": (sdxl, sdxl_loss),
    "sd3": (sd3, sd3_loss),
    "flux": (flux, flux_loss),
}

"""A tiny random Stable Diffusion pipeline, saved by stock diffusers, and a folder of images for it."""

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    DDPMPipeline,
    DDPMScheduler,
    PNDMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel

from benchmarks.miniature.recipe import make_tokenizer

SIDE = 8
WORDS = ["cat", "dog", "owl", "red", "big"]


def tiny_vae(**changes):
    options = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "block_out_channels": (4, 8),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "sample_size": SIDE,
        "scaling_factor": 0.9,
    }
    return AutoencoderKL(**options | changes)


def tiny_text_config(tokenizer, **changes):
    options = {
        "vocab_size": len(tokenizer),
        "hidden_size": 8,
        "intermediate_size": 16,
        "projection_dim": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": tokenizer.model_max_length,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    return CLIPTextConfig(**options | changes)


def tiny_unet(**changes):
    options = {
        "sample_size": SIDE // 2,
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 8,
        "attention_head_dim": 2,
        "norm_num_groups": 2,
    }
    return UNet2DConditionModel(**options | changes)


def tiny_pipeline(*, prediction="epsilon", dropout=0.0, seed=0):
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(WORDS, 10)
    scheduler = PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        skip_prk_steps=True,
        steps_offset=1,
        prediction_type=prediction,
    )
    models = tiny_vae(), CLIPTextModel(tiny_text_config(tokenizer)), tokenizer, tiny_unet(dropout=dropout)
    return StableDiffusionPipeline(*models, scheduler, None, None, requires_safety_checker=False)


def tiny_ddpm():
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = UNet2DModel(SIDE // 2, block_out_channels=[8, 16], layers_per_block=1, norm_num_groups=4, **blocks)
    return DDPMPipeline(unet, DDPMScheduler(beta_end=0.015))


def write_images(folder, count, size=(SIDE, SIDE)):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(count)
    for index in range(count):
        Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(folder / f"{index:03d}.png")
        (folder / f"{index:03d}.txt").write_text(" ".join(rng.choice(WORDS, 3)))
    return folder

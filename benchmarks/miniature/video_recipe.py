"""Pretrains the miniature Wan from random weights: its VAE in plain PyTorch, then both experts with this trainer.

    python -m benchmarks.miniature.video_recipe [--work FOLDER] [--output FOLDER]

Run again with the same work folder, it keeps a finished VAE and resumes the experts.
"""

import argparse
import random
import shutil
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from trainer.data import images, motions, shapes
from trainer.families.base import DEMO_MODELS

SIDE, CHANNELS, TEXT_WIDTH = 32, 8, 32
_VAE_STEPS, _VAE_BATCH, _VAE_RATE = 2000, 4, 4e-3
_EXPERTS_STAGE = (
    *("+experiment=video", "data.path=shapes:moving", "data.cache=true", "devices=1"),
    *("train.steps=5000", "train.batch_size=24", "task.caption_dropout=0.1", "schedule.warmup_steps=100"),
    *("models.transformer.lr=2e-3", "models.transformer_2.lr=2e-3", "sample.every=1000", "checkpoint.every=1000"),
)


def make_tokenizer(words: list[str]) -> T5Tokenizer:
    """One token for each of `words`. It spells out any other."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in words), *string.ascii_letters, *string.digits]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def wandering_shape(rng: random.Random) -> torch.Tensor:
    """It turns at a random frame, so that the VAE can draw more motions than the experts are taught."""
    colour, radius = rng.choice(list(shapes.COLOURS)), rng.uniform(0.2, 0.28)
    turns = [0, rng.randrange(2, motions.FRAMES - 2), motions.FRAMES - 1]
    xs, ys = (np.interp(range(motions.FRAMES), turns, [rng.uniform(0.26, 0.74) for _ in turns]) for _ in range(2))
    frames = [shapes.Shape("circle", colour, x, y, radius).draw(SIDE) for x, y in zip(xs, ys, strict=True)]
    return torch.stack([images.to_tensor(frame) for frame in frames], dim=1)


def trained_vae() -> AutoencoderKLWan:
    sizes = {"base_dim": 16, "z_dim": CHANNELS, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
    vae, rng = AutoencoderKLWan(**sizes, **patches, temperal_downsample=[True, True]), random.Random(0)
    optimizer = torch.optim.Adam(vae.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _VAE_RATE, _VAE_STEPS, pct_start=0.03, cycle_momentum=False
    )
    for step in range(_VAE_STEPS):
        clips = torch.stack([wandering_shape(rng) for _ in range(_VAE_BATCH)])
        posterior = vae.encode(clips).latent_dist
        decoded = vae.decode(posterior.mean + 0.05 * posterior.mean.std() * torch.randn_like(posterior.mean)).sample
        error = ((decoded - clips) ** 2).mean()
        (error + 1e-4 * ((posterior.logvar + 12) ** 2).mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"VAE step {step}: squared error {error.item():.4f}", flush=True)
    with torch.no_grad():
        latents = vae.encode(torch.stack([wandering_shape(rng) for _ in range(128)])).latent_dist.mean
    by_channel = latents.transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=by_channel.mean(1).tolist(), latents_std=by_channel.std(1).tolist())
    return vae


def with_random_experts(vae: AutoencoderKLWan) -> WanPipeline:
    """The text encoder stays random: with so few words, any features tell them apart."""
    torch.manual_seed(0)
    words = sorted({"a", "circle", *shapes.COLOURS, *" ".join(motions.MOTIONS).split()})
    tokenizer = make_tokenizer(words)
    text = UMT5Config(vocab_size=len(tokenizer), d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 18, "ffn_dim": 144, "num_layers": 3, "freq_dim": 32}
    inputs = {"in_channels": CHANNELS, "out_channels": CHANNELS, "text_dim": TEXT_WIDTH, "patch_size": (1, 1, 1)}
    experts = [WanTransformer3DModel(**sizes, **inputs) for _ in range(2)]
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    encoder = UMT5EncoderModel(text)
    # A word then has the same features beside any other, as it roughly has in a trained encoder.
    torch.nn.init.zeros_(encoder.encoder.block[0].layer[0].SelfAttention.o.weight)
    return WanPipeline(tokenizer, encoder, vae, scheduler, *experts, boundary_ratio=0.75)


def main() -> None:
    parser = argparse.ArgumentParser(description="Pretrain the bundled miniature Wan.")
    parser.add_argument("--work", type=Path, default=Path("runs/wan-mini-recipe"))
    parser.add_argument("--output", type=Path, default=DEMO_MODELS / "wan")
    options = parser.parse_args()
    torch.manual_seed(0)
    if not (options.work / "vae").is_dir():
        trained_vae().save_pretrained(options.work / "vae")
    with_random_experts(AutoencoderKLWan.from_pretrained(options.work / "vae")).save_pretrained(options.work / "random")
    paths = f"pipeline.path={options.work / 'random'}", f"output_dir={options.work / 'experts'}"
    subprocess.run([sys.executable, "-m", "trainer", *_EXPERTS_STAGE, *paths], check=True)
    ours = shutil.ignore_patterns(".trainer-files", "trainer_export.json", "README.md")
    shutil.copytree(options.work / "experts" / "export", options.output, dirs_exist_ok=True, ignore=ours)
    print(f"The miniature is in {options.output}")


if __name__ == "__main__":
    main()

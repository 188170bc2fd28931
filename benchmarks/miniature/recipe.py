"""Pretrains the miniature from random weights, with this trainer.

    python -m benchmarks.miniature.recipe [--work FOLDER] [--output FOLDER]

Run again with the same work folder, it resumes.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    Dinov2Config,
    Dinov2Model,
    LlamaConfig,
    LlamaForCausalLM,
)

from benchmarks.miniature import image_text
from trainer.data import images, shapes
from trainer.families.miniature import BUNDLED

SIDE, TOKENS, TEXT_WIDTH = 32, 24, 48
WORDS = sorted({"a", *shapes.COLOURS, *shapes.KINDS} - {"ring"})
_SHARED = ("devices=1", "schedule=cosine", "schedule.warmup_steps=30", "sample.every=500", "checkpoint.every=500")
_VAE_STAGE = ("+experiment=vae", "data.path=shapes:clutter", "train.steps=1800", "models.vae.lr=2e-3")
_DIFFUSION_STAGE = (
    *("+experiment=sd_unet_te", "data.path=shapes:basic", "train.steps=1800", "train.batch_size=32"),
    *("models.unet.lr=1.5e-3", "models.text_encoder.lr=1.5e-3", "task.caption_dropout=0.1"),
)


def make_tokenizer(words: list[str], length: int) -> CLIPTokenizer:
    """Byte-level, so that it takes any text, with one token for each of `words`."""
    alphabet = sorted(ByteLevel.alphabet())
    merges: list[tuple[str, str]] = []
    for word in words:
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        while len(pieces) > 1:
            # An earlier word's merge that fits will win when tokenizing, so it has to here too.
            pairs = list(itertools.pairwise(pieces))
            pair = next((merge for merge in merges if merge in pairs), pairs[-1])
            merges += [] if pair in merges else [pair]
            pieces[pairs.index(pair) : pairs.index(pair) + 2] = ["".join(pair)]
    tokens = [*alphabet, *(f"{c}</w>" for c in alphabet), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=length)


def random_pipeline() -> StableDiffusionPipeline:
    torch.manual_seed(0)
    tokenizer = make_tokenizer(WORDS, TOKENS)
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 32),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=SIDE,
        mid_block_add_attention=False,
    )
    unet = UNet2DConditionModel(
        sample_size=SIDE // 4,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=4,
        norm_num_groups=8,
        use_linear_projection=True,
    )
    # v-prediction, because a model this small cannot predict noise well enough at the noisiest timesteps.
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        timestep_spacing="trailing",
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text_config), tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


@torch.no_grad()
def set_scaling_factor(folder: Path) -> None:
    """Gives the latents unit variance, which the noise schedule assumes."""
    pixels = torch.stack([images.to_tensor(shape.draw(SIDE)) for shape in shapes.collection("basic")[:480]])
    latents = AutoencoderKL.from_pretrained(folder).encode(pixels).latent_dist.mean
    config = json.loads((folder / "config.json").read_text()) | {"scaling_factor": round(1 / latents.std().item(), 4)}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_vision_and_language(folder: Path) -> None:
    """The random models of `pipeline=vlm_mini`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    Dinov2Model(Dinov2Config(**sizes, mlp_ratio=2, image_size=SIDE, patch_size=8)).save_pretrained(
        folder / "vision_tower"
    )
    tokenizer = make_tokenizer(WORDS, 64)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(**sizes, **ids, vocab_size=len(tokenizer), intermediate_size=96, tie_word_embeddings=True)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder / "language_model")


def _train(stage: tuple[str, ...], base: Path, folder: Path) -> Path:
    paths = f"pipeline.path={base}", f"output_dir={folder}"
    subprocess.run([sys.executable, "-m", "trainer", *stage, *_SHARED, *paths], check=True)
    return folder / "export"


def main() -> None:
    parser = argparse.ArgumentParser(description="Pretrain the bundled miniature.")
    parser.add_argument("--work", type=Path, default=Path("runs/mini-recipe"))
    parser.add_argument("--output", type=Path, default=BUNDLED)
    options = parser.parse_args()
    random_pipeline().save_pretrained(options.work / "random")
    with_vae = _train(_VAE_STAGE, options.work / "random", options.work / "vae")
    set_scaling_factor(with_vae / "vae")
    trained = _train(_DIFFUSION_STAGE, with_vae, options.work / "diffusion")
    shutil.copytree(trained, options.output, dirs_exist_ok=True, ignore=shutil.ignore_patterns("trainer_export.json"))
    save_vision_and_language(options.output.parent)
    image_text.save_clip(options.output.parent / "clip", make_tokenizer(WORDS, 16))
    image_text.save_chat_model(options.output.parent / "vlm")
    print(f"The miniature is in {options.output}")


if __name__ == "__main__":
    main()

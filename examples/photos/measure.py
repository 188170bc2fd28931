"""Compares an exported VAE or SigLIP with its base on the held-out crops, in the stock classes."""

import argparse
from pathlib import Path

import torch
from crops import PHOTOS, read_crops
from diffusers import AutoencoderKL
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from transformers import AutoProcessor, SiglipModel

from trainer.data.images import to_tensor

VAE_SIDE, SIGLIP_SIDE, ROWS = 32, 224, 16


def measure_vae(path: str, crops: Path) -> str:
    vae = AutoencoderKL.from_pretrained(path)
    pixels = torch.stack([to_tensor(image) for image in read_crops(crops, VAE_SIDE)[0]])
    decoded = torch.cat([vae(rows).sample for rows in pixels.split(ROWS)]).clamp(-1, 1)
    psnr = 10 * torch.log10(4 / (decoded - pixels).square().mean())
    return f"PSNR {psnr:.2f} dB over {len(pixels)} crops"


def measure_siglip(path: str, crops: Path) -> str:
    """Every fourth crop, against each photograph's caption."""
    model, processor = SiglipModel.from_pretrained(path), AutoProcessor.from_pretrained(path)
    images, captions = (rows[::4] for rows in read_crops(crops, SIGLIP_SIDE))
    candidates = [photo.caption for photo in PHOTOS]
    inputs = processor(images, candidates, padding="max_length", return_tensors="pt")
    logits = model(inputs.input_ids, inputs.pixel_values).logits_per_image
    right = torch.tensor([candidates.index(caption) for caption in captions])
    loss = binary_cross_entropy_with_logits(logits, one_hot(right).float(), reduction="sum") / len(images)
    accuracy = (logits.argmax(1) == right).float().mean()
    return f"sigmoid loss {loss:.3f}, top 1 {accuracy:.0%} over {len(images)} crops"


MODELS = {"vae": ("stabilityai/sd-vae-ft-mse", measure_vae), "clip": ("google/siglip-base-patch16-224", measure_siglip)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("crops", type=Path, help="the folder that crops.py wrote")
    options = parser.parse_args()
    base, measure = MODELS[options.model]
    with torch.no_grad():
        print("before:", measure(base, options.crops / "held_out"))
        print("after:", measure(str(options.run / "export" / options.model), options.crops / "held_out"))

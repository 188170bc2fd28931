"""Draws each caption before and after training, with stock classes, and measures whether the images follow it."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from crops import PHOTOS, read_crops
from ddpm_minilm import pooled, sampler
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from trainer.data.images import to_images, to_tensor
from trainer.reporting.grids import make_grid

BASE, SIDE, STEPS = "google/ddpm-cifar10-32", 32, 10
CAPTIONS = [photo.caption for photo in PHOTOS]


class Judge:
    """Gives an image the caption of the real crop that is nearest in colour and contrast. It uses no trained model."""

    def __init__(self, images: list[Image.Image], captions: list[str]) -> None:
        self._known, self._captions = self._features(images), captions

    @staticmethod
    def _features(images: list[Image.Image]) -> torch.Tensor:
        """Each channel's mean and deviation, and its mean step to the next pixel across and down."""
        pixels = torch.stack([to_tensor(image) for image in images])
        steps = [pixels.diff(dim=axis).abs().mean((2, 3)) for axis in (2, 3)]
        return torch.cat([pixels.mean((2, 3)), pixels.std((2, 3)), *steps], dim=1)

    def accuracy(self, images: list[Image.Image], captions: list[str]) -> float:
        nearest = torch.cdist(self._features(images), self._known).argmin(1)
        return fmean(self._captions[index] == caption for index, caption in zip(nearest, captions, strict=True))


@torch.no_grad()
def draw(export: Path | None, prompts: list[str], seeds: list[int], steps: int = STEPS) -> list[Image.Image]:
    """Without an export it is the start of training, where the projection is zero."""
    if export:
        unet = UNet2DModel.from_pretrained(export / "unet")
        encoder = AutoModel.from_pretrained(export / "text_encoder", add_pooling_layer=False)
        tokens = AutoTokenizer.from_pretrained(export / "text_encoder")(prompts, padding=True, return_tensors="pt")
        projection = load_file(export / "projection" / "model.safetensors")["weight"]
        labels = pooled(encoder, tokens.input_ids, tokens.attention_mask) @ projection.T
    else:
        unet, labels = UNet2DModel.from_pretrained(BASE), None
    scheduler = sampler(DDPMScheduler.from_pretrained(export / "scheduler" if export else BASE))
    scheduler.set_timesteps(steps)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    pixels = torch.stack([torch.randn(3, SIDE, SIDE, generator=generator) for generator in generators])
    for timestep in scheduler.timesteps:
        pixels = scheduler.step(unet(pixels, timestep, labels).sample, timestep, pixels).prev_sample
    return to_images(pixels)


def score(export: Path, crops: Path, picture: Path, per_caption: int = 6) -> None:
    judge = Judge(*read_crops(crops / "train", SIDE))
    held_out, captions = read_crops(crops / "held_out", SIDE)
    print(f"The judge is right on {judge.accuracy(held_out, captions):.0%} of {len(held_out)} real held-out crops.")
    prompts = [caption for caption in CAPTIONS for _ in range(per_caption)]
    # Every caption gets the same seeds, so only the prompt can tell its images apart. The base reads no prompt.
    seeds = list(range(per_caption))
    drawn = {
        "before": draw(None, [""] * per_caption, seeds) * len(CAPTIONS),
        "after": draw(export, prompts, seeds * len(CAPTIONS)),
    }
    for when, images in drawn.items():
        print(f"{when} training: {judge.accuracy(images, prompts):.0%} of {len(images)} images follow their prompt.")
    cells = []
    for caption in CAPTIONS:
        real, first = captions.index(caption), prompts.index(caption)
        for when, images in drawn.items():
            cells += [(f"{when}: {caption}", image) for image in images[first : first + min(3, per_caption)]]
        cells += [(f"held-out crops: {caption}", image) for image in held_out[real : real + 3]]
    make_grid(*zip(*cells, strict=True)).save(picture)
    print(f"Chance is {1 / len(CAPTIONS):.0%}. The images are in {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("crops", type=Path, help="the folder that crops.py wrote")
    parser.add_argument("--per-caption", type=int, default=6)
    options = parser.parse_args()
    score(options.run / "export", options.crops, options.run / "before_after.png", options.per_caption)

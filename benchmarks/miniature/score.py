"""Scores a miniature by a pixel rule, with stock diffusers: does it draw the shape and colour that it is asked for?

python -m benchmarks.miniature.score [PIPELINE_FOLDER ...] [--kind ring] [--grid FILE]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image

from trainer.data import shapes
from trainer.families.miniature import BUNDLED
from trainer.reporting.grids import make_grid

SAMPLES_A_COLOUR = 10
_LEAST_OVERLAP = 0.7
_LEAST_INK = 0.05
_FURTHEST_COLOUR = 70
_TEMPLATE_SIDE = 128
_FAINTEST_COVER = 0.1


def _cropped_ink(image: Image.Image, size: tuple[int, int] | None = None) -> np.ndarray:
    ink = shapes.silhouette(image)
    ink = ink.crop(ink.getbbox())
    return np.asarray(ink.resize(size or ink.size, Image.Resampling.BOX)) > 127


def recognise(image: Image.Image) -> tuple[str, str] | None:
    """The colour nearest to the ink's median, and the shape that overlaps the ink most when drawn in its box."""
    inked = np.asarray(shapes.silhouette(image)) > 0
    if inked.mean() < _LEAST_INK:
        return None
    median = np.median(np.asarray(image)[inked], axis=0)
    distances = {name: np.linalg.norm(median - ink) for name, ink in shapes.COLOURS.items()}
    found, overlaps = _cropped_ink(image), {}
    for kind in shapes.KINDS:
        ideal = shapes.Shape(kind, "black", 0.5, 0.5, 0.45).draw(_TEMPLATE_SIDE)
        template = _cropped_ink(ideal, (found.shape[1], found.shape[0]))
        overlaps[kind] = (found & template).sum() / (found | template).sum()
    colour, kind = min(distances, key=distances.__getitem__), max(overlaps, key=overlaps.__getitem__)
    return (colour, kind) if distances[colour] <= _FURTHEST_COLOUR and overlaps[kind] >= _LEAST_OVERLAP else None


def centre_and_area(image: Image.Image) -> tuple[float, float, float]:
    """Of the ink, as fractions of the image. A pixel that is partly covered counts in part."""
    distance = np.linalg.norm(np.asarray(image, float) - shapes.BACKGROUND, axis=2)
    inked = np.asarray(shapes.silhouette(image)) > 0
    cover = (distance / np.median(distance[inked] if inked.any() else 255)).clip(max=1)
    cover[cover < _FAINTEST_COVER] = 0
    along, total = (np.arange(image.width) + 0.5) / image.width, max(cover.sum(), 1e-6)
    return cover.sum(0) @ along / total, cover.sum(1) @ along / total, total / cover.size


def fit(image: Image.Image, kind: str, colour: str) -> tuple[shapes.Shape, float]:
    """The true shape whose ink has the same centre and area, and the image's RMS distance from it, in levels."""
    usual = shapes.Shape(kind, colour, 0.5, 0.5, 0.4)
    (x, y, area), (_, usual_y, usual_area) = centre_and_area(image), centre_and_area(usual.draw(_TEMPLATE_SIDE))
    scale = (area / usual_area) ** 0.5
    shape = shapes.Shape(kind, colour, x, y - (usual_y - usual.y) * scale, usual.radius * scale)
    difference = np.asarray(image, float) - np.asarray(shape.draw(image.width), float)
    return shape, float(np.sqrt(np.mean(difference**2)))


def draw(folder: Path, prompt: str, token_file: Path | None = None) -> list[tuple[str, Image.Image]]:
    """`prompt` has a place for the colour. Returns each image with the colour that was asked for."""
    pipe = StableDiffusionPipeline.from_pretrained(folder)
    if token_file:
        pipe.load_textual_inversion(str(token_file))
    pipe.set_progress_bar_config(disable=True)
    colours = list(shapes.COLOURS) * SAMPLES_A_COLOUR
    generators = [torch.Generator().manual_seed(1000 + index) for index in range(len(colours))]
    prompts = [prompt.format(colour=colour) for colour in colours]
    images = pipe(prompts, num_inference_steps=20, guidance_scale=2.0, generator=generators).images
    return list(zip(colours, images, strict=True))


def share_right(drawn: list[tuple[str, Image.Image]], kind: str) -> float:
    return sum(recognise(image) == (colour, kind) for colour, image in drawn) / len(drawn)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the bundled miniature, then each export that is given.")
    parser.add_argument("exports", nargs="*", type=Path)
    parser.add_argument("--kind", choices=shapes.KINDS, default="ring", help="the shape that counts as right")
    parser.add_argument("--prompt", help="default: 'a {colour} KIND'")
    parser.add_argument("--grid", type=Path, help="write the first sample of each colour to this PNG")
    options = parser.parse_args()
    prompt = options.prompt or f"a {{colour}} {options.kind}"
    labels, cells = [], []
    for folder in [BUNDLED, *options.exports]:
        drawn = draw(folder, prompt)
        result = f"'{prompt}': {share_right(drawn, options.kind):.0%} of {len(drawn)} right"
        print(f"{folder}: {result}")
        labels += [f"{'before' if folder == BUNDLED else 'after'} training, {result}"] * len(shapes.COLOURS)
        cells += [image for _, image in drawn[: len(shapes.COLOURS)]]
    if options.grid:
        make_grid(labels, cells).save(options.grid)


if __name__ == "__main__":
    main()

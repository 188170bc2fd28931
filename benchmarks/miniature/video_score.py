"""Scores a miniature Wan with stock diffusers: on prompts that the demo holds out, does the shape bounce?

python -m benchmarks.miniature.video_score [PIPELINE_FOLDER ...] [--animation FILE.gif]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import WanPipeline
from PIL import Image

from benchmarks.miniature.score import centre_and_area, recognise
from benchmarks.miniature.video_recipe import SIDE
from trainer.data import motions
from trainer.families.base import DEMO_MODELS
from trainer.reporting.grids import make_grid

SAMPLES_A_PROMPT = 20
_FURTHEST_PATH = 0.04
"""The RMS distance from the true path, as a fraction of the side. A shape that stays still is 0.12 from each."""
Frames = list[Image.Image]


def motion_of(frames: Frames) -> str | None:
    """The one whose path the centre of the ink follows, wherever it starts."""
    track = np.array([centre_and_area(frame)[:2] for frame in frames])
    for motion in motions.MOTIONS:
        offsets = track - motions.path_of(motion)
        if np.sqrt(offsets.var(0).sum()) <= _FURTHEST_PATH:
            return motion
    return None


def draw(folder: Path, motion: str) -> list[tuple[tuple[str, str], Frames]]:
    """Each clip with the colour and the kind that were asked for."""
    pipe = WanPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    asked = [(colour, "circle") for colour in motions.HELD_OUT_COLOURS] * SAMPLES_A_PROMPT
    generators = [torch.Generator().manual_seed(1000 + index) for index in range(len(asked))]
    sizes = {"height": SIDE, "width": SIDE, "num_frames": motions.FRAMES, "max_sequence_length": 8}
    prompts = [f"a {colour} {kind} {motion}" for colour, kind in asked]
    made = pipe(prompts, **sizes, num_inference_steps=20, guidance_scale=2.0, generator=generators, output_type="pil")
    return list(zip(asked, made.frames, strict=True))


def shares_right(drawn: list[tuple[tuple[str, str], Frames]], motion: str) -> tuple[float, float]:
    """Of the motions, and of the colours with their shapes in the middle frame."""
    moves = [motion_of(frames) == motion for _, frames in drawn]
    looks = [recognise(frames[motions.FRAMES // 2]) == asked for asked, frames in drawn]
    return float(np.mean(moves)), float(np.mean(looks))


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the bundled miniature Wan, then each export that is given.")
    parser.add_argument("exports", nargs="*", type=Path)
    parser.add_argument("--motion", choices=motions.MOTIONS, default="bouncing")
    parser.add_argument("--animation", type=Path, help="write the first samples to this GIF")
    options = parser.parse_args()
    labels, cells = [], []
    for at, folder in enumerate([DEMO_MODELS / "wan", *options.exports]):
        drawn = draw(folder, options.motion)
        moves, looks = shares_right(drawn, options.motion)
        print(f"{folder}: of {len(drawn)} clips, {moves:.0%} are {options.motion}, and {looks:.0%} look as asked")
        shown = [frames for _, frames in drawn[:4]]
        labels += [f"{'after' if at else 'before'} training: {moves:.0%} {options.motion}"] * len(shown)
        cells += shown
    if options.animation:
        first, *others = (make_grid(labels, frame) for frame in zip(*cells, strict=True))
        first.save(options.animation, save_all=True, append_images=others, duration=1000 // motions.FPS, loop=0)


if __name__ == "__main__":
    main()

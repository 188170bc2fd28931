"""Runs a demo, then measures with stock libraries what its export has learned, and saves an image of it."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from diffusers import AutoencoderKL, ControlNetModel, StableDiffusionControlNetPipeline
from PIL import Image
from safetensors.torch import load_model
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import trainer
from benchmarks import denoiser_jobs
from benchmarks.miniature import score
from trainer.data import shapes
from trainer.data.images import to_images, to_tensor
from trainer.families.miniature import BUNDLED
from trainer.reporting.grids import make_grid
from trainer.tasks import networks

HELD_OUT = shapes.collection("held_out")
Rows = dict[str, list[Image.Image]]
"""A few images, under the line that gives the figure."""


def rings(export: Path) -> Rows:
    drawn = {"before": score.draw(BUNDLED, "a {colour} ring"), "after": score.draw(export, "a {colour} ring")}
    return {
        f"{when} training, 'a <colour> ring': {score.share_right(own, 'ring'):.0%} of {len(own)} right": [
            p for _, p in own
        ]
        for when, own in drawn.items()
    }


def dreambooth(export: Path) -> Rows:
    rows = {"the subject": [shape.draw(32) for shape in shapes.collection("subject")]}
    for when, folder in (("before", BUNDLED), ("after", export)):
        drawn = [("green", image) for _, image in score.draw(folder, "a sks circle")]
        rows[f"{when}, 'a sks circle': {score.share_right(drawn, 'ring'):.0%} of 60 are the subject"] = [
            p for _, p in drawn
        ]
    plain = [image for _, image in score.draw(export, "a circle")]
    circles = fmean("circle" in (score.recognise(image) or ()) for image in plain)
    coloured = score.draw(export, "a {colour} circle")
    return rows | {
        f"after, the class 'a circle': {circles:.0%} of 60 are circles": plain,
        f"after, 'a <colour> circle': {score.share_right(coloured, 'circle'):.0%} of 60 right": [
            p for _, p in coloured
        ],
    }


def new_token(export: Path) -> Rows:
    rows = {"the subject": [shape.draw(32) for shape in shapes.collection("toy")]}
    for prompt, file in (("a circle", None), ("a <toy>", export / "embeddings" / "toy.safetensors")):
        drawn = [image for _, image in score.draw(BUNDLED, prompt, file)]
        right = score.share_right([("green", image) for image in drawn], "cross")
        rows[f"'{prompt}': {right:.0%} of {len(drawn)} are the subject"] = drawn
    return rows


def controlnet(export: Path) -> Rows:
    wanted = [HELD_OUT[7 * index % len(HELD_OUT)] for index in range(60)]
    targets = [shape.draw(32) for shape in wanted]
    net = ControlNetModel.from_pretrained(export / "controlnet")
    pipe = StableDiffusionControlNetPipeline.from_pretrained(BUNDLED, controlnet=net)
    rows = {"held-out outlines": list(map(shapes.outline, targets))}
    for label, scale in (("without the ControlNet", 0.0), ("with it", 1.0)):
        options = {"num_inference_steps": 20, "guidance_scale": 2.0, "controlnet_conditioning_scale": scale}
        drawn = pipe(
            [s.caption for s in wanted], rows["held-out outlines"], generator=torch.manual_seed(0), **options
        ).images
        masks = [[np.asarray(shapes.silhouette(p)) > 0 for p in pair] for pair in zip(drawn, targets, strict=True)]
        rows[f"{label}: mean overlap (IoU) {fmean((a & b).sum() / (a | b).sum() for a, b in masks):.2f} over 60"] = (
            drawn
        )
    return rows


def autoencoder(export: Path) -> Rows:
    unseen = [shapes.Shape("ring", shape.colour, shape.x, shape.y, shape.radius).draw(32) for shape in HELD_OUT]
    pixels, rows = torch.stack(list(map(to_tensor, unseen))), {"held-out rings": unseen}
    for when, folder in (("before", BUNDLED), ("after", export)):
        decoded = AutoencoderKL.from_pretrained(folder / "vae")(pixels).sample.clamp(-1, 1)
        rows[f"{when}: PSNR {10 * torch.log10(4 / (decoded - pixels).square().mean()):.1f} dB over 240"] = to_images(
            decoded
        )
    return rows


def captions(export: Path, tower: str, side: int, mean: list[float], deviation: list[float]) -> Rows:
    vision, language = AutoModel.from_pretrained(tower), AutoModelForCausalLM.from_pretrained(export / "language_model")
    tokenizer, width = AutoTokenizer.from_pretrained(export / "language_model"), language.config.hidden_size
    projector, encoder = (
        networks.projector(vision.config.hidden_size, width),
        networks.transformer_encoder(width).eval(),
    )
    load_model(projector, export / "projector" / "model.safetensors")
    load_model(encoder, export / "encoder" / "model.safetensors")
    images = [shape.draw(side) for shape in HELD_OUT]
    levels = (torch.stack(list(map(to_tensor, images))) + 1) / 2
    pixels = (levels - torch.tensor(mean)[:, None, None]) / torch.tensor(deviation)[:, None, None]
    written = language.generate(
        inputs_embeds=encoder(projector(vision(pixels).last_hidden_state)), max_new_tokens=6, do_sample=False
    )
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    right = fmean(text.strip() == shape.caption for text, shape in zip(texts, HELD_OUT, strict=True))
    print(f"{right:.0%} of {len(texts)} held-out captions are exactly right")
    return {texts[index]: [images[index]] for index in range(0, 42, 7)}


_TOWER, _IMAGENET = "facebook/dinov2-small", ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_REAL_LLAVA = (
    "+experiment=llava pipeline=vlm data.path=shapes:basic data.resolution=56 task.max_tokens=6 train.steps=140 "
    "train.batch_size=32 models.language_model.lr=1e-4 models.encoder.lr=3e-4 precision=bf16 sample.every=0 "
    "fsdp.strategy=grad_op precision.reduce=bf16"
)
_HELD_OUT_RINGS = "validation.fraction=0.2"
DEMOS: dict[str, tuple[str, Callable[[Path], Rows]]] = {
    "sd_unet_te": ("+experiment=sd_unet_te", rings),
    "dreambooth": ("+experiment=dreambooth", dreambooth),
    "textual_inversion": ("+experiment=textual_inversion", new_token),
    "controlnet": ("+experiment=controlnet", controlnet),
    "vae": ("+experiment=vae", autoencoder),
    "vae_gan": ("+experiment=vae_gan", autoencoder),
    "sd_vae_te": ("+experiment=sd_vae_te", autoencoder),
    "dmd2": ("+experiment=dmd2", lambda export: denoiser_jobs.distilled(export, 1)),
    "dmd2_lora": ("+experiment=dmd2 roles.denoiser=lora", lambda export: denoiser_jobs.distilled(export, 1)),
    "dmd2_gan": ("+experiment=dmd2_gan", lambda export: denoiser_jobs.distilled(export, 1)),
    "lcm": ("+experiment=lcm", lambda export: denoiser_jobs.distilled(export, 4)),
    "lcm_lora": ("+experiment=lcm roles.denoiser=lora", lambda export: denoiser_jobs.distilled(export, 4)),
    "dpo": ("+experiment=dpo", denoiser_jobs.preferred),
    "repa": (f"+experiment=repa {_HELD_OUT_RINGS}", denoiser_jobs.aligned),
    "no_repa": (f"+experiment=repa task.alignment_weight=0 {_HELD_OUT_RINGS}", denoiser_jobs.aligned),
    "llava": (
        "+experiment=llava",
        lambda e: captions(e, str(BUNDLED.parent / "vision_tower"), 32, [0.5] * 3, [0.5] * 3),
    ),
    "llava_real": (_REAL_LLAVA, lambda export: captions(export, _TOWER, 56, *_IMAGENET)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demos", nargs="+", choices=DEMOS)
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings, such as seed=1")
    options = parser.parse_args()
    for name in options.demos:
        settings, measure = DEMOS[name]
        shutil.rmtree(options.output / name, ignore_errors=True)
        folder = trainer.train(*settings.split(), *options.set, f"output_dir={options.output / name}")
        with torch.no_grad():
            rows = measure(folder / "export")
        print("".join(f"{name}: {label}\n" for label in rows))
        cells = [(label, image) for label, images in rows.items() for image in images[:6]]
        make_grid(*zip(*cells, strict=True)).save(options.output / f"{name}.png")

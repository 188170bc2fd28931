"""What the demos of `dmd2`, `lcm`, `dpo` and `repa` have learned, on prompts and images that they never trained on."""

import json
from pathlib import Path
from statistics import fmean, pstdev

import torch
from diffusers import DDPMScheduler, LCMScheduler, StableDiffusionPipeline
from PIL import Image

from benchmarks.miniature import score
from trainer.data import shapes
from trainer.data.images import to_tensor
from trainer.families.miniature import BUNDLED

Rows = dict[str, list[Image.Image]]
WANTED = shapes.HELD_OUT_PROMPTS * 40
_GUIDANCE, _PAIRS, _TIMESTEPS_A_PAIR = 2.0, 200, 10


def _open(folder: Path) -> StableDiffusionPipeline:
    """A whole export, or the miniature under an export's LoRA."""
    is_whole = (folder / "model_index.json").is_file()
    pipe = StableDiffusionPipeline.from_pretrained(folder if is_whole else BUNDLED)
    if not is_whole:
        pipe.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _row(label: str, pipe: StableDiffusionPipeline, steps: int, guidance: float) -> Rows:
    prompts = [f"a {colour} {kind}" for kind, colour in WANTED]
    generator = torch.Generator().manual_seed(1000)
    images = pipe(prompts, num_inference_steps=steps, guidance_scale=guidance, generator=generator).images
    pairs = list(zip(images, WANTED, strict=True))
    right = fmean(score.recognise(image) == (colour, kind) for image, (kind, colour) in pairs)
    fitted, errors = zip(*(score.fit(image, *wanted) for image, wanted in pairs), strict=True)
    radius, spread = 32 * fmean(shape.radius for shape in fitted), 32 * pstdev(shape.x for shape in fitted)
    return {f"{label}: {right:.0%} right, error {fmean(errors):.1f}, radius {radius:.1f}, spread {spread:.2f}": images}


def _with_lcm_scheduler(pipe: StableDiffusionPipeline) -> StableDiffusionPipeline:
    pipe.scheduler = LCMScheduler.from_config(pipe.scheduler.config)
    return pipe


def distilled(export: Path, steps: int) -> Rows:
    rows = _row("teacher, 20 steps", _open(BUNDLED), 20, _GUIDANCE)
    rows |= _row(f"teacher, {steps} of DDIM", _open(BUNDLED), steps, _GUIDANCE)
    if steps > 1:  # a single step is the same under both
        rows |= _row(f"teacher, {steps} of LCM", _with_lcm_scheduler(_open(BUNDLED)), steps, _GUIDANCE)
    return rows | _row(f"student, {steps} of LCM", _with_lcm_scheduler(_open(export)), steps, 1.0)


def _denoising_errors(pipe: StableDiffusionPipeline, drawn: list[shapes.Shape]) -> torch.Tensor:
    """By timestep and image, under the same noise at every call."""
    noising, generator = DDPMScheduler.from_config(pipe.scheduler.config), torch.Generator().manual_seed(1000)
    pixels = torch.stack([to_tensor(shape.draw(32)) for shape in drawn])
    latents = pipe.vae.encode(pixels).latent_dist.mean * pipe.vae.config.scaling_factor
    text, errors = pipe.encode_prompt([shape.caption for shape in drawn], "cpu", 1, False)[0], []
    for _ in range(_TIMESTEPS_A_PAIR):
        timesteps = torch.randint(1000, [len(latents)], generator=generator)
        noise = torch.randn(latents.shape, generator=generator)
        prediction = pipe.unet(noising.add_noise(latents, noise, timesteps), timesteps, text).sample
        errors.append((prediction - noising.get_velocity(latents, noise, timesteps)).square().mean((1, 2, 3)))
    return torch.stack(errors)


def preferred(export: Path) -> Rows:
    """The implicit reward of the paper: by how much more tuning has lowered the error on the chosen image."""
    kinds = [shapes.Shape(*WANTED[at % len(WANTED)], 0.5, 0.5, 0.4) for at in range(_PAIRS)]
    chosen, rejected = zip(*(shapes.larger_and_smaller(shape, at) for at, shape in enumerate(kinds)), strict=True)
    before, after = _open(BUNDLED), _open(export)
    gains = [_denoising_errors(before, [*each]) - _denoising_errors(after, [*each]) for each in (chosen, rejected)]
    margins = gains[0] - gains[1]
    print(
        f"Of {_PAIRS} held-out pairs, {(margins.mean(0) > 0).float().mean():.0%} are ranked right over "
        f"{_TIMESTEPS_A_PAIR} timesteps, and {(margins > 0).float().mean():.0%} from a single one"
    )
    return _row("before", before, 20, _GUIDANCE) | _row("after", after, 20, _GUIDANCE)


def aligned(export: Path) -> Rows:
    """The cosine is of each batch before it is trained on. The validation loss is of held-out images."""
    rows = [json.loads(line) for line in (export.parent / "metrics.jsonl").read_text().splitlines()]
    if cosines := [row["metric/cosine"] for row in rows if "metric/cosine" in row]:
        print(f"Cosine {cosines[0]:.2f} at the first step, and {fmean(cosines[-10:]):.2f} over the last ten")
    print(f"Held-out denoising loss {rows[-1]['validation_loss']:.4f}")
    drawn = score.draw(export, "a {colour} ring")
    return {f"'a <colour> ring': {score.share_right(drawn, 'ring'):.0%} of 60 right": [image for _, image in drawn]}

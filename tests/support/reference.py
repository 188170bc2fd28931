"""The same training in plain PyTorch: one process, stock classes, and nothing imported from `trainer`.

It follows the random streams as docs/internals.md specifies them.
"""

import hashlib
import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from diffusers.training_utils import compute_snr
from peft import LoHaConfig, LoKrConfig, LoraConfig, inject_adapter_in_model
from PIL import Image
from torch.nn.functional import interpolate, l1_loss, mse_loss

RATES = {"unet": 1e-3, "text_encoder": 5e-4, "vae": 2e-4}
# Adam turns the rounding noise of a gradient that should be zero into a full-size update, unless eps is above it.
EPS = 1e-5
MAX_NORM = 0.5


def seed_of(*parts):
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little") >> 1


def normal(positions, name, shape, seed=0):
    generators = [torch.Generator().manual_seed(seed_of(seed, position, name)) for position in positions]
    return torch.stack([torch.randn(shape, generator=generator) for generator in generators])


def uniform(positions, name, seed=0):
    return [random.Random(seed_of(seed, position, name)).random() for position in positions]


def batches(count, batch_size, steps, seed=0):
    """(positions, indices) of each step."""
    result, epoch = [], 0
    while len(result) < steps:
        order = np.random.RandomState(seed_of(seed, "epoch", epoch) % 2**32).permutation(count)
        for start in range(0, count, batch_size):
            indices = order[start : start + batch_size].tolist()
            result.append(([epoch * count + start + at for at in range(len(indices))], indices))
        epoch += 1
    return result[:steps]


def read_folder(folder):
    files = sorted(folder.glob("*.png"))
    pixels = torch.tensor(np.stack([np.asarray(Image.open(file)) for file in files])).permute(0, 3, 1, 2) / 127.5 - 1
    return pixels, [file.with_suffix(".txt").read_text() for file in files]


@dataclass
class Result:
    rows: list
    pipe: StableDiffusionPipeline

    @property
    def losses(self):
        return [row["loss"] for row in self.rows]


def warm_cosine(update, steps, warmup=3):
    return (
        (update + 1) / warmup
        if update < warmup
        else 0.5 + 0.5 * math.cos(math.pi * (update - warmup) / (steps - warmup))
    )


def diffusion_loss(
    pipe,
    pixels,
    captions,
    positions,
    *,
    gamma=None,
    offset=0.0,
    dropout=0.0,
    reconstruct=False,
    weights=1,
    denoise=None,
    masks=None,
    between=(0, 1000),
):
    noising = DDPMScheduler.from_config(pipe.scheduler.config)
    posterior = pipe.vae.encode(pixels).latent_dist
    shape = posterior.mean.shape[1:]
    sampled = posterior.mean + posterior.std * normal(positions, "latent", shape)
    latents = sampled * pipe.vae.config.scaling_factor
    noise = normal(positions, "noise", shape) + offset * normal(positions, "offset", (shape[0], 1, 1))
    timesteps = torch.tensor([between[0] + int(u * (between[1] - between[0])) for u in uniform(positions, "timestep")])
    dropped = [u < dropout for u in uniform(positions, "caption_dropout")]
    captions = ["" if is_dropped else text for text, is_dropped in zip(captions, dropped, strict=True)]
    noisy = noising.add_noise(latents, noise, timesteps)
    if denoise:
        prediction = denoise(noisy, timesteps, captions)
    else:
        prediction = pipe.unet(noisy, timesteps, pipe.encode_prompt(captions, "cpu", 1, False)[0]).sample
    velocity = noising.config.prediction_type == "v_prediction"
    target = noising.get_velocity(latents, noise, timesteps) if velocity else noise
    errors = mse_loss(prediction, target, reduction="none")
    errors = (errors if masks is None else errors * interpolate(masks, shape[1:], mode="area")).mean(
        (1, 2, 3)
    ) * weights
    if gamma:
        snr = compute_snr(noising, timesteps)
        errors = errors * snr.clamp(max=gamma) / (snr + velocity)
    return errors.mean() + (mse_loss(pipe.vae.decode(sampled).sample, pixels) if reconstruct else 0)


def ddpm_loss(pipe, pixels, positions):
    noise = normal(positions, "noise", pixels.shape[1:])
    timesteps = torch.tensor([int(u * 1000) for u in uniform(positions, "timestep")])
    return mse_loss(pipe.unet(pipe.scheduler.add_noise(pixels, noise, timesteps), timesteps).sample, noise)


def vae_loss(pipe, pixels, captions, positions, *, judge=None):
    posterior = pipe.vae.encode(pixels).latent_dist
    decoded = pipe.vae.decode(
        posterior.mean + posterior.std * normal(positions, "latent", posterior.mean.shape[1:])
    ).sample
    loss = l1_loss(decoded, pixels) + mse_loss(decoded, pixels) + 1e-3 * posterior.kl().mean()
    return judge(loss, decoded) if judge else loss


def fit(models, rates, phases, steps, *, betas=(0.9, 0.999), after_step=None):
    """Each of `phases` is (the names that it updates, a loss of positions and indices). `steps` come from `batches`."""
    trained = {name: [p for p in models[name].parameters() if p.requires_grad] for name in rates}
    optimizers = {name: torch.optim.AdamW(trained[name], rates[name], betas, EPS) for name in rates}
    rows = []
    for step, (positions, indices) in enumerate(steps):
        row, norms = {"loss": 0.0}, []
        for names, loss in phases:
            if not (names := names(step) if callable(names) else names):
                continue
            for model in models.values():
                model.zero_grad()
            value = loss(positions, indices)
            value.backward()
            norms.append(torch.nn.utils.clip_grad_norm_([p for name in names for p in trained[name]], MAX_NORM).item())
            row["loss"] += value.item()
            for name in names:
                row[f"lr/{name}"] = optimizers[name].param_groups[0]["lr"] = rates[name] * warm_cosine(step, len(steps))
                optimizers[name].step()
        rows.append(row | {"grad_norm": math.hypot(*norms)})
        if after_step:
            after_step()
    return rows


def seeded(name, build, seed=0):
    torch.manual_seed(seed_of(seed, "init", name))
    return build()


def peft_config(kind, targets, rank, alpha, **options):
    options |= {"r": rank, "target_modules": list(targets)}
    if kind in ("lora", "dora"):
        return LoraConfig(lora_alpha=alpha, use_dora=kind == "dora", **options)
    return {"lokr": LoKrConfig, "loha": LoHaConfig}[kind](alpha=alpha, **options)


def add_lora(name, model, targets, rank, alpha, kind="lora"):
    """Each layer has PEFT's own start, from a seed of its own."""
    inject_adapter_in_model(peft_config(kind, targets, rank, alpha), model)
    for path, layer in model.named_modules():
        if hasattr(layer, "base_layer"):
            with torch.random.fork_rng():
                torch.manual_seed(seed_of(0, "init", name, path))
                if hasattr(layer, "lora_A"):
                    layer.reset_lora_parameters("default", True)
                else:
                    layer.reset_adapter_parameters("default")


def load(folder, trained=(), kind=StableDiffusionPipeline):
    pipe = kind.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    for name, model in modules_of(pipe).items():
        model.float().requires_grad_(name in trained)
    return pipe


def modules_of(pipe):
    return {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}


def train(model_folder, data_folder, *, trained=("unet", "text_encoder"), steps=10, batch_size=6, loss=None, **options):
    pipe = load(model_folder, trained)
    pixels, captions = read_folder(data_folder)
    options |= {} if loss else {"reconstruct": "vae" in trained}

    def loss_of(positions, indices):
        return (loss or diffusion_loss)(pipe, pixels[indices], [captions[i] for i in indices], positions, **options)

    rates = {name: RATES[name] for name in trained}
    return Result(fit(modules_of(pipe), rates, [(trained, loss_of)], batches(len(captions), batch_size, steps)), pipe)

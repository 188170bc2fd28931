"""The same training in plain PyTorch: one process, stock classes, and nothing imported from `trainer`.

It follows the random streams as docs/architecture.md specifies them.
"""

import hashlib
import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from diffusers.training_utils import compute_snr
from PIL import Image
from torch.nn.functional import mse_loss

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


def diffusion_loss(pipe, pixels, captions, positions, *, gamma=None, offset=0.0, dropout=0.0, reconstruct=False):
    noising = DDPMScheduler.from_config(pipe.scheduler.config)
    posterior = pipe.vae.encode(pixels).latent_dist
    shape = posterior.mean.shape[1:]
    sampled = posterior.mean + posterior.std * normal(positions, "latent", shape)
    latents = sampled * pipe.vae.config.scaling_factor
    noise = normal(positions, "noise", shape) + offset * normal(positions, "offset", (shape[0], 1, 1))
    timesteps = torch.tensor([int(u * 1000) for u in uniform(positions, "timestep")])
    captions = [
        "" if u < dropout else text for text, u in zip(captions, uniform(positions, "caption_dropout"), strict=True)
    ]
    text, _ = pipe.encode_prompt(captions, "cpu", 1, False)
    prediction = pipe.unet(noising.add_noise(latents, noise, timesteps), timesteps, text).sample
    velocity = noising.config.prediction_type == "v_prediction"
    errors = mse_loss(
        prediction, noising.get_velocity(latents, noise, timesteps) if velocity else noise, reduction="none"
    )
    errors = errors.mean((1, 2, 3))
    if gamma:
        snr = compute_snr(noising, timesteps)
        errors = errors * snr.clamp(max=gamma) / (snr + velocity)
    return errors.mean() + (mse_loss(pipe.vae.decode(sampled).sample, pixels) if reconstruct else 0)


def train(model_folder, data_folder, *, trained=("unet", "text_encoder"), steps=10, batch_size=6, loss=None, **options):
    pipe = StableDiffusionPipeline.from_pretrained(model_folder, dtype=torch.float32)
    for name in RATES:
        getattr(pipe, name).float().requires_grad_(name in trained)
    groups = [{"params": list(getattr(pipe, name).parameters()), "lr": RATES[name]} for name in trained]
    optimizer = torch.optim.AdamW(groups, eps=EPS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: warm_cosine(update, max(steps, 4)))
    pixels, captions = read_folder(data_folder)
    options |= {} if loss else {"reconstruct": "vae" in trained}
    rows = []
    for positions, indices in batches(len(captions), batch_size, steps):
        value = (loss or diffusion_loss)(pipe, pixels[indices], [captions[i] for i in indices], positions, **options)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], MAX_NORM)
        rates = {f"lr/{name}": rate for name, rate in zip(trained, schedule.get_last_lr(), strict=True)}
        rows.append({"loss": value.item(), "grad_norm": norm.item(), **rates})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return Result(rows, pipe)

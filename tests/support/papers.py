"""DMD2, LCM, Diffusion-DPO and REPA in plain PyTorch, from their papers: whole copies, one process, stock classes."""

import copy
import math
import random

import torch
from diffusers import DDPMScheduler
from torch import nn
from torch.nn.functional import cosine_similarity, interpolate, logsigmoid, mse_loss, softplus

from tests.support import families, reference
from tests.support.reference import normal, seed_of, uniform

GUIDANCE, RATE = 3.0, 1e-3
SHAPE = 4, 4, 4
"""Of a sample's latents. A test on clips replaces it."""


def wide(values):
    return values.view(-1, *[1] * len(SHAPE))


class NoisePrediction:
    """Stable Diffusion."""

    name, layer = "unet", "mid_block"

    def __init__(self, pipe):
        self.pipe, self.alphas = pipe, DDPMScheduler.from_config(pipe.scheduler.config).alphas_cumprod

    def latents(self, pixels, positions):
        posterior, config = self.pipe.vae.encode(pixels).latent_dist, self.pipe.vae.config
        sampled = posterior.mean + posterior.std * normal(positions, "latent", SHAPE)
        return (sampled - (config.shift_factor or 0)) * config.scaling_factor

    def predict(self, model, noisy, timesteps, captions):
        return model(noisy, timesteps, self.pipe.encode_prompt(captions, "cpu", 1, False)[0]).sample

    def guided(self, model, noisy, timesteps, captions):
        prompted, plain = (self.predict(model, noisy, timesteps, texts) for texts in (captions, [""] * len(captions)))
        return plain + GUIDANCE * (prompted - plain)

    def add_noise(self, clean, noise, timesteps):
        return wide(self.alphas[timesteps]).sqrt() * clean + wide(1 - self.alphas[timesteps]).sqrt() * noise

    def target(self, clean, noise):
        return noise

    def clean(self, prediction, noisy, timesteps):
        return (noisy - wide(1 - self.alphas[timesteps]).sqrt() * prediction) / wide(self.alphas[timesteps]).sqrt()

    def solve(self, prediction, noisy, timesteps, next_timesteps):
        return self.add_noise(self.clean(prediction, noisy, timesteps), prediction, next_timesteps)

    def draw(self, positions, name="timestep", low=0, high=1000):
        return torch.tensor([low + int(u * (high - low)) for u in uniform(positions, name)])

    def grid(self, steps):
        return torch.tensor({2: [999, 499], 50: range(999, 0, -20)}[steps])

    def as_map(self, output):
        return output


class Flow(NoisePrediction):
    """Stable Diffusion 3, whose shift is 3."""

    name, layer = "transformer", "transformer_blocks.0"

    def __init__(self, pipe):
        self.pipe = pipe

    def predict(self, model, noisy, timesteps, captions):
        options = {"do_classifier_free_guidance": False, "max_sequence_length": families.T5_TOKENS}
        hidden, _, pooled, _ = self.pipe.encode_prompt(captions, None, None, **options)
        return model(noisy, hidden, pooled, timesteps).sample

    def add_noise(self, clean, noise, timesteps):
        return torch.lerp(clean, noise, wide(timesteps / 1000))

    def target(self, clean, noise):
        return noise - clean

    def clean(self, prediction, noisy, timesteps):
        return noisy - wide(timesteps / 1000) * prediction

    def solve(self, prediction, noisy, timesteps, next_timesteps):
        return noisy + wide(next_timesteps - timesteps) / 1000 * prediction

    def draw(self, positions, name="timestep", low=0, high=1000):
        gauss = torch.distributions.Normal(0.0, 1.0)
        first, last = gauss.cdf((torch.tensor([low, high]).double() / 1000).logit() - math.log(3))
        within = gauss.icdf(first + (last - first) * gauss.cdf(normal(positions, name, ()).double()))
        return 1000 * (within + math.log(3)).sigmoid().float()

    def grid(self, steps):
        self.pipe.scheduler.set_timesteps(steps)
        return self.pipe.scheduler.timesteps

    def as_map(self, output):
        return output[1].transpose(1, 2).unflatten(2, (2, 2))


def role(family, name, *, lora):
    """Another copy of the denoiser, or the denoiser itself, made trainable."""
    model = getattr(family.pipe, family.name)
    model = model if name == family.name else copy.deepcopy(model)
    if lora:
        reference.add_lora(name, model, ["to_q", "to_v"], 2, 2)
    return model if lora else model.requires_grad_(True)


def with_features(family, model, noisy, timesteps, captions):
    kept = []
    with model.get_submodule(family.layer).register_forward_hook(lambda *call: kept.append(call[2])):
        return family.predict(model, noisy, timesteps, captions), family.as_map(kept[0])


def dmd2(family, pixels, captions, steps, *, lora=False, head=None):
    """Two steps, with the student updated at every second."""
    teacher = copy.deepcopy(getattr(family.pipe, family.name))
    critic, student, done = role(family, "critic", lora=lora), role(family, family.name, lora=lora), []

    def generate(positions, texts):
        noise, grid = normal(positions, "rollout", (2, *SHAPE)), family.grid(2)[:, None].expand(2, len(texts))
        noisy, at = noise[:, 0], int(2 * random.Random(seed_of(0, "step", len(done) + 1, "rollout")).random())
        if at:
            with torch.no_grad():
                first = family.clean(family.predict(student, noisy, grid[0], texts), noisy, grid[0])
            noisy = family.add_noise(first, noise[:, 1], grid[1])
        return family.clean(family.predict(student, noisy, grid[at], texts), noisy, grid[at])

    def logit(clean, noise, timesteps, texts):
        features = with_features(family, critic, family.add_noise(clean, noise, timesteps), timesteps, texts)[1]
        return head(features).mean((1, 2, 3))

    def student_loss(positions, indices):
        positions, texts = [f"{position}/student" for position in positions], [captions[i] for i in indices]
        made, timesteps = generate(positions, texts), family.draw(positions, "matching/timestep", 20, 981)
        with torch.no_grad():
            noisy = family.add_noise(made, normal(positions, "matching", SHAPE), timesteps)
            to_real = made - family.clean(family.guided(teacher, noisy, timesteps, texts), noisy, timesteps)
            to_fake = made - family.clean(family.predict(critic, noisy, timesteps, texts), noisy, timesteps)
            gradient = (to_real - to_fake) / wide(to_real.abs().flatten(1).mean(1))
        loss = 0.5 * mse_loss(made, (made - gradient).detach())
        if head:
            fake = logit(made, normal(positions, "critic", SHAPE), family.draw(positions), texts)
            loss = loss + 0.5 * softplus(-fake).mean()
        return loss

    def critic_loss(positions, indices):
        texts, noise, timesteps = (
            [captions[i] for i in indices],
            normal(positions, "critic", SHAPE),
            family.draw(positions),
        )
        made = generate(positions, texts).detach()
        prediction = family.predict(critic, family.add_noise(made, noise, timesteps), timesteps, texts)
        loss = mse_loss(prediction, family.target(made, noise))
        if head:
            real = logit(family.latents(pixels[indices], positions), normal(positions, "real", SHAPE), timesteps, texts)
            loss = loss + 0.25 * (softplus(logit(made, noise, timesteps, texts)) + softplus(-real)).mean()
        return loss

    critics = {"critic": critic} | ({"discriminator": head} if head else {})
    phases = [(lambda step: [family.name] * (step % 2), student_loss), (list(critics), critic_loss)]
    models = critics | {family.name: student}
    return reference.fit(models, dict.fromkeys(models, RATE), phases, steps, after_step=lambda: done.append(1))


def lcm(family, pixels, captions, steps, *, lora=False):
    teacher, student = copy.deepcopy(getattr(family.pipe, family.name)), role(family, family.name, lora=lora)
    average, grid = copy.deepcopy(student), torch.cat([family.grid(50), torch.tensor([0])])

    def consistency(model, noisy, timesteps, texts):
        scaled = wide(10.0 * timesteps)
        skip, out = 0.25 / (scaled**2 + 0.25), scaled / (scaled**2 + 0.25) ** 0.5
        return skip * noisy + out * family.clean(family.predict(model, noisy, timesteps, texts), noisy, timesteps)

    def loss(positions, indices):
        texts, at = [captions[i] for i in indices], torch.tensor([int(50 * u) for u in uniform(positions, "timestep")])
        noisy = family.add_noise(
            family.latents(pixels[indices], positions), normal(positions, "noise", SHAPE), grid[at]
        )
        with torch.no_grad():
            solved = family.solve(family.guided(teacher, noisy, grid[at], texts), noisy, grid[at], grid[at + 1])
            target = consistency(average, solved, grid[at + 1], texts)
        return (((consistency(student, noisy, grid[at], texts) - target) ** 2 + 0.1**2).sqrt() - 0.1).mean()

    def follow():
        for kept, new in zip(average.parameters(), student.parameters(), strict=True):
            kept.data.mul_(0.6).add_(new.data, alpha=0.4)

    return reference.fit({family.name: student}, {family.name: RATE}, [([family.name], loss)], steps, after_step=follow)


def dpo(family, pixels, captions, steps, *, rejected, lora=False):
    frozen, tuned = copy.deepcopy(getattr(family.pipe, family.name)), role(family, family.name, lora=lora)

    def loss(positions, indices):
        texts, noise, timesteps = (
            [captions[i] for i in indices],
            normal(positions, "noise", SHAPE),
            family.draw(positions),
        )

        def error(model, images):
            clean = family.latents(images[indices], positions)
            prediction = family.predict(model, family.add_noise(clean, noise, timesteps), timesteps, texts)
            return (prediction - family.target(clean, noise)).square().flatten(1).mean(1)

        tuned_gap, frozen_gap = (error(model, pixels) - error(model, rejected) for model in (tuned, frozen))
        return -logsigmoid(-0.5 * 20 * (tuned_gap - frozen_gap)).mean()

    return reference.fit({family.name: tuned}, {family.name: RATE}, [([family.name], loss)], steps)


def repa(family, pixels, captions, steps, *, encoder, projector):
    """The encoder sees 12 pixels a side, as 4 by 4 patches."""
    denoiser = role(family, family.name, lora=False)
    mean, std = wide(torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).flatten()).view(2, 3, 1, 1)

    def loss(positions, indices):
        clean, noise = family.latents(pixels[indices], positions), normal(positions, "noise", SHAPE)
        timesteps, texts = family.draw(positions), [captions[i] for i in indices]
        prediction, features = with_features(
            family, denoiser, family.add_noise(clean, noise, timesteps), timesteps, texts
        )
        seen = interpolate(pixels[indices] / 2 + 0.5, 12, mode="bicubic", antialias=True)
        patches = encoder((seen - mean) / std).last_hidden_state[:, 1:].mT.unflatten(2, (4, 4))
        wanted = interpolate(patches, features.shape[2:], mode="bilinear", antialias=True)
        similarity = cosine_similarity(projector(features), wanted).mean()
        return mse_loss(prediction, family.target(clean, noise)) + 0.5 * (1 - similarity)

    models = {family.name: denoiser, "projector": projector}
    return reference.fit(models, dict.fromkeys(models, RATE), [(list(models), loss)], steps)


def discriminator_head():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(4, 8), nn.SiLU()) for _ in range(2)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(8, 1, 1))


def projector_head():
    return nn.Sequential(nn.Conv2d(8, 6, 1), nn.SiLU(), nn.Conv2d(6, 6, 1), nn.SiLU(), nn.Conv2d(6, 12, 1))

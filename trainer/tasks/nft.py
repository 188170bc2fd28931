"""Zheng et al. 2025, "DiffusionNFT: Online Diffusion Reinforcement with Forward Process".

An EMA of the denoiser draws several images of a prompt. The denoiser then moves from the EMA's prediction towards the
images that beat their group, and away from the others. It needs no likelihood, and no gradient of the reward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer.data.cache import Encoding
from trainer.data.example import Example
from trainer.data.loader import Batch
from trainer.data.samples import to_samples
from trainer.errors import InputError
from trainer.fields import bounded
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import Phase, SampleRequest, mean_per_sample
from trainer.tasks.rollouts import Reward, RewardTuning, rewards_and_metrics
from trainer.tasks.scorers import open_scorer
from trainer.tasks.text_to_image import TextToImage


@dataclass
class Nft(RewardTuning, TextToImage):
    needs_pixels = False

    steps: int = bounded(10, least=1, most=1000)
    guidance: float = bounded(1.0, least=0)
    timesteps: int = bounded(1, least=1)
    """How many noise levels each image is trained at."""
    beta: float = bounded(1.0, above=0)
    max_advantage: float = bounded(5.0, above=0)
    kl_weight: float = bounded(1e-4, least=0)

    def finish_setup(self) -> None:
        super().finish_setup()
        self.refuse_partial_denoisers("NFT")

    def models(self) -> list[str]:
        return [name for name in self.config.models if name != "reference" or self.kl_weight]

    def phases(self) -> list[Phase]:
        return [Phase("policy", (self.pipeline.denoiser,))]

    def encodings(self, datasets: Sequence[Any], requests: Sequence[SampleRequest]) -> list[Encoding]:
        """The VAE must stay, to decode."""
        return [each for each in super().encodings(datasets, requests) if each.model != "vae"]

    def open_reward(self, name: str) -> Reward:
        scorer = open_scorer("task.rewards", name, self.pipeline)

        def reward(models: Composite, images: list[Any], prompts: list[str]) -> torch.Tensor:
            values = scorer(models, images, prompts).values
            if values is None:
                raise InputError(f"task.rewards: {name} gives features, and a reward is one number for each image.")
            return values

        return reward

    def prepare(self, example: Example, draws: Draws) -> dict[str, Any]:
        schedule, shape = self.pipeline.noise_schedule, self.pipeline.codec.shape_of(example)
        levels = [schedule.draw(draws.branch(str(at)), shape) for at in range(self.timesteps)]
        return {
            **self.prompt_inputs(example, self.guidance),
            "caption": example.caption,
            "seed": torch.tensor(draws.below("rollout", 2**53)),
            "timesteps": torch.stack([level["timestep"] for level in levels]),
            "noise": draws.normal("noise", (self.timesteps, *shape)),
        }

    def rollout(self, models: Composite, batch: Batch) -> Batch:
        return self._draw(models, batch, "old")

    def validation_outputs(self, models: Composite, batch: Batch) -> Batch:
        return rewards_and_metrics(self._draw(models, batch, self.pipeline.denoiser))

    def _draw(self, models: Composite, batch: Batch, model: str) -> Batch:
        prompts, seeds = self.prompts(models, batch), batch["seed"].tolist()

        def predict(latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
            noisy, timesteps = models.to_device(latents), models.to_device(timestep.repeat(len(seeds)))
            return models.to_host(self.denoise_guided(models, noisy, timesteps, prompts, batch, self.guidance, model))

        steps = min(self.steps, 2) if self.is_planned else self.steps  # more take long to trace, and no more memory
        latents = self.pipeline.sample_latents(predict, tuple(batch["noise"].shape[2:]), seeds, steps)
        images = to_samples(self.pipeline.decode_each(models, latents), self.config.data.fps)
        return {"latents": latents, **self.score(models, batch, images=images, prompts=batch["caption"])}

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        prompts = self.prompts(models, batch)
        levels = zip(batch["timesteps"].unbind(1), batch["noise"].unbind(1), strict=True)
        terms = [self._terms(models, batch, prompts, timesteps, noise) for timesteps, noise in levels]
        return {name: torch.stack([each[name] for each in terms]).mean(0) for name in terms[0]}

    def _terms(
        self, models: Composite, batch: Batch, prompts: Batch, timesteps: torch.Tensor, noise: torch.Tensor
    ) -> Batch:
        pipeline, schedule, latents = self.pipeline, self.pipeline.noise_schedule, batch["latents"]
        noisy = schedule.add_noise(latents, noise, timesteps)
        with torch.no_grad():
            old = pipeline.denoise(models, noisy, timesteps, prompts, "old")
            reference = pipeline.denoise(models, noisy, timesteps, prompts, "reference") if self.kl_weight else None
        new = pipeline.denoise(models, noisy, timesteps, prompts)

        def error(prediction: torch.Tensor) -> torch.Tensor:
            """Divided by its own size, which weighs all noise levels alike."""
            difference = schedule.clean_latents(prediction, noisy, timesteps) - latents
            return mean_per_sample(difference**2) / mean_per_sample(difference.detach().abs()).clamp(min=1e-5)

        optimality = 0.5 + 0.5 * (batch["advantage"] / self.max_advantage).clamp(-1, 1)
        change = self.beta * (new - old)
        mixed = optimality * error(old + change) + (1 - optimality) * error(old - change)
        terms = {"policy": self.max_advantage / self.beta * mixed}
        if reference is not None:
            terms["kl"] = self.kl_weight * mean_per_sample((new - reference) ** 2)
        return terms

"""Reward fine-tuning (DRaFT-K, Clark et al. 2024): sample an image, score it, and backpropagate the score."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from trainer import (
    Batch,
    Composite,
    Config,
    Draws,
    Example,
    InputError,
    LatentDiffusion,
    Metric,
    Phase,
    TextToImage,
    bounded,
    mean_per_sample,
)


class Palette(nn.Module):
    """A stand-in for a reward model: each score is higher the nearer the pixels are to one colour."""

    def __init__(self, colours: list[list[float]]) -> None:
        super().__init__()
        self.colours = nn.Parameter(torch.tensor(colours))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return -(pixels[:, None] - self.colours[:, :, None, None]).square().mean((2, 3, 4))


@dataclass
class Reward(TextToImage):
    """Gradients pass through the VAE and the last `backprop_steps` (the paper's K) of the sampler's `steps`."""

    needs_pixels = False

    label: int = bounded(0, least=0)
    steps: int = bounded(8, least=1)
    backprop_steps: int = bounded(1, least=1)
    guidance: float = 2.0
    reference_weight: float = bounded(0.3, least=0)

    def setup(self, config: Config, pipeline: LatentDiffusion) -> None:
        super().setup(config, pipeline)
        if self.backprop_steps > self.steps:
            raise InputError("task.backprop_steps cannot be more than task.steps.")

    def phases(self) -> list[Phase]:
        """Only the denoiser: the reference reads the same prompts, and would drift with a trained text encoder."""
        return [Phase("train", (self.pipeline.denoiser,))]

    def prepare(self, example: Example, draws: Draws) -> Batch:
        shape = self.pipeline.codec.latent_shape(*example.size)
        return {
            **self.prompt_inputs(example, self.guidance),
            "noise": draws.normal("noise", shape),
            "timesteps": self.pipeline.noise_schedule.timesteps(self.steps, shape),
        }

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        schedule, codec = self.pipeline.noise_schedule, self.pipeline.codec
        prompts = self.prompts(models, batch)
        guided = partial(self.denoise_guided, models, prompts=prompts, batch=batch, guidance=self.guidance)
        latents, levels = batch["noise"], batch["timesteps"].unbind(1)
        drifts = []
        for step, level in enumerate(levels):
            learns = step >= self.steps - self.backprop_steps
            with torch.set_grad_enabled(learns):
                prediction = guided(latents, level)
            if learns:
                with torch.no_grad():
                    usual = guided(latents, level, model="reference")
                drifts.append(mean_per_sample((prediction - usual).square()))
            if step + 1 < self.steps:
                latents = schedule.solver_step(prediction, latents, level, levels[step + 1])
            else:
                latents = schedule.clean_latents(prediction, latents, level)
        reward = models["scorer"](codec.decode(models, codec.unscale(latents)))[:, self.label].float()
        drift = self.reference_weight * torch.stack(drifts).mean(0)
        return {"score": -reward, "drift": drift, "reward": Metric(reward)}

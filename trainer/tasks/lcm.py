"""Luo et al. 2023, "Latent Consistency Models" and "LCM-LoRA".

The family's denoiser is the student. From noisy latents it learns to predict the clean ones that its own EMA predicts
after the frozen teacher has taken one solver step.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from trainer import Batch, Composite, Draws, Example, Phase, TextToImage, bounded, mean_per_sample

_SIGMA_DATA, _TIMESTEP_SCALING = 0.5, 10.0  # those of the stock LCMScheduler


@dataclass
class Lcm(TextToImage):
    guidance: float = bounded(1.0, least=0)
    solver_steps: int = bounded(50, least=2)
    huber_c: float = bounded(1e-3, above=0)

    def finish_setup(self) -> None:
        super().finish_setup()
        self.refuse_partial_denoisers("LCM")
        self._solver_timesteps(self.pipeline.sample_shape())  # refuses too many

    def phases(self) -> list[Phase]:
        return [Phase("student", (self.pipeline.denoiser,))]

    def _solver_timesteps(self, shape: tuple[int, ...]) -> torch.Tensor:
        return pad(self.pipeline.noise_schedule.timesteps(self.solver_steps, shape), (0, 1))

    def prepare(self, example: Example, draws: Draws) -> Batch:
        shape, at = self.pipeline.codec.shape_of(example), draws.below("timestep", self.solver_steps)
        timesteps = self._solver_timesteps(shape)
        return {
            **self.image_inputs(example, draws),
            **self.prompt_inputs(example, self.guidance),
            "noise": draws.normal("noise", shape),
            "timestep": timesteps[at],
            "next_timestep": timesteps[at + 1],
        }

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        schedule, now, then = self.pipeline.noise_schedule, batch["timestep"], batch["next_timestep"]
        prompts = self.prompts(models, batch)
        noisy = schedule.add_noise(self.latents(models, batch), batch["noise"], now)
        with torch.no_grad():
            guided = self.denoise_guided(models, noisy, now, prompts, batch, self.guidance, "teacher")
            target = self._origin(models, "target", schedule.solver_step(guided, noisy, now, then), then, prompts)
        error = self._origin(models, self.pipeline.denoiser, noisy, now, prompts) - target
        return {"consistency": mean_per_sample((error**2 + self.huber_c**2).sqrt() - self.huber_c)}

    def _origin(
        self, models: Composite, model: str, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch
    ) -> torch.Tensor:
        """The consistency function: the clean latents that `model` predicts, and at timestep 0 its own input."""
        prediction = self.pipeline.denoise(models, noisy, timesteps, prompts, model)
        clean = self.pipeline.noise_schedule.clean_latents(prediction, noisy, timesteps)
        scaled = _TIMESTEP_SCALING * timesteps.float().view(-1, *[1] * (noisy.ndim - 1))
        total = scaled**2 + _SIGMA_DATA**2
        return _SIGMA_DATA**2 / total * noisy + scaled / total.sqrt() * clean

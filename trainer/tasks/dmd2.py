"""Yin et al. 2024, "Improved Distribution Matching Distillation for Fast Image Synthesis" (DMD2).

The family's denoiser is the student. A critic learns to denoise the student's images, and the student moves them from
where the critic would take them towards where the frozen teacher would.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import softplus

from trainer import Batch, Composite, Draws, Example, Phase, TextToImage, bounded, mean_per_sample


@dataclass
class Dmd2(TextToImage):
    has_validation_loss = False  # neither of its losses says how good the student is

    steps: int = bounded(4, least=1, most=50)
    guidance: float = bounded(1.0, least=0)
    student_every: int = bounded(5, least=1)
    min_timestep: int = bounded(20, least=0)
    max_timestep: int = bounded(981, least=1)
    gan_weight: float = bounded(5e-3, least=0)
    discriminator_weight: float = bounded(1e-2, above=0)
    layer: str | None = None

    def finish_setup(self) -> None:
        super().finish_setup()
        self.refuse_partial_denoisers("DMD2")
        self.needs_pixels = self.has_gan = "discriminator" in self.config.models
        self.feature_layer = self.pipeline.layer_to_tap(self.layer) if self.has_gan else ""
        self.matching_schedule = self.pipeline.noise_schedule.between(self.min_timestep, self.max_timestep)

    def why_unused(self, key: str) -> str | None:
        is_of_gan = key in ("task.gan_weight", "task.discriminator_weight", "task.layer")
        if is_of_gan and "discriminator" not in self.config.models:
            return "it belongs to +experiment=dmd2_gan"
        return super().why_unused(key)

    def phases(self) -> list[Phase]:
        critics = ("critic", "discriminator") if self.has_gan else ("critic",)
        student = Phase("student", (self.pipeline.denoiser,), every=self.student_every, fresh_draws=True)
        return [student, Phase("critic", critics)]

    def graph_key(self) -> int:
        """How many of its steps the student takes before the one that is trained. All ranks must agree."""
        return self.step_draws.below("rollout", self.steps)

    def prepare(self, example: Example, draws: Draws) -> Batch:
        schedule, shape = self.pipeline.noise_schedule, self.pipeline.codec.shape_of(example)
        real = self.image_inputs(example, draws) | {"real_noise": draws.normal("real", shape)} if self.has_gan else {}
        return {
            **real,
            **self.prompt_inputs(example, self.guidance),
            "rollout_timesteps": schedule.timesteps(self.steps, shape),
            "rollout_noise": draws.normal("rollout", (self.steps, *shape)),
            "critic_timestep": schedule.draw(draws, shape)["timestep"],
            "critic_noise": draws.normal("critic", shape),
            "matching_timestep": self.matching_schedule.draw(draws.branch("matching"), shape)["timestep"],
            "matching_noise": draws.normal("matching", shape),
        }

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        prompts, timesteps, noise = self.prompts(models, batch), batch["critic_timestep"], batch["critic_noise"]
        with torch.set_grad_enabled(phase == "student" and torch.is_grad_enabled()):
            made = self._generate(models, batch, prompts)
        if phase == "student":
            terms = {"matching": self._matching_loss(models, batch, prompts, made)}
            if self.has_gan and self.gan_weight:
                score = self._criticise(models, made, noise, timesteps, prompts)[1]
                terms["adversarial"] = self.gan_weight * softplus(-score)
            return terms
        prediction, score = self._criticise(models, made, noise, timesteps, prompts)
        error = prediction - self.pipeline.noise_schedule.target(made, noise, timesteps)
        terms = {"denoising": mean_per_sample(error**2)}
        if self.has_gan:
            real = self._criticise(models, self.latents(models, batch), batch["real_noise"], timesteps, prompts)[1]
            terms["discriminator"] = self.discriminator_weight * (softplus(score) + softplus(-real))
        return terms

    def _generate(self, models: Composite, batch: Batch, prompts: Batch) -> torch.Tensor:
        """Backward simulation: the student's input is what its own earlier steps would give it when it samples."""
        schedule, last = self.pipeline.noise_schedule, self.graph_key()
        clean = noisy = batch["rollout_noise"][:, 0]
        for at in range(last + 1):
            timesteps = batch["rollout_timesteps"][:, at]
            noisy = schedule.add_noise(clean, batch["rollout_noise"][:, at], timesteps) if at else noisy
            with torch.set_grad_enabled(at == last and torch.is_grad_enabled()):
                clean = schedule.clean_latents(self.denoise(models, noisy, timesteps, prompts, batch), noisy, timesteps)
        return clean

    def _matching_loss(self, models: Composite, batch: Batch, prompts: Batch, made: torch.Tensor) -> torch.Tensor:
        schedule, timesteps = self.pipeline.noise_schedule, batch["matching_timestep"]
        with torch.no_grad():
            noisy = schedule.add_noise(made, batch["matching_noise"], timesteps)
            by_teacher = self.denoise_guided(models, noisy, timesteps, prompts, batch, self.guidance, "teacher")
            by_critic = self.pipeline.denoise(models, noisy, timesteps, prompts, "critic")
            real, fake = (schedule.clean_latents(each, noisy, timesteps) for each in (by_teacher, by_critic))
            distance = (made - real).abs().mean(tuple(range(1, made.ndim)), keepdim=True)
            gradient = (fake - real) / distance.clamp(min=1e-8)
        return mean_per_sample((made - (made - gradient).detach()) ** 2) / 2

    def _criticise(
        self, models: Composite, latents: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor, prompts: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The critic's prediction, and the discriminator's logit from the critic's features."""
        noisy = self.pipeline.noise_schedule.add_noise(latents, noise, timesteps)
        with models.tap("critic", *[self.feature_layer] * self.has_gan) as tapped:
            prediction = self.pipeline.denoise(models, noisy, timesteps, prompts, "critic")
        if not self.has_gan:
            return prediction, prediction.new_zeros(len(prediction))
        features = self.pipeline.feature_map(tapped[self.feature_layer], noisy)
        return prediction, mean_per_sample(models["discriminator"](features).float())

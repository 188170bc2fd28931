"""Text-to-image training of any latent diffusion family, with any subset of its models trained."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from trainer.data.example import Example
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.latent_diffusion import EXPERT
from trainer.families.noise_schedule import NoiseSchedule
from trainer.families.prompt_encoder import unprefixed
from trainer.fields import bounded
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import Metric, Phase, Task, mean_per_sample
from trainer.tasks.text_to_image import TextToImage


@dataclass
class Diffusion(TextToImage):
    min_snr_gamma: float | None = bounded(None, above=0)
    noise_offset: float = bounded(0.0, least=0)
    caption_dropout: float = bounded(0.0, least=0, most=1)
    reconstruction_weight: float = bounded(1.0, least=0)
    """Used when the VAE is trained: the denoising loss alone is lowest when all latents are equal."""
    min_timestep: int = field(default=0, kw_only=True, metadata={"least": 0})
    max_timestep: int | None = field(default=None, kw_only=True, metadata={"least": 1})
    """The first that is not drawn."""

    _is_masked = False

    def finish_setup(self) -> None:
        super().finish_setup()
        self._is_masked = self.config.data.has_masks and not self.pipeline.inpaints  # there, a mask is an input
        schedule = self.training_schedule()
        if self.min_snr_gamma and not (self.pipeline.denoiser == "unet" and schedule.takes_min_snr):
            raise InputError(
                "task.min_snr_gamma does not apply to flow matching or EDM, which weight timesteps by drawing them."
            )

    @property
    def calls_denoiser_plainly(self) -> bool:
        return super().calls_denoiser_plainly and type(self).loss is Diffusion.loss

    @property
    def reads_unconditional(self) -> bool:
        return bool(self.caption_dropout)

    def training_schedule(self) -> NoiseSchedule:
        """The pipeline's, which draws only from this task's range of timesteps."""
        schedule = self.pipeline.noise_schedule
        is_narrowed = self.min_timestep or self.max_timestep
        return schedule.between(self.min_timestep, self.max_timestep) if is_narrowed else schedule

    def _expert_schedules(self) -> dict[str, NoiseSchedule]:
        """Of the experts that take turns. A subclass may draw its own timesteps, so there both run on every row."""
        takes_turns = self.pipeline.experts and self.is_built_in
        return self.pipeline.expert_schedules(self.training_schedule()) if takes_turns else {}

    def phases(self) -> list[Phase]:
        """A step trains one expert, as often as the family would draw its timesteps."""
        turns = []
        for expert, schedule in self._expert_schedules().items():
            others = tuple(name for name in self.pipeline.denoisers if name != expert)
            updates = tuple(name for name in self.config.trained_models if name not in others)
            turns.append(Phase(expert, updates, share=schedule.share_of_draws(), skips=others))
        return turns or super().phases()

    @property
    def reads_masks(self) -> bool:
        """A subclass whose own loss obeys `loss_mask`, or calls this one, says so."""
        return type(self).loss is Diffusion.loss

    def why_unused(self, key: str) -> str | None:
        if key == "task.reconstruction_weight" and "vae" not in self.config.trained_models:
            return "the VAE is frozen"
        return super().why_unused(key)

    def for_validation(self) -> Task:
        plain = copy.copy(self)
        plain.min_snr_gamma, plain.noise_offset, plain.caption_dropout, plain.reconstruction_weight = None, 0, 0, 1
        plain.min_timestep, plain.max_timestep, plain._is_masked = 0, None, False
        return plain

    def prepare(self, example: Example, draws: Draws) -> Batch:
        pipeline = self.pipeline
        shape = pipeline.codec.shape_of(example)
        offset = draws.normal("offset", (shape[0], *[1] * (len(shape) - 1)))
        # Whose turn it is, is known only at the step.
        levels = {name: own.draw(draws, shape) for name, own in self._expert_schedules().items()}
        dropped = draws.random("caption_dropout").random() < self.caption_dropout
        return {
            "latent_noise": draws.normal("latent", shape),
            "noise": draws.normal("noise", shape) + self.noise_offset * offset,
            **pipeline.codec.inputs(example),
            **pipeline.size_inputs(example.original_size, example.crop, example.size),
            **pipeline.prompt_encoder.inputs_for(None if dropped else example.caption, example),
            **self.training_schedule().draw(draws, shape, self.min_snr_gamma),
            **{f"{name}/{key}": value for name, level in levels.items() for key, value in level.items()},
            **({"loss_mask": pipeline.codec.latent_mask(example)} if self._is_masked else {}),
        }

    def loss(self, models: Composite, batch: Batch, phase: str) -> Mapping[str, torch.Tensor | Metric]:
        codec, schedule = self.pipeline.codec, self.pipeline.noise_schedule
        encoded = codec.encode(models, batch)
        unscaled = encoded["latent_mean"] + encoded["latent_deviation"] * batch["latent_noise"]
        latents, noise = codec.scale(unscaled), batch["noise"]
        prompts = self.pipeline.prompt_encoder.encode(models, batch)
        level = batch
        if self.pipeline.experts and phase in self.pipeline.denoisers:
            level, prompts = unprefixed(phase, batch), prompts | {EXPERT: phase}
        prediction = self.denoise(models, schedule.add_noise(latents, noise, level), level["timestep"], prompts, batch)
        error = prediction - schedule.target(latents, noise, level)
        squares = error**2 * batch["loss_mask"] if "loss_mask" in batch else error**2
        terms = {"denoising": batch["loss_weight"] * mean_per_sample(self.pipeline.generated(squares))}
        if "vae" in models.trained and self.reconstruction_weight:
            error = codec.decode(models, unscaled) - batch["pixels"]
            terms["reconstruction"] = self.reconstruction_weight * mean_per_sample(error**2)
        return terms

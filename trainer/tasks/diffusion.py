"""Text-to-image training of any latent diffusion family, with any subset of its models trained."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d

from trainer.config.schema import Config, bounded
from trainer.data.cache import Encoding
from trainer.data.dataset import spread
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.images import to_images
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.composite import Composite
from trainer.pipelines.latent_diffusion import LatentDiffusion
from trainer.pipelines.noise_schedule import NoiseSchedule
from trainer.pipelines.prompt_encoder import Edit
from trainer.seeding import Draws
from trainer.tasks.base import SampleRequest, Task, mean_per_sample

_DEFAULT_PROMPTS = 6


@dataclass
class Diffusion(Task[LatentDiffusion]):
    min_snr_gamma: float | None = bounded(None, above=0)
    noise_offset: float = bounded(0.0, least=0)
    caption_dropout: float = bounded(0.0, least=0, most=1)
    reconstruction_weight: float = bounded(1.0, least=0)
    """Used when the VAE is trained: the denoising loss alone is lowest when all latents are equal."""
    min_timestep: int = field(default=0, kw_only=True, metadata={"least": 0})
    max_timestep: int | None = field(default=None, kw_only=True, metadata={"least": 1})
    """The first that is not drawn."""

    _is_masked = False

    def setup(self, config: Config, pipeline: LatentDiffusion) -> None:
        super().setup(config, pipeline)
        self._is_masked = config.data.has_masks
        schedule = self.training_schedule()
        if self.min_snr_gamma and not (pipeline.denoiser == "unet" and schedule.takes_min_snr):
            raise InputError(
                "task.min_snr_gamma does not apply to flow matching or EDM, which weight timesteps by drawing them."
            )
        # A subclass that calls the denoiser its own way may give it more, such as an inpainting mask.
        if type(self).denoise is Diffusion.denoise and type(self).loss is Diffusion.loss:
            pipeline.check_model_configs()
        if pipeline.edits_images:
            self.needs_conditioning = True

    def training_schedule(self) -> NoiseSchedule:
        """The pipeline's, which draws only from this task's range of timesteps."""
        schedule = self.pipeline.noise_schedule
        is_narrowed = self.min_timestep or self.max_timestep
        return schedule.between(self.min_timestep, self.max_timestep) if is_narrowed else schedule

    @property
    def reads_masks(self) -> bool:
        """A subclass whose own loss obeys `loss_mask`, or calls this one, says so."""
        return type(self).loss is Diffusion.loss

    def why_unused(self, key: str) -> str | None:
        if key == "task.reconstruction_weight" and "vae" not in self.config.trained_models:
            return "the VAE is frozen"
        return super().why_unused(key)

    def check_data(self, dataset: ImageDataset) -> list[str]:
        encoder, captions = self.pipeline.prompt_encoder, dataset.captions()
        return encoder.cut_captions(captions) + (encoder.new_tokens.unused(captions) if encoder.new_tokens else [])

    def encodings(self, datasets: Sequence[ImageDataset], requests: Sequence[SampleRequest]) -> list[Encoding]:
        prompts = [request.label for request in requests]
        if self.pipeline.edits_images:
            return self.pipeline.encodings(datasets, prompts, self._edits(datasets, requests))
        return self.pipeline.encodings(datasets, prompts)

    def _edits(self, datasets: Sequence[ImageDataset], requests: Sequence[SampleRequest]) -> list[Edit]:
        """Every caption with every source image that it can meet, in training or in a sample."""
        dropped = [""] if self.caption_dropout else []
        views = [view for dataset in datasets for view in dataset.views()]
        trained = [(caption, view) for view in views for caption in (*view.record.captions, *dropped)]
        negative = self.config.sample.negative_prompt or ""
        return trained + [(caption, r.input) for r in requests if r.input for caption in (r.label, negative)]

    def for_validation(self) -> Task:
        plain = copy.copy(self)
        plain.min_snr_gamma, plain.noise_offset, plain.caption_dropout, plain.reconstruction_weight = None, 0, 0, 1
        plain.min_timestep, plain.max_timestep, plain._is_masked = 0, None, False
        return plain

    def prepare(self, example: Example, draws: Draws) -> Batch:
        pipeline = self.pipeline
        shape = pipeline.codec.latent_shape(*example.size)
        dropped = draws.random("caption_dropout").random() < self.caption_dropout
        return {
            "latent_noise": draws.normal("latent", shape),
            "noise": draws.normal("noise", shape) + self.noise_offset * draws.normal("offset", (shape[0], 1, 1)),
            **pipeline.codec.inputs(example),
            **pipeline.size_inputs(example.original_size, example.crop, example.size),
            **pipeline.prompt_encoder.inputs_for(None if dropped else example.caption, example),
            **self.training_schedule().draw(draws, shape, self.min_snr_gamma),
            **({"loss_mask": adaptive_avg_pool2d(example.mask, (shape[1], shape[2]))} if self._is_masked else {}),
        }

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        codec, schedule = self.pipeline.codec, self.pipeline.noise_schedule
        encoded = codec.encode(models, batch)
        unscaled = encoded["latent_mean"] + encoded["latent_deviation"] * batch["latent_noise"]
        latents, noise = codec.scale(unscaled), batch["noise"]
        prompts = self.pipeline.prompt_encoder.encode(models, batch)
        prediction = self.denoise(models, schedule.add_noise(latents, noise, batch), batch["timestep"], prompts, batch)
        error = prediction - schedule.target(latents, noise, batch)
        squares = error**2 * batch["loss_mask"] if "loss_mask" in batch else error**2
        terms = {"denoising": batch["loss_weight"] * mean_per_sample(squares)}
        if "vae" in models.trained and self.reconstruction_weight:
            error = codec.decode(models, unscaled) - batch["pixels"]
            terms["reconstruction"] = self.reconstruction_weight * mean_per_sample(error**2)
        return terms

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, batch: Batch
    ) -> torch.Tensor:
        return self.pipeline.denoise(models, noisy, timesteps, prompts)

    def default_prompts(self, dataset: ImageDataset | None) -> list[str]:
        captions = dataset.captions() if dataset else []
        return [captions[index] for index in spread(len(captions), _DEFAULT_PROMPTS)]

    def sample_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        if self.pipeline.edits_images:
            return self.conditioned_requests(dataset)
        prompts = self.config.sample.prompts or self.default_prompts(dataset)
        cells = [prompt for prompt in prompts for _ in range(self.config.sample.per_prompt)]
        return [SampleRequest(prompt, self.config.seed + index) for index, prompt in enumerate(cells)]

    def conditioned_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        """Each holds an example of the data, under its own caption or under `sample.prompts` in turn."""
        if dataset is None:
            return []
        prompts = self.config.sample.prompts or []
        examples = dataset.showcase(max(len(prompts), _DEFAULT_PROMPTS))
        shown = [examples[at % len(examples)] for at in range(len(prompts) or len(examples))]
        labels = prompts or [example.caption for example in shown]
        cells = [cell for cell in zip(labels, shown, strict=True) for _ in range(self.config.sample.per_prompt)]
        return [SampleRequest(label, self.config.seed + at, example) for at, (label, example) in enumerate(cells)]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        prompts, seeds = [request.label for request in requests], [request.seed for request in requests]
        if not self.pipeline.edits_images:
            return to_images(self.pipeline.generate(models, prompts, seeds, self.denoise))
        sources = [request.input for request in requests]
        edited = self.pipeline.generate(models, prompts, seeds, self.denoise, size=sources[0].size, sources=sources)
        return to_images(torch.cat([torch.stack([source.conditioning for source in sources]), edited], dim=2))

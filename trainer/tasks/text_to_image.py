"""What the jobs on a latent diffusion family share: prompts, latents, guidance, caches and samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import ImageOps

from trainer.data.cache import Encoding
from trainer.data.dataset import spread
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset, sampled_captions
from trainer.data.images import to_images, to_tensor
from trainer.data.loader import Batch
from trainer.data.samples import to_samples
from trainer.errors import InputError
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.families.prompt_encoder import Edit, prefixed, unprefixed
from trainer.fields import find
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import CAPTION_KEYS, Captioned, Sample, SampleRequest, Task

_UNCONDITIONAL = "unconditional"
_TEXT_KEYS = ("sample.guidance", "sample.negative_prompt", "task.caption_dropout")


@dataclass
class TextToImage(Task[LatentDiffusion]):
    """A subclass writes `prepare` and `loss`. Samples come from the family's own denoiser."""

    is_text_to_image = True

    def finish_setup(self) -> None:
        if self.calls_denoiser_plainly:
            self.pipeline.check_model_configs()
        if self.pipeline.edits_images:
            self.needs_conditioning = True
        if not self.reads_text:
            self.needs_captions = False
            self.refuse_prompts("this family reads no text")

    @property
    def reads_text(self) -> bool:
        """By the family's class, since `why_unused` is asked before there is a pipeline."""
        family = find("pipeline._target_", self.config.pipeline._target_)
        return getattr(family, "text_encoders", None) != ()

    def why_unused(self, key: str) -> str | None:
        if key in (*_TEXT_KEYS, *(f"data.{name}" for name in CAPTION_KEYS)) and not self.reads_text:
            return "this family reads no text"
        return super().why_unused(key)

    @property
    def calls_denoiser_plainly(self) -> bool:
        """A subclass that calls it its own way may give it more, such as an inpainting mask."""
        return type(self).denoise is TextToImage.denoise

    @property
    def has_stock_samples(self) -> bool:
        return self.is_built_in or type(self).sample is TextToImage.sample

    @property
    def reads_unconditional(self) -> bool:
        """Whether training may ask for the unconditional prompt, which a cache must then hold."""
        return True

    def refuse_partial_denoisers(self, job: str) -> None:
        """For a job in which one denoiser, or a copy of it, makes whole samples from pure noise."""
        if self.pipeline.experts:
            raise InputError(
                f"{job} takes one denoiser through all timesteps, and {self.pipeline.path()} divides them between "
                "two experts. Use a model with one transformer, such as Wan 2.1 or the 5B model."
            )
        if self.pipeline.is_given_first_frame:
            raise InputError(
                f"{job} needs a denoiser that makes every frame, and this one is given the first. "
                "Set pipeline.image_to_video=false."
            )

    def image_inputs(self, example: Example, draws: Draws) -> Batch:
        """For `prepare`: what `latents` reads."""
        codec = self.pipeline.codec
        return codec.inputs(example) | {"latent_noise": draws.normal("latent", codec.shape_of(example))}

    def latents(self, models: Composite, batch: Batch) -> torch.Tensor:
        """A sample of the VAE's posterior, scaled for the denoiser."""
        encoded = self.pipeline.codec.encode(models, batch)
        return self.pipeline.codec.scale(encoded["latent_mean"] + encoded["latent_deviation"] * batch["latent_noise"])

    def prompt_inputs(self, example: Example, guidance: float | None = None) -> Batch:
        """For `prepare`: what `prompts` reads and, with a `guidance` scale, what `denoise_guided` reads."""
        pipeline, encoder = self.pipeline, self.pipeline.prompt_encoder
        shared = pipeline.size_inputs(example.original_size, example.crop, example.size)
        inputs = shared | encoder.inputs_for(example.caption, example)
        if guidance is not None and pipeline.embeds_guidance:
            inputs["guidance"] = torch.tensor(guidance)
        if guidance is not None and pipeline.is_guided(guidance):
            inputs |= prefixed(_UNCONDITIONAL, shared | encoder.inputs_for(None, example))
        return inputs

    def collate(self, samples: list[Batch]) -> Batch:
        return self.pipeline.prompt_encoder.trim(super().collate(samples))

    def prompts(self, models: Composite, batch: Batch) -> Batch:
        """The encoded captions, for `pipeline.denoise`."""
        return self.pipeline.prompt_encoder.encode(models, batch)

    def denoise_guided(
        self,
        models: Composite,
        noisy: torch.Tensor,
        timesteps: torch.Tensor,
        prompts: Batch,
        batch: Batch,
        guidance: float,
        model: str | None = None,
    ) -> torch.Tensor:
        """The prediction that the stock pipeline would step with, at the scale that `prompt_inputs` was given."""
        pipeline = self.pipeline
        prompted = pipeline.denoise(models, noisy, timesteps, prompts, model=model)
        if not pipeline.is_guided(guidance):
            return prompted
        unconditional = self.prompts(models, unprefixed(_UNCONDITIONAL, batch))
        return pipeline.guide(
            pipeline.denoise(models, noisy, timesteps, unconditional, model=model), prompted, guidance
        )

    def check_data(self, dataset: ImageDataset) -> list[str]:
        encoder, captions = self.pipeline.prompt_encoder, sampled_captions(dataset)
        return encoder.cut_captions(captions) + (encoder.new_tokens.unused(captions) if encoder.new_tokens else [])

    def encodings(self, datasets: Sequence[ImageDataset], requests: Sequence[SampleRequest]) -> list[Encoding]:
        prompts = [request.label for request in requests]
        if self.pipeline.is_conditioned:
            # Only where the text encoder sees the image does each caption of the data need an entry with it.
            edits = self._edits(datasets if self.pipeline.edits_images else [], requests)
            return self.pipeline.encodings(datasets, prompts, edits)
        return [each for each in self.pipeline.encodings(datasets, prompts) if self.needs_pixels or each.model != "vae"]

    def _edits(self, datasets: Sequence[ImageDataset], requests: Sequence[SampleRequest]) -> list[Edit]:
        """Every caption with every source image that it can meet, in training or in a sample."""
        sources = self.sources() if self.config.data.path or self.config.data.sources else []  # `plan` needs none
        dropped = [""] if self.reads_unconditional or any(source.caption_dropout for source in sources) else []
        views = [view for dataset in datasets for view in dataset.views()]
        trained = [(caption, view) for view in views for caption in (*view.record.captions, *dropped)]
        negative = self.config.sample.negative_prompt or ""
        return trained + [(caption, r.input) for r in requests if r.input for caption in (r.label, negative)]

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, batch: Batch
    ) -> torch.Tensor:
        return self.pipeline.denoise(models, noisy, timesteps, prompts)

    def default_prompts(self, dataset: ImageDataset | None) -> list[str]:
        captions = sampled_captions(dataset) if dataset else []
        return [captions[index] for index in spread(len(captions), self.pipeline.sampled_prompts)]

    def sample_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        if self.pipeline.is_conditioned:
            return self.conditioned_requests(dataset)
        prompts = (self.config.sample.prompts or self.default_prompts(dataset)) if self.reads_text else [""]
        cells = [prompt for prompt in prompts for _ in range(self.config.sample.per_prompt)]
        return [SampleRequest(prompt, self.config.seed + index) for index, prompt in enumerate(cells)]

    def conditioned_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        """Each holds an example of the data, under its own caption or under `sample.prompts` in turn."""
        if dataset is None:
            return []
        prompts = self.config.sample.prompts or []
        examples = dataset.showcase(max(len(prompts), self.pipeline.sampled_prompts))
        shown = [examples[at % len(examples)] for at in range(len(prompts) or len(examples))]
        labels = prompts or [example.caption for example in shown]
        cells = [cell for cell in zip(labels, shown, strict=True) for _ in range(self.config.sample.per_prompt)]
        return [SampleRequest(label, self.config.seed + at, example) for at, (label, example) in enumerate(cells)]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        made = self._generated(models, requests)
        if not self._shows_sources:
            return to_samples(made, self.config.data.fps)
        sources = [self.pipeline.shown_source(request.input) for request in requests]
        shown = [ImageOps.pad(to_images(each[None])[0], requests[0].input.size, color="white") for each in sources]
        return to_images(torch.cat([torch.stack(list(map(to_tensor, shown))), made], dim=2))

    @property
    def _shows_sources(self) -> bool:
        return self.pipeline.edits_images or self.pipeline.inpaints

    def _generated(self, models: Composite, requests: Sequence[SampleRequest]) -> torch.Tensor:
        prompts, seeds = [request.label for request in requests], [request.seed for request in requests]
        if not self.pipeline.is_conditioned:
            return self.pipeline.generate(models, prompts, seeds, self.denoise)
        sources = [request.input for request in requests]
        return self.pipeline.generate(models, prompts, seeds, self.denoise, size=sources[0].size, sources=sources)

    def images_to_score(self, models: Composite, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        """For `validation.scorers`: the samples with nothing beside them. Each request holds a held-out example."""
        if self._shows_sources:
            return to_images(self._generated(models, requests))
        return [each.image if isinstance(each, Captioned) else each for each in self.sample(models, requests)]

"""Trains a VAE, alone or a family's, to reconstruct images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.data.samples import to_samples
from trainer.families.autoencoder import StandaloneVae
from trainer.fields import bounded
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import Sample, SampleRequest, Task, mean_per_sample

_SAMPLED_IMAGES = 8


@dataclass
class Autoencoder(Task[StandaloneVae]):
    needs_captions = samples_from_prompts = False

    kl_weight: float = bounded(1e-6, least=0)

    def finish_setup(self) -> None:
        self.refuse_prompts("this task reads no text")

    def models(self) -> list[str]:
        return ["vae"]

    def for_validation(self) -> Task:
        plain = copy.copy(self)
        plain.kl_weight = 0.0
        return plain

    def prepare(self, example: Example, draws: Draws) -> Batch:
        codec = self.pipeline.codec
        return {"pixels": codec.pixels(example), "latent_noise": draws.normal("latent", codec.shape_of(example))}

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        return self.reconstruct(models, batch)[1]

    def reconstruct(self, models: Composite, batch: Batch) -> tuple[torch.Tensor, Batch]:
        """The decoded images, and the terms of the loss."""
        mean, deviation = self.pipeline.codec.encode(models, batch).values()
        decoded = self.pipeline.codec.decode(models, mean + deviation * batch["latent_noise"])
        error = decoded - batch["pixels"]
        kl = 0.5 * (mean**2 + deviation**2 - 1 - 2 * deviation.log()).flatten(1).sum(1)
        return decoded, {"reconstruction": mean_per_sample(error.abs() + error**2), "kl": self.kl_weight * kl}

    def sample_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        if dataset is None:
            return []
        shown = map(self.pipeline.codec.pixels, dataset.showcase(_SAMPLED_IMAGES))
        return [SampleRequest("data above, reconstruction below", 0, pixels) for pixels in shown]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        pixels = torch.stack([request.input for request in requests])
        mean, _ = self.pipeline.codec.encode(models, {"pixels": models.to_device(pixels)}).values()
        decoded = models.to_host(self.pipeline.codec.decode(models, mean))
        return to_samples(torch.cat([pixels, decoded], dim=-2), self.config.data.fps)

"""Trains a VAE, alone or a family's, to reconstruct images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.images import to_images
from trainer.data.loader import Batch
from trainer.families.autoencoder import StandaloneVae
from trainer.fields import bounded
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import SampleRequest, Task, mean_per_sample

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
        shape = self.pipeline.codec.latent_shape(*example.size)
        return {"pixels": example.pixels, "latent_noise": draws.normal("latent", shape)}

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
        label = "data above, reconstruction below"
        return [SampleRequest(label, 0, example.pixels) for example in dataset.showcase(_SAMPLED_IMAGES)]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        pixels = torch.stack([request.input for request in requests])
        mean, _ = self.pipeline.codec.encode(models, {"pixels": models.to_device(pixels)}).values()
        return to_images(torch.cat([pixels, models.to_host(self.pipeline.codec.decode(models, mean))], dim=2))

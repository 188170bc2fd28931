"""A VAE against a patch discriminator, in two phases a step, with the hinge loss."""

from dataclasses import dataclass

import torch

from trainer.config.schema import bounded
from trainer.data.loader import Batch
from trainer.models.composite import Composite
from trainer.tasks.autoencoder import Autoencoder
from trainer.tasks.base import Phase, Task, mean_per_sample


@dataclass
class VaeGan(Autoencoder):
    adversarial_weight: float = bounded(0.1, least=0)
    adversarial_from: int = bounded(1, least=1)
    """Before this step the discriminator learns, and the VAE does not listen to it."""

    def models(self) -> list[str]:
        return ["vae", "discriminator"]

    def phases(self) -> list[Phase]:
        return [Phase("autoencoder", ("vae",)), Phase("discriminator", ("discriminator",))]

    def graph_key(self) -> bool:
        return self.step >= self.adversarial_from

    def for_validation(self) -> Task:
        plain = Autoencoder(kl_weight=0.0)
        plain.setup(self.config, self.pipeline)
        return plain

    def loss(self, models: Composite, batch: Batch, phase: str) -> Batch:
        decoded, terms = self.reconstruct(models, batch)
        if phase == "autoencoder":
            weight = self.adversarial_weight * (self.step >= self.adversarial_from)
            return terms | {"adversarial": -weight * mean_per_sample(models["discriminator"](decoded).float())}
        pairs = torch.stack([batch["pixels"], decoded.detach()], dim=1)
        real, made = models["discriminator"](pairs.flatten(0, 1)).float().unflatten(0, (-1, 2)).unbind(1)
        return {"discriminator": mean_per_sample((1 - real).relu() + (1 + made).relu()) / 2}

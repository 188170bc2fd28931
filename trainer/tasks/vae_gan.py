"""A VAE against a patch discriminator, in two phases a step, with the hinge loss."""

import inspect
from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from trainer.data.loader import WEIGHT, Batch
from trainer.errors import InputError
from trainer.fields import bounded
from trainer.sharding.composite import Composite
from trainer.tasks.autoencoder import Autoencoder
from trainer.tasks.base import Phase, Task, mean_per_sample

_IMAGENET = (0.485, 0.229), (0.456, 0.224), (0.406, 0.225)  # each channel's mean and standard deviation

_PATCH_DISCRIMINATOR = "trainer.tasks.networks.patch_discriminator"


@dataclass
class VaeGan(Autoencoder):
    adversarial_weight: float = bounded(0.1, least=0)
    adversarial_from: int = bounded(1, least=1)
    """Before this step the discriminator learns, and the VAE does not listen to it."""
    adaptive_weight: bool = False
    perceptual_weight: float = bounded(1.0, above=0)
    """Applies when there is a `models.perceptual`."""

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.pipeline.makes_video:
            raise InputError("The discriminator of vae_gan judges still images, and this VAE's are clips. Use vae.")
        judge, side = self.config.models.get("discriminator"), min(self.config.data.trained_resolutions)
        if judge and judge._target_ == _PATCH_DISCRIMINATOR and not side >> judge.args.get("layers", 3):
            raise InputError(f"Each of models.discriminator.args.layers halves the image, which has {side} pixels.")

    def models(self) -> list[str]:
        if self.adaptive_weight and self.config.fsdp.engine == "fsdp1":
            raise InputError("task.adaptive_weight needs the gradient of one weight of vae. Use fsdp.engine=fsdp2.")
        if self.adaptive_weight and self.config.models["vae"].mode != "train":
            raise InputError(
                "task.adaptive_weight needs the gradient of the VAE's last layer: set models.vae.mode=train."
            )
        return ["vae", "discriminator", *(["perceptual"] if "perceptual" in self.config.models else [])]

    def why_unused(self, key: str) -> str | None:
        if key == "task.perceptual_weight" and "perceptual" not in self.config.models:
            return "there is no models.perceptual"
        return super().why_unused(key)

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
            return self._autoencoder_loss(models, batch, decoded, terms)
        pairs = torch.stack([batch["pixels"], decoded.detach()], dim=1)
        real, fake = models["discriminator"](pairs.flatten(0, 1)).float().unflatten(0, (-1, 2)).unbind(1)
        return {"discriminator": mean_per_sample((1 - real).relu() + (1 + fake).relu()) / 2}

    def _autoencoder_loss(self, models: Composite, batch: Batch, decoded: torch.Tensor, terms: Batch) -> Batch:
        if "perceptual" in self.config.models:
            distance = _perceptual_distance(models["perceptual"], decoded, batch["pixels"])
            terms["perceptual"] = self.perceptual_weight * distance
        adversarial = -mean_per_sample(models["discriminator"](decoded).float())
        weight: float | torch.Tensor = self.adversarial_weight * (self.step >= self.adversarial_from)
        if self.adaptive_weight and weight:
            fidelity = terms["reconstruction"] + terms.get("perceptual", 0.0)
            weight = weight * _gradient_ratio(models, fidelity, adversarial, batch[WEIGHT])
        return terms | {"adversarial": weight * adversarial}


def _gradient_ratio(
    models: Composite, fidelity: torch.Tensor, adversarial: torch.Tensor, sample_weights: torch.Tensor
) -> torch.Tensor:
    """The adaptive weight of Esser et al. 2021, from the gradients at the decoder's last layer."""
    last = models["vae"].decoder.conv_out.weight
    losses = fidelity, adversarial
    gradients = [torch.autograd.grad((loss * sample_weights).sum(), last, retain_graph=True)[0] for loss in losses]
    first, second = (total.norm() for total in models.total(torch.stack(gradients)))
    return (first / (second + 1e-4)).clamp(max=1e4)


def _perceptual_distance(model: torch.nn.Module, decoded: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    """By a model such as LPIPS that compares two images, or between the features of a transformers vision model."""
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        return model(decoded, pixels).float().reshape(len(pixels), -1).mean(1)

    def features(images: torch.Tensor) -> list[torch.Tensor]:
        channels = [((images[:, at] + 1) / 2 - mean) / std for at, (mean, std) in enumerate(_IMAGENET)]
        layers = model(pixel_values=torch.stack(channels, 1), output_hidden_states=True).hidden_states
        return [
            normalize(layer.float().movedim(1, -1) if layer.ndim == 4 else layer.float(), dim=-1) for layer in layers
        ]

    pairs = zip(features(decoded), features(pixels), strict=True)
    return torch.stack([mean_per_sample((made - real).square().sum(-1)) for made, real in pairs]).mean(0)

"""Yu et al. 2024, "Representation Alignment for Generation" (REPA).

Besides denoising, a projection of the denoiser's inner features learns to match those that a frozen vision encoder
finds in the clean image.
"""

import inspect
from dataclasses import dataclass, field

import torch
from torch.nn.functional import cosine_similarity, interpolate

from trainer import Batch, Composite, Diffusion, Draws, Example, InputError, Metric, Task, bounded, mean_per_sample

_ANY_SIZE = "interpolate_pos_encoding"
_RGB = {"kind": tuple[float, float, float] | None}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass
class Repa(Diffusion):
    alignment_weight: float = bounded(0.5, least=0)
    layer: str | None = None
    encoder_size: int = bounded(224, least=1)
    encoder_mean: list[float] | None = field(default=None, metadata=_RGB)
    encoder_std: list[float] | None = field(default=None, metadata=_RGB | {"above": 0})

    def finish_setup(self) -> None:
        super().finish_setup()
        self.pipeline.check_model_configs()
        self.feature_layer = self.pipeline.layer_to_tap(self.layer)
        spec = self.pipeline.bases.get("encoder")
        encoder = spec.build_empty() if spec else None
        patch = getattr(getattr(encoder, "config", None), "patch_size", None)
        if isinstance(patch, int) and self.encoder_size < patch:
            raise InputError(f"task.encoder_size={self.encoder_size} is less than one patch of the encoder.")
        stated = _statistics_of(spec)
        # Into the config, so that a resume compares them.
        self.config.task["encoder_mean"] = self.encoder_mean = self.encoder_mean or list(stated[0])
        self.config.task["encoder_std"] = self.encoder_std = self.encoder_std or list(stated[1])

    def for_validation(self) -> Task:
        """The denoising loss alone, so that runs with and without alignment compare."""
        plain = Diffusion()
        plain.setup(self.config, self.pipeline)
        return plain

    def prepare(self, example: Example, draws: Draws) -> Batch:
        resized = interpolate(example.pixels[None], self.encoder_size, mode="bicubic", antialias=True)[0]
        mean, std = torch.tensor([self.encoder_mean, self.encoder_std])[:, :, None, None]
        return super().prepare(example, draws) | {"encoder_pixels": ((resized + 1) / 2 - mean) / std}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        with models.tap(self.pipeline.denoiser, self.feature_layer) as tapped:
            terms = super().loss(models, batch, phase)
        features = self.pipeline.feature_map(tapped[self.feature_layer], batch["noise"])
        projected = models["projector"](features).float()
        with torch.no_grad():
            wanted = interpolate(self._encode(models, batch), projected.shape[2:], mode="bilinear", antialias=True)
        alignment = mean_per_sample(cosine_similarity(projected, wanted, dim=1))
        return {**terms, "alignment": self.alignment_weight * (1 - alignment), "cosine": Metric(alignment)}

    def _encode(self, models: Composite, batch: Batch) -> torch.Tensor:
        """The encoder's patches as a map. Its class and register tokens come before them."""
        encoder = models["encoder"]
        # DINOv2 takes any size. CLIP, SigLIP and ViT take only their own unless they are asked.
        any_size = {_ANY_SIZE: True} if _ANY_SIZE in inspect.signature(encoder.forward).parameters else {}
        hidden = encoder(pixel_values=batch["encoder_pixels"], **any_size).last_hidden_state.float()
        if hidden.ndim == 4:  # a convolutional network
            return hidden
        side = self.encoder_size // encoder.config.patch_size
        return hidden[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))


def _statistics_of(encoder: object) -> tuple[list[float], list[float]]:
    """The mean and deviation by which its own image processor normalises. Without one, ImageNet's."""
    from transformers import ImageProcessingMixin

    try:
        processor = ImageProcessingMixin.get_image_processor_dict(encoder.folder)[0]  # type: ignore[attr-defined]
    except (AttributeError, OSError):
        return _IMAGENET
    if processor.get("do_normalize") is False:
        return [0.0] * 3, [1.0] * 3
    stated = processor.get("image_mean") or _IMAGENET[0], processor.get("image_std") or _IMAGENET[1]
    mean, std = (values if isinstance(values, list) else [values] * 3 for values in stated)
    return mean, std

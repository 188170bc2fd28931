"""CLIP (Radford et al. 2021): each image must pick its caption out of the global batch, and each caption its image.

A SigLIP (Zhai et al. 2023) keeps its own loss, which says yes or no to each pair.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import normalize, softplus

from trainer import (
    Batch,
    Captioned,
    Clip,
    Composite,
    Draws,
    Example,
    InputError,
    Metric,
    SampleRequest,
    Task,
    bounded,
    to_images,
)
from trainer.data.image_dataset import sampled_captions

_SAMPLED_IMAGES, _CANDIDATES = 12, 64


def _embed(clip: Any, pixels: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Unit vectors for the images and the texts, the logarithm of the scale, and SigLIP's bias."""
    images = clip.get_image_features(pixel_values=pixels).pooler_output
    texts = clip.get_text_features(input_ids=ids).pooler_output
    scale = clip.logit_scale.to(torch.float32, copy=True)
    bias = getattr(clip, "logit_bias", torch.zeros_like(scale)).to(scale.dtype, copy=True)
    return normalize(images.float(), dim=-1), normalize(texts.float(), dim=-1), scale, bias


@dataclass
class Contrastive(Task[Clip]):
    samples_from_prompts = False

    max_logit_scale: float | None = bounded(None, above=0)
    """The most that cosines are multiplied by. Null is 100 for CLIP, and no limit for SigLIP."""

    def finish_setup(self) -> None:
        if self.config.train.batch_size < 2:
            raise InputError("train.batch_size must be at least 2: the other samples of a batch are the negatives.")
        if self.config.data.caption_chunks > 1:
            raise InputError("data.caption_chunks does not apply: CLIP reads a caption in one piece.")
        self._log_cap = math.log(self.max_logit_scale or (math.inf if self.pipeline.is_siglip else 100))

    def weight_limits(self, model: str, name: str) -> tuple[float, float] | None:
        return (-math.inf, self._log_cap) if (model, name) == ("clip", "logit_scale") else None

    def check_data(self, dataset: Any) -> list[str]:
        cut = sum(map(self.pipeline.is_too_long, sampled_captions(dataset)))
        return [f"{cut} caption(s) are cut to the model's {self.pipeline.max_tokens} tokens."] if cut else []

    def prepare(self, example: Example, draws: Draws) -> Batch:
        return {"pixels": self.pipeline.pixel_values(example), "ids": self.pipeline.tokenize([example.caption])[0]}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        """A rank computes only its own rows and columns of the matrix of logits."""
        ids = batch["ids"]
        images, texts, log_scale, bias = models.within("clip", _embed, batch["pixels"], ids)
        # It is above the cap if it is frozen there, or rounded up. A plain clamp would take away its gradient.
        excess = (log_scale.detach() - self._log_cap).clamp(min=0)
        scale = (log_scale - excess).exp()
        all_ids = models.gather(ids)
        all_images, all_texts = models.gather(torch.stack([images, texts], dim=1)).unbind(1)
        per_image, matched = scale * images @ all_texts.T, scale * (images * texts).sum(1)
        # By its tokens, so that another sample's copy of the right caption is right too.
        is_right = (all_ids[per_image.argmax(1)] == ids).all(1)
        metrics = {"accuracy": Metric(is_right), "logit_scale": Metric(scale.expand(len(ids)))}
        if self.pipeline.is_siglip:  # every pair as a negative, and softplus(-x) = softplus(x) - x for the true one
            return {"sigmoid": softplus(per_image + bias).sum(1) - (matched + bias), **metrics}
        return {
            "image_to_text": (per_image.logsumexp(1) - matched) / 2,
            "text_to_image": ((scale * texts @ all_images.T).logsumexp(1) - matched) / 2,
            **metrics,
        }

    def sample_requests(self, dataset: Any) -> list[SampleRequest]:
        if dataset is None:
            return []
        examples = dataset.showcase(_SAMPLED_IMAGES)
        captions = list(dict.fromkeys([*(example.caption for example in examples), *sampled_captions(dataset)]))
        candidates = self.config.sample.prompts or captions[:_CANDIDATES]
        return [SampleRequest(example.caption, 0, (example, candidates)) for example in examples]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Captioned]:
        """Zero-shot classification: each image under the candidate that is nearest to it."""
        examples, candidates = [request.input[0] for request in requests], requests[0].input[1]
        pixels = torch.stack([self.pipeline.pixel_values(example) for example in examples])
        inputs = pixels, self.pipeline.tokenize(candidates * models.local_devices)
        images, texts, *_ = models.within("clip", _embed, *map(models.to_device, inputs))
        nearest = models.to_host((images @ texts.T).argmax(1)) % len(candidates)
        shown = to_images(torch.stack([example.pixels for example in examples]))
        return list(map(Captioned, shown, [candidates[index] for index in nearest.tolist()]))

"""CLIP (Radford et al. 2021): each image must pick its caption out of the global batch, and each caption its image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import normalize

from trainer import (
    Batch,
    Captioned,
    Clip,
    Composite,
    Config,
    Draws,
    Example,
    InputError,
    Metric,
    SampleRequest,
    Task,
    bounded,
    to_images,
)

_SAMPLED_IMAGES, _CANDIDATES = 12, 64


def _embed(clip: Any, pixels: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Unit vectors for the images and the texts, and the inverse of the temperature."""
    images = clip.get_image_features(pixel_values=pixels).pooler_output
    texts = clip.get_text_features(input_ids=ids).pooler_output
    return normalize(images.float(), dim=-1), normalize(texts.float(), dim=-1), clip.logit_scale.float().exp()


@dataclass
class Contrastive(Task[Clip]):
    samples_from_prompts = False

    max_logit_scale: float = bounded(100.0, above=0)
    """The most that cosines are multiplied by."""

    def setup(self, config: Config, pipeline: Clip) -> None:
        super().setup(config, pipeline)
        if config.train.batch_size < 2:
            raise InputError("train.batch_size must be at least 2: the other samples of a batch are the negatives.")
        if config.data.caption_chunks > 1:
            raise InputError("data.caption_chunks does not apply: CLIP reads a caption in one piece.")

    def check_data(self, dataset: Any) -> list[str]:
        cut = sum(map(self.pipeline.is_too_long, dataset.captions()))
        return [f"{cut} caption(s) are cut to the model's {self.pipeline.max_tokens} tokens."] if cut else []

    def prepare(self, example: Example, draws: Draws) -> Batch:
        return {"pixels": self.pipeline.normalised(example.pixels), "ids": self.pipeline.tokenize([example.caption])[0]}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        """A rank computes only its own rows and columns of the matrix of logits."""
        ids = batch["ids"]
        images, texts, scale = models.within("clip", _embed, batch["pixels"], ids)
        scale = scale.clamp(max=self.max_logit_scale)
        all_images, all_texts = models.gather(torch.stack([images, texts], dim=1)).unbind(1)
        per_image, per_text = scale * images @ all_texts.T, scale * texts @ all_images.T
        matched = scale * (images * texts).sum(1)
        # By its tokens, so that another sample's copy of the right caption is right too.
        is_right = (models.gather(ids)[per_image.argmax(1)] == ids).all(1)
        return {
            "image_to_text": (per_image.logsumexp(1) - matched) / 2,
            "text_to_image": (per_text.logsumexp(1) - matched) / 2,
            "accuracy": Metric(is_right),
            "logit_scale": Metric(scale.expand(len(ids))),
        }

    def sample_requests(self, dataset: Any) -> list[SampleRequest]:
        if dataset is None:
            return []
        examples = dataset.showcase(_SAMPLED_IMAGES)
        captions = list(dict.fromkeys([*(example.caption for example in examples), *dataset.captions()]))
        candidates = self.config.sample.prompts or captions[:_CANDIDATES]
        return [SampleRequest(example.caption, 0, (example.pixels, candidates)) for example in examples]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Captioned]:
        """Zero-shot classification: each image under the candidate that is nearest to it."""
        pixels, candidates = torch.stack([request.input[0] for request in requests]), requests[0].input[1]
        inputs = self.pipeline.normalised(pixels), self.pipeline.tokenize(candidates * models.local_devices)
        images, texts, _ = models.within("clip", _embed, *map(models.to_device, inputs))
        nearest = models.to_host((images @ texts.T).argmax(1)) % len(candidates)
        return list(map(Captioned, to_images(pixels), [candidates[index] for index in nearest.tolist()]))

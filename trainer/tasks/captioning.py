"""Captioning in the manner of LLaVA (Liu et al. 2023): a language model reads projected image tokens, then writes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import cross_entropy

from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset, sampled_captions
from trainer.data.images import to_images
from trainer.data.loader import COUNT, Batch
from trainer.families.processors import caption_options
from trainer.families.vision_language import VisionLanguage
from trainer.fields import bounded
from trainer.models import internals
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import Captioned, SampleRequest, Task

_SAMPLED_IMAGES = 12


@dataclass
class Captioning(Task[VisionLanguage]):
    samples_from_prompts = False

    max_tokens: int = bounded(64, least=2)
    """Of a caption with its end token. Every sample is padded to it, so that all shapes are fixed."""

    def finish_setup(self) -> None:
        self.refuse_prompts("this task captions images")
        self._end = self.pipeline.tokenizer.eos_token_id

    def _tokens(self, caption: str) -> list[int]:
        tokenizer = self.pipeline.tokenizer
        return tokenizer(caption, add_special_tokens=False, **caption_options(tokenizer, caption)).input_ids

    def check_data(self, dataset: ImageDataset) -> list[str]:
        cut = sum(len(self._tokens(caption)) >= self.max_tokens for caption in sampled_captions(dataset))
        return [f"{cut} caption(s) are cut to task.max_tokens={self.max_tokens}."] if cut else []

    def prepare(self, example: Example, draws: Draws) -> Batch:
        tokens = [*self._tokens(example.caption), self._end][: self.max_tokens]
        return {
            "pixels": self.pipeline.pixel_values(example),
            "ids": torch.tensor(tokens + [self._end] * (self.max_tokens - len(tokens))),
            COUNT: torch.tensor(len(tokens)),
        }

    def _image_tokens(self, models: Composite, pixels: torch.Tensor) -> torch.Tensor:
        return models["encoder"](models["projector"](models["vision_tower"](pixels).last_hidden_state))

    def _logits(self, models: Composite, image: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """For each place of `ids`, from the image and the tokens before it. Padding comes last, so needs no mask."""
        text = models.within("language_model", lambda model: model.get_input_embeddings()(ids[:, :-1]))
        inputs = torch.cat([image.to(text.dtype), text], dim=1)
        with internals.no_packed_sequences():
            return models["language_model"](inputs_embeds=inputs, use_cache=False, logits_to_keep=ids.shape[1]).logits

    def loss(self, models: Composite, batch: Batch, phase: str) -> torch.Tensor:
        ids = batch["ids"]
        logits = self._logits(models, self._image_tokens(models, batch["pixels"]), ids).float()
        losses = cross_entropy(logits.flatten(0, 1), ids.flatten(), reduction="none").view_as(ids)
        return (losses * (torch.arange(self.max_tokens, device=ids.device) < batch[COUNT][:, None])).sum(1)

    def sample_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        return [SampleRequest(e.caption, 0, e) for e in dataset.showcase(_SAMPLED_IMAGES)] if dataset else []

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Captioned]:
        """Greedy. Every rank writes all `max_tokens`: one that stopped early would leave the others waiting."""
        pixels = torch.stack([self.pipeline.pixel_values(request.input) for request in requests])
        image = self._image_tokens(models, models.to_device(pixels))
        ids = torch.full((len(requests), self.max_tokens), self._end)
        for place in range(self.max_tokens):
            ids[:, place] = models.to_host(self._logits(models, image, models.to_device(ids)).argmax(-1))[:, place]
        rows = [row[: [*row, self._end].index(self._end)] for row in ids.tolist()]
        shown = to_images(torch.stack([request.input.pixels for request in requests]))
        return list(map(Captioned, shown, map(self.pipeline.tokenizer.decode, rows)))

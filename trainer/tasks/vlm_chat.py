"""Visual instruction tuning (Liu et al. 2023): a vision-language model learns the answers of conversations."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.nn.functional import cross_entropy

from trainer import (
    COUNT,
    Batch,
    Captioned,
    ChatModel,
    Composite,
    Conversation,
    Conversations,
    Draws,
    InputError,
    Metric,
    SampleRequest,
    Task,
    bounded,
)

_SAMPLED_ROWS, _CELL = 6, 256


@dataclass
class Chat(Task[ChatModel]):
    samples_from_prompts = False
    branches_on_batch = True  # models count their image tokens, and drop the images that are padding

    max_tokens: int | None = bounded(None, least=2)
    """Of a conversation with its images. Null is the model's context length."""
    max_new_tokens: int = bounded(32, least=1)
    """Of a sampled answer."""
    ignore_fields: list[str] = field(default_factory=list)
    """Fields of rows, messages and parts to train without."""

    def finish_setup(self) -> None:
        if self.config.backend.name == "xla" or self.config.backend.cuda_graphs:
            raise InputError("backend=xla and backend.cuda_graphs need fixed shapes, which conversations do not have.")

    def why_unused(self, key: str) -> str | None:
        return None if key.removeprefix("data.") in Conversations.options else super().why_unused(key)

    def _read(self, key: str, path: str | None) -> Conversations:
        limit = self.max_tokens or self.pipeline.context_length or 2**31
        measure = functools.partial(self.pipeline.encoder.measure, max_tokens=limit)
        return Conversations(key, path, self.config.data, measure, self.progress_bar, self.ignore_fields)

    def dataset(self) -> Conversations:
        return self._read("data.path", self.config.data.path)

    def validation_dataset(self, path: str) -> Conversations:
        return self._read("validation.path", path)

    def example_to_plan(self) -> Conversation:
        return self._read("data.path", self.config.data.path or "shapes:chat_held_out").longest()

    def prepare(self, example: Conversation, draws: Draws) -> Batch:
        return self.pipeline.encoder.encode(example)

    def collate(self, samples: list[Batch]) -> Batch:
        """Logits are large, so they are computed only at the positions where some row's next token is an answer's."""
        batch = self.pipeline.encoder.join(samples)
        is_answer = batch.pop("is_answer")[: len(samples), 1:]
        kept = is_answer.any(0).nonzero()[:, 0]
        targets = batch["input_ids"][: len(samples), 1:].masked_fill(~is_answer, -100)[:, kept]
        return batch | {"logits_to_keep": kept, "targets": targets, COUNT: is_answer.sum(1)}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        inputs = {key: value for key, value in batch.items() if key not in ("targets", COUNT, "sample_weight")}
        targets = batch["targets"]
        logits = models["vlm"](**inputs, use_cache=False).logits[: len(targets)].float()
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        return {"answers": losses.sum(1), "token_accuracy": Metric((logits.argmax(-1) == targets).sum(1))}

    def sample_requests(self, dataset: Conversations | None) -> list[SampleRequest]:
        rows = dataset.showcase(_SAMPLED_ROWS) if dataset else []
        asked = [row.question(text) for text in self.config.sample.prompts or () for row in rows]
        questions = asked or [row.question() for row in rows]
        return [SampleRequest(question.text(-1), 0, question) for question in questions]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Captioned]:
        encoder = self.pipeline.encoder
        batch = encoder.join([encoder.encode(request.input) for request in requests], pad_left=True)
        inputs = {key: models.to_device(value) for key, value in batch.items() if key != "is_answer"}
        written = models.to_host(models.within("vlm", self._generate, inputs))[:, batch["input_ids"].shape[1] :]
        answers = self.pipeline.processor.batch_decode(written, skip_special_tokens=True)
        return [
            Captioned(_side_by_side(request.input.images()), f"{request.label[-40:]} > {answer.strip()}")
            for request, answer in zip(requests, answers, strict=False)
        ]

    def _generate(self, vlm: Any, inputs: Batch) -> torch.Tensor:
        """A rank that has finished goes on calling the model until all have."""
        options = {"do_sample": False, "max_new_tokens": self.max_new_tokens}
        return vlm.generate(
            **inputs, **self.pipeline.stop_tokens, **options, synced_gpus=torch.distributed.is_initialized()
        )


def _side_by_side(images: list[Image.Image]) -> Image.Image:
    cell, width = Image.new("RGB", (_CELL, _CELL // 2), "white"), max(1, _CELL // max(2, len(images)))
    for at, image in enumerate(images):
        cell.paste(ImageOps.fit(image, (width, _CELL // 2)), (at * width, 0))
    return cell

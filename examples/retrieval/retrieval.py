"""Distils a cross-encoder into a bi-encoder: the student learns how the teacher ranks a query's candidate passages."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import kl_div, normalize
from transformers import AutoTokenizer

from trainer import Batch, Composite, Draws, InputError, Metric, Task, bounded


def embed(encoder: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The mean over the tokens, as a unit vector, which is how sentence-transformers pools this model."""
    hidden = encoder(input_ids=ids, attention_mask=mask).last_hidden_state.float()
    return normalize((hidden * mask[..., None]).sum(1), dim=-1)


def recalls(queries: torch.Tensor, passages: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each query's passage is the one in its own row."""
    similarities = queries @ passages.T
    ranks = (similarities >= similarities.diagonal()[:, None]).sum(1)
    return {f"recall@{k}": (ranks <= k).float().mean() for k in (1, 5, 10)}


@dataclass
class Retrieval(Task):
    """A row of the data is {"query": ..., "passages": [...]}, with the relevant passage first."""

    has_validation_loss = False  # recall needs no teacher

    query_tokens: int = bounded(24, least=3)
    passage_tokens: int = bounded(48, least=3)
    temperature: float = bounded(2.0, above=0)
    scale: float = bounded(20.0, above=0)

    def finish_setup(self) -> None:
        self.tokenizers = {name: AutoTokenizer.from_pretrained(each.path) for name, each in self.config.models.items()}

    def dataset(self) -> list[dict[str, Any]]:
        return self.validation_dataset(str(self.config.data.path))

    def validation_dataset(self, path: str) -> list[dict[str, Any]]:
        if not Path(path).is_file():
            raise InputError(f"{path} is missing. To make it, run examples/retrieval/docstrings.py.")
        return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]

    def prepare(self, example: dict[str, Any], draws: Draws) -> Batch:
        queries, passages = [example["query"]], example["passages"]
        pair_tokens = self.query_tokens + self.passage_tokens
        inputs = {
            "query": self._tokenize("student", self.query_tokens, queries),
            "passages": self._tokenize("student", self.passage_tokens, passages),
            "pairs": self._tokenize("teacher", pair_tokens, queries * len(passages), passages),
        }
        return {f"{name}/{key}": value for name, tensors in inputs.items() for key, value in tensors.items()}

    def _tokenize(self, model: str, length: int, *texts: list[str]) -> Batch:
        options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
        return self.tokenizers[model](*texts, **options)

    def _embed(self, models: Composite, batch: Batch, name: str) -> torch.Tensor:
        """(samples, texts, width)"""
        ids, mask = batch[f"{name}/input_ids"], batch[f"{name}/attention_mask"]
        return embed(models["student"], ids.flatten(0, 1), mask.flatten(0, 1)).unflatten(0, ids.shape[:2])

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        student = self.scale * (self._embed(models, batch, "query") * self._embed(models, batch, "passages")).sum(-1)
        pairs = {key.removeprefix("pairs/"): rows.flatten(0, 1) for key, rows in batch.items() if "pairs/" in key}
        teacher = models["teacher"](**pairs).logits.float().view_as(student) / self.temperature
        divergence = kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="none", log_target=True)
        return {"ranking": divergence.sum(1), "agreement": Metric(student.argmax(1) == teacher.argmax(1))}

    def validation_outputs(self, models: Composite, batch: Batch) -> Batch:
        return {name: self._embed(models, batch, name)[:, 0] for name in ("query", "passages")}

    def validation_metrics(self, outputs: Batch) -> dict[str, torch.Tensor]:
        return recalls(outputs["query"], outputs["passages"])

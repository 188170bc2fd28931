"""Distils a language model into a smaller one: the student learns the teacher's distribution over each next token."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoTokenizer

from trainer import Batch, Composite, Draws, Task


@dataclass
class Distil(Task):
    length: int = 64
    temperature: float = 2.0

    def dataset(self) -> torch.Tensor:
        """The text file at data.path, cut into pieces of equal length."""
        tokenizer = AutoTokenizer.from_pretrained(self.config.models["teacher"].path)
        ids = tokenizer(Path(str(self.config.data.path)).read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
        return ids[: len(ids) // self.length * self.length].view(-1, self.length)

    def prepare(self, example: torch.Tensor, draws: Draws) -> Batch:
        return {"ids": example}

    def loss(self, models: Composite, batch: Batch, phase: str) -> torch.Tensor:
        student, teacher = (
            (models[name](batch["ids"], use_cache=False).logits.float() / self.temperature).log_softmax(-1)
            for name in ("student", "teacher")
        )
        return kl_div(student, teacher, reduction="none", log_target=True).sum(-1).mean(-1) * self.temperature**2

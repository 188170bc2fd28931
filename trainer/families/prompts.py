"""Turns captions into the token ids of one text encoder, always of the same length, and trims their batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainer.data.loader import Batch
from trainer.errors import InputError

PADDING = -1
"""Stands for the pad token in ids that also serve as their own mask."""
UNPADDED = "unpadded"
"""An entry beside a text encoder's `ids` or `mask`. It is there only if no prompt has padding left to mask."""
_COUNTED_AT_ONCE = 2048


class PromptTokenizer:
    """With several chunks, each is a prompt of its own, between the start and end tokens that CLIP expects."""

    def __init__(self, tokenizer: Any, length: int, chunks: int = 1) -> None:
        self.stock, self.length, self.chunks = tokenizer, length, chunks
        self.limit = chunks * (length - tokenizer.num_special_tokens_to_add())
        """The most tokens of a caption that are kept."""
        self.expand: Callable[[str], str] = str
        """Writes out the new tokens that have several vectors."""

    def __call__(self, caption: str) -> torch.Tensor:
        tokenizer = self.stock
        if self.chunks == 1:
            options = {"padding": "max_length", "truncation": True, "max_length": self.length}
            return torch.tensor(tokenizer(self.expand(caption), **options).input_ids)
        tokens, room, ids = self.plain_ids([caption])[0], self.limit // self.chunks, []
        for start in range(0, self.limit, room):
            chunk = [tokenizer.bos_token_id, *tokens[start : start + room], tokenizer.eos_token_id]
            ids += chunk + [tokenizer.pad_token_id] * (self.length - len(chunk))
        return torch.tensor(ids)

    def too_long(self, captions: Sequence[str]) -> list[str]:
        # A token is at least a byte, so most captions need no tokenizing.
        long = [caption for caption in captions if len(self.expand(caption).encode()) >= self.limit]
        groups = (long[start : start + _COUNTED_AT_ONCE] for start in range(0, len(long), _COUNTED_AT_ONCE))
        return [
            c for group in groups for c, ids in zip(group, self.plain_ids(group), strict=True) if len(ids) > self.limit
        ]

    def plain_ids(self, captions: Sequence[str]) -> list[list[int]]:
        return self.stock(list(map(self.expand, captions)), add_special_tokens=False, verbose=False).input_ids


class TemplateTokenizer(PromptTokenizer):
    """For a language model: the caption in a template, cut to `length`, then `suffix`, then `PADDING`."""

    def __init__(self, tokenizer: Any, template: Callable[[str], str], length: int, suffix: str = "") -> None:
        self._suffix: list[int] = tokenizer(suffix).input_ids if suffix else []
        super().__init__(tokenizer, length + len(self._suffix))
        self._template, self._room = template, length
        self.limit = length - len(tokenizer(template(""), verbose=False).input_ids)
        if self.limit < 1:
            raise InputError(
                f"pipeline.prompt_tokens leaves no room for a caption in the template. Add at least {1 - self.limit}."
            )

    def __call__(self, caption: str) -> torch.Tensor:
        ids = self.stock(self._template(caption), truncation=True, max_length=self._room).input_ids + self._suffix
        return torch.tensor(ids + [PADDING] * (self.length - len(ids)))


def trim_prompts(batch: Batch, encoder: str, multiple: int, read_multiple: int = 1) -> Batch:
    """Cuts each prompt of `encoder` in `batch`, under any prefix, to the longest, rounded up to a `multiple`.

    The denoiser itself fills a prompt up to `read_multiple` tokens, which need no mask. This runs on the host,
    where lengths cost no wait.
    """
    trimmed = dict(batch)
    for key, value in batch.items():
        prefix, _, name = key.rpartition("/")
        if name not in ("ids", "mask") or prefix.rpartition("/")[2] != encoder:
            continue
        lengths = (value != PADDING if name == "ids" else value).sum(-1)
        width = min(_round_up(max(int(lengths.max()), 1), multiple), value.shape[-1])
        axis = value.ndim - 1
        # Beside ids there may be an image. A cache's entries have a row for each token, apart from `pooled`.
        siblings = [each for each in batch if each.rpartition("/")[0] == prefix and each != f"{prefix}/pooled"]
        for each in [key] if name == "ids" else siblings:
            trimmed[each] = batch[each].narrow(axis, 0, width).clone()
        if _round_up(int(lengths.min()), read_multiple) >= width:
            trimmed[f"{prefix}/{UNPADDED}"] = torch.ones_like(lengths, dtype=torch.bool)
    return trimmed


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple

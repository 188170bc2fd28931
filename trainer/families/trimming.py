"""Cuts the padding that all prompts of a micro-batch share. It runs on the host, where lengths cost no wait."""

import torch

from trainer.config.schema import Config
from trainer.data.loader import Batch
from trainer.families.prompts import PADDING

UNPADDED = "unpadded"
"""An entry beside a text encoder's `ids` or `mask`. It is there only if no prompt has padding left to mask."""
_COMPILED_MULTIPLE = 64


def width_multiple(config: Config, usual: int) -> int:
    """Compiled blocks and CUDA graphs are made anew for each shape, so they get few."""
    is_compiled = config.backend.cuda_graphs or any(model.compile for model in config.models.values())
    return _COMPILED_MULTIPLE if is_compiled else usual


def trim_prompts(batch: Batch, encoder: str, multiple: int, read_multiple: int = 1) -> Batch:
    """Cuts each prompt of `encoder` in `batch`, under any prefix, to the longest, rounded up to a `multiple`.

    The denoiser itself fills a prompt up to `read_multiple` tokens, which need no mask.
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

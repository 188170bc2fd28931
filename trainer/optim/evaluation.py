"""Optimizers with `train()` and `eval()`, such as schedule-free ones, which train at one point and evaluate another."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainer.optim.local_step import parameters_of
from trainer.sharding.engine import Engine
from trainer.sharding.shards import local_shards


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


@contextmanager
def evaluation_mode(engine: Engine, optimizers: Iterable[Any]) -> Iterator[None]:
    """`train()` undoes `eval()` only up to rounding, so the weights are put back from a copy.

    It runs between steps, when the gradients' memory is free.
    """
    if not (switched := list(filter(has_modes, optimizers))):
        yield
        return
    engine.end_inference()  # a model that is still gathered would not see its shards change
    with torch.no_grad():
        kept = [[weight.clone() for weight in local_shards(parameters_of(optimizer))] for optimizer in switched]
        for optimizer in switched:
            optimizer.eval()
    yield
    engine.end_inference()
    with torch.no_grad():
        for optimizer, originals in zip(switched, kept, strict=True):
            optimizer.train()
            torch._foreach_copy_(local_shards(parameters_of(optimizer)), originals)

"""Weights each sample's loss, so that the ranks' sums add up to the mean over the global batch on any layout."""

import torch

from trainer.backends.streams import copy_ahead
from trainer.data.loader import COUNT, WEIGHT, Batch, GlobalBatch
from trainer.errors import RunError
from trainer.models.composite import Composite
from trainer.sharding.engine import Engine
from trainer.tasks.base import Task


def loss_count(micro_batches: list[Batch], samples: int, engine: Engine) -> torch.Tensor | int:
    """What the summed loss of a global batch is divided by."""
    if COUNT not in micro_batches[0]:
        return samples
    own = torch.stack([(micro[COUNT] * micro[WEIGHT]).sum() for micro in micro_batches]).sum()
    return engine.total(own.float()).clamp(min=1.0)


def on_device(batch: GlobalBatch, engine: Engine) -> list[Batch]:
    """This rank's micro-batches, with the weights of their samples in the mean."""
    micro_batches = copy_ahead(batch.micro_batches, engine.to_device, engine.world.device)
    count = loss_count(micro_batches, len(batch.slots), engine)
    return [micro | {WEIGHT: micro[WEIGHT] / count} for micro in micro_batches]


def without_padding(micro_batch: Batch, real_rows: int) -> Batch:
    """For models that look across rows. A rank with no real row keeps one, since it must make the same calls."""
    return {key: value[: max(real_rows, 1)] for key, value in micro_batch.items()}


def loss_shares(models: Composite, task: Task, batch: Batch, phase: str) -> Batch:
    """This micro-batch's part of each term."""
    result = task.loss(models, batch, phase)
    terms = result if isinstance(result, dict) else {phase: result}
    for name, term in terms.items():
        if term.shape != batch[WEIGHT].shape:
            raise RunError(f"The loss '{name}' must have one value for each sample, not shape {list(term.shape)}.")
    return {name: (term.float() * batch[WEIGHT]).sum() for name, term in terms.items()}

"""Weights each sample's loss, so that the ranks' sums add up to the mean over the global batch on any layout."""

from collections.abc import Mapping

import torch

from trainer.data.loader import COUNT, WEIGHT, Batch, GlobalBatch
from trainer.distributed.cuda import copy_ahead
from trainer.distributed.parallel_dims import BatchLayout
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.sharding.composite import Composite
from trainer.sharding.engine import Engine
from trainer.tasks.base import Metric, Task


def layout_of(batch: GlobalBatch, world: World) -> BatchLayout:
    return world.dims.batch_layout(len(batch.slots), batch.rows, len(batch.micro_batches))


def on_device(batch: GlobalBatch, engine: Engine, phase: str | None = None) -> tuple[list[Batch], torch.Tensor | int]:
    """This rank's micro-batches, weighted for a mean, and what that is over. With `phase`, of its own draws."""
    on_host = batch.redrawn.get(phase or "", batch.micro_batches)
    micro_batches = copy_ahead(on_host, engine.runtime.to_device, engine.world.device)
    count: torch.Tensor | int = len(batch.slots)
    if COUNT in micro_batches[0]:
        own = torch.stack([(micro[COUNT] * micro[WEIGHT]).sum() for micro in micro_batches]).sum()
        count = engine.world.dims.total(own.float()).clamp(min=1.0)
    return [micro | {WEIGHT: micro[WEIGHT] / count} for micro in micro_batches], count


def loss_shares(models: Composite, task: Task, batch: Batch, phase: str) -> Batch:
    """This micro-batch's part of each `loss/<term>` and `metric/<name>`."""
    result, shares = task.loss(models, batch, phase), {}
    for name, term in (result if isinstance(result, Mapping) else {phase: result}).items():
        kind, values = ("metric", term.values.detach()) if isinstance(term, Metric) else ("loss", term)
        if values.shape != batch[WEIGHT].shape:
            raise RunError(f"The {kind} '{name}' must have one value for each sample, not shape {list(values.shape)}.")
        shares[f"{kind}/{name}"] = (values.float() * batch[WEIGHT]).sum()
    if not any(key.startswith("loss/") for key in shares):
        raise RunError(f"The loss of the phase '{phase}' has no term that is not a Metric.")
    return shares


def total_loss(shares: Batch) -> torch.Tensor:
    return torch.stack([share for key, share in shares.items() if key.startswith("loss/")]).sum()

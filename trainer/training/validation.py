"""The held-out loss: the same noise, timesteps and batches on every layout, and each sample counted once."""

import torch

from trainer.data.dataset import Dataset
from trainer.data.loader import WEIGHT, Batch, GlobalBatch, load_batches
from trainer.data.order import Slot, single_pass
from trainer.seeding import Draws, derive_seed
from trainer.sharding.engine import Engine
from trainer.sharding.whole_batch import WholeBatch
from trainer.tasks.base import Task
from trainer.training.losses import layout_of, loss_count, loss_shares, total_loss
from trainer.training.sampling import evaluating


def validation_loss(task: Task, engine: Engine, dataset: Dataset, rows: int, workers: int) -> float:
    batch_size = task.config.validation.batch_size or task.config.train.batch_size
    task = task.for_validation()

    def prepare(slot: Slot) -> Batch:
        return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

    batches = single_pass(map(dataset.shape_of, range(len(dataset))), batch_size)
    total = count = 0.0
    with evaluating(engine):
        for batch in load_batches(batches, prepare, rows, workers, engine.world, task.collate):
            mean, counted = _mean_loss(task, engine, batch)
            total += mean * counted
            count += counted
    engine.root.whole_batch = None
    return total / count


def _mean_loss(task: Task, engine: Engine, batch: GlobalBatch) -> tuple[float, float]:
    """Of one global batch, as a training step computes it. The second number is what it is the mean over."""
    micro_batches = [
        {key: engine.runtime.to_device(value) for key, value in micro.items()} for micro in batch.micro_batches
    ]
    count = loss_count(micro_batches, len(batch.slots), engine)
    micro_batches = [micro | {WEIGHT: micro[WEIGHT] / count} for micro in micro_batches]
    engine.root.whole_batch = whole = WholeBatch(layout_of(batch, engine.world))

    def run(micro_step: int) -> torch.Tensor:
        whole.begin_pass(micro_step)
        if whole.calls:  # each pass over a micro-batch needs the same random numbers
            engine.runtime.seed(derive_seed("validation", batch.slots[0].position, micro_step))
        loss = total_loss(engine.run(loss_shares, task, micro_batches[micro_step], task.phases()[0].name))
        engine.runtime.flush()
        engine.world.watchdog.tick()
        return loss

    def run_all() -> None:
        losses[:] = map(run, range(len(micro_batches)))

    losses = [run(0)]
    if whole.calls:  # the loss looks beyond its micro-batch
        whole.collect_values(run_all)
        run_all()
    else:
        losses += map(run, range(1, len(micro_batches)))
    return engine.runtime.read([engine.world.dims.total(torch.stack(losses).sum())])[0], float(count)

"""The held-out loss: the same noise and timesteps in every run, and each sample counted once."""

import torch

from trainer.data.dataset import Dataset
from trainer.data.loader import Batch, load_batches
from trainer.data.order import Slot, single_pass
from trainer.sampling import evaluating
from trainer.seeding import Draws
from trainer.sharding.engine import Engine
from trainer.step import loss_count, loss_shares, on_device
from trainer.tasks.base import Task


def validation_loss(task: Task, engine: Engine, dataset: Dataset, rows: int) -> float:
    task, world = task.for_validation(), engine.world

    def prepare(slot: Slot) -> Batch:
        return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

    batches = single_pass(map(dataset.shape_of, range(len(dataset))), rows * world.size)
    total = count = 0.0
    with evaluating(engine):
        for batch in load_batches(batches, prepare, rows, task.config.data.workers, world):
            terms = engine.run(loss_shares, task, on_device(batch, engine, 1.0)[0], task.phases()[0].name)
            total += engine.read([engine.total(torch.stack(list(terms.values())).sum())])[0]
            count += loss_count(batch, engine)
            world.watchdog.tick()
    return total / count

"""The held-out loss: the same noise and timesteps in every run, and each sample counted once."""

from collections import defaultdict

import torch

from trainer.data.dataset import Dataset
from trainer.data.loader import Batch, load_batches
from trainer.data.order import Slot
from trainer.sampling import evaluating
from trainer.seeding import Draws
from trainer.sharding.engine import Engine
from trainer.step import loss_count, loss_shares, on_device
from trainer.tasks.base import Task


def validation_loss(task: Task, engine: Engine, dataset: Dataset, rows: int) -> float:
    task, world = task.for_validation(), engine.world

    def prepare(slot: Slot) -> Batch:
        return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

    by_shape = defaultdict(list)
    for index in range(len(dataset)):
        by_shape[dataset.shape_of(index)].append(Slot(index, index))
    size = rows * world.size
    batches = [slots[start : start + size] for slots in by_shape.values() for start in range(0, len(slots), size)]
    total = count = 0.0
    with evaluating(engine):
        for batch in load_batches(batches, prepare, rows, task.config.data.workers, world):
            terms = engine.run(loss_shares, task, on_device(batch, engine, 1.0)[0], task.phases()[0].name)
            total += engine.read([engine.total(torch.stack(list(terms.values())).sum())])[0]
            count += loss_count(batch, engine)
            world.watchdog.tick()
    return total / count

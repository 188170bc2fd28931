"""The held-out loss: the same noise and timesteps in every run, and each sample counted once."""

from trainer.data.dataset import Dataset
from trainer.data.loader import Batch, load_batches
from trainer.data.order import Slot, single_pass
from trainer.seeding import Draws
from trainer.sharding.engine import Engine
from trainer.tasks.base import Task
from trainer.training.losses import layout_of, loss_count, loss_shares, total_loss
from trainer.training.sampling import evaluating
from trainer.training.whole_batch import WholeBatch


def validation_loss(task: Task, engine: Engine, dataset: Dataset, rows: int, workers: int) -> float:
    task, world = task.for_validation(), engine.world

    def prepare(slot: Slot) -> Batch:
        return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

    batches = single_pass(map(dataset.shape_of, range(len(dataset))), rows * world.size)
    total = count = 0.0
    with evaluating(engine):
        for batch in load_batches(batches, prepare, rows, workers, world, task.collate):
            rows_of_rank = {key: engine.to_device(value) for key, value in batch.micro_batches[0].items()}
            engine.root.whole_batch = WholeBatch(layout_of(batch, world))
            terms = engine.run(loss_shares, task, rows_of_rank, task.phases()[0].name)
            total += engine.read([engine.total(total_loss(terms))])[0]
            count += float(loss_count([rows_of_rank], len(batch.slots), engine))
            world.watchdog.tick()
    engine.root.whole_batch = None
    return total / count

"""What training changes, and the passes over it that change nothing: samples and the held-out loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from trainer.data.dataset import Dataset, ProgressBar, no_progress_bar
from trainer.data.loader import Batch, GlobalBatch, load_batches
from trainer.data.order import Slot, single_pass
from trainer.optim.ema import Ema, evaluation_mode
from trainer.runs.state import Progress
from trainer.seeding import Draws, derive_seed
from trainer.sharding.engine import Engine
from trainer.sharding.whole_batch import WholeBatch
from trainer.tasks.base import Captioned, Sample, SampleRequest, Task
from trainer.training.assembly import micro_batch_rows
from trainer.training.passes import layout_of, loss_shares, on_device, total_loss

if TYPE_CHECKING:
    from PIL import Image


@dataclass
class TrainingState:
    engine: Engine
    optimizers: dict[str, torch.optim.Optimizer]
    ema: Ema
    progress: Progress

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the models hold the weights that samples and validation use."""
        without_ema = [optimizer for name, optimizer in self.optimizers.items() if name not in self.ema.state]
        with evaluation_mode(self.engine, without_ema), self.ema.applied():
            yield


@contextmanager
def evaluating(engine: Engine) -> Iterator[None]:
    engine.root.eval()
    with torch.no_grad():
        yield
    engine.end_inference()
    engine.root.train()


def make_samples(
    task: Task,
    engine: Engine,
    requests: Sequence[SampleRequest],
    rows: int,
    progress_bar: ProgressBar = no_progress_bar,
) -> list[Sample]:
    """One for each request, on every rank. `rows` is the most that a rank computes at once."""
    world = engine.world
    made: dict[int, Sample] = {}
    rows = min(rows, -(-len(requests) // world.dims.device_count) * world.dims.local_devices)
    with evaluating(engine), progress_bar("sampling", 0, len(requests)) as update:
        for number, share in enumerate(world.dims.share(range(len(requests)), rows), 1):
            images = engine.run(task.sample, [requests[index] for index, _ in share])
            made |= {index: image for (index, is_real), image in zip(share, images, strict=True) if is_real}
            update(min(number * rows * world.dims.data_size, len(requests)), "")
            world.watchdog.tick()
    everyone = {index: image for part in world.gather(made) for index, image in part.items()}
    return [everyone[index] for index in range(len(requests))]


def labelled(requests: Sequence[SampleRequest], samples: Sequence[Sample]) -> tuple[list[str], list["Image.Image"]]:
    pairs = [s if isinstance(s, Captioned) else Captioned(s, r.label) for r, s in zip(requests, samples, strict=True)]
    return [pair.text for pair in pairs], [pair.image for pair in pairs]


def validation_loss(task: Task, engine: Engine, dataset: Dataset) -> float:
    config, rows = task.config, micro_batch_rows(task.config.train, engine.world)
    task = task.for_validation()

    def prepare(slot: Slot) -> Batch:
        return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

    batches = single_pass(
        map(dataset.shape_of, range(len(dataset))), config.validation.batch_size or config.train.batch_size
    )
    total = count = 0.0
    with evaluating(engine):
        for batch in load_batches(batches, prepare, rows, config.data.workers, engine.world, task.collate):
            mean, counted = _mean_loss(task, engine, batch)
            total += mean * counted
            count += counted
    engine.root.whole_batch = None
    return total / count


def _mean_loss(task: Task, engine: Engine, batch: GlobalBatch) -> tuple[float, float]:
    """Of one global batch, as a training step computes it. The second number is what it is the mean over."""
    micro_batches, count = on_device(batch, engine)
    engine.root.whole_batch = whole = WholeBatch(layout_of(batch, engine.world))

    def run(micro_step: int) -> torch.Tensor:
        whole.begin_pass(micro_step)
        if whole.calls:  # each pass over a micro-batch needs the same random numbers
            engine.runtime.seed(derive_seed("validation", batch.slots[0].position, micro_step))
        loss = total_loss(engine.run(loss_shares, task, micro_batches[micro_step], task.phases()[0].name))
        engine.runtime.flush()
        engine.world.watchdog.tick()
        return loss

    losses, micro_steps = [run(0)], range(len(micro_batches))
    if whole.calls:  # the loss looks beyond its micro-batch
        whole.collect_values(lambda: list(map(run, micro_steps)))
        losses = list(map(run, micro_steps))
    else:
        losses += map(run, micro_steps[1:])
    return engine.runtime.read([engine.world.dims.total(torch.stack(losses).sum())])[0], float(count)

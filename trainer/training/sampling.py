"""Samples made by the sharded models, with the requests shared among the ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.sharding.engine import Engine
from trainer.tasks.base import Captioned, Sample, SampleRequest, Task

if TYPE_CHECKING:
    from PIL import Image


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

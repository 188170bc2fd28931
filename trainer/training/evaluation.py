"""What training changes, and the passes over it that change nothing, such as those that make samples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.data.order import Slot
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.models.lora_helper import without_helper_loras
from trainer.optim.ema import Ema, evaluation_mode
from trainer.runs.state import Progress
from trainer.sharding.engine import Engine
from trainer.tasks.base import Captioned, Sample, SampleRequest, Task

Part = tuple[list[tuple[Slot, bool]], dict[Any, Any]]
"""A micro-batch's slots, each with whether it is real, and tensors or lists with a row for each."""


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
    rows = min(rows, -(-len(requests) // world.dims.data_devices) * world.dims.local_devices)
    with evaluating(engine), without_helper_loras(), progress_bar("sampling", 0, len(requests)) as update:
        for number, share in enumerate(world.dims.share(range(len(requests)), rows), 1):
            images = engine.run(task.sample, [requests[index] for index, _ in share])
            made |= {index: image for (index, is_real), image in zip(share, images, strict=True) if is_real}
            update(min(number * rows * world.dims.data_size, len(requests)), "")
            world.watchdog.tick()
    everyone = {index: image for part in world.gather_rows(made) for index, image in part.items()}
    return [everyone[index] for index in range(len(requests))]


def labelled(requests: Sequence[SampleRequest], samples: Sequence[Sample]) -> tuple[list[str], list[Any]]:
    """The text of each, and its image or video."""
    pairs = [s if isinstance(s, Captioned) else Captioned(s, r.label) for r, s in zip(requests, samples, strict=True)]
    return [pair.text for pair in pairs], [pair.image for pair in pairs]


def in_order(parts: Sequence[Part], world: World) -> dict[Any, Any]:
    """Joins the parts of all ranks, on every rank: in the order of the data set, and without padding."""
    everyone = [part for own in world.gather_rows(parts) for part in own]
    if not everyone:
        return {}
    slots = [entry for share, _ in everyone for entry in share]
    order = sorted((at for at, (_, is_real) in enumerate(slots) if is_real), key=lambda at: slots[at][0].index)
    joined: dict[Any, Any] = {}
    for name in dict.fromkeys(name for _, columns in everyone for name in columns):
        pieces: list[Any] = [columns.get(name) for _, columns in everyone]
        shapes = {tuple(piece.shape[1:]) if isinstance(piece, torch.Tensor) else type(piece) for piece in pieces}
        if len(shapes) > 1:
            raise RunError(
                f"The validation output '{name}' must be in every micro-batch, with rows of one shape. "
                "Pad its rows, or give them as a list."
            )
        if isinstance(pieces[0], torch.Tensor):
            joined[name] = torch.cat(pieces)[order]
        else:
            rows = [row for piece in pieces for row in piece]
            joined[name] = [rows[at] for at in order]
    return joined

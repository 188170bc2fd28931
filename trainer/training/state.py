"""Everything that training changes and a checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer.checkpoint.state import Progress
from trainer.optim.ema import Ema
from trainer.sharding.engine import Engine


@dataclass
class TrainingState:
    engine: Engine
    optimizers: dict[str, torch.optim.Optimizer]
    ema: Ema
    progress: Progress

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the models hold the weights that samples and validation use."""
        with self.ema.applied():
            yield

"""Everything that training changes and a checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer.optim.ema import Ema, evaluation_mode
from trainer.runs.state import Progress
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
        without_ema = [optimizer for name, optimizer in self.optimizers.items() if name not in self.ema.state]
        with evaluation_mode(self.engine, without_ema), self.ema.applied():
            yield

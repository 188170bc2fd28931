"""A job of one's own that imports only torch, for tests that start real interpreters."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from trainer import Task

SETTINGS = (
    "+experiment=custom",
    f"task._target_={__name__}.Identity",
    "+models.net={_target_: torch.nn.Linear, args: {in_features: 3, out_features: 3}, mode: train, lr: 1e-2}",
    "backend=cpu",
    "train.batch_size=4",
)


@dataclass
class Identity(Task):
    def dataset(self):
        return torch.randn(10, 3, generator=torch.Generator().manual_seed(0))

    def prepare(self, example, draws):
        return {"points": example}

    def loss(self, models, batch, phase):
        if file := os.environ.get("MODULES_FILE"):
            Path(file).write_text("\n".join(sys.modules))
        return (models["net"](batch["points"]) - batch["points"]).square().mean(1)

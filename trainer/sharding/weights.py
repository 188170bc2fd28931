"""Where the values come from that fill a model on the meta device."""

from typing import Protocol

import torch
from torch import nn


class WeightSource(Protocol):
    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        """By the model's own name of the parameter."""

    def load_buffers(self, model: nn.Module) -> None: ...

    def release(self) -> None:
        """Nothing more is read."""

"""The root module. Every model is its child, and all computing goes through its `forward`."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn

from trainer.errors import InputError

# Checkpoint keys start with a model's name or with one of these.
_RESERVED_NAMES = ("optimizer", "ema")


class Transfers(Protocol):
    def to_device(self, rows: torch.Tensor) -> torch.Tensor:
        """Moves this rank's rows of a batch to where the models compute."""

    def to_host(self, batch: torch.Tensor) -> torch.Tensor:
        """Fetches this rank's rows of a batch."""


class Composite(nn.Module):
    """Named models, trained or frozen. Tasks reach them as `models["name"]`."""

    def __init__(
        self, models: dict[str, nn.Module], trained: Collection[str], transfers: Transfers, local_devices: int = 1
    ) -> None:
        super().__init__()
        self.trained = tuple(trained)
        self.compute_dtypes: dict[str, torch.dtype] = {}
        """Tensors that a model is given inside a list or a dict are not cast for it."""
        self.updating: Collection[str] = ()
        """The models that the current phase updates."""
        self.stopped: Collection[str] = ()
        """Trained models that are past their `stop_at`."""
        self.local_devices = local_devices
        """How many devices this rank drives. The rows given to `to_device` must be a multiple of it."""
        self.to_device, self.to_host = transfers.to_device, transfers.to_host
        self.total: Callable[[torch.Tensor], torch.Tensor] = lambda values: values
        """Sums a tensor over all ranks and micro-steps of the global batch, without a gradient."""
        self.around_loss: AbstractContextManager[Any] = nullcontext()
        for name, model in models.items():
            if not name.isidentifier() or name in _RESERVED_NAMES or hasattr(self, name):
                raise InputError(f"'{name}' cannot be a model's name.")
            # Parameters that a trained model fixes itself, such as sinusoidal tables, stay fixed.
            self.add_module(name, model if name in trained else model.requires_grad_(False))
        self.train()

    def __getitem__(self, name: str) -> Any:
        return self.get_submodule(name)

    def within(self, name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        """`compute(model, *arguments)`, with the weights of the model that are in none of its blocks gathered."""
        return self[name](*arguments, _method=compute)[0].value

    def train(self, mode: bool = True) -> "Composite":
        """Frozen and stopped models always stay in evaluation mode."""
        self.training = mode
        for name, model in self.named_children():
            model.train(mode and name in self.trained and name not in self.stopped)
        return self

    def forward(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        with self.around_loss:
            return compute(self, *arguments)

"""FSDP2's collectives over an `Exchange`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer.backends.shared_memory import Exchange


class _Collective:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1).unbind()
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()].copy_(input_tensor)
        self._exchange.gather(parts)


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        parts = input_tensor.view(group.size(), -1).unbind()
        self._exchange.reduce(parts, output_tensor, average=op == dist.ReduceOp.AVG)


class NoScatter:
    """For a group of one. FSDP asks for an input and an output, and copies one to the other: here they are the same."""

    _input: torch.Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        buffer, self._input = self._input, None
        if buffer is None:
            buffer = self._input = torch.empty(*size, dtype=dtype, device=device)
        return buffer

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass


def average_gradients(gradients: Iterable[torch.Tensor], exchange: Exchange) -> None:
    """A unit's gradients are views of one buffer, which is averaged whole."""
    for gradient in {gradient.untyped_storage().data_ptr(): gradient for gradient in gradients}.values():
        exchange.average(gradient.new_empty(0).set_(gradient.untyped_storage()))

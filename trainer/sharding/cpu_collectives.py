"""FSDP2's collectives over an `Exchange`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer.distributed.shared_memory import Exchange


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

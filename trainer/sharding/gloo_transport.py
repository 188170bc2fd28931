"""FSDP's collectives for CPU ranks, as direct sends.

gloo's own reduce-scatter is an all-reduce of a copy, which moves twice the bytes, and its all-gather goes through
a second buffer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class _Exchange:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @staticmethod
    def _swap(sent: torch.Tensor, received: torch.Tensor, group: Any, distance: int) -> None:
        rank, size = group.rank(), group.size()
        receiving = group.recv([received], (rank - distance) % size, 0)
        group.send([sent], (rank + distance) % size, 0).wait()
        receiving.wait()


class AllGather(_Exchange):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts, rank = output_tensor.view(group.size(), -1), group.rank()
        if parts[rank].data_ptr() != input_tensor.data_ptr():
            parts[rank].copy_(input_tensor)
        for distance in range(1, group.size()):
            self._swap(input_tensor, parts[rank - distance], group, distance)


class ReduceScatter(_Exchange):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        parts, rank, size = input_tensor.view(group.size(), -1), group.rank(), group.size()
        for distance in range(1, size):
            self._swap(parts[(rank + distance) % size], output_tensor, group, distance)
            if distance < size - 1:
                parts[rank].add_(output_tensor)
        output_tensor.add_(parts[rank])
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(size)

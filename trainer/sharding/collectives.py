"""Collectives that autograd can differentiate, any number of times."""

from typing import Any

import torch
import torch.distributed as dist


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return _AllReduce.apply(gradient)


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    return _AllReduce.apply(values)


def placed_among(rows: torch.Tensor, first: int, total: int) -> torch.Tensor:
    """Zeros for the rows of the others, in a dtype that can be summed: the sum over the ranks joins them."""
    exact = rows.to(torch.promote_types(rows.dtype, torch.float32)) if rows.is_floating_point() else rows.long()
    return torch.nn.functional.pad(exact, [0, 0] * (rows.ndim - 1) + [first, total - first - len(rows)])

"""Collectives that gradients pass through. Each has its exact adjoint as its backward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that share one sample's tokens.

    Each computes the sample's whole loss, so their gradients add up to `size` times that of one process. The mean over
    all ranks, which every strategy takes, is then the right one.
    """

    rank: int
    size: int
    process_group: dist.ProcessGroup

    def parts(self, count: int) -> list[int]:
        """How many of `count` tokens or heads each rank has. The first ranks take what is left over."""
        each, extra = divmod(count, self.size)
        return [each + (rank < extra) for rank in range(self.size)]

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        parts = self.parts(whole.shape[dim])
        own = whole.narrow(dim, sum(parts[: self.rank]), parts[self.rank])
        return own.clone(memory_format=torch.contiguous_format)  # a view would keep the whole alive

    def all_gather(self, own: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """`lengths` are those of each rank's tensor along `dim`."""
        return self.all_to_all([own] * self.size, dim, lengths)

    def all_to_all(self, pieces: Sequence[Tensor], dim: int, lengths: Sequence[int]) -> Tensor:
        """Sends each rank its piece, and joins along `dim` those that arrive, which have `lengths` there."""
        shape = pieces[self.rank].shape
        arriving = [(*shape[:dim], length, *shape[dim:][1:]) for length in lengths]
        return torch.cat(_AllToAll.apply(self.process_group, arriving, *pieces), dim)

    def replicated(self, value: Tensor) -> Tensor:
        """The same value, whose gradient is the mean of the ranks', and so the one that a single process finds."""
        return _Replicated.apply(self, value)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, arriving: Shapes, *pieces: Tensor) -> tuple[Tensor, ...]:
        leaving = [piece.shape for piece in pieces]
        context.group, context.leaving = group, leaving
        sent, received = _sizes(leaving), _sizes(arriving)
        outgoing, incoming = pieces[0].new_empty(sum(sent)), pieces[0].new_empty(sum(received))
        for place, piece in zip(outgoing.split(sent), pieces, strict=True):
            place.view(piece.shape).copy_(piece)
        dist.all_to_all_single(incoming, outgoing, received, sent, group)
        return tuple(flat.view(shape) for flat, shape in zip(incoming.split(received), arriving, strict=True))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_AllToAll.apply(context.group, context.leaving, *gradients)


def _sizes(shapes: Shapes) -> list[int]:
    return [math.prod(shape) for shape in shapes]


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, group: ContextGroup, value: Tensor) -> Tensor:
        context.group = group
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        group = context.group
        return None, sum_over_ranks(gradient / group.size, group.process_group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _AllReduce.apply(gradient, context.group), None


def sum_over_ranks(values: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """By default, over all of them."""
    return _AllReduce.apply(values, group)

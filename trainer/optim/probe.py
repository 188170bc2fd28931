"""Finds out whether an optimizer of the user's works on shards, by stepping a few beside their whole tensors."""

from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from trainer.distributed.world import World

# Uneven shards, a size that 8-bit optimizers quantise, a convolution, and a vector too short for every rank.
_SHAPES = ((131, 130), (258, 128), (6, 4, 3, 3), (1,))
_STEPS = 3


class Rows:
    """As FSDP2 shards."""

    def __init__(self, world: World) -> None:
        self._mesh = world.dims.mesh(world.dims.device_count)

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [distribute_tensor(tensor.clone(), self._mesh, [Shard(0)], src_data_rank=None)]

    def join(self, pieces: list[nn.Parameter]) -> torch.Tensor:
        return cast(DTensor, pieces[0]).full_tensor()


class FlatPieces:
    """As FSDP1 shards. Each piece is a plain vector that knows nothing of the others."""

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [piece.clone() for piece in tensor.flatten().chunk(2)]

    def join(self, pieces: list[nn.Parameter]) -> torch.Tensor:
        return torch.cat([*pieces])


def find_fault(
    build: Callable[[list[nn.Parameter]], Any],
    layout: Rows | FlatPieces,
    device: torch.device,
    *,
    resumes: bool,
    dimensions: Collection[int] = (1, 2, 4),
) -> str | None:
    """The end of a sentence about the optimizer. Anything that looks across rows may crash or differ."""
    generator = torch.Generator().manual_seed(0)

    def random_tensors() -> list[torch.Tensor]:
        return [torch.randn(shape, generator=generator).to(device) for shape in _SHAPES if len(shape) in dimensions]

    # Weights near zero, so that rounding does not swallow the updates of a small learning rate.
    start = [tensor * 1e-3 for tensor in random_tensors()]
    whole = [nn.Parameter(tensor.clone()) for tensor in start]
    sharded = [[nn.Parameter(piece) for piece in layout.split(tensor)] for tensor in start]
    try:
        on_whole, on_shards = build(whole), build([piece for pieces in sharded for piece in pieces])
        for _ in range(_STEPS):
            for plain, pieces, gradient in zip(whole, sharded, random_tensors(), strict=True):
                plain.grad = gradient
                for piece, piece_of_gradient in zip(pieces, layout.split(gradient), strict=True):
                    piece.grad = piece_of_gradient
            on_whole.step()
            on_shards.step()
        results = [layout.join(pieces) for pieces in sharded]
    except Exception as error:
        reason = str(error).strip().split("\n")[0]
        return f"fails on sharded parameters ({type(error).__name__}: {reason})"
    for before, plain, result in zip(start, whole, results, strict=True):
        if not (result.view_as(plain) - plain).norm() <= 1e-3 * (plain - before).norm():
            return "gives another result on sharded parameters than on whole ones"
    if isinstance(parameter := sharded[0][0], DTensor):
        return _fault_of_state(on_whole.state.get(whole[0], {}), on_shards.state.get(parameter, {}), resumes=resumes)
    return None


def _fault_of_state(on_whole: dict[str, Any], on_shards: dict[str, Any], *, resumes: bool) -> str | None:
    """A checkpoint holds whole tensors, and shards again only those that have their parameter's shape."""
    for entry, value in on_shards.items():
        if isinstance(value, torch.Tensor) and value.shape != getattr(on_whole.get(entry), "shape", None):
            return f"keeps a different '{entry}' on each rank, which a checkpoint cannot hold"
        if resumes and isinstance(value, DTensor) and value.shape != _SHAPES[0]:
            return f"cannot resume on sharded parameters, since its '{entry}' does not have their shape"
    return None

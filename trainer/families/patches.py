"""Latents as the tokens of a transformer, and back."""

import functools

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def to_tokens(latents: torch.Tensor, patch: int = 2) -> torch.Tensor:
    """A token for each square of `patch` latents a side, row by row."""
    return pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2)


def from_tokens(tokens: torch.Tensor, like: torch.Tensor, patch: int = 2) -> torch.Tensor:
    """`like` has the height and width of the result."""
    rows, columns = (side // patch for side in like.shape[2:])
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (rows, columns)), patch)


@functools.cache
def position_ids(sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """For rotary embeddings: a row of coordinates for each cell of a grid. It is copied to a device once."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in sizes)).to(device)

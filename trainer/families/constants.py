"""Tensors that are copied to a device once. A copy from the host in every step would wait for the device."""

import functools

import torch


@functools.cache
def kept_on(device: torch.device, constant: torch.Tensor) -> torch.Tensor:
    """Tensors hash by identity, so pass the same object each time."""
    return constant.to(device)


@functools.cache
def position_ids(sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """For rotary embeddings: a row of coordinates for each cell of a grid."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in sizes)).to(device)

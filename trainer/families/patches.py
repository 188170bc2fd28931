"""Latents as the tokens of a transformer and back, and a denoiser's inner features as an image-shaped map."""

import functools
from typing import Any

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from trainer.errors import InputError

_BLOCK_LISTS = ("transformer_blocks", "layers")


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


def usual_layer(denoiser: torch.nn.Module) -> str:
    """A UNet's bottleneck, or the block a third of the way through a transformer."""
    if getattr(denoiser, "mid_block", None) is not None:
        return "mid_block"
    for name in _BLOCK_LISTS:
        if blocks := getattr(denoiser, name, None):
            return f"{name}.{len(blocks) // 3}"
    raise InputError(f"This {type(denoiser).__name__} has no usual layer to read features from. Set task.layer.")


def usual_width(config: Any) -> int | None:
    """The channels of `usual_layer`."""
    if "block_out_channels" in config:
        return config["block_out_channels"][-1]
    if "num_attention_heads" in config and "attention_head_dim" in config:
        return config["num_attention_heads"] * config["attention_head_dim"]
    return config.get("dim")


def as_map(output: Any, grid: tuple[int, int], *, image_first: bool) -> torch.Tensor:
    """From a block's output. A block of two streams returns the text's tokens, then the image's."""
    has_streams = isinstance(output, tuple) and output[-1].ndim == 3
    features = output[-1] if has_streams else output[0] if isinstance(output, tuple) else output
    if features.ndim == 4:
        return features
    if features.ndim != 3 or features.shape[1] < (count := grid[0] * grid[1]):
        raise InputError(f"That layer gives a tensor of shape {list(features.shape)}, not the image's features.")
    tokens = features[:, :count] if has_streams or image_first else features[:, -count:]
    return tokens.transpose(1, 2).unflatten(2, grid)

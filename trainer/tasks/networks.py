"""The new modules that the built-in experiments add to pretrained ones."""

import itertools
import math
from typing import Annotated

import torch
from torch import nn

from trainer.errors import InputError
from trainer.fields import Count


def patch_discriminator(width: Count = 64, layers: Annotated[int, {"least": 0}] = 3) -> nn.Module:
    """Scores overlapping patches as real or made (Isola et al. 2017).

    With group norm in place of the usual batch norm, so that a score does not depend on the rest of the batch.
    """
    widths = [width * 2 ** min(level, 3) for level in range(layers + 1)]
    blocks = [nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.LeakyReLU(0.2))]
    for inputs, outputs in itertools.pairwise(widths):
        norm = nn.GroupNorm(math.gcd(outputs // 2, 8), outputs)
        blocks.append(nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), norm, nn.LeakyReLU(0.2)))
    return nn.Sequential(*blocks, nn.Sequential(nn.Conv2d(widths[-1], 1, 3, padding=1)))


class FeatureHead(nn.Sequential):
    """Reads a map of a denoiser's features, with `inputs` channels."""

    def __init__(self, inputs: int, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.inputs = inputs

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if (found := features.shape[1]) != self.inputs:
            raise InputError(f"That layer has {found} channels, not {self.inputs}. Set its head's args.inputs={found}.")
        return super().forward(features)


def feature_discriminator(inputs: Count, width: Count = 512) -> nn.Module:
    """A logit for each place of the map."""

    def block(channels: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(math.gcd(width // 2, 32), width), nn.SiLU()
        )

    return FeatureHead(inputs, block(inputs), block(width), nn.Conv2d(width, 1, 1))


def feature_projector(inputs: Count, outputs: Count, width: Count = 2048) -> nn.Module:
    """A three-layer MLP on each place of the map."""
    first, second, third = (nn.Conv2d(*sizes, 1) for sizes in itertools.pairwise([inputs, width, width, outputs]))
    return FeatureHead(inputs, first, nn.SiLU(), second, nn.SiLU(), third)


def projector(inputs: Count, outputs: Count) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.Linear(outputs, outputs))


def transformer_encoder(
    width: Count, layers: Count = 2, heads: Annotated[int | None, {"least": 1}] = None
) -> nn.Module:
    heads = heads or math.gcd(width, 8)
    if width % heads:
        raise InputError(f"args.heads={heads} must divide the width, {width}.")
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

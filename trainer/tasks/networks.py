"""The new modules that the built-in experiments add to pretrained ones."""

import itertools
import math

from torch import nn


def patch_discriminator(width: int = 64, layers: int = 3) -> nn.Module:
    """Scores overlapping patches as real or made (Isola et al. 2017).

    With group norm in place of the usual batch norm, so that a score does not depend on the rest of the batch.
    """
    widths = [width * 2 ** min(level, 3) for level in range(layers + 1)]
    blocks = [nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.LeakyReLU(0.2))]
    for inputs, outputs in itertools.pairwise(widths):
        norm = nn.GroupNorm(math.gcd(outputs // 2, 8), outputs)
        blocks.append(nn.Sequential(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), norm, nn.LeakyReLU(0.2)))
    return nn.Sequential(*blocks, nn.Sequential(nn.Conv2d(widths[-1], 1, 3, padding=1)))


def projector(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.Linear(outputs, outputs))


def transformer_encoder(width: int, layers: int = 2, heads: int | None = None) -> nn.Module:
    heads = heads or math.gcd(width, 8)
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

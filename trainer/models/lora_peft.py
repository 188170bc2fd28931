"""PEFT's layers for DoRA, LoKr and LoHa, with the changes that sharded training needs. They compute the same."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear


def first_factor_size(size: int, factor: int | None) -> int:
    """How PEFT's LoKr divides a layer's inputs or outputs between its two factors."""
    from peft.tuners.lokr.layer import factorization

    return factorization(size, factor or -1)[0]


def prepare_layers(layers: Iterable[Any], kind: str) -> None:
    for layer in layers:
        if kind in ("lokr", "loha"):
            _skip_module_dropout(layer)
        if kind == "lokr" and isinstance(layer.base_layer, nn.Linear):
            layer._get_delta_activations = functools.partial(_kronecker_product_of, layer)
        if kind == "dora":
            layer.lora_magnitude_vector["default"].get_lora_weight = _low_rank_product


def _skip_module_dropout(layer: Any) -> None:
    """In training mode, it draws a number in each call even at a rate of 0. A draw of 0 drops it, on one rank alone."""
    layer.training = False
    layer.train = layer.base_layer.train


def _kronecker_product_of(layer: Any, adapter: str, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """One factor after the other. PEFT would build a matrix of the weight's size, and keep it for the backward pass."""
    first = layer.lokr_w1[adapter] * layer.scaling[adapter]
    is_whole = adapter in layer.lokr_w2
    second = layer.lokr_w2[adapter] if is_whole else layer.lokr_w2_a[adapter] @ layer.lokr_w2_b[adapter]
    groups = inputs.to(second.dtype).unflatten(-1, (first.shape[1], -1))
    return linear(linear(groups, second).mT, first).mT.flatten(-2)


def _low_rank_product(lora_A: Any, lora_B: Any, adapter_name: str | None = None) -> Tensor:
    """PEFT would pass an identity matrix through both, which has 470 MB at the width of Flux's single blocks."""
    return lora_B.weight.detach().flatten(1) @ lora_A.weight.detach().flatten(1)

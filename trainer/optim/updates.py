"""Updates of lists of tensors that a flag on the device can cancel, so that no host waits to hear of a bad gradient.

Both are torch's fused SGD step: one kernel for a whole list, which writes nothing if `found_inf` is 1.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

Rate = float | Tensor
_DTYPE = attrgetter("dtype")
_PLAIN_SGD = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}


def descend_(
    weights: Sequence[Tensor], updates: Sequence[Tensor], rate: Rate, found_inf: Tensor | None, decay: float = 0.0
) -> None:
    """weights -= rate * (updates + decay * weights)"""
    _sgd(weights, updates, rate, found_inf, decay, maximize=False)


def lerp_(averages: Sequence[Tensor], values: Sequence[Tensor], share: Rate, found_inf: Tensor | None) -> None:
    """averages += share * (values - averages)"""
    _sgd(averages, values, share, found_inf, 1.0, maximize=True)


def _sgd(
    targets: Sequence[Tensor],
    operands: Sequence[Tensor],
    rate: Rate,
    found_inf: Tensor | None,
    decay: float,
    *,
    maximize: bool,
) -> None:
    def step(own: list[Tensor], others: list[Tensor]) -> None:
        lr = rate.float() if isinstance(rate, Tensor) else rate
        options = _PLAIN_SGD | {"lr": lr, "weight_decay": decay, "maximize": maximize, "found_inf": found_inf}
        torch._fused_sgd_(own, others, [], **options)  # type: ignore[call-overload]

    if targets and _suit_the_kernel(targets, operands):
        step(list(targets), list(operands))
        return
    for target, operand in zip(targets, operands, strict=True):
        wide = target.to(torch.promote_types(target.dtype, torch.float32))
        step([wide], [torch.empty_like(wide).copy_(operand)])
        if wide is not target:
            target.copy_(wide)


def _suit_the_kernel(targets: Sequence[Tensor], operands: Sequence[Tensor]) -> bool:
    """It takes one dtype, and pairs elements by address. In bf16, the CPU's leaves most of them unchanged."""
    if set(map(_DTYPE, [*targets, *operands])) != {targets[0].dtype}:
        return False
    if targets[0].is_cpu and targets[0].dtype == torch.bfloat16:
        return False
    return list(map(Tensor.stride, targets)) == list(map(Tensor.stride, operands))

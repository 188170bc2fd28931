"""Counts a model's arithmetic: matrix products, convolutions and attention, forward and backward.

torch's FlopCounterMode changes which kernels run, so a counted step would round differently, and a resumed run
would no longer repeat an unbroken one. This watches the forward calls and leaves them alone. As is usual for
utilisation, recomputation is not counted.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class FlopCounter(TorchFunctionMode):
    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        if name in ("linear", "conv1d", "conv2d", "conv3d"):
            self._add(result.numel() * inputs[1].shape[1:].numel(), *inputs[:2])
        elif name in ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"):
            left, right = inputs[1:3] if "add" in name else inputs[:2]
            self._add(result.numel() * left.shape[-1], left, right)
        elif name == "scaled_dot_product_attention":
            self._add(2 * result.numel() * inputs[1].shape[-2], result, result)
        elif name == "multi_head_attention_forward":
            self._add(result[0].numel() * (4 * result[0].shape[-1] + 2 * len(inputs[1])), result[0], result[0])
        return result

    def _add(self, multiplications: int, *operands: torch.Tensor) -> None:
        """The gradient of each operand costs as much as the product itself."""
        gradients = sum(operand.requires_grad for operand in operands) if torch.is_grad_enabled() else 0
        self.total += 2 * multiplications * (1 + gradients)

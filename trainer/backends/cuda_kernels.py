"""Which of CUDA's kernels convolutions and attention use."""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.config.schema import BackendConfig

_ANY_MASK = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDERS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_ANY_MASK],
    "flash": [SDPBackend.FLASH_ATTENTION, *_ANY_MASK],
}
_stock_attention = torch.nn.functional.scaled_dot_product_attention
_chosen_order = ExitStack()


def choose_kernels(config: BackendConfig) -> None:
    """For the whole process, until the next call."""
    torch.backends.cudnn.benchmark = bool(config.cudnn_benchmark)
    torch.nn.functional.scaled_dot_product_attention = _attention  # type: ignore[assignment]
    _chosen_order.close()
    if config.attention:
        _chosen_order.enter_context(sdpa_kernel(_ORDERS[config.attention], set_priority=True))


def other_attention(device: torch.device) -> str:
    """The kernel that torch does not prefer on this GPU."""
    return "flash" if torch.cuda.get_device_capability(device) >= (9, 0) else "cudnn"


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """With a mask, cuDNN's gradients can be NaN where the keys half fill its last tile: pytorch/pytorch#196678."""
    if attn_mask is not None and key.shape[-2] % 128 == 64:
        with sdpa_kernel(_ANY_MASK):
            return _stock_attention(query, key, value, attn_mask, *args, **kwargs)
    return _stock_attention(query, key, value, attn_mask, *args, **kwargs)

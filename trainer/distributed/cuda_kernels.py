"""Which of CUDA's kernels convolutions and attention use.

With a mask, the gradients of cuDNN's attention can be NaN where the keys half fill its last tile
(pytorch/pytorch#196678). So it is off unless it is chosen, and then it is kept from those calls.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.distributed.settings import BackendConfig

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_stock_attention = torch.nn.functional.scaled_dot_product_attention
_cudnn_first = ExitStack()


def choose_kernels(config: BackendConfig) -> None:
    """For the whole process, until the next call."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    torch.backends.cudnn.benchmark = bool(config.cudnn_benchmark)
    _cudnn_first.close()
    torch.backends.cuda.enable_cudnn_sdp(False)
    if config.attention == "cudnn":
        _cudnn_first.enter_context(sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN], set_priority=True))
        _cudnn_first.callback(setattr, torch.nn.functional, "scaled_dot_product_attention", _stock_attention)
        torch.nn.functional.scaled_dot_product_attention = _guarded_attention  # type: ignore[assignment]


def _guarded_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    # A caller's own `sdpa_kernel` may have left cuDNN out already, and then stands.
    if attn_mask is not None and key.shape[-2] % 128 == 64 and torch.backends.cuda.cudnn_sdp_enabled():
        with sdpa_kernel(_WITHOUT_CUDNN):
            return _stock_attention(query, key, value, attn_mask, *args, **kwargs)
    return _stock_attention(query, key, value, attn_mask, *args, **kwargs)

"""bf16 products at a usable speed on CPUs that have no bf16 instructions.

There torch falls back to loops that are ten times slower than fp32, and they would hide every difference between
contenders. These kernels do what the hardware would: bf16 in, sums in fp32, bf16 out. Tensors keep their dtypes, so
the same bytes are stored and sent.
"""

import warnings
from typing import Any

import torch

# The attention kernels' log-sum-exp is fp32 on both sides.
_PRODUCTS = {
    "mm": (),
    "addmm": (),
    "bmm": (),
    "convolution": (),
    "convolution_backward": (),
    "_scaled_dot_product_flash_attention_for_cpu": (1,),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (),
}
_LIBRARY = torch.library.Library("aten", "IMPL")


def are_needed() -> bool:
    return not torch.cuda.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name, wide_results in _PRODUCTS.items():
            _replace(name, wide_results)


def _replace(name: str, wide_results: tuple[int, ...]) -> None:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if args[0].dtype != torch.bfloat16:
            return original.call_boxed(keys, *args, **kwargs)
        result = original.call_boxed(keys, *map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})
        if isinstance(result, torch.Tensor):
            return result.bfloat16()
        return tuple(part if part is None or at in wide_results else part.bfloat16() for at, part in enumerate(result))

    _LIBRARY.impl(name, kernel, "CPU", with_keyset=True)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value

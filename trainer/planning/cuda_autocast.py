"""Makes the CPU's autocast cast as CUDA's does, for a trace that plans for a GPU.

The two differ: CUDA's runs norms, softmax and sums in fp32, which keeps larger activations. No list is copied here.
torch's own CUDA autocast is asked about each call, on tensors that claim to be on a GPU, which any build allows.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from trainer.sharding.autocast import keep_norm_weights_in_fp32

_GPU = torch.device("cuda", 0)
_KEYS = ("AutocastCPU", "AutocastCUDA")
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@contextmanager
def autocast_as_on_a_gpu() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that the CPU's rules are replaced
            for name in _operators_with_a_rule():
                operator = torch._library.utils.lookup_op(name)
                library.impl(operator, functools.partial(_call, operator), "AutocastCPU", allow_override=True)
        yield
    finally:
        library._destroy()
        _register_our_norms_again()


def _register_our_norms_again() -> None:
    """Under a dispatch mode, torch calls the Python kernel that was registered last, even if that has been removed."""
    if keep_norm_weights_in_fp32.cache_info().currsize:
        keep_norm_weights_in_fp32()._destroy()
        keep_norm_weights_in_fp32.cache_clear()
        keep_norm_weights_in_fp32()


def _operators_with_a_rule() -> set[str]:
    names = (name for key in _KEYS for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
    return {name for name in names if name.startswith("aten::")}


def _call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST), torch._C.DisableTorchFunction():
        operator, args, kwargs = _after_cuda_autocast(operator, args, kwargs)
        args, kwargs = tree_map_only(_OnGpu, lambda each: each.source.to(each.dtype), (args, kwargs))
        return operator(*args, **kwargs)


def _after_cuda_autocast(operator: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The call that CUDA's autocast makes in place of this one: with other dtypes, or with a `dtype` argument."""
    was_enabled, dtype_before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would switch itself off, for want of a GPU
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    try:
        # Without autograd, an operator reaches `_OnGpu` whole, before it is decomposed.
        with torch.inference_mode(), _disable_current_modes():
            args, kwargs = tree_map_only(Tensor, lambda tensor: _OnGpu(tensor, tensor.dtype), (args, kwargs))
            operator(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)
        torch.set_autocast_dtype("cuda", dtype_before)
    raise AssertionError(f"{operator} was given no tensor.")


class _Reached(Exception):
    """Holds the operator and the arguments that autocast passed on."""


class _OnGpu(Tensor):
    """`source` as a GPU would hold it in some dtype. It has no values, and can only be cast."""

    source: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Tensor, dtype: torch.dtype) -> "_OnGpu":
        tensor: Any = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=_GPU)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.to.dtype:
            return cls(args[0].source, args[1])
        raise _Reached(func, args, kwargs or {})

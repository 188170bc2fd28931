"""Half precision: each model's dtypes, and autocast for models that were not written for it.

Weights are gathered in the compute dtype. The models of a family then need only their inputs cast. Any other model
runs under autocast, as in plain PyTorch, so that its inputs and buffers can stay in fp32.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from trainer.sharding.modules import covers, home_of
from trainer.torch_internals import current_function_mode, pop_function_mode

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The places of the weight and the bias among each operator's arguments.
_NORMS = {"batch_norm": (1, 2), "instance_norm": (1, 2), "group_norm": (2, 3), "layer_norm": (2, 3)}
_REPARAMETRISED = ("_orig", "_g", "_v")  # by the older forms of spectral norm and weight norm
_NO_CONTEXT = nullcontext()


@dataclass(frozen=True)
class Dtypes:
    compute: str
    storage: str
    reduce: str


def fp32_patterns(model: Any, compute: str) -> list[str]:
    """As the model's library reads them: transformers keeps only the strict ones in bf16."""
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    only_strict = compute == "bf16" and hasattr(model, "_keep_in_fp32_modules_strict")
    return [*strict, *(() if only_strict else getattr(model, "_keep_in_fp32_modules", None) or ())]


def uncast_parameters(model: nn.Module, compute: str, *, autocast: bool) -> Iterator[str]:
    """The names of those that are not cast to the compute dtype."""
    patterns = fp32_patterns(model, compute)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.is_floating_point():
            yield name
        elif compute != "fp32":
            owner, leaf = home_of(model, name)
            is_original = isinstance(owner, ParametrizationList) or (
                leaf.endswith(_REPARAMETRISED) and leaf.rpartition("_")[0] in vars(owner)
            )
            is_sensitive = is_original or parameter.numel() == 1  # such as a temperature
            if (autocast and is_sensitive) or any(covers(pattern, name) for pattern in patterns):
                yield name


@functools.cache
def keep_norm_weights_in_fp32() -> torch.library.Library:
    """Autocast leaves some norms alone, expecting fp32 weights. It is changed for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutocastCPU", "AutocastCUDA"):
        for name, places in _NORMS.items():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                library.impl(name, functools.partial(_norm, getattr(torch.ops.aten, name).default, places, key), key)
    return library


def _norm(operator: Any, places: tuple[int, int], key: str, *args: Any) -> torch.Tensor:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))):
        return operator(*(arg.float() if at in places and arg is not None else arg for at, arg in enumerate(args)))


class MixedOperands(TorchFunctionMode):
    """Around a task's own code. An operator that is given both half and fp32 tensors runs under autocast.

    A loss can so use a model's weights or children directly, while what it computes in fp32 stays in fp32.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {operand.dtype for operand in operands(args, kwargs)}
        halves = dtypes & {torch.bfloat16, torch.float16}
        if not (halves and torch.float32 in dtypes) or func in (torch.autograd.grad, torch.Tensor.backward):
            return func(*args, **kwargs)
        with torch.autocast(self._device_type, halves.pop(), cache_enabled=False):
            return func(*args, **kwargs)


def operands(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    flat = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (list, tuple) else [arg])]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def is_in_the_loss() -> bool:
    return isinstance(current_function_mode(), MixedOperands)


def outside_the_loss() -> AbstractContextManager[Any]:
    """Spares a model's operators, and FSDP's, the cost of `MixedOperands`."""
    return pop_function_mode() if is_in_the_loss() else _NO_CONTEXT

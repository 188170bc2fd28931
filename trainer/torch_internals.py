"""torch's private names, under public ones. tests/test_torch_internals.py fails by name when one goes away.

Those that change how a part of torch behaves stay with that change, in the few modules that the test lists.
"""

# ruff: noqa: F401
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DisableTorchFunctionSubclass
from torch._utils import _unflatten_dense_tensors as unflatten_dense_tensors
from torch.autograd.grad_mode import _unsafe_preserve_version_counter as preserve_version_counter
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.overrides import _pop_mode_temporarily as pop_function_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_map_with_path,
    tree_unflatten,
)

DATA_PROPERTY: Any = vars(torch._C.TensorBase)["data"]
default_store = dist.distributed_c10d._get_default_store
is_under_functorch = torch._C._are_functorch_transforms_active
# Public from torch 2.14 on, which deprecates the private name.
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_hook_saved_tensors() -> bool:
    """False inside other such hooks, and under `torch.func`, which takes none."""
    is_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return is_allowed and torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def is_tracing_shapes() -> bool:
    """DTensor tries each operator on fake tensors, to learn its result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def collectives_entered(group: Any) -> int:
    return group._get_sequence_number_for_group()

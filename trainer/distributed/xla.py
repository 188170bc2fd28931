"""Starts torch-xla in SPMD mode, where one process drives all of a host's devices, and gives it flash attention."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from trainer.errors import InputError
from trainer.settings import BackendConfig

_BLOCK = 512  # the kernel's block of keys; for a shorter sequence the whole matrix is no larger than one block
_QUERY_BLOCK = 1024  # in the backward pass
_LANES = 128
_WIDEST_HEAD = 256  # the blocks of a wider one may not fit a TPU core's own memory
_DEFAULT_VIRTUAL_DEVICES = 2
_GOOGLE_PCI_VENDOR = "0x1ae0"


def has_tpu() -> bool:
    """Looks only at this machine: torch-xla's own TPU queries go to a cloud metadata server."""
    if "PJRT_DEVICE" in os.environ:
        return os.environ["PJRT_DEVICE"] == "TPU"
    if not (importlib.util.find_spec("torch_xla") and importlib.util.find_spec("libtpu")):
        return False
    return any(file.read_text().strip() == _GOOGLE_PCI_VENDOR for file in Path("/sys/bus/pci/devices").glob("*/vendor"))


def check() -> None:
    if not importlib.util.find_spec("torch_xla"):
        raise InputError("backend=xla needs torch-xla. Install this package's `tpu` extra, or `xla` without a TPU.")
    if not has_tpu() and os.environ.get("PJRT_DEVICE") != "CPU":
        raise InputError("backend=xla found no TPU. For virtual devices on the CPU, set PJRT_DEVICE=CPU.")


def start(config: BackendConfig, asked_devices: int | None, hosts: int, local_ranks: int, cache: Path) -> int:
    """Returns the number of devices on this host."""
    check()
    if local_ranks > 1:
        raise InputError(f"backend=xla runs one process a host, but torchrun started {local_ranks}.")
    if has_tpu():
        os.environ["PJRT_DEVICE"] = "TPU"
    else:
        os.environ |= {"CPU_NUM_DEVICES": str(asked_devices or _DEFAULT_VIRTUAL_DEVICES), "TPU_SKIP_MDS_QUERY": "1"}
    import torch_xla.runtime as xr

    xr.use_spmd()
    # Only one process may write to a cache, and the hosts may share a disk.
    xr.initialize_cache(str(cache / ("xla" if hosts == 1 else f"xla-{os.environ['RANK']}")))
    replace_attention(config.tpu_flash_attention and has_tpu() and can_trace_kernel())
    count = xr.addressable_runtime_device_count()
    if asked_devices not in (None, count):
        raise InputError(f"devices={asked_devices}, but XLA uses all {count} devices of a host.")
    if xr.global_runtime_device_count() != count * hosts:
        raise InputError(
            f"XLA sees {xr.global_runtime_device_count()} devices, {count} of them on this host, but the job has "
            f"{hosts} process(es). Start one on each host of the TPU slice, as launch/tpu.sh does."
        )
    return count


def can_trace_kernel() -> bool:
    return importlib.util.find_spec("jax") is not None


@functools.cache
def replace_attention(flash: bool) -> torch.library.Library:
    """Replaces the operator, so that it does not matter how a model imported it, for as long as the result lives.

    XLA alone builds the whole matrix of scores. On a TPU, long sequences go through torch-xla's flash kernel instead.
    """
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradXLA", "XLA"):  # the second is for inference mode
        library.impl("scaled_dot_product_attention", functools.partial(_attention, flash), key)
    return library


def _attention(
    flash: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    # `sdpa_kernel(SDPBackend.MATH)` is how a model asks for attention that has a second derivative.
    flash = flash and torch.backends.cuda.flash_sdp_enabled() and not dropout_p
    flash = flash and _shapes_fit(query, key, value, enable_gqa) and _mask_fits(attn_mask, query, key, is_causal)
    # XLA's autocast leaves this operator out, so an fp32 norm of queries and keys would meet bf16 values.
    if torch.is_autocast_enabled("xla") and (flash or not query.dtype == key.dtype == value.dtype):
        query, key, value = (tensor.to(torch.get_autocast_dtype("xla")) for tensor in (query, key, value))
    if flash and query.dtype == key.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float32):
        return _flash(query, key, value, attn_mask, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.is_floating_point() and attn_mask.dtype != query.dtype:
        attn_mask = attn_mask.float()
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _shapes_fit(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, grouped: bool) -> bool:
    if query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        return False
    (batch, heads, queries, width), (key_batch, key_heads, keys, key_width) = query.shape, key.shape
    return (
        (batch, width) == (key_batch, key_width)
        and (heads % key_heads == 0 if grouped else heads == key_heads)
        and batch % _mesh().size() == 0
        and min(queries, keys) >= _BLOCK
        and width <= _WIDEST_HEAD
    )


def _mask_fits(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor, is_causal: bool) -> bool:
    """Only one that hides the same keys from all of a sample's queries. The kernel needs any other at full size."""
    if mask is None:
        return True
    shapes = [(batch, 1, 1, key.shape[2]) for batch in (1, len(query))]
    return mask.dtype == torch.bool and not is_causal and (*[1] * (4 - mask.ndim), *mask.shape) in shapes


@functools.cache
def _mesh() -> Any:
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    count = xr.global_runtime_device_count()
    return xs.Mesh(list(range(count)), (count,), ("shard",))


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """Each device runs the kernel on its own samples. Padding is done here: torch-xla attends to its own."""
    from torch_xla.experimental.custom_kernel import flash_attention

    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    more_queries = -queries % (_QUERY_BLOCK if queries > _BLOCK else _BLOCK)
    more_keys, more_width = -keys % _BLOCK, -width % _LANES if width > _LANES else 0
    if key.shape[1] != heads:
        key, value = (t.unsqueeze(2).expand(-1, -1, heads // t.shape[1], -1, -1).flatten(1, 2) for t in (key, value))
    inputs = [
        pad(t, (0, more_width, 0, more)) for t, more in ((query, more_queries), (key, more_keys), (value, more_keys))
    ]
    if inputs[1].requires_grad or inputs[2].requires_grad:
        inputs[0].requires_grad_()  # torch-xla's backward pass fails unless the queries need a gradient too

    query_segments = key_segments = None
    if mask is not None or more_keys:  # a query attends to the keys of its own segment
        ones = functools.partial(torch.ones, dtype=torch.int32, device=query.device)
        seen = ones(batch, keys) if mask is None else mask.reshape(-1, keys).expand(batch, keys).int()
        query_segments, key_segments = ones(batch, queries + more_queries), pad(seen, (0, more_keys))
    by_sample = ("shard", None, None, None)
    output = flash_attention(
        *inputs, is_causal, query_segments, key_segments, scale, partition_spec=by_sample, mesh=_mesh()
    )[:, :, :queries, :width]
    # PyTorch gives zeros where every key is hidden.
    return output if mask is None else output * mask.any(-1, keepdim=True)

"""Starts torch-xla in SPMD mode: one process a host, which drives all of the host's devices."""

import importlib.util
import os
from pathlib import Path

from trainer.distributed import xla_attention
from trainer.distributed.settings import BackendConfig
from trainer.errors import InputError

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
    xla_attention.replace_attention(config.tpu_flash_attention and has_tpu() and xla_attention.can_trace_kernel())
    count = xr.addressable_runtime_device_count()
    if asked_devices not in (None, count):
        raise InputError(f"devices={asked_devices}, but XLA uses all {count} devices of a host.")
    if xr.global_runtime_device_count() != count * hosts:
        raise InputError(
            f"XLA sees {xr.global_runtime_device_count()} devices, {count} of them on this host, but the job has "
            f"{hosts} process(es). Start one on each host of the TPU slice, as launch/tpu.sh does."
        )
    return count

"""Which kind of device a run uses, how many, and how each is set up."""

import os
import re
import resource
import sys

import torch

from trainer.distributed import xla
from trainer.distributed.cores import allowed_cores
from trainer.errors import InputError
from trainer.settings import BackendConfig

_DEFAULT_CPU_RANKS = 2  # so that a run on a laptop really shards
# Dense half precision, from the makers' data sheets. A longer name comes before one that it holds.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}


def resolve_backend(config: BackendConfig) -> str:
    if config.name == "auto":
        return "cuda" if torch.cuda.device_count() else "xla" if xla.has_tpu() else "cpu"
    if config.name == "cuda" and not torch.cuda.device_count():
        raise InputError(f"backend=cuda, but torch {torch.__version__} sees no GPU. Use backend=cpu.")
    return config.name


def local_ranks(backend: str, asked: int | None) -> int:
    """How many processes this node runs, for the number of devices that the user has `asked` for."""
    if backend == "xla":
        xla.check()
        return 1  # which drives all of the node's devices
    if backend == "cpu":
        return asked or _DEFAULT_CPU_RANKS
    if (asked or 0) > torch.cuda.device_count():
        raise InputError(f"devices={asked}, but this machine has {torch.cuda.device_count()} GPU(s).")
    return asked or torch.cuda.device_count()


def claim_device(backend: str, local_rank: int) -> torch.device:
    """Must precede the process group, or every rank also opens a context on GPU 0."""
    if backend != "cuda":
        return torch.device(backend)
    if local_rank >= torch.cuda.device_count():
        raise InputError(f"Local rank {local_rank} has no GPU: this machine has {torch.cuda.device_count()}.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def default_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "xla":
        return "bf16" if xla.has_tpu() else "fp32"
    # Most CPUs emulate half precision, which is slower than fp32.
    return "fp32"


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_bytes(device: torch.device, config: BackendConfig, local_ranks: int) -> float:
    """What one device has in all. What is free changes, and a resumed run should choose as it did before."""
    if config.memory_gb:
        return 1e9 * config.memory_gb
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory_bytes() / local_ranks


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def peak_flops(device: torch.device, config: BackendConfig) -> float | None:
    name = device_name(device)
    known = next((teraflops for model, teraflops in _PEAK_TERAFLOPS.items() if re.search(rf"\b{model}\b", name)), None)
    return 1e12 * teraflops if (teraflops := config.peak_tflops or known) else None


def usable_cores() -> int:
    return len(allowed_cores())

"""The `backend` settings."""

from dataclasses import dataclass
from typing import Any

from trainer.fields import AUTO, Auto, bounded, one_of, ruled


@dataclass
class BackendConfig:
    name: str = one_of("auto", "auto", "cpu", "cuda", "xla")
    stall_seconds: float = bounded(600.0, least=1, most=10**9)
    tf32: bool = True
    peak_tflops: float | None = bounded(None, above=0)
    memory_gb: float | None = bounded(None, above=0)
    shared_memory: bool = True
    tune: Any = ruled(AUTO, kind=bool | Auto)
    """Chooses the next four, and `fsdp.compile`, where they are null. Otherwise null is off."""
    channels_last: bool | None = None
    cudnn_benchmark: bool | None = None
    attention: str | None = one_of(None, "cudnn", "flash")
    cuda_graphs: bool | None = None
    tpu_flash_attention: bool = True

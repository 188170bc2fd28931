"""The core's sections of the settings. The folders of what is trained each have their own `settings.py`."""

from dataclasses import dataclass, field
from typing import Any

from trainer.fields import AUTO, Auto, bounded, one_of, ruled

DTYPES = ("bf16", "fp16", "fp32")
MODES = ("train", "lora", "frozen")
POLICIES = ("layer", "size", "whole")
STRATEGIES = (AUTO, "full", "grad_op", "hybrid", "replicate")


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


@dataclass
class PrecisionConfig:
    compute: str = one_of("auto", "auto", *DTYPES)
    master: str = one_of("fp32", "fp32", "bf16")
    reduce: str = one_of("fp32", "fp32", "bf16")
    initial_scale: float = bounded(65536.0, least=1)
    growth_interval: int = bounded(2000, least=1)


@dataclass
class FsdpConfig:
    """From `strategy` on, these are the defaults of every model."""

    engine: str = one_of("fsdp2", "fsdp2", "fsdp1")
    use_orig_params: bool = True
    group_size: int | None = bounded(None, least=1)
    reduce_once: bool | None = None
    prefetch: int = bounded(0, least=0)
    small_params: int = bounded(4_000_000, least=0)
    unit_params: int | None = bounded(None, least=0)
    strategy: str | None = one_of(None, *STRATEGIES)
    """Null is `auto` on GPUs, and `full` elsewhere."""
    wrap_policy: str = one_of("layer", *POLICIES)
    min_params: int = bounded(10_000_000, least=1)
    offload: bool | None = None
    activation_checkpointing: bool | None = None
    """For these two, null is off, unless `train.micro_batch_size=auto` needs it."""
    compile: bool | None = None


@dataclass
class WrapConfig:
    policy: str = one_of("layer", *POLICIES)
    classes: list[str] | None = None
    min_params: int = bounded(10_000_000, least=1)


@dataclass
class StateConfig:
    """How what a forward pass changes is combined over ranks. Each is a list of patterns."""

    gather: list[str] = field(default_factory=list)
    """Modules. The others name tensors and attributes."""
    sum: list[str] = field(default_factory=list)
    mean: list[str] = field(default_factory=list)
    max: list[str] = field(default_factory=list)
    min: list[str] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    local: list[str] = field(default_factory=list)


@dataclass
class ModelSharding:
    mode: str = one_of("frozen", *MODES)
    wrap: WrapConfig = field(default_factory=WrapConfig)
    strategy: str | None = one_of(None, *STRATEGIES)
    dtype: str | None = one_of(None, *DTYPES)
    quantize: str | None = one_of(None, "int8", "nf4")
    offload: bool | None = None
    resident_blocks: int | None = bounded(None, least=0)
    """How many blocks stay on the device, where offload streams frozen weights. Null is 0, unless `auto` chooses."""
    activation_checkpointing: bool | None = None
    recomputed_blocks: int | None = bounded(None, least=1)
    """Activation checkpointing of only so many blocks, from the first."""
    compile: bool | None = None
    find_unused_parameters: bool | None = None
    """Null detects LayerDrop and lists of experts."""
    state: StateConfig = field(default_factory=StateConfig)
    ema_of: str | None = None

    @property
    def recomputes(self) -> bool:
        if self.activation_checkpointing is None:
            return bool(self.recomputed_blocks)
        return self.activation_checkpointing

    @property
    def sharding(self) -> str:
        """`strategy`, which is the one that takes least memory until `auto` has chosen."""
        return self.strategy if self.strategy and self.strategy != AUTO else "full"

    @property
    def trained(self) -> bool:
        return self.mode != "frozen" and not self.ema_of


@dataclass
class OptimizerConfig:
    """Options left at null take the optimizer's own default."""

    name: str | None = one_of(
        None, "adamw", "adam", "sgd", "adafactor", "prodigy", "muon", "schedule_free", "adamw8bit"
    )
    _target_: str | None = None
    betas: list[float] | None = ruled(None, least=0, most=1)
    eps: float | None = bounded(None, above=0)
    weight_decay: float | None = bounded(None, least=0)
    momentum: float | None = bounded(None, least=0, most=1)
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScheduleConfig:
    name: str | None = one_of(None, "constant", "linear", "cosine")
    warmup_steps: int | None = bounded(None, least=0)
    final_ratio: float | None = bounded(None, least=0, most=1)
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class CheckpointConfig:
    every: int = bounded(500, least=0)
    every_minutes: float | None = bounded(None, above=0)
    keep: int | None = bounded(3, least=1)
    asynchronous: bool = True
    pinned_staging: bool = False
    allow_changes: bool = False
    trust_code: bool = False
    init_from: str | None = None
    dir: str | None = None

"""Every config key, with its type, default and allowed values."""

import functools
import os
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from omegaconf import II

from trainer.config.values import Positive

AUTO = "auto"
DTYPES = ("bf16", "fp16", "fp32")
MODES = ("train", "lora", "frozen")
POLICIES = ("layer", "size", "whole")
STRATEGIES = (AUTO, "full", "grad_op", "hybrid", "replicate")
REST = "_rest"
WIDTH_OF = "width_of:"
NEW_TOKENS = "new_tokens"
"""The model that holds the vectors of `pipeline.new_tokens`."""
_USUAL_EMA_DECAY = 0.9999
_MOST_ROWS_CHECKED_AT_START = 50_000
_LARGEST_SIDE = 2**16
Auto = Literal["auto"]
"""A field that takes it is typed `Any`, with its real type as a rule, since OmegaConf cannot merge a union."""
T = TypeVar("T")


def one_of(default: str | None, *choices: str) -> Any:
    return field(default=default, metadata={"choices": choices})


def bounded(default: float | None, **limits: float) -> Any:
    """A number with any of the limits `least`, `above`, `most` and `below`."""
    return field(default=default, metadata=limits)


def ruled(default: Any, **rules: Any) -> Any:
    """A field with any of the rules of `trainer.config.values`. A callable `default` makes the default."""
    if callable(default):
        return field(default_factory=default, metadata=rules)
    return field(default=default, metadata=rules)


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


@dataclass
class WrapConfig:
    policy: str = one_of("${fsdp.wrap_policy}", *POLICIES)
    classes: list[str] | None = None
    min_params: int = bounded(II("fsdp.min_params"), least=1)


@dataclass
class LoraConfig:
    rank: int | None = bounded(None, least=1)
    """Null is that of the file in `path`, or 16. Opening the pipeline fills it in."""
    alpha: float | None = bounded(None, above=0)
    targets: list[str] | None = None
    dropout: float = bounded(0.0, least=0, most=0.99)
    path: str | None = None
    frozen: bool = False
    """The adapters are used and saved, but not trained."""
    layers: dict[str, list[float]] = ruled(dict, kind=dict[str, tuple[Annotated[float, {"least": 1}], Positive]])
    """The rank and alpha of each layer, where they were read from a file. Opening the pipeline fills it in."""


@dataclass
class PartConfig:
    """Settings left at null are the model's."""

    match: list[str] = ruled(list, fewest=1)
    mode: str | None = one_of(None, *MODES)
    lr: float | None = bounded(None, above=0)
    weight_decay: float | None = bounded(None, least=0)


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
class ModelConfig:
    mode: str = one_of("frozen", *MODES)
    path: str | None = None
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)
    lr: float | None = bounded(None, above=0)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    stop_at: int | None = bounded(None, least=1)
    ema: Any = ruled(False, kind=float | bool | None, least=0, below=1)
    lora: LoraConfig = field(default_factory=LoraConfig)
    parts: dict[str, PartConfig] = field(default_factory=dict)
    wrap: WrapConfig = field(default_factory=WrapConfig)
    strategy: str | None = one_of("${fsdp.strategy}", *STRATEGIES)
    dtype: str | None = one_of(None, *DTYPES)
    quantize: str | None = one_of(None, "int8", "nf4")
    offload: bool = II("fsdp.offload")
    activation_checkpointing: bool | None = II("fsdp.activation_checkpointing")
    recomputed_blocks: int | None = bounded(None, least=1)
    """Activation checkpointing of only so many blocks, from the first."""
    compile: bool | None = II("fsdp.compile")
    find_unused_parameters: bool | None = None
    """Null detects LayerDrop and lists of experts."""
    state: StateConfig = field(default_factory=StateConfig)
    copy_of: str | None = None
    from_base: bool = False
    """A copy starts from its source's base weights, without its LoRA and its `checkpoint.init_from`."""
    ema_of: str | None = None
    export: bool = True

    def settle_mode(self) -> None:
        """`mode` becomes that of the model as a whole, and the mode that it had goes to a first part for the rest."""
        modes = {self.mode, *(part.mode for part in self.parts.values())}
        whole = next(mode for mode in ("lora", "train", "frozen") if mode in modes)
        if whole != self.mode:
            self.mode, self.parts = whole, {REST: PartConfig(["*"], self.mode), **self.parts}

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
        return self.mode != "frozen" and not self.ema_of and not (self.mode == "lora" and self.lora.frozen)

    @property
    def source(self) -> str | None:
        """The model that this one takes its class and its base weights from."""
        return self.copy_of or self.ema_of

    @property
    def ema_decay(self) -> float:
        """0 for no average."""
        return _USUAL_EMA_DECAY if self.ema is True else float(self.ema or 0)


@dataclass
class RolesConfig:
    """How an experiment names models without knowing the family, which maps each role to its own models."""

    denoiser: str = one_of("frozen", *MODES)
    text_encoders: str = one_of("frozen", *MODES)
    autoencoder: str = one_of("frozen", *MODES)


@dataclass
class PipelineConfig:
    _target_: str = ""
    path: str | None = None
    revision: str | None = None
    variant: str | None = None
    config_path: str | None = None
    t5_tokens: int | None = bounded(None, least=2)
    prompt_tokens: int | None = bounded(None, least=2, most=2048)
    clip_skip: int | None = bounded(None, least=1)
    new_tokens: list[str] | None = None
    token_init: list[str] | None = None
    token_vectors: int | None = bounded(None, least=1)
    few_step: bool | None = None
    random_weights: bool | None = None
    processor_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class PrecisionConfig:
    compute: str = one_of("auto", "auto", *DTYPES)
    master: str = one_of("fp32", "fp32", "bf16")
    reduce: str = one_of("fp32", "fp32", "bf16")
    initial_scale: float = bounded(65536.0, least=1)
    growth_interval: int = bounded(2000, least=1)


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
    offload: bool = False
    activation_checkpointing: bool | None = None
    """Null is off, unless `train.micro_batch_size=auto` needs it."""
    compile: bool | None = None


@dataclass
class SourceConfig:
    path: str | None = None
    weight: float | None = bounded(None, above=0)


@dataclass
class DataConfig(SourceConfig):
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    conditioning_path: str | None = None
    split: str = "train"
    subset: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    conditioning_column: str | None = None
    pairs: bool = False
    rejected_path: str | None = None
    rejected_column: str | None = None
    mask: str | None = one_of(None, "files", "alpha")
    mask_path: str | None = None
    mask_column: str | None = None
    encoding: str | None = None
    caption_per_line: bool = False
    default_caption: str | None = ruled(None, blank=True)
    folder_repeats: bool | None = None
    follow_links: bool = False
    skip_unreadable: bool = False
    max_megapixels: float = bounded(256.0, above=0)
    max_caption_length: int = bounded(100_000, least=1)

    resolution: int = bounded(512, least=1, most=_LARGEST_SIDE)
    resolutions: list[int] | None = ruled(None, least=1, most=_LARGEST_SIDE)
    buckets: bool = False
    bucket_step: int | None = bounded(None, least=1)
    max_aspect_ratio: float = bounded(2.0, least=1)
    crop: str = one_of("center", "center", "random")
    flip: bool = False
    shuffle_tags: bool = False
    keep_tags: int = bounded(0, least=0)
    caption_chunks: int = bounded(1, least=1, most=16)
    reduced_decoding: bool | None = None
    """Null is true for a new run, and what it was for a resumed one. A saved run that lacks it decoded in full."""
    check: str | None = one_of(None, AUTO, "start", "read")
    """Null is `auto` for a new run, and what it was for a resumed one. A saved run that lacks it had `start`."""
    shuffle: str | None = one_of(None, "blocks", "global")
    """Likewise `blocks`, and `global` for a saved run that lacks it."""
    shuffle_megabytes: float = bounded(4000.0, above=0)
    shard_cache_megabytes: float = bounded(20_000.0, above=0)

    workers: Any = ruled(AUTO, kind=int | Auto, least=0, most=1024)
    cache: Any = ruled(None, kind=bool | Auto | None)
    """Null is `auto` on GPUs, and false elsewhere."""
    cache_dir: str | None = None

    @property
    def paired_path(self) -> str | None:
        """The folder that holds each image's second image, under the same name."""
        return self.rejected_path if self.pairs else self.conditioning_path

    @property
    def has_mask_files(self) -> bool:
        return self.mask == "files" or bool(self.mask_path or self.mask_column)

    @property
    def has_masks(self) -> bool:
        return self.has_mask_files or self.mask == "alpha"

    @property
    def trained_resolutions(self) -> list[int]:
        """The largest first."""
        return sorted(self.resolutions or [self.resolution], reverse=True)

    @property
    def shuffle_bytes(self) -> float:
        return self.shuffle_megabytes * 1e6

    @property
    def shard_cache_bytes(self) -> float:
        return self.shard_cache_megabytes * 1e6

    def is_shuffled_by_blocks(self, shard_bytes: int) -> bool:
        return self.shuffle != "global" and shard_bytes > self.shuffle_bytes

    def is_checked_late(self, rows: int, shard_bytes: int = 0) -> bool:
        """Whether the images of such a source are checked as they are read."""
        is_large = rows > _MOST_ROWS_CHECKED_AT_START or shard_bytes > self.shuffle_bytes
        return self.check == "read" or (is_large and self.check != "start")

    @property
    def cache_root(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fsdp-trainer")
        return Path(self.cache_dir or default).expanduser()


@dataclass
class ValidationConfig:
    path: str | None = None
    fraction: float = bounded(0.0, least=0, below=1)
    max_samples: int = bounded(256, least=1)
    every: int = bounded(0, least=0)
    batch_size: int | None = bounded(None, least=1)
    """What `models.gather` and `models.total` span. Null is `train.batch_size`."""


@dataclass
class TrainConfig:
    steps: int | None = bounded(1000, least=1)
    epochs: int | None = bounded(None, least=1)
    batch_size: int = bounded(8, least=1)
    micro_batch_size: Any = ruled(None, kind=int | Auto | None, least=1)
    """Null is `auto` on GPUs, and a device's whole share elsewhere."""
    max_grad_norm: float | None = bounded(1.0, above=0)
    stop_at: int | None = bounded(None, least=1)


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


@dataclass
class SampleConfig:
    every: int = bounded(250, least=0)
    prompts: list[str] | None = ruled(None, blank=True)
    per_prompt: int = bounded(2, least=1)
    steps: int = bounded(25, least=1)
    guidance: float = bounded(7.5, least=0)
    negative_prompt: str | None = ruled(None, blank=True)
    true_cfg: float = bounded(1.0, least=1)


@dataclass
class ExportConfig:
    dtype: str | None = one_of(None, *DTYPES)
    shard_megabytes: float = bounded(5000.0, above=0)
    ema: bool = True
    merge_lora: bool = False
    single_file: bool = False
    every_checkpoint: bool = False


@dataclass
class WandbConfig:
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass
class Reference:
    """Of a value that is not written down."""

    variables: list[str] = field(default_factory=list)
    credentials: list[str] = field(default_factory=list)
    """Those of the variables that hold one."""
    digest: str | None = None
    """Only in a checkpoint."""


@dataclass
class Config:
    output_dir: str = ""
    seed: int = bounded(0, least=0, most=2**31)
    devices: int | None = bounded(None, least=1, most=2**16)
    profile: int | None = bounded(None, least=1)
    task: dict[str, Any] = field(default_factory=dict)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    roles: RolesConfig = field(default_factory=RolesConfig)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    import_paths: list[str] = field(default_factory=list)
    references: dict[str, Reference] = field(default_factory=dict, metadata={"omegaconf_ignore": True})
    """By key. It is found as the config is resolved, and is no setting."""

    @property
    def trained_models(self) -> list[str]:
        return [name for name, model in self.models.items() if model.trained]

    @property
    def add_on_models(self) -> list[str]:
        """Those that are exported as small files to load on top of the base: LoRAs and new tokens."""
        return [name for name, model in self.models.items() if model.mode == "lora" or name == NEW_TOKENS]

    @property
    def ema_models(self) -> dict[str, str]:
        """Those with `ema_of`, and the model that each follows."""
        return {name: model.ema_of for name, model in self.models.items() if model.ema_of}

    def origin_of(self, model: str) -> str:
        """The model whose files hold this one's base weights."""
        source = self.models[model].source
        return self.origin_of(source) if source else model

    @property
    def ema_decays(self) -> dict[str, float]:
        return {name: model.ema_decay for name, model in self.models.items() if model.trained and model.ema}

    def optimizer_for(self, model: str) -> OptimizerConfig:
        own, shared = self.models[model].optimizer, self.optimizer
        chosen = own._target_ or own.name
        # One optimizer's options mean something else, or nothing, to another.
        if chosen and chosen != (shared._target_ or shared.name):
            return own
        return _overlay(own, shared)

    def schedule_for(self, model: str) -> ScheduleConfig:
        return _overlay(self.models[model].schedule, self.schedule)


def _overlay(own: T, shared: T) -> T:
    merged = dict(vars(shared))
    for key, value in vars(own).items():
        if value is not None:
            merged[key] = merged[key] | value if isinstance(value, dict) else value
    return type(own)(**merged)


def from_plain(kind: Any, value: Any) -> Any:
    """The inverse of `dataclasses.asdict`. Keys that an older version did not write take their defaults."""
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{f.name: from_plain(hints[f.name], value[f.name]) for f in fields(kind) if f.name in value})
    if get_origin(kind) is dict:
        return {key: from_plain(get_args(kind)[1], item) for key, item in value.items()}
    return value


@functools.lru_cache(maxsize=4096)
def type_at(key: str) -> Any:
    """The declared type of a dotted key: `Any` inside a free-form section, None if there is no such key."""
    kind: Any = Config
    for part in key.split("."):
        if get_origin(kind) is dict:
            kind = get_args(kind)[1]
        elif is_dataclass(kind):
            kind = get_type_hints(kind).get(part)
        elif kind is not Any:
            return None
    return kind


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat

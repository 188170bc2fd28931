"""The whole config. Each folder declares its own section, with types, defaults and limits, in its `settings.py`."""

import functools
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from trainer.data import settings as data_settings
from trainer.data.settings import DataConfig
from trainer.families.settings import ExportConfig, PipelineConfig, RolesConfig, SampleConfig
from trainer.fields import Auto, bounded, one_of, ruled
from trainer.models.settings import NEW_TOKENS, ModelConfig
from trainer.settings import (
    BackendConfig,
    CheckpointConfig,
    FsdpConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)

T = TypeVar("T")
_USUAL_GOALS = {"loss": "min", "fid": "min", "kid": "min", "alignment": "max", "reward": "max"}


@dataclass
class TrainConfig:
    steps: int | None = bounded(1000, least=1)
    epochs: int | None = bounded(None, least=1)
    batch_size: int = bounded(8, least=1)
    micro_batch_size: Any = ruled(None, kind=int | Auto | None, least=1)
    """Null is `auto` on GPUs, and a device's whole share elsewhere."""
    max_grad_norm: float | None = bounded(1.0, above=0)
    step_in_backward: bool = False
    stop_at: int | None = bounded(None, least=1)


@dataclass
class ValidationConfig(data_settings.ValidationConfig):
    """Adds what is measured to which data is held out."""

    scorers: list[str] = field(default_factory=list)
    metric: str | None = None
    goal: str | None = one_of(None, "min", "max")
    patience: int | None = bounded(None, least=1)

    @property
    def keeps_best(self) -> bool:
        """Patience alone watches the loss."""
        return bool(self.metric or self.patience)

    @property
    def key(self) -> str:
        """Under which the watched metric is logged."""
        name = (self.metric or "loss").removeprefix("validation/")
        return "validation_loss" if name in ("loss", "validation_loss") else f"validation/{name}"

    @property
    def usual_goal(self) -> str | None:
        return _USUAL_GOALS.get(self.key.rpartition("/")[2].removeprefix("validation_"))

    @property
    def maximises(self) -> bool:
        return (self.goal or self.usual_goal) == "max"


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
    context_parallel: int = bounded(1, least=1, most=2**16)
    """How many ranks share one sample's tokens."""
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
    callbacks: dict[str, Any] = field(default_factory=dict)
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
        own, shared = self.models[model].schedule, self.schedule
        if own.name or own._target_ not in (None, shared._target_):  # a scheduler's arguments are its own
            shared = replace(shared, _target_=None, args={})
        return _overlay(own, shared)


def _overlay(own: T, shared: T) -> T:
    merged = dict(vars(shared))
    for key, value in vars(own).items():
        if value is not None:
            merged[key] = merged[key] | value if isinstance(value, dict) else value
    return type(own)(**merged)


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

"""The settings under `models.<name>`."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from trainer.fields import Positive, bounded, checked, one_of, ruled
from trainer.optim.settings import OptimizerConfig, ScheduleConfig
from trainer.sharding.settings import MODES, STRATEGIES, ModelSharding, WrapConfig
from trainer.targets import find

REST = "_rest"
WIDTH_OF = "width_of:"
NEW_TOKENS = "new_tokens"
"""The model that holds the vectors of `pipeline.new_tokens`."""
_USUAL_EMA_DECAY = 0.9999


def _shared(key: str) -> Any:
    return f"${{fsdp.{key}}}"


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
class ModelConfig(ModelSharding):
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
    copy_of: str | None = None
    from_base: bool = False
    """A copy starts from its source's base weights, without its LoRA and its `checkpoint.init_from`."""
    export: bool = True
    # These follow the `fsdp` section, unless the model has its own.
    wrap: WrapConfig = field(default_factory=lambda: WrapConfig(_shared("wrap_policy"), None, _shared("min_params")))
    strategy: str | None = one_of(_shared("strategy"), *STRATEGIES)
    offload: bool = field(default=_shared("offload"))
    activation_checkpointing: bool | None = field(default=_shared("activation_checkpointing"))
    compile: bool | None = field(default=_shared("compile"))

    def settle_mode(self) -> None:
        """`mode` becomes that of the model as a whole, and the mode that it had goes to a first part for the rest."""
        modes = {self.mode, *(part.mode for part in self.parts.values())}
        whole = next(mode for mode in ("lora", "train", "frozen") if mode in modes)
        if whole != self.mode:
            self.mode, self.parts = whole, {REST: PartConfig(["*"], self.mode), **self.parts}

    @property
    def trained(self) -> bool:
        return super().trained and not (self.mode == "lora" and self.lora.frozen)

    @property
    def source(self) -> str | None:
        """The model that this one takes its class and its base weights from."""
        return self.copy_of or self.ema_of

    @property
    def ema_decay(self) -> float:
        """0 for no average."""
        return _USUAL_EMA_DECAY if self.ema is True else float(self.ema or 0)


def check_model_arguments(models: Mapping[str, ModelConfig]) -> None:
    """Of this package's own networks, whose annotations hold their limits."""
    for name, model in models.items():
        if not (model._target_ or "").startswith("trainer."):
            continue
        kinds = inspect.get_annotations(find(f"models.{name}._target_", str(model._target_)))
        for argument, value in model.args.items():
            if argument in kinds and not str(value).startswith(WIDTH_OF):
                model.args[argument] = checked(f"models.{name}.args.{argument}", value, kinds[argument])

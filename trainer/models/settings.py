"""The settings under `models.<name>`, and what `copy_of` and `ema_of` take from another model's."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from trainer.errors import InputError, suggest
from trainer.fields import Positive, bounded, checked, find, one_of, ruled
from trainer.settings import MODES, STRATEGIES, ModelSharding, OptimizerConfig, ScheduleConfig, WrapConfig

REST = "_rest"
WIDTH_OF = "width_of:"
NEW_TOKENS = "new_tokens"
"""The model that holds the vectors of `pipeline.new_tokens`."""
_USUAL_EMA_DECAY = 0.9999
DENOISER = "denoiser"
"""Stands for the family's own name of it, so that one experiment serves every family."""
MIRRORED = (
    *("mode", "lora", "helper_lora", "parts", "wrap", "strategy", "dtype", "quantize", "offload", "resident_blocks"),
    *("activation_checkpointing", "recomputed_blocks", "find_unused_parameters", "state"),
)
"""An EMA takes these from its source, so that each of its shards lies beside the one that it follows."""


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
    kind: str | None = one_of(None, "lora", "dora", "lokr", "loha")
    """Null is that of the file in `path`, or lora. Opening the pipeline fills it in."""
    factor: int | None = bounded(None, least=1)
    """The most rows and columns of a LoKr's first factor. Null is the square root of the layer's, or a file's."""
    layers: dict[str, list[float]] = ruled(dict, kind=dict[str, tuple[Annotated[float, {"least": 1}], Positive]])
    """The rank and alpha of each layer, where they were read from a file. Opening the pipeline fills it in."""


@dataclass
class HelperLoraConfig:
    """A frozen LoRA that only the loss sees."""

    path: str | None = None
    scale: float = bounded(1.0, above=0)
    fingerprint: str | None = None
    """Opening the pipeline fills it in, so that a resume compares the file's content."""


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
    helper_lora: HelperLoraConfig = field(default_factory=HelperLoraConfig)
    parts: dict[str, PartConfig] = field(default_factory=dict)
    copy_of: str | None = None
    from_base: bool = False
    """A copy starts from its source's base weights, without its LoRA and its `checkpoint.init_from`."""
    export: bool = True
    # These follow the `fsdp` section, unless the model has its own.
    wrap: WrapConfig = field(default_factory=lambda: WrapConfig(_shared("wrap_policy"), None, _shared("min_params")))
    strategy: str | None = one_of(_shared("strategy"), *STRATEGIES)
    offload: bool | None = field(default=_shared("offload"))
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


def source_key(name: str, model: ModelConfig) -> str:
    return f"models.{name}.{'ema_of' if model.ema_of else 'copy_of'}"


def check_copies(models: Mapping[str, ModelConfig]) -> None:
    for name, model in models.items():
        if model.copy_of and model.ema_of:
            raise InputError(f"Set models.{name}.copy_of or models.{name}.ema_of, not both.")
        if model.from_base and not model.copy_of:
            raise InputError(f"models.{name}.from_base applies only to a model with copy_of.")
        for option in ("path", "_target_", "args", "methods") if model.source else ():
            if getattr(model, option):
                raise InputError(
                    f"models.{name}.{option} does not apply: {name} takes its class and weights from {model.source}. "
                    f"Set it there, or set {source_key(name, model)}=null."
                )
        if model.ema_of and model.mode != "frozen" and model.lr:
            raise InputError(f"{name} is an EMA of {model.ema_of}, and is never trained. Remove its mode and lr.")
        if model.ema_of and (model.ema is False or model.ema is None):
            raise InputError(f"models.{name}.ema_of needs a decay, such as models.{name}.ema=0.999.")


def resolve_sources(models: Mapping[str, ModelConfig], denoiser: str) -> None:
    """Afterwards each source is the name of a model, and no chain of them is a circle."""
    for name, model in models.items():
        if model.source == DENOISER and DENOISER not in models and denoiser:
            setattr(model, "ema_of" if model.ema_of else "copy_of", denoiser)
        if model.source and model.source not in models:
            raise InputError(
                f"{source_key(name, model)}: there is no model '{model.source}'. {suggest(model.source, models)}"
            )
    for name, model in models.items():
        chain = [name]
        while source := models[chain[-1]].source:
            if source in chain:
                raise InputError(f"{source_key(name, model)} leads in a circle: {' -> '.join([*chain, source])}.")
            chain.append(source)
        if model.ema_of and not models[model.ema_of].trained:
            raise InputError(
                f"models.{name}.ema_of={model.ema_of}, which is not trained. For a frozen copy, use copy_of."
            )


def inherit(name: str, model: ModelConfig, source: ModelConfig) -> None:
    """A copy takes the precision of its source's weights, unless it has its own, so that they can share them."""
    if model.copy_of:
        model.dtype = model.dtype or source.dtype
        model.quantize = model.quantize or (None if model.mode == "train" else source.quantize)
        model.helper_lora = model.helper_lora if model.helper_lora.path else copy.copy(source.helper_lora)
        return
    if model.mode not in ("frozen", source.mode):
        raise InputError(f"models.{name}.mode={model.mode} does not apply: an EMA has the mode of {model.ema_of}.")
    _mirror(model, source)


def mirror_averages(models: Mapping[str, ModelConfig]) -> None:
    for model in models.values():
        if model.ema_of:
            _mirror(model, models[model.ema_of])


def _mirror(average: ModelConfig, source: ModelConfig) -> None:
    for option in MIRRORED:
        setattr(average, option, copy.deepcopy(getattr(source, option)))

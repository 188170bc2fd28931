"""The `optimizer` and `schedule` settings."""

from dataclasses import dataclass, field
from typing import Any

from trainer.fields import bounded, one_of, ruled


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

"""The `checkpoint` settings."""

from dataclasses import dataclass

from trainer.fields import bounded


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

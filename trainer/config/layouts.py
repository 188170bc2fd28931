"""Settings that a run chooses for itself, which change its speed and memory and not its result."""

import copy
from typing import Any

from trainer.config.schema import Config
from trainer.models.copies import mirror_averages

Layout = dict[str, Any]
"""Config keys and their values."""
MICRO_BATCH = "train.micro_batch_size"


def _holder(config: Config, key: str) -> tuple[Any, str]:
    section, *_, leaf = parts = key.split(".")
    return config.models[parts[1]] if section == "models" else getattr(config, section), leaf


def value_of(config: Config, key: str) -> Any:
    return getattr(*_holder(config, key))


def apply_layout(config: Config, layout: Layout) -> Config:
    for key, value in layout.items():
        setattr(*_holder(config, key), value)
    mirror_averages(config.models)
    return config


def with_layout(config: Config, layout: Layout) -> Config:
    return apply_layout(copy.deepcopy(config), layout)


def changes_to(config: Config, layout: Layout) -> Layout:
    return {key: value for key, value in layout.items() if value_of(config, key) != value}


def as_overrides(layout: Layout) -> list[str]:
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in layout.items()]

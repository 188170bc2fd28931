"""Finds the layout that costs least speed and fits a memory budget."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trainer.config.copies import mirror
from trainer.config.schema import Config
from trainer.planning.trace import Estimate
from trainer.sharding.plan import ModelPlan

Layout = dict[str, Any]
"""Config keys and their values."""
MICRO_BATCH = "train.micro_batch_size"
_ALLOCATOR_SHARE, _LIBRARY_BYTES = 0.1, 1e9


def room_for_tensors(device_bytes: float) -> float:
    """Less a share for the allocator's slack, and what CUDA, cuDNN and NCCL take for themselves."""
    return device_bytes * (1 - _ALLOCATOR_SHARE) - min(_LIBRARY_BYTES, device_bytes / 8)


def micro_batch_sizes(share: int) -> list[int]:
    """From the largest down. Any other size would take as many micro-steps as a smaller one, and pad them."""
    return sorted({-(-share // micro_steps) for micro_steps in range(1, share + 1)}, reverse=True)


def ladder(plans: Mapping[str, ModelPlan], devices: int, share: int, fixed: Collection[str]) -> list[Layout]:
    """From the fastest layout to the most frugal, one model at a time, the largest first. `fixed` keys stay."""
    names = sorted((name for name in plans if not plans[name].ema_of), key=lambda name: -plans[name].parameters)

    def together(name: str, option: str, value: Any) -> Layout:
        """Copies that share their frozen weights must hold them in the same way."""
        sharing = [other for other in names if plans[name].base_holder == plans[other].base_holder is not None]
        return {f"models.{each}.{option}": value for each in sharing or [name]}

    fastest: list[Layout] = [{MICRO_BATCH: share}]
    moves: list[Layout] = []
    if devices > 1:
        fastest += [together(name, "strategy", "replicate") for name in names]
        moves += [together(name, "strategy", "grad_op") for name in names if plans[name].mode == "train"]
        moves += [together(name, "strategy", "full") for name in names]
    moves += [{MICRO_BATCH: size} for size in micro_batch_sizes(share)[1:]]
    moves += [{f"models.{name}.activation_checkpointing": True} for name in names]
    moves += [together(name, "offload", True) for name in names]

    def is_free(move: Layout) -> bool:
        return not any(key in fixed or f"fsdp.{key.rpartition('.')[2]}" in fixed for key in move)

    rungs = [{key: value for move in filter(is_free, fastest) for key, value in move.items()}]
    for move in filter(is_free, moves):
        rungs += [rungs[-1] | move] if rungs[-1] | move != rungs[-1] else []
    return rungs


def _holder(config: Config, key: str) -> tuple[Any, str]:
    section, *_, leaf = parts = key.split(".")
    return config.models[parts[1]] if section == "models" else getattr(config, section), leaf


def apply_layout(config: Config, layout: Layout) -> Config:
    for key, value in layout.items():
        setattr(*_holder(config, key), value)
    for name, source in config.ema_models.items():
        mirror(config.models[name], config.models[source])
    return config


def with_layout(config: Config, layout: Layout) -> Config:
    return apply_layout(copy.deepcopy(config), layout)


def changes_to(config: Config, layout: Layout) -> Layout:
    return {key: value for key, value in layout.items() if getattr(*_holder(config, key)) != value}


def as_overrides(layout: Layout) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in layout.items()]


def cheapest_that_fits(
    rungs: list[Layout],
    budget: float,
    estimate: Callable[[Layout], Estimate],
    at_least: Callable[[Layout], float] = lambda layout: 0.0,
) -> tuple[Layout | None, Estimate]:
    """With no layout that fits, the estimate is of the most frugal one. `at_least` is a cheap lower bound."""
    sizes = sorted({rung[MICRO_BATCH] for rung in rungs if MICRO_BATCH in rung}, reverse=True)
    layouts: list[Layout] = []
    for rung in rungs:  # checkpointing or offload may make room for a larger micro-batch again
        resized = [rung | {MICRO_BATCH: size} for size in sizes if size >= rung[MICRO_BATCH]] or [rung]
        layouts += [layout for layout in resized if layout not in layouts]
    for layout in layouts[:-1]:
        if at_least(layout) <= budget and (tried := estimate(layout)).peak <= budget:
            return layout, tried
    tried = estimate(layouts[-1])
    return layouts[-1] if tried.peak <= budget else None, tried

"""Finds the layout that costs least speed and fits a memory budget."""

import bisect
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trainer.config.schema import Config
from trainer.planning.trace import Estimate
from trainer.sharding.plan import ModelPlan

Layout = dict[str, Any]
"""Config keys and their values."""
_MICRO_BATCH = "train.micro_batch_size"


def ladder(plans: Mapping[str, ModelPlan], devices: int, share: int, fixed: Collection[str]) -> list[Layout]:
    """From the fastest layout to the most frugal, one model at a time, the largest first. `fixed` keys stay."""
    names = sorted(plans, key=lambda name: -plans[name].parameters)
    trained = [name for name in names if plans[name].trained]
    fastest: Layout = {_MICRO_BATCH: share}
    fastest |= {f"models.{name}.strategy": "replicate" for name in names} if devices > 1 else {}
    moves: list[tuple[str, Any]] = []
    if devices > 1:
        moves += [(f"models.{name}.strategy", "grad_op") for name in trained if plans[name].mode == "train"]
        moves += [(f"models.{name}.strategy", "full") for name in names]
    while share > 1:
        moves.append((_MICRO_BATCH, share := -(-share // 2)))
    moves += [(f"models.{name}.activation_checkpointing", True) for name in names if len(plans[name].units) > 1]
    moves += [(f"models.{name}.offload", True) for name in names]

    def is_free(key: str) -> bool:
        return key not in fixed and f"fsdp.{key.rpartition('.')[2]}" not in fixed

    rungs = [{key: value for key, value in fastest.items() if is_free(key)}]
    for key, value in moves:
        rungs += [rungs[-1] | {key: value}] if is_free(key) else []
    return rungs


def with_layout(config: Config, layout: Layout) -> Config:
    changed = copy.deepcopy(config)
    for key, value in layout.items():
        section, *_, leaf = parts = key.split(".")
        setattr(changed.models[parts[1]] if section == "models" else getattr(changed, section), leaf, value)
    return changed


def cheapest_that_fits(
    rungs: list[Layout], budget: float, estimate: Callable[[Layout], Estimate]
) -> tuple[Layout | None, Estimate]:
    """With no layout that fits, the estimate is of the most frugal one."""
    known = functools.cache(lambda items: estimate(dict(items)))

    def first_of(layouts: list[Layout]) -> Layout | None:
        at = bisect.bisect_left(layouts, True, key=lambda layout: known(tuple(layout.items())).peak <= budget)
        return layouts[at] if at < len(layouts) else None

    found = first_of(rungs)
    if found and _MICRO_BATCH in found:  # checkpointing or offload may have made room for a larger one again
        sizes = sorted({rung[_MICRO_BATCH] for rung in rungs if rung[_MICRO_BATCH] > found[_MICRO_BATCH]}, reverse=True)
        found = first_of([found | {_MICRO_BATCH: size} for size in sizes]) or found
    return found, known(tuple((rungs[-1] if found is None else found).items()))

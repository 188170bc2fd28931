"""Checks the settings for speed against the devices and the plans, which the config alone does not tell."""

import operator
from collections.abc import Collection

from trainer.backends.world import World
from trainer.config.checks import CUDA_SWITCHES
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.reporting.console import Console
from trainer.sharding.plan import ModelPlan
from trainer.training.assembly import uses_graphs


def check_tuning(config: Config, world: World, plans: Collection[ModelPlan], console: Console) -> None:
    if uses_graphs(config, world) and (wrapped := [plan.name for plan in plans if plan.wrapped]):
        raise InputError(
            f"backend.cuda_graphs cannot capture a model that is sharded or offloaded: {', '.join(wrapped)}. "
            "Set fsdp.strategy=replicate with no offload, or backend.cuda_graphs=false."
        )
    if config.backend.memory_gb and config.train.micro_batch_size is None and config.backend.name == "auto":
        console.warn("backend.memory_gb has no effect: train.micro_batch_size is not auto.")
    if config.fsdp.unit_params is not None and world.device_count == 1 and not any(plan.wrapped for plan in plans):
        console.warn("fsdp.unit_params has no effect: nothing is sharded on one device.")
    for key in CUDA_SWITCHES if world.backend != "cuda" else ():
        if operator.attrgetter(key)(config):
            console.warn(f"{key} has no effect: it is a setting of CUDA.")

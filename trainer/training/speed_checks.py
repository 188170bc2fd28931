"""Checks the settings for speed against the devices and the plans, which the config alone does not tell."""

from collections.abc import Collection

from trainer.config.schema import Config
from trainer.distributed import xla, xla_attention
from trainer.distributed.world import World
from trainer.errors import InputError, no_effect
from trainer.reporting.console import Console
from trainer.sharding.batch_norm import batch_norms
from trainer.sharding.plan import ModelPlan
from trainer.training.assembly import Blueprint, uses_graphs


def graph_obstacle(blueprint: Blueprint) -> str | None:
    root = blueprint.root
    if wrapped := [plan.name for plan in blueprint.plans.values() if plan.wrapped]:
        return (
            f"a model that is sharded or offloaded: {', '.join(wrapped)}. "
            "Set fsdp.strategy=replicate with no offload, or backend.cuda_graphs=false."
        )
    if blueprint.engine.world.dims.data_size > 1 and (
        names := [name for name in root.trained if batch_norms(root[name])]
    ):
        return f"BatchNorm across ranks, which {', '.join(names)} has. Set backend.cuda_graphs=false."
    return None


def _check_recomputation(config: Config, plans: Collection[ModelPlan], console: Console) -> None:
    """The setting for all models passes over one that has no blocks. A model's own setting is refused."""
    has_effect = any(plan.recomputed for plan in plans)
    for plan in plans:
        if plan.recomputed or not config.models[plan.name].recomputes:
            continue
        problem = f"{plan.name} has no repeated blocks to recompute. Name some in models.{plan.name}.wrap.classes."
        if not config.fsdp.activation_checkpointing:
            raise InputError(f"models.{plan.name}.activation_checkpointing: {problem}")
        if plan.parameters >= config.fsdp.small_params or not has_effect:
            console.warn(f"fsdp.activation_checkpointing: {problem}")


def check_speed_settings(config: Config, world: World, blueprint: Blueprint, console: Console) -> None:
    plans = blueprint.plans.values()
    _check_recomputation(config, plans, console)
    if uses_graphs(config, world) and (obstacle := graph_obstacle(blueprint)):
        raise InputError(f"backend.cuda_graphs cannot capture {obstacle}")
    if config.fsdp.unit_params is not None and world.dims.device_count == 1 and not any(plan.wrapped for plan in plans):
        console.warn(no_effect("fsdp.unit_params", "nothing is sharded on one device"))
    on_tpu = world.backend == "xla" and xla.has_tpu()
    if on_tpu and config.backend.tpu_flash_attention and not xla_attention.can_trace_kernel():
        console.warn("Flash attention needs jax, which the `tpu` extra installs. Attention will take more memory.")
    if not on_tpu and not config.backend.tpu_flash_attention:
        console.warn(no_effect("backend.tpu_flash_attention", "this run is not on a TPU"))

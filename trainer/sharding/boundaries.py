"""The steps that an engine written against version 0.1 applies one by one. A new engine calls `transform`."""

from collections.abc import Callable

from torch import nn

from trainer.sharding.entry import Caller, entry_of, tensors_in
from trainer.sharding.plan import ModelPlan
from trainer.sharding.transforms import checkpoint_eagerly, compile_blocks, recompute_blocks

__all__ = ["checkpoint_eagerly", "compile_blocks", "recompute_blocks", "tensors_in"]


def cast_inputs(model: nn.Module, plan: ModelPlan) -> None:
    entry_of(model, plan)


def skip_autograd(model: nn.Module, plan: ModelPlan, is_idle: Callable[[], bool]) -> None:
    entry_of(model, plan).is_idle = lambda: plan.trained and is_idle()


def route_methods(model: nn.Module, plan: ModelPlan, entry: Callable[[], Caller]) -> None:
    entry_of(model, plan).outer = entry


def wrap_entries(model: nn.Module, plan: ModelPlan, wrap: Callable[[Caller], Caller]) -> None:
    for name in ("forward", *plan.traits.methods):
        setattr(model, name, wrap(getattr(model, name)))

"""What is done to a model before it is sharded. All are applied from outside, so no parameter changes its name."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.models.composite import Composite
from trainer.sharding.boundaries import Caller, cast_inputs, route_methods, skip_autograd, wrap_entries
from trainer.sharding.plan import ModelPlan

RunCheckpointed = Callable[[nn.Module, Caller, tuple[Any, ...], dict[str, Any]], Any]


def checkpoint_eagerly(block: nn.Module, forward: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def transform(root: Composite, plan: ModelPlan, run_checkpointed: RunCheckpointed = checkpoint_eagerly) -> None:
    """Each wraps the ones before it. Adapters come first, when the model is built, and sharding comes last."""
    model = root[plan.name]
    compile_blocks(model, plan)
    recompute_blocks(model, plan, run_checkpointed)
    use_channels_last(model, plan)
    cast_inputs(model, plan)
    skip_autograd(model, plan, is_idle=lambda: plan.name not in root.updating)
    name_in_profiles(model, plan)
    route_methods(model, plan, entry=lambda: root[plan.name])


def compile_blocks(model: nn.Module, plan: ModelPlan) -> None:
    if plan.compiled:
        import torch._dynamo

        # Blocks of one class share their code, and each width, bucket and mode of it is a version of its own.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    for path in plan.compiled:
        block = model.get_submodule(path)
        block.forward = torch.compile(block.forward, dynamic=False)


def recompute_blocks(model: nn.Module, plan: ModelPlan, run_checkpointed: RunCheckpointed) -> None:
    """Activation checkpointing."""

    def recomputing(block: nn.Module, forward: Caller) -> Caller:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (
                run_checkpointed(block, forward, args, kwargs) if torch.is_grad_enabled() else forward(*args, **kwargs)
            )

        return call

    for path in plan.recomputed:
        block = model.get_submodule(path)
        block.forward = recomputing(block, block.forward)


def use_channels_last(model: nn.Module, plan: ModelPlan) -> None:
    """Of activations only: FSDP2 refuses such weights, and a convolution follows its input.

    Attention and some norms give the usual layout back, so each convolution asks again. That is free where it holds.
    """

    def convert(convolution: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args)

    for module in model.modules() if plan.channels_last else ():
        if type(module) is nn.Conv2d:
            module.register_forward_pre_hook(convert)


def name_in_profiles(model: nn.Module, plan: ModelPlan) -> None:
    wrap_entries(model, plan, torch.profiler.record_function(plan.name))

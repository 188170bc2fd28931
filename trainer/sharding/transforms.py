"""What is done to a model before it is sharded. All are applied from outside, so no parameter changes its name."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.sharding.composite import Composite
from trainer.sharding.context_parallel import in_the_same_call, split_tokens
from trainer.sharding.entry import Caller, autocast_of, entry_of
from trainer.sharding.plan import REST, ModelPlan
from trainer.sharding.precision import TORCH_DTYPES, is_in_the_loss
from trainer.sharding.quantization import QuantizedLinear, nf4_pairs
from trainer.sharding.state.slots import Slot, copy_of
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.streaming import Streamer

RunCheckpointed = Callable[[nn.Module, Caller, tuple[Any, ...], dict[str, Any]], Any]
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value", "layer_past")


def checkpoint_eagerly(block: nn.Module, forward: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # torch restores the RNG state only of devices that it finds in the positional arguments, and Flux and its kin call
    # their blocks by keyword. Without the marker, the recomputation would draw other dropout masks on a GPU.
    on_device = (value for value in kwargs.values() if isinstance(value, torch.Tensor) and not value.is_cpu)
    marker = next((value.new_empty(0) for value in on_device), None)
    return checkpoint(lambda _, *inputs: forward(*inputs, **kwargs), marker, *args, use_reentrant=False)


def transform(
    root: Composite,
    plan: ModelPlan,
    state: StateTracker,
    run_checkpointed: RunCheckpointed = checkpoint_eagerly,
    streamer: Streamer | None = None,
) -> None:
    """From the inside out. Adapters come first, when the model is built, and sharding comes last."""
    model = root[plan.name]
    quantize_layers(model, plan)
    use_dense_gradients(model)
    keep_modules_in_fp32(model, plan)
    use_channels_last(model, plan)
    compile_blocks(model, plan)
    if streamer:
        stream_blocks(model, plan, streamer)
    recompute_blocks(model, plan, state, run_checkpointed)
    split_tokens(model, plan, state.world.dims.context)
    entry = entry_of(model, plan)
    entry.is_idle = lambda: plan.trained and plan.name not in root.updating
    entry.outer = lambda: root[plan.name]
    if streamer and plan.streamed:
        model.forward = streamer.around_model(model, model.forward)


def quantize_layers(model: nn.Module, plan: ModelPlan) -> None:
    for path in plan.quantized:
        QuantizedLinear.convert(model.get_submodule(path), str(plan.quantize))
    if plan.quantize == "nf4":  # now, since a step may be traced or captured
        nf4_pairs(torch.empty(0, device=plan.device_type).device, TORCH_DTYPES[plan.dtypes.compute])


def use_dense_gradients(model: nn.Module) -> None:
    """A sparse gradient can be neither reduce-scattered nor clipped, and the dense one has the same values."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def keep_modules_in_fp32(model: nn.Module, plan: ModelPlan) -> None:
    """`_keep_in_fp32_modules`, whose operators autocast would otherwise cast back."""

    def exact(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def in_fp32(forward: Caller) -> Caller:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(plan.device_type, enabled=False):
                return forward(*map(exact, args), **{name: exact(value) for name, value in kwargs.items()})

        return call

    for path in plan.fp32_modules:
        module = model.get_submodule(path)
        module.forward = in_fp32(module.forward)


def use_channels_last(model: nn.Module, plan: ModelPlan) -> None:
    """Of activations only: FSDP2 refuses such weights, and a convolution follows its input.

    Attention and some norms give the usual layout back, so each convolution asks again. That is free where it holds.
    """

    def convert(convolution: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args)

    for module in model.modules() if plan.channels_last else ():
        if type(module) is nn.Conv2d:
            module.register_forward_pre_hook(convert)


def compile_blocks(model: nn.Module, plan: ModelPlan) -> None:
    if plan.compiled:
        import torch._dynamo
        import torch._inductor.config

        torch._inductor.config.fallback_random = True  # so that dropout draws the masks of the eager block
        # Blocks of one class share their code, and each width, bucket and mode of it is a version of its own.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    for path in plan.compiled:
        block = model.get_submodule(path)
        block.forward = torch.compile(block.forward, dynamic=False)


def stream_blocks(model: nn.Module, plan: ModelPlan, streamer: Streamer) -> None:
    for path in set(plan.streamed) - {REST}:
        block = model.get_submodule(path)
        block.forward = streamer.around_block(block, block.forward)


def recompute_blocks(model: nn.Module, plan: ModelPlan, state: StateTracker, run_checkpointed: RunCheckpointed) -> None:
    """Activation checkpointing."""

    def recomputing(block: nn.Module, forward: Caller) -> Caller:
        slots = state.slots_in(block)

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            repeatable = _from_the_same_state(forward, slots) if slots else forward
            args = tuple(None if _is_empty_cache(value) else value for value in args)
            kwargs |= {name: None for name in _CACHE_ARGUMENTS if _is_empty_cache(kwargs.get(name))}
            # A recomputation remembers autocast, which a block that the loss calls itself does not have yet.
            with autocast_of(plan) if is_in_the_loss() else nullcontext():
                return run_checkpointed(block, in_the_same_call(repeatable), args, kwargs)

        return call

    for path in plan.recomputed:
        block = model.get_submodule(path)
        block.forward = recomputing(block, block.forward)


def _from_the_same_state(forward: Caller, slots: list[Slot]) -> Caller:
    """A recomputation starts from the state that the first call saw, and its changes to it are dropped."""
    before, is_first = [copy_of(slot.visible()) for slot in slots], True

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        with ExitStack() as stack:
            for slot, value in () if is_first else zip(slots, before, strict=True):
                stack.enter_context(slot.showing(value))
            is_first = False
            return forward(*args, **kwargs)

    return call


def _is_empty_cache(value: Any) -> bool:
    """transformers hands each layer a key-value cache by default, to which a recomputation would add again."""
    return hasattr(value, "get_seq_length") and not value.get_seq_length()

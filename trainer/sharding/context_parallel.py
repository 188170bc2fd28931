"""Context parallelism: inside a model's call, each rank of a group holds a part of the sample's tokens.

Attention is that of DeepSpeed-Ulysses (Jacobs et al. 2023): a rank trades its tokens of all heads for all tokens of
some heads, attends, and trades back. Outside the call, all ranks of the group hold the same whole tensors.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.distributed.collectives import ContextGroup
from trainer.errors import InputError, RunError
from trainer.seeding import derive_seed, same_draws_on_all_ranks
from trainer.sharding.entry import Caller, positional_names
from trainer.sharding.modules import has_dropout
from trainer.sharding.plan import ContextPlan, Cut, ModelPlan
from trainer.torch_internals import tree_map_only

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Attention of (query, key, value, mask), with the first three as (batch, tokens, heads, width)."""


@dataclass
class _Call:
    """Of a model whose tokens are split."""

    model: str
    plan: ContextPlan
    group: ContextGroup
    tokens: dict[str, int] = field(default_factory=dict)
    """The whole length of each stream that has been split so far. From it, a rank knows what the others hold."""

    def lengths(self, *streams: str) -> list[int]:
        """How many tokens of these streams each rank has."""
        parts = [self.group.parts(self.tokens[stream]) for stream in streams]
        return [sum(own[rank] for own in parts) for rank in range(self.group.size)]

    def holds(self, tensor: Any, dim: int, *streams: str) -> bool:
        """Whether that is as long as this rank's part of the streams."""
        if not (isinstance(tensor, Tensor) and tensor.ndim > dim and all(each in self.tokens for each in streams)):
            return False
        return tensor.shape[dim] == self.lengths(*streams)[self.group.rank]

    def split(self, value: Any, cut: Cut) -> Any:
        # A tensor with another number of dimensions, such as one timestep for a whole sample, has no tokens.
        if not isinstance(value, Tensor) or cut.ndim not in (None, value.ndim):
            return value
        length = value.shape[cut.dim]
        if length < self.group.size:
            raise InputError(
                f"context_parallel={self.group.size} is more than the {length} token(s) of '{cut.place}' in "
                f"{self.model}. Use a smaller degree."
            )
        if cut.place in self.plan.streams:
            self.tokens[str(cut.place)] = length
        return self.group.own_part(value, cut.dim)

    def gather(self, value: Tensor, cut: Cut) -> Tensor:
        stream = self.plan.streams[-1]
        if not self.holds(value, cut.dim, stream):
            raise RunError(f"The plan of {self.model} gathers '{cut.path}', whose output is not a part of {stream}.")
        return self.group.all_gather(value, cut.dim, self.lengths(stream))


_current: ContextVar[_Call | None] = ContextVar("context_parallel", default=None)


@contextmanager
def _inside(call: _Call | None) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def in_the_same_call(forward: Caller) -> Caller:
    """For a block that is recomputed after its model has returned, and maybe been called with other lengths."""
    call = _current.get()
    return _inside(call)(forward) if call else forward


def split_tokens(model: nn.Module, plan: ModelPlan, group: ContextGroup | None) -> None:
    """A module that the loss calls itself, outside the model's `forward`, computes with whole tensors on every rank."""
    context = plan.context
    if not (context and group):
        return
    for path in dict.fromkeys(cut.path for cut in (*context.splits, *context.gathers)):
        module = model.get_submodule(path)
        splits = [cut for cut in context.splits if cut.path == path]
        gathers = [cut for cut in context.gathers if cut.path == path]
        module.forward = _cutting(module.forward, splits, gathers)
    forward, draws = model.forward, has_dropout(model)

    def shared(value: Tensor) -> Tensor:
        return group.replicated(value) if value.requires_grad else value

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, shared, (args, kwargs))
        masks = _own_masks(group, plan.device_type) if draws and model.training else nullcontext()
        with masks, _inside(_Call(plan.name, context, group)):
            return forward(*args, **kwargs)

    model.forward = call


@contextmanager
def _own_masks(group: ContextGroup, device_type: str) -> Iterator[None]:
    """The ranks draw masks for other tokens, and for other numbers of them. Afterwards they must draw alike again."""
    seed = derive_seed(torch.get_rng_state().numpy(force=True).tobytes().hex(), group.rank)
    with same_draws_on_all_ranks(seed, torch.device(device_type)):
        yield
    torch.rand(())  # so that the next call has other masks


def _cutting(forward: Caller, splits: list[Cut], gathers: list[Cut]) -> Caller:
    names = positional_names(forward)
    of_inputs = {cut.place: cut for cut in splits if isinstance(cut.place, str)}
    of_outputs = [cut for cut in splits if isinstance(cut.place, int)]

    @functools.wraps(forward)
    def cut_forward(*args: Any, **kwargs: Any) -> Any:
        call = _current.get()
        if call is None:
            return forward(*args, **kwargs)

        def own(name: str, value: Any) -> Any:
            return call.split(value, of_inputs[name]) if name in of_inputs else value

        args = (*map(own, names, args), *args[len(names) :])
        result = forward(*args, **{name: own(name, value) for name, value in kwargs.items()})
        if not (of_outputs or gathers):
            return result
        outputs = [result] if isinstance(result, Tensor) else list(result)
        for cuts, change in (of_outputs, call.split), (gathers, call.gather):
            for cut in cuts:
                outputs[int(cut.place)] = change(outputs[int(cut.place)], cut)
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs)

    return cut_forward


@torch.compiler.disable
def attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention among all tokens that are split, from this rank's. They arrive rank by rank, which changes nothing."""
    call = _current.get()
    if call is None:
        return kernel(query, key, value, mask)
    group, lengths = call.group, call.lengths(*call.tokens)
    is_of_keys = mask is None or (mask.shape[-1] == key.shape[1] and mask.shape[1:-1].numel() == 1)
    if not (call.holds(query, 1, *call.tokens) and query.shape[:3] == key.shape[:3] and is_of_keys):
        raise RunError(
            f"context_parallel cannot split the attention of {call.model}. It must be among all the tokens that the "
            "model's plan splits, with a key for each head and no mask but one of keys. Set context_parallel=1."
        )
    heads = group.parts(query.shape[2])
    query, key, value = (group.all_to_all(each.split(heads, 2), 1, lengths) for each in (query, key, value))
    if mask is not None:
        mask = group.all_gather(mask, mask.ndim - 1, lengths)
    # A rank with no head has an empty result, through which it still joins the collectives of the backward pass.
    attended = kernel(query, key, value, mask) if heads[group.rank] else value + (query + key).sum()
    return group.all_to_all(attended.split(lengths, 1), 2, heads)


def with_all_tokens(path: str, output: Any) -> Any:
    """What a module that has just been called would have returned in one process."""
    call = _current.get()
    if call is None:
        return output
    outputs = output if isinstance(output, tuple) else (output,)
    streams = [stream for stream in call.plan.streams if stream in call.tokens][-len(outputs) :]
    are_streams = len(outputs) == len(streams) and all(map(lambda o, s: call.holds(o, 1, s), outputs, streams))
    if path not in call.plan.blocks or not are_streams:
        raise InputError(
            f"Under context_parallel, the output of '{path}' in {call.model} cannot be read. Name one of its blocks "
            f"that returns each stream of tokens apart, such as '{call.plan.blocks[0]}'."
        )
    whole = [call.group.all_gather(own, 1, call.lengths(stream)) for own, stream in zip(outputs, streams, strict=True)]
    return tuple(whole) if isinstance(output, tuple) else whole[0]

"""Reads how a diffusers model wants its tokens split, from its `_cp_plan`, and leads its attention to ours.

diffusers' own context parallelism is made for inference on GPUs, so only its declarations are used.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from trainer.errors import InputError, RunError
from trainer.sharding.context_parallel import attend
from trainer.sharding.plan import ContextPlan, Cut

_STREAMS = ("encoder_hidden_states", "hidden_states")
_SPLIT = "split over ranks"
"""Stands in for a processor's `ParallelConfig`, which it passes to those attention calls whose keys are split."""


def has_context_plan(model: nn.Module) -> bool:
    return bool(getattr(model, "_cp_plan", None))


def prepare_for_splitting(name: str, model: Any, blocks: tuple[str, ...]) -> ContextPlan:
    """For a model that `has_context_plan`."""
    splits, gathers = [], []
    for pattern, entry in model._cp_plan.items():
        for path in _paths(name, model, pattern):
            if isinstance(entry, dict):
                splits += [_split(name, path, place, how) for place, how in entry.items()]
            else:
                outputs = enumerate(entry if isinstance(entry, list | tuple) else [entry])
                gathers += [Cut(path, at, how.gather_dim, how.expected_dims) for at, how in outputs if how]
    if not (gathers and any(cut.place == _STREAMS[-1] for cut in splits)):
        raise _refusal(name, f"its _cp_plan must split an argument '{_STREAMS[-1]}', and gather an output")
    _lead_attention(name, model)
    return ContextPlan(tuple(splits), tuple(gathers), _STREAMS, blocks)


def _paths(name: str, model: nn.Module, pattern: str) -> list[str]:
    wanted = pattern.split(".")

    def is_named(parts: list[str]) -> bool:
        return len(parts) == len(wanted) and all(each in ("*", part) for each, part in zip(wanted, parts, strict=True))

    paths = [path for path, _ in model.named_modules() if is_named(path.split("."))]
    if not paths:
        raise _refusal(name, f"its _cp_plan names a module '{pattern}', which it does not have")
    return paths


def _split(name: str, path: str, place: str | int, how: Any) -> Cut:
    if isinstance(how, list | tuple) or how.split_output != isinstance(place, int):
        raise _refusal(name, f"in its _cp_plan, '{place}' of '{path}' is neither one argument nor one output")
    return Cut(path, place, how.split_dim, how.expected_dims)


def _lead_attention(name: str, model: nn.Module) -> None:
    processors = list(_processors(model))
    if not processors:
        raise _refusal(name, "none of its modules has an attention processor")
    for processor in processors:
        file: Any = sys.modules[type(processor).__call__.__module__]
        if not (hasattr(processor, "_parallel_config") and hasattr(file, "dispatch_attention_fn")):
            raise _refusal(name, f"its {type(processor).__name__} does not attend through dispatch_attention_fn")
        processor._parallel_config = _SPLIT
        # For good, since a block may be recomputed at any time. Calls of other models pass through unchanged.
        if not getattr(file.dispatch_attention_fn, "knows_split_tokens", False):
            file.dispatch_attention_fn = _knowing_split_tokens(file.dispatch_attention_fn)


def _processors(model: nn.Module) -> Iterator[Any]:
    return (module.processor for module in model.modules() if getattr(module, "processor", None) is not None)


def _knowing_split_tokens(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(dispatch)
    def attention(*args: Any, parallel_config: Any = None, **options: Any) -> Tensor:
        if parallel_config is not _SPLIT:
            return dispatch(*args, parallel_config=parallel_config, **options)
        return _attend_across_ranks(dispatch, *args, **options)

    attention.knows_split_tokens = True  # type: ignore[attr-defined]
    return attention


def _attend_across_ranks(
    dispatch: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if options.get("is_causal"):
        raise RunError("context_parallel cannot split causal attention. Set context_parallel=1.")
    return attend(functools.partial(dispatch, **options), query, key, value, attn_mask)


def _refusal(name: str, reason: str) -> InputError:
    return InputError(f"context_parallel cannot split the tokens of {name}: {reason}. Set context_parallel=1.")

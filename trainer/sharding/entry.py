"""What happens as a call enters a model, and what is said if sharding makes it fail."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from trainer.errors import RunError
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES, keep_norm_weights_in_fp32, outside_the_loss

Caller = Callable[..., Any]
_EXACT_INPUTS = ("timestep", "timesteps", "sigma", "sigmas", "guidance")
_SIGNS = ("DTensor", "storage of size 0", "data is not allocated", "data was not allocated", "StandIn")
_SIGN_OF_FORWARD_MODE = "the jvp is not returning a view"  # FSDP2's hook on a unit's inputs
_SIGNS_OF_FLAT_PARAMETERS = (
    "must be 2-D",
    "size mismatch",
    "got 1D",
    "got 1-D",
    "at least three dim",
    "not have been used in",
    "function that returns multiple views",
)
_SHARDING_CODE = ("torch/distributed/fsdp/", "torch/distributed/tensor/")
_NOT_CAUSED_BY_SHARDING = ("memory", "Connection", "Broken pipe")


class Entry:
    def __init__(self, model: nn.Module, plan: ModelPlan) -> None:
        self.is_idle: Callable[[], bool] = lambda: False
        """Whether the model trains, but not in this phase."""
        self.outer: Callable[[], Caller] = lambda: model
        """The module that FSDP watches: the model, or its wrapper."""
        self._model, self._plan, self._depth = model, plan, 0
        self._dtype = TORCH_DTYPES[plan.dtypes.compute]
        self._methods = {name: getattr(model, name) for name in ("forward", *plan.traits.methods)}
        self._argument_names = {name: positional_names(method) for name, method in self._methods.items()}
        self._exact = {*_EXACT_INPUTS, *plan.traits.exact_inputs}
        if plan.autocast:
            keep_norm_weights_in_fp32()
        for name, method in self._methods.items():
            call = self._forward if name == "forward" else functools.partial(self._through_forward, name)
            setattr(model, name, _named_like(method, call))
        if plan.dtypes.storage != plan.dtypes.compute:
            # Some models cast to the dtype of a block's weights before calling it, when they are still master weights.
            for path in plan.casting:
                block = model.get_submodule(path)
                block.register_forward_pre_hook(lambda _, args: (*map(self.cast, args[:1]), *args[1:]))

    def _through_forward(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """`forward` is the only call around which FSDP gathers the weights that are in none of the model's blocks."""
        if self._depth:  # called by the model itself
            return self._call(name, args, kwargs)
        return self.outer()(*args, _method=name, **kwargs)[0].value

    def _forward(self, *args: Any, _method: str | Caller = "forward", **kwargs: Any) -> Any:
        """A method's result may hide its tensors from FSDP, as a distribution does, so they are returned beside it."""
        self._depth += 1
        try:
            result = self._call(_method, args, kwargs)
        except Exception as error:
            error.add_note(f"This happened inside the model '{self._plan.name}'.")
            raise
        finally:
            self._depth -= 1
        # The namespace carries the result past FSDP, which rebuilds the containers that it knows.
        return result if _method == "forward" else (SimpleNamespace(value=result), tensors_in(result))

    def _call(self, method: str | Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An idle model needs a graph only to pass gradients on. Switching `requires_grad` off instead would not do:
        # FSDP fixes the gradients' dtypes at the first forward pass.
        is_idle = isinstance(method, str) and self.is_idle()
        needs_no_graph = is_idle and not any(tensor.requires_grad for tensor in tensors_in([*args, *kwargs.values()]))
        with (
            outside_the_loss(),
            torch.profiler.record_function(self._plan.name),
            torch.set_grad_enabled(torch.is_grad_enabled() and not needs_no_graph),
            autocast_of(self._plan),
        ):
            if not isinstance(method, str):
                return method(self._model, *args)
            names = self._argument_names[method]
            args = tuple(self.cast(value, names[at] if at < len(names) else "") for at, value in enumerate(args))
            return self._methods[method](*args, **{name: self.cast(value, name) for name, value in kwargs.items()})

    def cast(self, value: Any, name: str = "") -> Any:
        """Only activations: FSDP's own casting takes every float, so that timestep 997 arrives as 996 in bf16.

        Scalars, vectors (one number a sample), nested containers and exact inputs pass untouched. Under autocast,
        nothing is rounded below fp32 here.
        """
        is_activation = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1
        if not is_activation or name in self._exact:
            return value
        return value.float() if self._plan.autocast and value.itemsize > 2 else value.to(self._dtype)


def entry_of(model: nn.Module, plan: ModelPlan) -> Entry:
    if "_trainer_entry" not in vars(model):
        vars(model)["_trainer_entry"] = Entry(model, plan)
    return vars(model)["_trainer_entry"]


def autocast_of(plan: ModelPlan) -> AbstractContextManager[Any]:
    is_on = plan.autocast or (plan.device_type == "xla" and plan.dtypes.compute != "fp32")
    dtype = TORCH_DTYPES[plan.dtypes.compute]
    return torch.autocast(plan.device_type, dtype, cache_enabled=False) if is_on else nullcontext()


def _named_like(method: Caller, call: Caller) -> Caller:
    """Libraries read the signature of `forward`."""
    return functools.wraps(method)(lambda *args, **kwargs: call(*args, **kwargs))


def positional_names(method: Caller) -> list[str]:
    try:
        parameters = inspect.signature(method).parameters.values()
    except ValueError:  # TorchScript, or an extension
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def tensors_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, nn.Module):
        return []
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", ())
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]


@contextmanager
def explained(plans: Mapping[str, ModelPlan], engine: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if not (names := [name for name, plan in plans.items() if plan.recomputed]):
            raise
        raise RunError(
            f"A block of {' or '.join(names)} computed something else when it was recomputed, as it does if the loss "
            "adds a hook that computes, and removes it again. Set "
            + " ".join(f"models.{name}.activation_checkpointing=false" for name in names)
        ) from error
    except (RuntimeError, AssertionError, NotImplementedError, ValueError) as error:
        sharded = [name for name, plan in plans.items() if plan.wrapped]
        if not sharded or not _is_caused_by_sharding(error, engine):
            raise
        notes = " ".join(getattr(error, "__notes__", ()))
        names = [name for name in sharded if f"'{name}'" in notes] or sharded
        setting = " ".join(f"models.{name}.strategy=replicate models.{name}.offload=false" for name in names)
        advice = "Use fsdp.engine=fsdp2." if engine == "fsdp1" else f"To keep its weights whole, set {setting}."
        reason = str(error).strip().partition("\n")[0]
        raise RunError(
            f"The loss uses {' or '.join(names)} in a way that sharded weights do not allow. {advice}\n"
            f"The traceback is in train.log. It ends with: {reason}"
        ) from error


def _is_caused_by_sharding(error: Exception, engine: str) -> bool:
    text, innermost = str(error), traceback.extract_tb(error.__traceback__)[-1].filename
    signs = (*_SIGNS, _SIGN_OF_FORWARD_MODE, *(_SIGNS_OF_FLAT_PARAMETERS if engine == "fsdp1" else ()))
    if any(sign in text for sign in _NOT_CAUSED_BY_SHARDING):
        return False
    return any(sign in text for sign in signs) or any(folder in innermost for folder in _SHARDING_CODE)

"""Turns an error that sharding caused into a message that names the model and the setting to change."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch.utils.checkpoint import CheckpointError

from trainer.errors import RunError
from trainer.sharding.plan import ModelPlan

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

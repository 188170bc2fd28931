"""State that is not one tensor, such as the task's. It is read as torch reads weights, which runs no code."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainer.errors import RunError
from trainer.optim.saved_state import NUMPY_BUILDERS
from trainer.sharding.state_rules import shown

KEY = "<objects>"
"""Of the tensor that holds their bytes."""
_NUMPY_HOMES = ("numpy", "numpy.core.multiarray", "numpy._core.multiarray")
_NUMPY = [
    *((build, f"{home}.{name}") for name, build in NUMPY_BUILDERS.items() for home in _NUMPY_HOMES),
    (np.ndarray, "no name"),  # torch sets the state only of listed classes, and no pickle can ask for this one
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]


def pack(objects: Mapping[str, Any]) -> torch.Tensor:
    """Refuses what `unpack` could not read."""
    for name, value in objects.items():
        try:
            unpack(_to_bytes({name: value}), torch.device("cpu"))
        except (pickle.PickleError, RunError, TypeError, AttributeError):
            raise RunError(
                f"{shown([name])} cannot go into a checkpoint, which holds only data: tensors, NumPy arrays, numbers, "
                "strings and None, in lists, tuples, sets and dicts."
            ) from None
    return _to_bytes(dict(objects))


def _to_bytes(objects: dict[str, Any]) -> torch.Tensor:
    torch.save(objects, stream := io.BytesIO())
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)


def unpack(packed: torch.Tensor, device: torch.device) -> dict[str, Any]:
    """Tensors that were on an accelerator go to `device`."""

    def place(storage: Any, saved_on: str) -> Any:
        return storage if saved_on == "cpu" else storage.to(device=device)

    try:
        with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
            return torch.load(io.BytesIO(packed.numpy().tobytes()), map_location=place, weights_only=True)
    except (pickle.UnpicklingError, TypeError):
        raise RunError("The state in this checkpoint holds something other than data, and is not read.") from None

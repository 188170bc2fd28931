"""The tensors of a checkpoint, under keys that know no layout.

<model>.<parameter or buffer>
optimizer.<model>.<parameter>.<entry>
ema.<model>.<parameter>.average
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from trainer.errors import InputError, RunError, some_of
from trainer.optim.ema import ENTRY
from trainer.sharding.engine import Engine, LiveState, SavedState

Optimizers = Mapping[str, torch.optim.Optimizer]


def ema_key(model: str, parameter: str) -> str:
    return f"ema.{model}.{parameter}.{ENTRY}"


def collect(
    engine: Engine, models: Collection[str], optimizers: Optimizers, ema: Mapping[str, LiveState]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's tensors, and the optimizer state that is not tensors."""
    entries: dict[str, Any] = {}
    for model in models:
        # Buffers such as batch statistics differ between ranks; rank 0's are the ones that are kept.
        own = engine.weights(model) | (engine.buffers(model) if engine.world.is_main else {})
        entries |= {f"{model}.{name}": tensor for name, tensor in own.items()}
    states = {"optimizer": {model: optimizer.state for model, optimizer in optimizers.items()}, "ema": ema}
    for kind, by_model in states.items():
        for model, live in by_model.items():
            for name, state in engine.to_saved(model, live).items():
                entries |= {f"{kind}.{model}.{name}.{entry}": value for entry, value in state.items()}
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    return tensors, {key: value for key, value in entries.items() if key not in tensors}


def stored_tensors(checkpoint: Path) -> dict[str, TensorStorageMetadata]:
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}


class Restorer:
    """Reads a checkpoint into sharded models. Each rank reads what it needs by itself."""

    def __init__(self, engine: Engine, checkpoint: Path, values: Mapping[str, Any]) -> None:
        self._engine, self._checkpoint, self._values = engine, checkpoint, values
        self._stored = stored_tensors(checkpoint)

    @torch.no_grad()
    def load_weights(self, model: str, *, averaged: bool = False) -> None:
        weights, stored = self._engine.weights(model), self._stored
        targets = {
            ema_key(model, name) if averaged and ema_key(model, name) in stored else f"{model}.{name}": tensor
            for name, tensor in (weights | self._engine.buffers(model)).items()
        }
        if unfit := [key for key, tensor in targets.items() if key not in stored or stored[key].size != tensor.shape]:
            raise InputError(
                f"{self._checkpoint} is of another {model}: it lacks, or has another shape for, {some_of(unfit)}."
            )
        self._load(targets)
        self._engine.set_weights(model, weights)

    @torch.no_grad()
    def read_state(self, kind: str, model: str) -> LiveState:
        """Follows what was stored: a parameter that never had a gradient has no optimizer state."""
        prefix, stored = f"{kind}.{model}.", self._stored
        keys = [key for key in (*stored, *self._values) if key.startswith(prefix)]
        weights = self._engine.weights(model) if keys else {}
        state: SavedState = {}
        targets = {}
        for key in keys:
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            if key in stored and name in weights:
                size, dtype = stored[key].size, stored[key].properties.dtype
                like_weight = size == weights[name].shape
                targets[key] = (
                    self._engine.empty_like(weights[name], dtype) if like_weight else torch.zeros(size, dtype=dtype)
                )
            if name in weights:
                state.setdefault(name, {})[entry] = targets[key] if key in stored else self._values[key]
        self._load(targets)
        return self._engine.to_live(model, state)

    def _load(self, targets: dict[str, torch.Tensor]) -> None:
        with reported(f"Cannot read {self._checkpoint}"):
            dcp.load(targets, checkpoint_id=self._checkpoint, planner=self._engine.load_planner(), no_dist=True)


@contextmanager
def reported(action: str, advice: str = "") -> Iterator[None]:
    """DCP raises one exception that holds every rank's traceback. Users need the cause and the rank."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise RunError(f"{action}: rank {rank}: {_root_cause(cause)}.{advice}") from None
    except OSError as error:
        raise RunError(f"{action}: {_root_cause(error)}.{advice}") from None


def _root_cause(error: BaseException) -> str:
    """torch.save hides a full disk behind an error of its own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, OSError) and cause.strerror:
        return cause.strerror + (f" ({cause.filename})" if cause.filename else "")
    return f"{type(error).__name__}: {error}"

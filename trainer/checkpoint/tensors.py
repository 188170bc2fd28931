"""The tensors of a checkpoint, under keys that know no layout.

<model>.<parameter or buffer>
optimizer.<model>.<parameter>.<entry>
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
from trainer.sharding.engine import Engine, OptimizerState

Optimizers = Mapping[str, torch.optim.Optimizer]


def collect(engine: Engine, models: Collection[str], optimizers: Optimizers) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's tensors, and the optimizer state that is not tensors."""
    entries: dict[str, Any] = {}
    for model in models:
        # Buffers such as batch statistics differ between ranks; rank 0's are the ones that are kept.
        own = engine.weights(model) | (engine.buffers(model) if engine.world.is_main else {})
        entries |= {f"{model}.{name}": tensor for name, tensor in own.items()}
    for model, optimizer in optimizers.items():
        for name, state in engine.optimizer_state(model, optimizer).items():
            entries |= {f"optimizer.{model}.{name}.{entry}": value for entry, value in state.items()}
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    return tensors, {key: value for key, value in entries.items() if key not in tensors}


def stored_tensors(checkpoint: Path) -> dict[str, TensorStorageMetadata]:
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}


@torch.no_grad()
def restore(
    engine: Engine, checkpoint: Path, models: Collection[str], optimizers: Optimizers, values: Mapping[str, Any]
) -> None:
    """Optimizer state follows what was stored: a parameter that never had a gradient has none."""
    stored = stored_tensors(checkpoint)
    for model in models:
        weights = engine.weights(model)
        targets = {f"{model}.{name}": tensor for name, tensor in (weights | engine.buffers(model)).items()}
        if unfit := [key for key, tensor in targets.items() if key not in stored or stored[key].size != tensor.shape]:
            raise InputError(
                f"{checkpoint} is of another {model}: it lacks, or has another shape for, {some_of(unfit)}."
            )
        state: OptimizerState = {}
        prefix = f"optimizer.{model}."
        for key in [key for key in (*stored, *values) if key.startswith(prefix) and model in optimizers]:
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            if key in stored:
                size, dtype = stored[key].size, stored[key].properties.dtype
                like_weight = size == weights[name].shape
                targets[key] = (
                    engine.empty_like(weights[name], dtype) if like_weight else torch.zeros(size, dtype=dtype)
                )
            state.setdefault(name, {})[entry] = targets[key] if key in stored else values[key]
        with reported(f"Cannot read {checkpoint}"):
            # Each rank reads what it needs by itself; there is nothing to agree on.
            dcp.load(targets, checkpoint_id=checkpoint, planner=engine.load_planner(), no_dist=True)
        engine.set_weights(model, weights)
        if state:
            engine.set_optimizer_state(model, optimizers[model], state)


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

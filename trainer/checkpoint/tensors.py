"""The tensors of a checkpoint, under keys that know no layout.

<model>.<parameter or buffer>
optimizer.<model>.<parameter>.<entry>
optimizer.<model>/<section>.<entry>
optimizer.<model>/evaluation.<parameter>
ema.<model>.<parameter>.average
<objects>
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from trainer.checkpoint import objects
from trainer.checkpoint.dcp_storage import Reader, reported
from trainer.errors import InputError, some_of
from trainer.optim.ema import ENTRY
from trainer.optim.evaluation import evaluation_mode, has_modes
from trainer.optim.saved_state import Entries, OptimizerState, put_state, take_state
from trainer.sharding.engine import Engine
from trainer.sharding.saved_tensors import LiveState, SavedState
from trainer.sharding.state.saving import load_values, saved_objects, saved_tensors
from trainer.storage.folders import Folder, folder_at

Optimizers = Mapping[str, torch.optim.Optimizer]
RESERVED_NAMES = ("optimizer", "ema")
"""Keys start with a model's name or with one of these."""
_EVALUATION = "evaluation"


def ema_key(model: str, parameter: str) -> str:
    return f"ema.{model}.{parameter}.{ENTRY}"


def evaluation_key(model: str, parameter: str) -> str:
    """Of the weights that an optimizer's `eval()` gives."""
    return f"optimizer.{model}/{_EVALUATION}.{parameter}"


def result_key(stored: Collection[str], model: str, name: str, *, averaged: bool) -> str | None:
    """Where the value of a parameter or buffer is that samples and exports use."""
    keys = [ema_key(model, name)] * averaged + [evaluation_key(model, name), f"{model}.{name}"]
    return next((key for key in keys if key in stored), None)


def collect(
    engine: Engine, models: Collection[str], optimizers: Optimizers, ema: Mapping[str, LiveState]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's tensors, and the optimizer state that is not tensors."""
    entries: dict[str, Any] = {}
    for model in models:
        own = engine.saved.weights(model) | (engine.saved.buffers(model) if engine.world.is_main else {})
        entries |= {f"{model}.{name}": tensor for name, tensor in own.items()}
    entries |= _changed_state(engine)
    for model, optimizer in optimizers.items():
        entries |= _evaluation_weights(engine, model, optimizer)
        state = take_state(optimizer, _names(engine, model))
        entries |= _under(f"optimizer.{model}.", engine.saved.to_saved(model, state.by_parameter))
        entries |= _under(f"optimizer.{model}/", state.sections)
    for model, averages in ema.items():
        entries |= _under(f"ema.{model}.", engine.saved.to_saved(model, averages))
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    return tensors, {key: value for key, value in entries.items() if key not in tensors}


def _changed_state(engine: Engine) -> dict[str, torch.Tensor]:
    """What forward passes have changed, in frozen models too. The ranks agree on it, and rank 0 writes it."""
    tensors, others = saved_tensors(engine.state), saved_objects(engine.state)
    if others:
        tensors[objects.KEY] = objects.pack(others)
    written = _written_parameters(engine)
    return {name: tensor for name, tensor in tensors.items() if engine.world.is_main or name in written}


def _written_parameters(engine: Engine) -> list[str]:
    return [f"{model}.{name}" for model, plan in engine.plans.items() for name in plan.written]


def _under(prefix: str, state: SavedState) -> dict[str, Any]:
    return {f"{prefix}{name}.{entry}": value for name, entries in state.items() for entry, value in entries.items()}


def _names(engine: Engine, model: str) -> dict[torch.Tensor, str]:
    return {parameter: name for name, parameter in engine.parameters(model).items()}


def _evaluation_weights(engine: Engine, model: str, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """They are saved beside the training weights, since neither gives the other back exactly."""
    if not has_modes(optimizer):
        return {}
    with evaluation_mode(engine, [optimizer]):
        frozen = {name for name, parameter in engine.parameters(model).items() if not parameter.requires_grad}
        weights = engine.saved.weights(model).items()
        return engine.saved.snapshot(
            {evaluation_key(model, name): tensor for name, tensor in weights if name not in frozen}
        )


def stored_tensors(checkpoint: Folder | Path) -> dict[str, TensorStorageMetadata]:
    with reported(f"Cannot read {checkpoint}"):
        entries = Reader(folder_at(checkpoint)).read_metadata().state_dict_metadata
    return {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}


class Restorer:
    """Reads a checkpoint into sharded models. Each rank reads what it needs by itself."""

    def __init__(self, engine: Engine, checkpoint: Folder, values: Mapping[str, Any]) -> None:
        self._engine, self._checkpoint, self._values = engine, checkpoint, values
        self._stored = stored_tensors(checkpoint)

    @torch.no_grad()
    def load_weights(
        self, model: str, *, averaged: bool = False, for_optimizer: bool = False, saved_as: str | None = None
    ) -> None:
        """`for_optimizer` takes the weights that the saved optimizer goes on from, and not its evaluation weights."""
        weights, stored = self._engine.saved.weights(model), self._stored
        targets = {}
        saved_as = saved_as or model
        changing = self._engine.plans[model].state if saved_as == model else ()  # `load_changed_state` reads those
        buffers = {name: buffer for name, buffer in self._engine.saved.buffers(model).items() if name not in changing}
        for name, tensor in (weights | buffers).items():
            key = None if for_optimizer else result_key(stored, saved_as, name, averaged=averaged)
            targets[key or f"{saved_as}.{name}"] = tensor
        if unfit := [key for key, tensor in targets.items() if key not in stored or stored[key].size != tensor.shape]:
            raise InputError(
                f"{self._checkpoint} is of another {model}: it lacks, or has another shape for, {some_of(unfit)}."
            )
        self._load(targets)
        self._engine.saved.set_weights(model, weights)

    @torch.no_grad()
    def load_changed_state(self, *, with_task: bool) -> None:
        """Call it before `load_weights`, which may take the averages of parameters instead."""
        state, stored, device = self._engine.state, self._stored, self._engine.world.device
        current, written = saved_tensors(state), _written_parameters(self._engine)
        parameters = {name: current[name] for name in written if name in stored}
        if unfit := [name for name, parameter in parameters.items() if stored[name].size != parameter.shape]:
            raise InputError(f"{self._checkpoint} is of another model: it has another shape for {some_of(unfit)}.")
        others = {  # a buffer may have grown, or have been None
            name: torch.empty(stored[name].size, dtype=stored[name].properties.dtype)
            for name in (*state.slots, objects.KEY)
            if name in stored and name not in written
        }
        if parameters or others:
            self._load(parameters | others)
        values = objects.unpack(others.pop(objects.KEY), device) if objects.KEY in others else {}
        values |= {
            name: tensor.to(current[name].device if name in current else device) for name, tensor in others.items()
        }
        load_values(state, values, with_task=with_task)

    @torch.no_grad()
    def read_state(self, kind: str, model: str) -> LiveState:
        """Follows what was stored: a parameter that never had a gradient has no optimizer state."""
        prefix, stored = f"{kind}.{model}.", self._stored
        keys = [key for key in (*stored, *self._values) if key.startswith(prefix)]
        weights = self._engine.saved.weights(model) if keys else {}
        state: SavedState = {}
        targets = {}
        for key in keys:
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            if key in stored and name in weights:
                size, dtype = stored[key].size, stored[key].properties.dtype
                like_weight = size == weights[name].shape
                targets[key] = (
                    self._engine.saved.empty_like(weights[name], dtype)
                    if like_weight
                    else torch.zeros(size, dtype=dtype)
                )
            if name in weights:
                state.setdefault(name, {})[entry] = targets[key] if key in stored else self._values[key]
        self._load(targets)
        return self._engine.saved.to_live(model, state)

    def load_optimizer(
        self, model: str, optimizer: torch.optim.Optimizer, *, settings_changed: bool, trusted: bool = False
    ) -> None:
        saved = OptimizerState(self.read_state("optimizer", model), self._read_sections(model), trusted)
        names = _names(self._engine, model)
        dtype = self._stored[f"{model}.{names[self._engine.trained_parameters(model)[0]]}"].properties.dtype
        put_state(self._engine, optimizer, names, saved, saved_dtype=dtype, settings_changed=settings_changed)

    @torch.no_grad()
    def _read_sections(self, model: str) -> dict[str, Entries]:
        """A tensor here has no parameter of its own. If it has the shape of one, it is sharded as that one is."""
        prefix, stored = f"optimizer.{model}/", self._stored
        by_shape = {p.shape: p for p in self._engine.trained_parameters(model) if p.numel() > 1}
        sections: dict[str, Entries] = {}
        targets = {}
        for key in (*stored, *self._values):
            section, _, entry = key.removeprefix(prefix).partition(".")
            if not key.startswith(prefix) or section == _EVALUATION:
                continue
            if key in stored:
                size, dtype = stored[key].size, stored[key].properties.dtype
                like = by_shape.get(size)
                targets[key] = (
                    torch.zeros(size, dtype=dtype) if like is None else self._engine.saved.empty_like(like, dtype)
                )
            sections.setdefault(section, {})[entry] = targets[key] if key in stored else self._values[key]
        if targets:
            self._load(targets)
        return sections

    def _load(self, targets: dict[str, torch.Tensor]) -> None:
        reader, planner = Reader(self._checkpoint), self._engine.saved.load_planner()
        with reported(f"Cannot read {self._checkpoint}"):
            dcp.load(targets, storage_reader=reader, planner=planner, no_dist=True)

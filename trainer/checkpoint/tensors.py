"""The tensors of a checkpoint, under keys that know no layout.

<model>.<parameter or buffer>
optimizer.<model>.<parameter>.<entry>
optimizer.<model>/<section>.<entry>
optimizer.<model>/evaluation.<parameter>
ema.<model>.<parameter>.average
<objects>

In a user's own loop, what was saved under a name has that name in angle brackets in place of `optimizer`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from trainer.checkpoint import objects
from trainer.checkpoint.dcp_storage import Reader, reported
from trainer.errors import InputError, some_of
from trainer.optim.ema import ENTRY, evaluation_mode, has_modes
from trainer.optim.saved_state import Entries, OptimizerState, put_state, take_state
from trainer.optim.updater import parameters_of
from trainer.sharding.engine import Engine, LiveState, SavedState
from trainer.sharding.state.tracker import load_values, saved_objects, saved_tensors
from trainer.storage.folders import Folder, folder_at

Optimizers = Mapping[str, torch.optim.Optimizer]
RESERVED_NAMES = ("optimizer", "ema")
"""Keys start with a model's name or with one of these."""
_EVALUATION = "evaluation"


def evaluation_key(model: str, parameter: str) -> str:
    """Of the weights that an optimizer's `eval()` gives."""
    return f"optimizer.{model}/{_EVALUATION}.{parameter}"


def result_key(stored: Collection[str], model: str, name: str, *, averaged: bool) -> str | None:
    """Where the value of a parameter or buffer is that samples and exports use."""
    keys = [f"ema.{model}.{name}.{ENTRY}"] * averaged + [evaluation_key(model, name), f"{model}.{name}"]
    return next((key for key in keys if key in stored), None)


@dataclass(frozen=True)
class SavedOptimizer:
    """It may step parameters of several models."""

    optimizer: torch.optim.Optimizer
    models: Sequence[str]
    name: str | None = None
    """In a user's own loop. The command line has one optimizer for each model, with its settings in the config."""

    @property
    def kind(self) -> str:
        return f"<{self.name}>" if self.name else "optimizer"

    @property
    def sections(self) -> str:
        return f"{self.kind}/" if self.name else f"{self.kind}.{self.models[0]}/"

    def parameter_names(self, engine: Engine) -> dict[torch.Tensor, str]:
        return {
            parameter: f"{model}.{name}" if self.name else name
            for model in self.models
            for name, parameter in engine.parameters(model).items()
        }

    def entries(self, engine: Engine) -> dict[str, Any]:
        state = take_state(self.optimizer, self.parameter_names(engine), owns_settings=bool(self.name))
        entries = _under(self.sections, state.sections)
        for model in self.models:
            entries |= _under(f"{self.kind}.{model}.", engine.saved.to_saved(model, state.by_parameter))
        return entries


def collect(
    engine: Engine, models: Collection[str], optimizers: Optimizers, ema: Mapping[str, LiveState]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`optimizers` and `ema` are by model."""
    entries = model_entries(engine, models)
    for model, optimizer in optimizers.items():
        entries |= _evaluation_weights(engine, model, optimizer) | SavedOptimizer(optimizer, [model]).entries(engine)
    for model, averages in ema.items():
        entries |= _under(f"ema.{model}.", engine.saved.to_saved(model, averages))
    return split_entries(entries)


def model_entries(engine: Engine, models: Collection[str]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for model in models:
        own = engine.saved.weights(model) | (engine.saved.buffers(model) if engine.world.is_main else {})
        entries |= {f"{model}.{name}": tensor for name, tensor in own.items()}
    return entries | _changed_state(engine)


def split_entries(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's tensors, and the values that go into the state file."""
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


def _evaluation_weights(engine: Engine, model: str, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """They are saved beside the training weights, since neither gives the other back exactly."""
    if not has_modes(optimizer):
        return {}
    with evaluation_mode(engine, [optimizer]):
        frozen = {name for name, parameter in engine.parameters(model).items() if not parameter.requires_grad}
        weights = engine.saved.weights(model).items()
        trained = {evaluation_key(model, name): tensor for name, tensor in weights if name not in frozen}
        return engine.saved.snapshot(trained)


def stored_tensors(checkpoint: Folder | Path) -> dict[str, TensorStorageMetadata]:
    with reported(f"Cannot read {checkpoint}"):
        entries = Reader(folder_at(checkpoint)).read_metadata().state_dict_metadata
    return {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}


class Restorer:
    """Reads a checkpoint into sharded models. Each rank reads what it needs by itself."""

    def __init__(self, engine: Engine, checkpoint: Folder, values: Mapping[str, Any]) -> None:
        self._engine, self._checkpoint, self._values = engine, checkpoint, values
        self.stored = stored_tensors(checkpoint)

    @torch.no_grad()
    def load_weights(
        self, model: str, *, averaged: bool = False, for_optimizer: bool = False, saved_as: str | None = None
    ) -> None:
        """`for_optimizer` takes the weights that the saved optimizer goes on from, and not its evaluation weights."""
        weights, stored = self._engine.saved.weights(model), self.stored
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
        self.load(targets)
        self._engine.saved.set_weights(model, weights)

    @torch.no_grad()
    def load_changed_state(self, *, with_task: bool) -> None:
        """Call it before `load_weights`, which may take the averages of parameters instead."""
        state, stored, device = self._engine.state, self.stored, self._engine.world.device
        current, written = saved_tensors(state), _written_parameters(self._engine)
        parameters = {name: current[name] for name in written if name in stored}
        if unfit := [name for name, parameter in parameters.items() if stored[name].size != parameter.shape]:
            raise InputError(f"{self._checkpoint} is of another model: it has another shape for {some_of(unfit)}.")
        others = {  # a buffer may have grown, or have been None
            name: torch.empty(stored[name].size, dtype=stored[name].properties.dtype)
            for name in (*state.slots, objects.KEY)
            if name in stored and name not in written
        }
        self.load(parameters | others)
        values = objects.unpack(others.pop(objects.KEY), device) if objects.KEY in others else {}
        for name, tensor in others.items():
            values[name] = tensor.to(current[name].device if name in current else device)
        load_values(state, values, with_task=with_task)

    @torch.no_grad()
    def read_state(self, kind: str, model: str) -> LiveState:
        """Follows what was stored: a parameter that never had a gradient has no optimizer state."""
        prefix = f"{kind}.{model}."
        keys = [key for key in (*self.stored, *self._values) if key.startswith(prefix)]
        weights = self._engine.saved.weights(model) if keys else {}
        state: SavedState = {}
        targets: dict[str, torch.Tensor] = {}
        for key in keys:
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            if name in weights:
                state.setdefault(name, {})[entry] = self._entry(key, {weights[name].shape: weights[name]}, targets)
        self.load(targets)
        return self._engine.saved.to_live(model, state)

    def load_saved_optimizer(
        self, target: SavedOptimizer, *, settings_changed: bool = False, trusted: bool = False
    ) -> None:
        engine, first = self._engine, target.models[0]
        by_parameter = {p: own for model in target.models for p, own in self.read_state(target.kind, model).items()}
        saved = OptimizerState(by_parameter, self._read_sections(target), trusted)
        trained = engine.trained_parameters(first)[0]
        key = next(f"{first}.{name}" for name, parameter in engine.parameters(first).items() if parameter is trained)
        names, dtype = target.parameter_names(engine), self.stored[key].properties.dtype
        put_state(engine, target.optimizer, names, saved, saved_dtype=dtype, settings_changed=settings_changed)

    @torch.no_grad()
    def _read_sections(self, target: SavedOptimizer) -> dict[str, Entries]:
        """A tensor here has no parameter of its own. If it has the shape of one, it is sharded as that one is."""
        by_shape = {p.shape: p for p in parameters_of(target.optimizer) if p.numel() > 1}
        sections: dict[str, Entries] = {}
        targets: dict[str, torch.Tensor] = {}
        for key in (*self.stored, *self._values):
            section, _, entry = key.removeprefix(target.sections).partition(".")
            if key.startswith(target.sections) and section != _EVALUATION:
                sections.setdefault(section, {})[entry] = self._entry(key, by_shape, targets)
        self.load(targets)
        return sections

    def _entry(self, key: str, by_shape: Mapping[torch.Size, torch.Tensor], targets: dict[str, torch.Tensor]) -> Any:
        """A value, or room for a tensor, which joins the `targets`. It is sharded like the one of its shape."""
        if key not in self.stored:
            return self._values[key]
        size, dtype = self.stored[key].size, self.stored[key].properties.dtype
        like = by_shape.get(size)
        targets[key] = torch.zeros(size, dtype=dtype) if like is None else self._engine.saved.empty_like(like, dtype)
        return targets[key]

    def load(self, targets: dict[str, torch.Tensor]) -> None:
        if not targets:
            return
        reader, planner = Reader(self._checkpoint), self._engine.saved.load_planner()
        with reported(f"Cannot read {self._checkpoint}"):
            dcp.load(targets, storage_reader=reader, planner=planner, no_dist=True)

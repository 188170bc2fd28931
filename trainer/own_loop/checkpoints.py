"""Checkpoints of a user's own loop: the models, and whatever else it names."""

import atexit
import functools
import json
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from trainer.checkpoint import objects
from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.manifest import FORMAT, MANIFEST, find_damage, library_versions, read_state_file
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore, step_of
from trainer.checkpoint.tensors import Restorer, SavedOptimizer, model_entries, split_entries
from trainer.distributed.watchdog import Failures
from trainer.errors import InputError, RunError, some_of, suggest
from trainer.seeding import generator_states, set_generator_states, shared_generators
from trainer.settings import CheckpointConfig
from trainer.sharding.engine import Engine
from trainer.storage.folders import Folder, folder_at
from trainer.torch_internals import keystr, tree_leaves_with_path, tree_map_only, tree_map_with_path

_OBJECTS, _GENERATORS = "<own loop>", "<generators>"
_IN_ITS_OWN_KEY = "<tensor>"


class Checkpoints:
    """`models_of` gives the models that an optimizer steps."""

    def __init__(
        self,
        engine: Engine,
        options: CheckpointConfig,
        saved_models: Sequence[str],
        models_of: Callable[[torch.optim.Optimizer], Sequence[str]],
    ) -> None:
        self._engine, self._world, self._options = engine, engine.world, options
        self._saved_models, self._models_of = saved_models, models_of
        self._run = self._world.from_main(lambda: uuid.uuid4().hex)
        """A resumed run keeps it."""
        device = self._world.device
        on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._generators = [*shared_generators(), *on_gpu]
        self._shared_folders: set[Folder] = set()
        self._saver: Saver | None = None
        if options.asynchronous:
            atexit.register(self._wait_at_exit)
            dist.destroy_process_group = functools.partial(self._after_waiting, dist.destroy_process_group)

    def wait(self) -> None:
        if self._saver:
            self._saver.wait()

    def _after_waiting(self, function: Callable[..., None], *arguments: Any) -> None:
        self.wait()
        function(*arguments)

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except RunError as error:
            Failures(self._world.rank).end_job(error)

    def save(self, place: str, step: int, state: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """`values` are plain, and go into the state file."""
        self.wait()
        store = CheckpointStore(folder_at(place, "folder"))
        if store.folder not in self._shared_folders:
            self._world.check_shared(store.folder, "folder")
            self._shared_folders.add(store.folder)
        number = self._world.from_main(lambda: self._next_number(store, step))
        self._engine.state.learn(thoroughly=True)
        self._saver = Saver(store, self._engine, self._options)
        self._saver.save(number, lambda: self._contents(state, values), background=True)

    def _next_number(self, store: CheckpointStore, step: int) -> int:
        """The step, unless that has been saved."""
        with reported(f"Cannot use {store.folder}"):
            newest = next(store.committed(), None)
            if newest and read_state_file(newest).get("own_loop", {}).get("run") != self._run:
                raise InputError(
                    f"{newest} is not from this run, whose checkpoints would replace it. Call sharded.load to go on "
                    "from it, or save to another folder."
                )
            store.remove_leftovers()
        return max(step, step_of(newest) + 1) if newest else step

    def _optimizers(self, state: Mapping[str, Any]) -> dict[str, SavedOptimizer]:
        for name, value in state.items():
            if not (isinstance(value, dict) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))):
                raise InputError(f"{name}= must be a dict, or have state_dict and load_state_dict.")
        optimizers = {name: value for name, value in state.items() if hasattr(value, "param_groups")}
        return {name: SavedOptimizer(each, self._models_of(each), name) for name, each in optimizers.items()}

    def _contents(self, state: Mapping[str, Any], values: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        engine, optimizers = self._engine, self._optimizers(state)
        entries = model_entries(engine, self._saved_models)
        for optimizer in optimizers.values():
            entries |= optimizer.entries(engine)

        def set_aside(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if isinstance(leaf, DTensor) or self._world.is_main:
                entries[_key(path)] = leaf.detach()
            return {_IN_ITS_OWN_KEY: leaf.is_cpu}

        others = {name: _state_of(value) for name, value in state.items() if name not in optimizers}
        others = tree_map_with_path(set_aside, others)
        others[_GENERATORS] = self._world.gather(generator_states(self._generators))
        packed = objects.pack(others)
        if self._world.is_main:
            entries[_OBJECTS] = packed
        tensors, optimizer_values = split_entries(entries)
        own = {
            **values,
            "run": self._run,
            "models": self._saved_models,
            "names": list(state),
            "optimizers": {name: type(each.optimizer).__name__ for name, each in optimizers.items()},
            "changed_state": engine.state.found_names(),
            "optimizer_values": optimizer_values,
        }
        return tensors, json.dumps({"format": FORMAT, "versions": library_versions(), "own_loop": own}, indent=1)

    def load(self, place: str, state: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the `values` of the save. None if there is no checkpoint."""
        self.wait()
        engine, optimizers = self._engine, self._optimizers(state)
        checkpoint = self._world.from_main(lambda: self._find(folder_at(place, "folder")))
        if checkpoint is None:
            return None
        own: Any = read_state_file(checkpoint).get("own_loop")
        self._check(checkpoint, own, state, optimizers)
        with self._world.watchdog.patient():
            restorer = Restorer(engine, checkpoint, own["optimizer_values"])
            changed = [name for name in own["changed_state"] if name.partition(".")[0] in engine.plans]
            engine.state.track([name for name in changed if name not in engine.state.slots])
            restorer.load_changed_state(with_task=False)
            for model in engine.plans.keys() & own["models"]:
                restorer.load_weights(model, for_optimizer=True)
            engine.state.discovery.stop()
            for optimizer in optimizers.values():
                restorer.load_saved_optimizer(optimizer)
            self._load_others(restorer, {name: value for name, value in state.items() if name not in optimizers})
            self._world.barrier()
        self._run = own["run"]
        return own

    def _find(self, folder: Folder) -> Folder | None:
        """`folder` is one checkpoint, or holds them. A damaged one gives way to the one before it."""
        with reported(f"Cannot read {folder}"):
            if MANIFEST in folder.list().sizes:
                if faults := find_damage(folder):
                    raise InputError(f"{folder} is damaged: {'; '.join(faults)}.")
                return folder
            store = CheckpointStore(folder)
            checkpoint, damaged = store.newest_whole(store.committed())
            for bad, fault in damaged.items():
                warnings.warn(f"{bad} is damaged ({fault}), and is set aside as {store.set_aside(bad)}.", stacklevel=1)
        return checkpoint

    def _check(
        self, checkpoint: Folder, own: Any, state: Mapping[str, Any], optimizers: Mapping[str, SavedOptimizer]
    ) -> None:
        if own is None:
            raise InputError(f"{checkpoint} is from the command line. Export it, and load the models from the export.")
        if missing := [name for name in self._engine.root.trained if name not in own["models"]]:
            raise InputError(f"{checkpoint} has no model {some_of(missing)}. It has {some_of(own['models'])}.")
        for name in state:
            if name not in own["names"]:
                raise InputError(f"{checkpoint} was saved without {name}=. {suggest(name, own['names'])}")
            kind = type(optimizers[name].optimizer).__name__ if name in optimizers else None
            if own["optimizers"].get(name) != kind:
                raise InputError(f"{name}= is a {kind}, and {checkpoint} holds a {own['optimizers'].get(name)} for it.")

    @torch.no_grad()
    def _load_others(self, restorer: Restorer, state: Mapping[str, Any]) -> None:
        """A tensor is sharded if the one that it replaces is."""
        stored, device = restorer.stored, self._world.device
        packed = {_OBJECTS: torch.empty(stored[_OBJECTS].size, dtype=torch.uint8)}
        restorer.load(packed)
        saved = objects.unpack(packed[_OBJECTS], device)
        leaves = tree_leaves_with_path({name: _state_of(value) for name, value in state.items()})
        live = {_key(path): leaf for path, leaf in leaves}
        targets = {}

        def is_mark(value: Any) -> bool:
            return isinstance(value, dict) and _IN_ITS_OWN_KEY in value

        def room_for(path: Any, leaf: Any) -> Any:
            if not is_mark(leaf):
                return leaf
            key = _key(path)
            size, dtype = stored[key].size, stored[key].properties.dtype
            if isinstance(live.get(key), DTensor) and live[key].shape == size:
                targets[key] = torch.empty_like(live[key], dtype=dtype)
            else:
                targets[key] = torch.empty(size, dtype=dtype, device="cpu" if leaf[_IN_ITS_OWN_KEY] else device)
            return targets[key]

        loaded = tree_map_with_path(room_for, {name: saved[name] for name in state}, is_leaf=is_mark)
        if targets:
            restorer.load(targets)
        for name, value in state.items():
            if isinstance(value, dict):
                value.update(loaded[name])
            else:
                value.load_state_dict(loaded[name])
        self._restore_generators(saved[_GENERATORS])

    def _restore_generators(self, by_rank: list[list[Any]]) -> None:
        """On another number of ranks, a generator that the script has seeded by rank stays as it is."""
        generators, world = self._generators, self._world
        if len(by_rank) == world.size:
            set_generator_states(generators, by_rank[world.rank])
            return
        own = [repr(tree_map_only(torch.Tensor, torch.Tensor.tolist, state)) for state in generator_states(generators)]
        first = world.from_main(lambda: own)
        for generator, saved, now, of_main in zip(generators, by_rank[0], own, first, strict=False):
            if now == of_main:
                set_generator_states([generator], [saved])


def _state_of(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value.state_dict()


def _key(path: Any) -> str:
    return f"<{path[0].key}>{keystr(path[1:])}"

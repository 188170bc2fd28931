"""Keeps state as plain PyTorch would have it, on any layout and however often a pass is run.

The plans name the state that is known. It is copied before each phase, put back before a pass is repeated, and
combined over the ranks afterwards. Everything else is only watched. A step that changes something unknown raises
`StateFound`, unless knowing would have made no difference, and the run then starts again with that in its plans.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from trainer.distributed.world import World
from trainer.errors import InputError, suggest
from trainer.sharding.composite import Composite
from trainer.sharding.modules import EXTRA_STATE
from trainer.sharding.plan import ModelPlan
from trainer.sharding.replicas import homes_of
from trainer.sharding.stand_in import ParameterExtras, Watch, recording_data_writes
from trainer.sharding.state.agreement import Agreement, Values
from trainer.sharding.state.discovery import Discovery
from trainer.sharding.state.gathering import Gatherer, Rows
from trainer.sharding.state.slots import (
    Attribute,
    Entry,
    ExtraState,
    Slot,
    Stateful,
    TaskEntry,
    WrittenParameter,
    copy_of,
    state_of,
)
from trainer.sharding.state_rules import (
    BATCH_NORM,
    LOCAL,
    REDUCTIONS,
    SAME,
    TASK,
    UNDECLARED,
    StateFound,
    default_rule,
    entries_of,
    is_plain_value,
    joined,
)
from trainer.sharding.whole_batch import GlobalBatchNorm, is_batch_norm

Masters = Callable[[str], Mapping[str, nn.Parameter]]


class StateTracker:
    """Names are whole: `<model>.<path>.<entry>`, or the task's `<task>.<key>`."""

    def __init__(self, world: World, root: Composite, plans: Mapping[str, ModelPlan], masters: Masters) -> None:
        self.world, self._plans, self._masters = world, plans, masters
        self.ranks = world.dims.batch_parts
        self.slots: dict[str, Slot] = {}
        self.rules: dict[str, str] = {}
        self.extras, self.discovery = ParameterExtras(root), Discovery()
        self.discovery.known = self.slots
        self.gatherer = Gatherer(world, self.ranks)
        self.agreement = Agreement(world, self.ranks, self.slots, self.rules, self.is_saved_by_torch)
        self._batch_norm = GlobalBatchNorm(world.dims.data_rank, self.ranks, world.dims.data_group)
        self._modules = dict(root.named_modules())
        self.task: Stateful | None = None
        self._plain_places: dict[str, tuple[list[dict[str, Any]], list[str]]] = {}
        self.repeats_passes = True
        """Whether a pass may be run more than once, as it never is in a user's own loop."""
        self._changed_outside: set[str] = set()
        self._watches: set[Watch] = set()
        self._is_open = self._is_spoiled = False
        for plan in plans.values():
            self._add_model(root[plan.name], plan)
        root.around_pass = functools.partial(self.around_pass, plans)

    def _add_model(self, model: nn.Module, plan: ModelPlan) -> None:
        for entry, rule in plan.state.items():
            self._add(joined(plan.name, entry), rule)
        if not plan.ema_of:  # whose state is its source's
            self.discovery.add_model(plan.name, model)
        gathered: dict[str, nn.Module] = {}
        named = {model.get_submodule(path) for path in plan.gathered}
        inside = {module for outer in named for module in outer.modules()}
        stateful = {self.module_of(joined(plan.name, entry)) for entry in plan.state}
        for path, module in model.named_modules(prefix=plan.name):
            # A loss may call a child of a gathered model.
            if module in named or (module in inside and not stateful.isdisjoint(module.modules())):
                gathered[path] = module
            changes = self.rules.get(f"{path}.num_batches_tracked") == BATCH_NORM
            if not is_batch_norm(module) or not (plan.trained or changes or plan.dtypes.compute != "fp32"):
                continue
            is_xla = self.world.backend == "xla"
            if plan.trained or changes or not is_xla:
                (GlobalBatchNorm(0, 1) if module in inside or is_xla else self._batch_norm).attach(module)
            if is_xla and (plan.trained or changes):  # to leave the padding out
                gathered[path] = module
        for path, module in gathered.items():
            self.gatherer.attach(module, path)

    def _add(self, name: str, rule: str) -> None:
        (model, _, entry), (path, _, leaf) = name.partition("."), name.rpartition(".")
        self.rules[name] = rule
        if model == TASK:
            self.slots[name] = Attribute(self.task, entry)
            return
        if (module := self._modules.get(path)) is None:
            raise InputError(f"The checkpoint holds the state {name}, but {model} has no such module.")
        if leaf == EXTRA_STATE:
            self.slots[name] = ExtraState(module)
        elif (parameter := module._parameters.get(leaf)) is not None:
            places = homes_of(self._modules[model])[parameter]
            self.slots[name] = WrittenParameter(name, places, lambda: self._masters(model)[entry], self.world.device)
        else:
            self.slots[name] = Attribute(module, leaf) if leaf in vars(module) else Entry((module._buffers, leaf))

    def add_task(self, task: Stateful, found: Collection[str]) -> None:
        """`found` are the names of what earlier steps have changed."""
        self.task, rules = task, (*REDUCTIONS, SAME, LOCAL)
        entries = [*state_of(task), *task.watched_attributes()]
        for key, rule in task.state_rules.items():
            if rule not in rules or key not in entries:
                advice = suggest(rule, rules) if rule not in rules else f"It has no such state. {suggest(key, entries)}"
                raise InputError(f"{type(task).__name__}.state_rules has '{key}': '{rule}'. {advice}")
        self.discovery.add_attributes(TASK, task, task.watched_attributes())
        for key in sorted({*entries_of(TASK, found), *task.state_rules}.intersection(task.watched_attributes())):
            self._add(joined(TASK, key), task.state_rules.get(key, UNDECLARED))
        self.list_task_state()

    def list_task_state(self) -> None:
        """Its keys may change."""
        for name in [name for name, slot in self.slots.items() if isinstance(slot, TaskEntry)]:
            del self.slots[name], self.rules[name]
        for key in state_of(self.task) if self.task else ():
            assert self.task
            self.slots[joined(TASK, key)] = TaskEntry(self.task, key)
            self.rules[joined(TASK, key)] = self.task.state_rules.get(key, UNDECLARED)

    def module_of(self, name: str) -> nn.Module | None:
        return self._modules.get(name.rpartition(".")[0])

    def is_saved_by_torch(self, name: str) -> bool:
        module, leaf = self.module_of(name), name.rpartition(".")[2]
        if module is None or leaf in module._non_persistent_buffers_set:
            return False
        return leaf == EXTRA_STATE or leaf in module._buffers or leaf in module._parameters

    def slots_in(self, block: nn.Module) -> list[Slot]:
        inside = set(block.modules())
        return [slot for name, slot in self.slots.items() if self.module_of(name) in inside]

    def need_the_host(self) -> list[str]:
        """The state that Python changes, and not only the device."""
        entries = {name: slot.get() for name, slot in self.slots.items() if isinstance(slot, Entry)}
        on_device = [name for name, value in entries.items() if isinstance(value, Tensor)]
        gathered = [name for name, plan in self._plans.items() if plan.gathered and self.ranks > 1]
        return sorted({*self.slots, *gathered}.difference(on_device))

    # Watching

    def watch_plain_parameters(self, model: str, but: Collection[nn.Parameter] = ()) -> None:
        """For a model whose modules hold whole tensors throughout a pass."""
        homes = homes_of(self._modules[model])
        places = [place for parameter, own in homes.items() if parameter not in but for place in own]
        self._plain_places[model] = [table for table, _ in places], [name for _, name in places]

    def watch(self, tables: Sequence[dict[str, Any]], names: Sequence[str]) -> Watch:
        """Of parameters that have just been put into their modules, until `close` or the end of the forward pass."""
        self.extras.give(tables, names)
        self._watches.add(watch := Watch(tables, names))
        return watch

    def close(self, watch: Watch) -> None:
        self._watches.discard(watch)
        self.discovery.note_parameters([place for place, _ in watch.changes()])

    @contextmanager
    def around_pass(self, models: Collection[str]) -> Iterator[None]:
        """A pass that does not train, as for a sample, leaves no trace."""
        self.discovery.start(with_sums=self.world.backend in ("cpu", "cuda"))
        with nullcontext() if self._is_open else self.undone():
            slots = [slot for name, slot in self.slots.items() if name.partition(".")[0] in models]
            for slot in slots:
                slot.begin_pass()
            self._watches.clear()  # a pass that failed may have left some
            with recording_data_writes():
                for model in self._plain_places.keys() & models:
                    self.watch(*self._plain_places[model])
                yield
                for watch in list(self._watches):
                    self.close(watch)
                self.discovery.look()
            for slot in slots:
                slot.end_pass()

    def note_changes_outside(self) -> None:
        """Between passes, where nothing is recomputed."""
        before = set(self.discovery.found)
        self.discovery.look()
        self._changed_outside |= self.discovery.found - before

    def learn(self, *, thoroughly: bool = False, restarts: bool = False) -> list[str]:
        """For all ranks together. Returns the new state, which is tracked from now on, or raises `StateFound`."""
        restarts |= self._is_spoiled
        if thoroughly:
            self.discovery.look()
            restarts |= bool(self.discovery.compare_sums()) and self.repeats_passes
        reports = self.world.gather((self.discovery.found, restarts))
        names = sorted({name for found, _ in reports for name in found})
        if names and (any(restarts for _, restarts in reports) or not all(map(self._was_exact, names))):
            raise StateFound(self.found_names(), names)
        self.discovery.forget()
        if names:
            self.track(names)
            self.discovery.watch_anew()
            buffers = [name for name in names if not isinstance(self.slots[name], Attribute)]
            self.agreement.refuse(self.agreement.reach(buffers, {}))
        return names

    def track(self, names: Collection[str]) -> None:
        for name in names:
            model, _, entry = name.partition(".")
            self._add(name, default_rule(entry, self._plans[model].gathered if model != TASK else ()))
            self.slots[name].open()

    def _was_exact(self, name: str) -> bool:
        """Whether a step has changed it as plain PyTorch would, without knowing it."""
        model, module, leaf = name.partition(".")[0], self.module_of(name), name.rpartition(".")[2]
        if model == TASK or name in self._changed_outside:
            return True
        has_average = any(plan.ema_of == model for plan in self._plans.values())
        is_parameter = module is not None and leaf in module._parameters
        if is_parameter and not self.repeats_passes:  # the write has reached the master, unless that was copied
            is_parameter = self._plans[model].wrapped or self._plans[model].dtypes.compute != "fp32"
        return not (is_parameter or has_average or self._plans[model].recomputed or is_batch_norm(module))

    def found_names(self) -> list[str]:
        """What a resumed run must know from its start."""
        names = [name for name, slot in self.slots.items() if isinstance(slot, Entry | WrittenParameter)]
        trained = [name for name, plan in self._plans.items() if plan.trained]  # whose BatchNorm is always known
        return [name for name in names if not (self.rules[name] == BATCH_NORM and name.partition(".")[0] in trained)]

    # Copies

    def begin_step(self) -> None:
        for slot in self.slots.values():
            if isinstance(slot, Attribute):
                slot.begin_step()

    def open(self) -> Values:
        """Before passes. Returns a copy of all state. `commit` must follow."""
        self.list_task_state()
        self._is_open = True
        for slot in self.slots.values():
            slot.open()
        return self.values(self.slots)

    def values(self, names: Collection[str]) -> Values:
        return {name: copy_of(self.slots[name].get()) for name in names}

    def put(self, values: Values) -> None:
        for name, value in values.items():
            self.slots[name].set(value)

    def restore(self, values: Values) -> None:
        """Undoes the passes since `open`, which cannot be done for what they are the first to change."""
        self._is_spoiled |= bool(self.discovery.found)
        self.put(values)

    def commit(self) -> None:
        self._is_open = False
        for slot in self.slots.values():
            slot.commit()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Passes inside leave no trace."""
        before, had_found = self.open(), bool(self.discovery.found)
        try:
            yield
        finally:
            if not had_found:
                self.discovery.put_back_replaced()
            self.restore(before)
            self.commit()

    def set_rows(self, rows: Rows | None) -> None:
        self.gatherer.rows = rows
        self._batch_norm.is_padding = rows is not None and not rows.real


def saved_tensors(state: StateTracker) -> dict[str, Tensor]:
    """The state that is a tensor in its model's `state_dict`. A parameter is this rank's shard."""
    tensors = {}
    for name, slot in state.slots.items():
        value = slot.master() if isinstance(slot, WrittenParameter) else slot.get()
        if isinstance(value, Tensor) and state.is_saved_by_torch(name):
            tensors[name] = value.detach()
    return tensors


def saved_objects(state: StateTracker) -> dict[str, Any]:
    """All other state."""
    state.list_task_state()
    tensors = saved_tensors(state)
    values = {name: copy_of(slot.get()) for name, slot in state.slots.items() if name not in tensors}
    return {name: v for name, v in values.items() if is_plain_value(v) or not isinstance(state.slots[name], Entry)}


def load_values(state: StateTracker, values: Values, *, with_task: bool) -> None:
    """Of anything but parameters."""
    state_dict = {}
    for name, value in values.items():
        owner, _, key = name.partition(".")
        if owner == TASK and not with_task:
            continue
        if isinstance(slot := state.slots.get(name), Entry | ExtraState):
            _overwrite(slot, value)
        elif owner == TASK:
            state_dict[key] = value
    if state.task and state_dict:
        state.task.load_state_dict(state_dict)


def copy_state(state: StateTracker, source: str, target: str) -> None:
    """From one model to another of its class, apart from parameters."""
    for name, slot in state.slots.items():
        model, _, entry = name.partition(".")
        if model == source and not isinstance(slot, WrittenParameter):
            _overwrite(state.slots[joined(target, entry)], slot.get())


def _overwrite(slot: Slot, value: Any) -> None:
    slot.open()
    slot.set(value)

"""State on its way into a checkpoint, out of one, or into another model."""

from typing import Any

from torch import Tensor

from trainer.sharding.state.combining import Values
from trainer.sharding.state.slots import Entry, ExtraState, Slot, WrittenParameter, copy_of
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.state_rules import TASK, is_plain_value, joined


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

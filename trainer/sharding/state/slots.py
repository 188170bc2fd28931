"""One way to read and write each kind of state."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.errors import InputError, RunError
from trainer.sharding.shards import own_rows
from trainer.sharding.stand_in import Place, unwatched_data
from trainer.torch_internals import tree_map

_USES, _NO_DEFAULT = "_trainer_uses", object()


class Stateful(Protocol):
    """The task."""

    @property
    def state_rules(self) -> Mapping[str, str]: ...

    def watched_attributes(self) -> list[str]: ...

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def copy_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return tree_map(lambda leaf: copy_of(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf), value)


class Slot(ABC):
    @abstractmethod
    def get(self) -> Any:
        """It may be the live value."""

    @abstractmethod
    def set(self, value: Any) -> None:
        """Takes a copy."""

    def open(self) -> None:  # noqa: B027
        """Before the passes of a phase, or of an evaluation."""

    def commit(self) -> None:  # noqa: B027
        """After them."""

    def begin_pass(self) -> None:  # noqa: B027
        pass

    def end_pass(self) -> None:  # noqa: B027
        pass

    def visible(self) -> Any:
        """What a module sees during a pass."""
        return self.get()

    @contextmanager
    def showing(self, value: Any) -> Iterator[None]:
        """Inside, during a pass, the modules see and change a copy of `value`."""
        kept = copy_of(self.get())
        self.set(value)
        try:
            yield
        finally:
            self.set(kept)


class Entry(Slot):
    """A buffer."""

    def __init__(self, place: Place) -> None:
        self._table, self._name = place
        self._is_registered_late = self._name not in self._table
        self._own: Any = None

    def get(self) -> Any:
        return self._table.get(self._name)

    def open(self) -> None:
        self._own = self.get()

    def set(self, value: Any) -> None:
        """In place, where a CUDA graph expects it, unless a pass has put a tensor there that others may share."""
        current = self.get()
        if current is self._own and _can_take(current, value):
            with torch.no_grad():
                current.copy_(value)
        elif value is None and self._is_registered_late:
            self._table.pop(self._name, None)
        else:
            self._own = self._table[self._name] = copy_of(value)

    @contextmanager
    def showing(self, value: Any) -> Iterator[None]:
        """Autograd may have saved the tensor that is there."""
        kept, self._table[self._name] = self.get(), copy_of(value)
        try:
            yield
        finally:
            self._table[self._name] = kept


def _can_take(tensor: Any, value: Any) -> bool:
    if not (isinstance(tensor, Tensor) and isinstance(value, Tensor)):
        return False
    is_writable = tensor.is_contiguous() and not (tensor.is_inference() or tensor.requires_grad)
    return is_writable and (tensor.shape, tensor.dtype) == (value.shape, value.dtype)


class Attribute(Entry):
    """A plain attribute, which is state only if a step reads what an earlier one has left. Many only hold a metric."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__((vars(owner), name))
        self._uses = vars(owner).setdefault(_USES, {})[name] = _Uses()
        if not isinstance(previous := inspect.getattr_static(type(owner), name, _NO_DEFAULT), _NotingUses):
            setattr(type(owner), name, _NotingUses(name, previous))

    @property
    def is_read(self) -> bool:
        return self._uses.is_read

    def begin_step(self) -> None:
        self._uses.is_of_earlier_step = True


@dataclass
class _Uses:
    is_of_earlier_step: bool = False
    is_read: bool = False


class _NotingUses:
    """A descriptor that leaves the value in the instance, where it was."""

    def __init__(self, name: str, default: Any) -> None:
        self._name, self._default = name, default

    def __get__(self, owner: Any, kind: type) -> Any:
        attributes = {} if owner is None else vars(owner)
        if uses := attributes.get(_USES, {}).get(self._name):
            uses.is_read |= uses.is_of_earlier_step
        if (value := attributes.get(self._name, self._default)) is _NO_DEFAULT:
            raise AttributeError(self._name)
        return value

    def __set__(self, owner: Any, value: Any) -> None:
        if uses := vars(owner).get(_USES, {}).get(self._name):
            uses.is_of_earlier_step = False
        vars(owner)[self._name] = value


class ExtraState(Slot):
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def get(self) -> Any:
        return self._module.get_extra_state()

    def set(self, value: Any) -> None:
        self._module.set_extra_state(copy_of(value))


class TaskEntry(Slot):
    def __init__(self, task: Stateful, key: str) -> None:
        self._task, self._key = task, key

    def get(self) -> Any:
        return state_of(self._task).get(self._key)

    def set(self, value: Any) -> None:
        self._task.load_state_dict({**state_of(self._task), self._key: copy_of(value)})


def state_of(task: Stateful) -> Mapping[str, Any]:
    state = task.state_dict()
    if not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise InputError(f"{type(task).__name__}.state_dict must return a dict whose keys are strings.")
    return state


class WrittenParameter(Slot):
    """A pass sees a gathered or lent copy of it. The whole value is kept here, and goes to the master in `commit`."""

    def __init__(
        self, name: str, places: Sequence[Place], master: Callable[[], nn.Parameter], device: torch.device
    ) -> None:
        self._name, self._places, self.master, self._device = name, places, master, device
        self._value = self._shown = self._memory = torch.empty(0)

    def get(self) -> Tensor:
        return self._value

    def set(self, value: Tensor) -> None:
        self._value = copy_of(value)

    def open(self) -> None:
        master = self.master().detach().to(self._device)
        self.set(master.full_tensor() if isinstance(master, DTensor) else master)

    @torch.no_grad()
    def commit(self) -> None:
        master = self.master()
        if isinstance(master, DTensor):
            master.to_local().copy_(self._value[own_rows(master)])
        else:
            master.copy_(self._value)
        self._shown = self._memory = torch.empty(0)

    def begin_pass(self) -> None:
        self.visible()  # a sharded unit is gathered by this, and stays so through the pass
        table, name = self._places[0]
        self._shown = table[name]
        self._memory = unwatched_data(self._shown)
        self._memory.copy_(self._value)

    def visible(self) -> Tensor:
        table, name = self._places[0]
        return table[name].detach()

    def end_pass(self) -> None:
        """The pass may have given the parameter other memory, or the module another parameter."""
        values = self.visible()
        if values.numel() != self._value.numel():
            raise RunError(f"A pass changed the shape of {self._name}, which sharding cannot follow. Make it a buffer.")
        self._value = values.reshape(self._value.shape).to(self._value.dtype, copy=True)
        self._memory.copy_(self._shown.detach().reshape(self._memory.shape))
        self._show(self._memory)

    def _show(self, memory: Tensor) -> None:
        self._shown.data = memory
        for table, name in self._places:
            table[name] = self._shown

    @contextmanager
    def showing(self, value: Tensor) -> Iterator[None]:
        kept = unwatched_data(self._shown)
        self._show(copy_of(value))
        try:
            yield
        finally:
            self._show(kept)

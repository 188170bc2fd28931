"""Turns any optimizer's `state_dict` into flat entries, which are tensors or JSON values, and back.

What belongs to one parameter stays with it. The rest is in sections: `state` for what `optimizer.state` holds under
other keys, `group<n>` for each parameter group, and `rest` for whatever else the class puts in its `state_dict`.
"""

import base64
import enum
import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from trainer.errors import TRUST_CODE, InputError
from trainer.optim.shards import ShardedOptimizer
from trainer.optim.updater import LR_RATIO, Group, SkipsOnDevice, parameters_of, steps_locally
from trainer.sharding.engine import Engine, LiveState

_VALUES = {
    "builtins": [
        *("bool", "int", "float", "complex", "str", "bytes", "bytearray"),
        *("list", "tuple", "dict", "set", "frozenset", "range", "slice"),
    ],
    "collections": ["OrderedDict", "defaultdict", "deque", "Counter"],
    "types": ["SimpleNamespace"],
    "random": ["Random"],
    "torch": ["Size", "device"],
    "torch._C": ["Generator"],
    # What a subclass of Tensor, such as torchao's, is pickled with.
    "torch._tensor": ["_rebuild_from_type_v2"],
    "torch._utils": ["_rebuild_wrapper_subclass"],
    "torch.serialization": ["_get_layout"],
}
_NOT_AN_OPTIMIZERS_OWN = {"builtins", "torch", "trainer", *sys.stdlib_module_names}
Entries = dict[str, Any]
_PICKLED = "_pickled"
_TENSORS = (torch.Tensor, torch.nn.Parameter, DTensor)  # a subclass, such as torchao's, is pickled around its tensors
_NUMBERS = (bool, int, float, type(None))
_FROM_CONFIG = ("lr", LR_RATIO, "betas", "eps", "momentum", "weight_decay")


def _numeric_dtype(code: str, *options: bool) -> np.dtype:
    if (dtype := np.dtype(code, copy=True)).kind not in "biufc":
        raise pickle.UnpicklingError(f"an array of {dtype}")
    return dtype


# numpy's own constructors would make an array of pointers from any bytes.
NUMPY_BUILDERS: dict[str, Any] = {
    "dtype": _numeric_dtype,
    "ndarray": object,
    "_reconstruct": lambda *arguments: np.empty(0),
    "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0],
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, tensor: Callable[[str], torch.Tensor], optimizer: type, trusted: bool) -> None:
        super().__init__(io.BytesIO(content))
        self._tensor, self._trusted = tensor, trusted
        self._never_built: set[type] = set()
        self._packages = {kind.__module__.partition(".")[0] for kind in optimizer.__mro__} - _NOT_AN_OPTIMIZERS_OWN

    def load(self) -> Any:
        state = super().load()
        for kind in self._never_built:
            raise pickle.UnpicklingError(f"it holds the class {kind.__name__}")
        return state

    def persistent_load(self, key: str) -> torch.Tensor:
        return self._tensor(key)

    def find_class(self, module: str, name: str) -> Any:
        if self._trusted or name in _VALUES.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.partition(".")[0] == "numpy" and name in NUMPY_BUILDERS:
            return NUMPY_BUILDERS[name]
        if kind := self._own_class(module, name):
            return kind if issubclass(kind, torch.Tensor | tuple | enum.Enum) else self._without_constructor(kind)
        raise pickle.UnpicklingError(f"it names {module}.{name}")

    def _without_constructor(self, kind: type) -> type:
        """A pickle that was not tampered with only sets the attributes of such an object."""
        never_built = self._never_built
        never_built.add(kind)

        class Blank:
            def __new__(cls) -> Any:
                never_built.discard(kind)
                return object.__new__(kind)

        return Blank

    def _own_class(self, module: str, name: str) -> type | None:
        """Of the optimizer that the user chose. Nothing is imported for it."""
        if module.partition(".")[0] not in self._packages or module not in sys.modules:
            return None
        found = vars(sys.modules[module]).get(name)
        is_defined_there = isinstance(found, type) and found.__module__ == module
        return found if is_defined_there and not hasattr(found, "__del__") else None


def unpickle_state(content: bytes, tensor: Callable[[str], torch.Tensor], optimizer: type, *, trusted: bool) -> Any:
    """`tensor` gives those that are stored outside the pickle."""
    try:
        return dict(_Unpickler(content, tensor, optimizer, trusted).load())
    except Exception as error:  # a pickle's faults come as nearly any class
        advice = "" if trusted else f" If you trust this checkpoint to run code, add {TRUST_CODE}."
        raise InputError(f"The saved state of {optimizer.__name__} is not plain data: {error}.{advice}") from None


@dataclass
class OptimizerState:
    by_parameter: LiveState
    sections: dict[str, Entries]
    trusted: bool = False
    """Whether its pickles may run code."""


def take_state(
    optimizer: torch.optim.Optimizer, names: Mapping[torch.Tensor, str], *, owns_settings: bool
) -> OptimizerState:
    """Unless it `owns_settings`, a config and a schedule give a known optimizer its rates again."""
    rest = dict(optimizer.state_dict())
    if not _is_standard(rest):
        return OptimizerState({}, {"rest": _flatten(rest)})
    state, groups = dict(rest.pop("state")), rest.pop("param_groups")
    indices = [index for group in groups for index in group["params"]]
    parameters = dict(zip(indices, parameters_of(optimizer), strict=True))
    by_parameter = {p: _flatten(state.pop(index)) for index, p in parameters.items() if index in state}
    sections = {"state": state, "rest": rest}
    if owns_settings or not (steps_locally(optimizer) or isinstance(optimizer, ShardedOptimizer)):
        for at, group in enumerate(groups):
            sections[f"group{at}"] = group | {"params": " ".join(names[parameters[i]] for i in group["params"])}
            if isinstance(optimizer, SkipsOnDevice) and not owns_settings:
                del sections[f"group{at}"]["lr"]  # every step sets it, also one that is skipped
    return OptimizerState(by_parameter, {section: _flatten(values) for section, values in sections.items()})


def put_state(
    engine: Engine,
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    saved: OptimizerState,
    *,
    saved_dtype: torch.dtype,
    settings_changed: bool,
) -> None:
    """`saved_dtype` is that of the weights in the checkpoint."""
    device, fresh = parameters_of(optimizer)[0].device, optimizer.state_dict()
    unflatten = functools.partial(_unflatten, device=device, optimizer=type(optimizer), trusted=saved.trusted)
    sections = {section: unflatten(entries, move=True) for section, entries in saved.sections.items()}
    rest, shared = sections.get("rest", {}), sections.get("state", {})
    if not _is_standard(fresh):
        optimizer.load_state_dict(rest or fresh)
        return
    state = {p: unflatten(entries) for p, entries in saved.by_parameter.items()}
    groups = _saved_groups(optimizer, names, sections, _FROM_CONFIG if settings_changed else ())
    if rest or type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        indices = [index for group in fresh["param_groups"] for index in group["params"]]
        by_index = {index: state[p] for index, p in zip(indices, parameters_of(optimizer), strict=True) if p in state}
        groups = [group | values for group, values in zip(fresh["param_groups"], groups, strict=True)]
        optimizer.load_state_dict(fresh | rest | {"state": by_index | shared, "param_groups": groups})
    else:
        _load_exactly(engine, optimizer, state, saved_dtype)
        optimizer.state.update(shared)
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)


def _is_standard(state_dict: Mapping[str, Any]) -> bool:
    return "state" in state_dict and "param_groups" in state_dict


def _load_exactly(engine: Engine, optimizer: torch.optim.Optimizer, state: LiveState, saved_dtype: torch.dtype) -> None:
    """torch's `load_state_dict` casts every tensor to its parameter's dtype, and garbles text, arrays and deques."""
    safe = (*_TENSORS, *_NUMBERS)
    if engine.world.backend == "xla":  # where it would also drop the sharding
        for parameter, own in state.items():
            optimizer.state[parameter] |= own
        engine.runtime.flush()
        return
    by_index = {
        index: {key: value for key, value in state[parameter].items() if type(value) in safe}
        for index, parameter in enumerate(parameters_of(optimizer))
        if parameter in state
    }
    # The optimizer knows which device each kind of entry belongs on.
    optimizer.load_state_dict({"state": by_index, "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, own in state.items():
        loaded = optimizer.state[parameter]
        for key, value in own.items():
            if type(value) not in safe:
                loaded[key] = value
            elif type(value) in _TENSORS and value.dtype not in (saved_dtype, loaded[key].dtype):
                loaded[key] = value.to(loaded[key].device)


def _saved_groups(
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    sections: Mapping[str, Entries],
    left_out: tuple[str, ...],
) -> list[Group]:
    """Other `parts` make other groups, so each takes after the saved group that held its first parameter."""
    homes = {name: saved for key, saved in sections.items() if key[:5] == "group" for name in saved["params"].split()}
    groups = []
    for at, group in enumerate(optimizer.param_groups):
        first = names[group["params"][0]] if group["params"] else None
        saved = homes.get(first) or sections.get(f"group{at}", {})
        groups.append({key: value for key, value in saved.items() if key not in ("params", "param_names", *left_out)})
    return groups


def _flatten(values: Mapping[Any, Any]) -> Entries:
    """Whatever is neither a tensor nor a JSON scalar goes into one pickle, whose tensors become entries too."""
    entries: Entries = {}
    others: dict[Any, Any] = {}
    for key, value in values.items():
        if isinstance(key, str) and "." not in key and type(value) in (*_TENSORS, *_NUMBERS, str):
            entries[key] = _storable(value) if type(value) in _TENSORS else value
        else:
            others[key] = value
    keys: dict[int, str] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            if type(value) not in _TENSORS:
                return None
            key = keys.setdefault(id(value), f"{_PICKLED}/{len(keys)}")
            entries[key] = _storable(value)
            return key

    if others:
        Pickler(file := io.BytesIO(), protocol=4).dump(others)
        entries[_PICKLED] = base64.b64encode(file.getvalue()).decode()
    return entries


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """A reduction over shards, such as a norm, may not have been carried out yet."""
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        return tensor.full_tensor()
    return tensor.detach() if tensor.requires_grad else tensor


def _unflatten(
    entries: Entries, device: torch.device, optimizer: type, *, trusted: bool, move: bool = False
) -> dict[Any, Any]:
    """Tensors inside the pickle go to `device`. With `move`, so do the others."""
    values = {key: value for key, value in entries.items() if not key.startswith(_PICKLED)}
    if move:
        values = {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in values.items()}

    def tensor(key: str) -> torch.Tensor:
        entries[key] = entries[key].to(device)
        return entries[key]

    if _PICKLED in entries:
        values |= unpickle_state(base64.b64decode(entries[_PICKLED]), tensor, optimizer, trusted=trusted)
    return values

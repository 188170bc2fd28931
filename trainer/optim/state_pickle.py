"""Reads the pickled part of an optimizer's state. It can build values, and call nothing else."""

import enum
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainer.errors import TRUST_CODE, InputError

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

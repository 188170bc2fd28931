"""Notices that an entry of a module has been replaced or written to. Nothing is read from the device."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from trainer.sharding.stand_in import StandIn

Place = tuple[dict[str, Any], str]
"""A module's table of parameters, buffers or attributes, and a name in it."""
_DATA: Any = vars(torch._C.TensorBase)["data"]
unwatched_data = _DATA.__get__
_version_of = attrgetter("_version")


class _DataUses:
    """`tensor.data` has a version counter of its own, so a write to it leaves no mark on the tensor."""

    def __init__(self) -> None:
        self.is_recording = False
        self._aliases: dict[int, list[Tensor]] = {}
        self._assigned: set[int] = set()
        self._kept: list[Tensor] = []  # so that no other tensor takes their ids

    def get(self, tensor: Tensor) -> Tensor:
        alias = _DATA.__get__(tensor)
        if self.is_recording and not alias.is_inference():
            for owner in [tensor] if tensor._base is None else [tensor, tensor._base]:
                self._kept.append(owner)
                self._aliases.setdefault(id(owner), []).append(alias)
        return alias

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        if self.is_recording and not (isinstance(tensor, StandIn) or values is tensor):
            self._kept.append(tensor)
            self._assigned.add(id(tensor))
        _DATA.__set__(tensor, values)

    def written(self) -> set[int]:
        return self._assigned | {owner for owner, aliases in self._aliases.items() if any(map(_version_of, aliases))}

    def forget(self) -> None:
        self._aliases, self._assigned, self._kept = {}, set(), []


@functools.cache
def _data_uses() -> _DataUses:
    """`Tensor.data` stays replaced: changing a class for each pass would slow every call of its methods."""
    uses = _DataUses()
    Tensor.data = property(uses.get, uses.assign)  # type: ignore[assignment]
    return uses


@contextmanager
def recording_data_writes() -> Iterator[None]:
    """Inside, a `Watch` also sees writes through `.data`."""
    uses = _data_uses()
    uses.is_recording = True
    try:
        yield
    finally:
        uses.is_recording = False
        uses.forget()


class Watch:
    """Of some places, from now on. The loops are `map`s, which run without the interpreter."""

    def __init__(self, tables: Sequence[dict[str, Any]], names: Sequence[str], *, all_tensors: bool = True) -> None:
        self._tables, self._names = tables, names
        self._values: list[Any] = list(map(dict.get, tables, names))
        self._tensors = self._values if all_tensors else [each for each in self._values if isinstance(each, Tensor)]
        try:
            self._versions = list(map(_version_of, self._tensors))
        except RuntimeError:  # those that were made under `inference_mode` have no version
            self._tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
            self._versions = list(map(_version_of, self._tensors))

    def changes(self) -> list[tuple[Place, Any]]:
        """The places that have changed, each with the object that it held."""
        written, versions = _data_uses().written(), list(map(_version_of, self._tensors))
        values = list(map(dict.get, self._tables, self._names))
        is_untouched = versions == self._versions and all(map(is_, values, self._values))
        if is_untouched and (not written or written.isdisjoint(map(id, self._tensors))):
            return []
        written |= {id(t) for t, now, old in zip(self._tensors, versions, self._versions, strict=True) if now != old}
        return [
            ((table, name), old)
            for table, name, old, now in zip(self._tables, self._names, self._values, values, strict=True)
            if id(old) in written or not (now is old or isinstance(now, StandIn))
        ]

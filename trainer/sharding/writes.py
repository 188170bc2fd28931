"""Notices that an entry of a module has been replaced or written to. Nothing is read from the device."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, is_, ne
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from trainer.sharding.stand_in import StandIn
from trainer.torch_internals import DATA_PROPERTY, preserve_version_counter

Place = tuple[dict[str, Any], str]
"""A module's table of parameters, buffers or attributes, and a name in it."""
unwatched_data = DATA_PROPERTY.__get__
_version_of = attrgetter("_version")


class _DataUses:
    """`tensor.data` has a version counter of its own, so a write to it leaves no mark on the tensor."""

    def __init__(self) -> None:
        self.is_recording = False
        self._forgotten = 0
        self._uses: list[tuple[Tensor, Tensor | None]] = []
        """Each tensor with its `.data`, or with None if that was assigned."""

    def get(self, tensor: Tensor) -> Tensor:
        alias = DATA_PROPERTY.__get__(tensor)
        self._record(tensor, alias)
        return alias

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        DATA_PROPERTY.__set__(tensor, values)
        if values is not tensor:
            self._record(tensor, None)

    def _record(self, tensor: Tensor, alias: Tensor | None) -> None:
        if self.is_recording and not (isinstance(tensor, StandIn) or tensor.is_inference()):
            self._uses.append((tensor, alias))

    def count(self) -> int:
        return self._forgotten + len(self._uses)

    def forget(self) -> None:
        self._forgotten, self._uses = self.count(), []

    def versions(self, tensors: Sequence[Tensor], first_use: int) -> list[int]:
        """As if those writes were ordinary ones, which also mark a tensor's base and what it was detached from."""
        uses = self._uses[max(first_use - self._forgotten, 0) :]
        if not (written := tuple(tensor for tensor, alias in uses if alias is None or alias._version)):
            return list(map(_version_of, tensors))
        with preserve_version_counter(written):  # or the backward pass would refuse them
            increment_version(written)
            return list(map(_version_of, tensors))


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

    def __init__(self, tables: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
        self._tables, self._names, self._first_use = tables, names, _data_uses().count()
        self._values: list[Any] = list(map(dict.get, tables, names))
        self._tensors = list(compress(self._values, map(isinstance, self._values, repeat(Tensor))))
        try:
            self._versions = list(map(_version_of, self._tensors))
        except RuntimeError:  # those that were made under `inference_mode` have no version
            self._tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
            self._versions = list(map(_version_of, self._tensors))

    def changes(self) -> list[tuple[Place, Any]]:
        """The places that have changed, each with the object that it held."""
        versions = _data_uses().versions(self._tensors, self._first_use)
        values = list(map(dict.get, self._tables, self._names))
        if versions == self._versions and all(map(is_, values, self._values)):
            return []
        written = set(map(id, compress(self._tensors, map(ne, versions, self._versions))))
        return [
            ((table, name), old)
            for table, name, old, now in zip(self._tables, self._names, self._values, values, strict=True)
            if id(old) in written or not (now is old or isinstance(now, StandIn))
        ]

"""What is kept between runs: costly facts about a source's files, and the outputs of frozen encoders."""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import safetensors.torch

from trainer.data.loader import Batch
from trainer.data.settings import DataConfig
from trainer.errors import InputError, RunError
from trainer.storage.files import digest, exists_now, locked, write_atomically

_VERSION = 2
"""Raised whenever a check becomes stricter or an index changes, so that older verdicts are not trusted."""
_DIGEST_LENGTH = 32
_ENTRY = re.compile("[0-9a-f]{32}")


class Memo:
    """Only ever a short cut: if its file is garbled or cannot be written, the work is done again."""

    def __init__(self, source: str, config: DataConfig) -> None:
        self._file = config.cache_root / "index" / f"{digest(f'{_VERSION} {Path(source).absolute()}')}.json"
        self._known: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(self._file.read_bytes()))

    def get(self, stamp: str, compute: Callable[[], Any]) -> Any:
        key = digest(stamp)
        self._used[key] = self._known[key] if key in self._known else compute()
        return self._used[key]

    def save(self) -> None:
        """Forgets the files that have gone or changed."""
        if self._used.keys() != self._known.keys():
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._file, json.dumps(self._used, separators=(",", ":")))


@dataclass(frozen=True)
class CacheInput:
    key: str
    """Equal for two inputs only if the encoder sees the same."""
    name: str
    """How messages name it."""
    load: Callable[[], Batch]
    shape: Any = None
    """Only inputs of one shape share a batch."""


@dataclass(frozen=True)
class Encoding:
    """What a task computes with one model, and could read from a cache instead."""

    model: str
    settings: str
    """Whatever decides the output, besides the input, the weights and the dtype."""
    inputs: Callable[[], Iterable[CacheInput]]
    encode: Callable[[Any, Batch], Batch]
    obstacle: str | None = None
    """Why a cache would change the result."""
    parts: tuple[str, ...] | None = None
    """The children of the model that a cache makes idle; None for the whole model."""


class Cache:
    def __init__(self, folder: Path) -> None:
        """`folder` is one encoder's, in the cache's `encoded`."""
        self.folder = folder
        self._lease: IO[str] | None = None

    def lease(self, keys: Iterable[str]) -> None:
        """Keeps `evict` from these entries, even unwritten ones, for as long as this process has the cache."""
        leases, files = self.folder.parents[1] / "leases", list(map(self._file, keys))
        with contextlib.suppress(OSError):  # a cache that cannot be written may still be read
            leases.mkdir(exist_ok=True)
            with locked(leases / "lock", required=False):
                self._lease = self._lease or (leases / uuid.uuid4().hex).open("w")
                print(*(f"{self.folder.name}/{file.name}" for file in files), sep="\n", file=self._lease, flush=True)
                fcntl.flock(self._lease, fcntl.LOCK_EX)
        for file in files:
            with contextlib.suppress(OSError):
                os.utime(file)

    def _file(self, key: str) -> Path:
        name = digest(key)
        return self.folder / name[:2] / name

    def __contains__(self, key: str) -> bool:
        try:
            return self._file(key).stat().st_size > _DIGEST_LENGTH
        except FileNotFoundError:
            return False

    def write(self, key: str, tensors: Batch) -> None:
        file, data = self._file(key), safetensors.torch.save(tensors)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, digest(data).encode() + data, durable=False)  # `read` finds any damage
        except OSError as error:
            raise RunError(f"Cannot write to the cache {self.folder}: {error.strerror}. Set data.cache_dir.") from None

    def read(self, key: str) -> Batch:
        file = self._file(key)
        exists_now(file)  # this node may have missed it, just before another wrote it
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            raise InputError(f"The cache entry {file} has been removed. Run again to rebuild it.") from None
        if digest(data := content[_DIGEST_LENGTH:]).encode() != content[:_DIGEST_LENGTH]:
            file.unlink(missing_ok=True)
            raise InputError(f"The cache entry {file} was damaged, and is now removed. Run again to rebuild it.")
        return safetensors.torch.load(data)


def evict(config: DataConfig) -> int:
    """Removes entries that no run is using, the least recently used first, down to the bound. Returns the rest."""
    root, entries = config.cache_root, []
    with locked(root / "leases" / "lock", required=False):
        for file in root.glob("encoded/*/??/*"):
            with contextlib.suppress(OSError):
                status = file.lstat()
                entries += [(status.st_mtime_ns, status.st_size, file)] if _ENTRY.fullmatch(file.name) else []
        total = sum(size for _, size, _ in entries)
        leased = {name for lease in root.glob("leases/*") if _ENTRY.fullmatch(lease.name) for name in _leased(lease)}
        for _, size, file in sorted(entries):
            if total > config.cache_megabytes * 1e6 and f"{file.parts[-3]}/{file.name}" not in leased:
                with contextlib.suppress(OSError):
                    file.unlink()
                    total -= size
    return total


def _leased(lease: Path) -> list[str]:
    """A run that has ended, or was killed, has lost its lock."""
    with contextlib.suppress(FileNotFoundError), lease.open() as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return opened.read().split()
        with contextlib.suppress(PermissionError):
            lease.unlink()
    return []


class MemoryCache(Cache):
    """For the few outputs that one set of samples needs."""

    def __init__(self) -> None:
        self._entries: dict[str, Batch] = {}

    def write(self, key: str, tensors: Batch) -> None:
        self._entries[key] = tensors

    def read(self, key: str) -> Batch:
        return dict(self._entries[key])

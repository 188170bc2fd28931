"""A bounded folder of downloaded or decoded blocks. Any number of processes share it, and any may be killed."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from trainer.errors import RunError
from trainer.storage.files import digest, locked

_PARTIAL = ".partial"
_NAME_LENGTH = len(digest(""))
_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
class ShardCache:
    """An entry is written under a lock and renamed when it is whole. The least recently read one goes first."""

    folder: Path
    limit: float = math.inf
    """In bytes, with the entries that are being written."""

    def open(self, key: str) -> BinaryIO | None:
        """An open entry stays readable if it is evicted."""
        try:
            entry = (self.folder / digest(key)).open("rb", buffering=0)
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):  # it may be another user's
            os.utime(entry.fileno(), ns=(now := time.time_ns(), now))
        return entry

    def fetch(self, key: str, size: int, content: Callable[[], Iterable[bytes]]) -> BinaryIO:
        """One process makes a missing entry, and the others wait for it. `size` may be an estimate."""
        try:
            while not (entry := self.open(key)):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._claim(file := self.folder / digest(key)) as partial:
                    if partial and not file.exists():
                        self._write(partial, size, content())
                        entry = Path(partial.name).open("rb", buffering=0)  # noqa: SIM115 (the caller closes it)
                        Path(partial.name).replace(file)
                        return entry
        except OSError as error:
            raise RunError(
                f"Cannot write to the cache {self.folder}: {error.strerror}. Set data.cache_dir, or lower "
                "data.shard_cache_megabytes."
            ) from None
        return entry

    @contextlib.contextmanager
    def _claim(self, file: Path) -> Iterator[BinaryIO | None]:
        """None if the process that held the lock has renamed or removed the file."""
        name = file.with_suffix(_PARTIAL)
        with open(name, "r+b", opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o666)) as partial:
            fcntl.flock(partial, fcntl.LOCK_EX)
            try:
                yield partial if _is_at(partial, name) else None
            finally:
                if _is_at(partial, name):
                    name.unlink()

    def _write(self, partial: BinaryIO, size: int, chunks: Iterable[bytes]) -> None:
        partial.truncate(0)
        while not self._reserve(partial, size, may_wait=True):
            time.sleep(_WAIT_SECONDS)
        for chunk in chunks:
            if (end := partial.tell() + len(chunk)) > size:
                self._reserve(partial, size := end, may_wait=False)
            partial.write(chunk)
        partial.truncate()
        os.fsync(partial.fileno())

    def _reserve(self, partial: BinaryIO, size: int, *, may_wait: bool) -> bool:
        """Makes room, and takes it by giving the file its length. False if other writers hold the room for now."""
        if self.limit == math.inf:
            return True
        with locked(self.folder / "lock"):
            whole, writing = self._contents(Path(partial.name))
            if may_wait and writing and writing + size > self.limit:
                return False
            total = size + writing + sum(length for _, length, _ in whole)
            for _, length, file in sorted(whole):
                if total <= self.limit:
                    break
                file.unlink(missing_ok=True)
                total -= length
            partial.truncate(size)
        return True

    def _contents(self, own: Path) -> tuple[list[tuple[int, int, Path]], int]:
        """Each whole entry's last use, size and file; and the bytes that other writers have taken."""
        whole, writing = {}, {}
        for entry in os.scandir(self.folder):
            key = entry.name.removesuffix(_PARTIAL)
            if len(key) != _NAME_LENGTH or key.strip("0123456789abcdef") or entry.name == own.name:
                continue
            with contextlib.suppress(FileNotFoundError):
                if key != entry.name and _remove_if_abandoned(Path(entry)):
                    continue
                if key != entry.name:
                    writing[key] = entry.stat().st_size
                    continue
            with contextlib.suppress(FileNotFoundError):  # also one that was renamed just now
                status = (file := self.folder / key).stat()
                whole[key] = status.st_mtime_ns, status.st_size, file
        return list(whole.values()), sum(size for key, size in writing.items() if key not in whole)


def _is_at(opened: BinaryIO, name: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(opened.fileno()), name.stat())
    except FileNotFoundError:
        return False


def _remove_if_abandoned(file: Path) -> bool:
    """A writer that was killed has lost its lock."""
    with file.open("r+b") as partial:
        try:
            fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not _is_at(partial, file):
            raise FileNotFoundError(file)
        file.unlink()
        return True

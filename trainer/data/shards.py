"""Tar, Parquet and Arrow files, on a disk or at a URL: read by byte ranges, or through a bounded cache."""

import contextlib
import fcntl
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from trainer.errors import InputError, RunError
from trainer.storage.files import digest, file_stamp, locked, read_regular
from trainer.storage.urls import cause_of, is_url, open_url, store_errors

T = TypeVar("T")
Range = tuple[int, int]
"""Start and stop."""
_LARGEST_REQUEST = 32 << 20
_PAUSES = (0.5, 2.0, 8.0)
_HUB_COMMIT = re.compile(r"(?<=^hf://)(datasets/[^@]+)@[0-9a-f]{40}(?=/)")
_VERSION_FIELDS = ("etag", "generation", "blob_id", "last-modified", "last_modified", "lastmodified", "mtime")
_PARTIAL = ".partial"
_NAME_LENGTH = len(digest(""))
_WAIT_SECONDS = 0.05


def version_in(info: Mapping[str, Any]) -> str:
    """Each kind of store has its own word for it."""
    fields = {key.lower(): value for key, value in info.items()}
    return f"{info['size']} {next((fields[key] for key in _VERSION_FIELDS if fields.get(key)), '')}"


@dataclass(frozen=True, slots=True)
class Shard:
    path: str
    size: int
    version: str

    @classmethod
    def on_disk(cls, file: object) -> "Shard":
        status = os.stat(str(file))  # noqa: PTH116
        return cls(str(file), status.st_size, f"{status.st_size} {status.st_mtime_ns}")

    def __str__(self) -> str:
        return self.path

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def name(self) -> str:
        """Less a hub commit, since most commits change few shards."""
        return _HUB_COMMIT.sub(r"\1", self.path)

    def stamp(self) -> str:
        """Changes whenever the bytes may have."""
        return f"{self.name} {self.version}" if self.is_remote else file_stamp(self.path)

    def read(self, start: int, stop: int) -> bytes:
        if not self.is_remote:
            with open(self.path, "rb") as opened:  # noqa: PTH123
                opened.seek(start)
                return opened.read(stop - start)
        data = self._range(start, stop) if start < stop else b""
        return data[start:stop] if len(data) == self.size else data

    def content(self) -> bytes:
        with store_errors(f"Cannot read {self}", InputError):
            return (
                b"".join(data for _, data in self.download([(0, self.size)]))
                if self.is_remote
                else read_file(self.path)
            )

    def download(self, ranges: Iterable[Range]) -> Iterator[tuple[int, bytes]]:
        """Offsets and bytes that cover the ranges. Trust them only once this ends, since it then checks the version."""
        for start, stop in ranges:
            for at in range(start, stop, _LARGEST_REQUEST):
                data = self._range(at, min(at + _LARGEST_REQUEST, stop))
                if len(data) == self.size:  # a plain web server ignores the range
                    yield 0, data
                    return self._require_unchanged()
                yield at, data
        return self._require_unchanged()

    def _range(self, start: int, stop: int) -> bytes:
        def request(store: Any, path: str) -> bytes:
            # The others read through a file object, which would ask for the size, and read ahead.
            exactly = {} if store.async_impl else {"cache_type": "none", "size": self.size}
            data = store.cat_file(path, start=start, end=stop, **exactly)
            if len(data) not in (stop - start, self.size):
                self._require_unchanged()
                raise OSError(f"asked for {stop - start} bytes, and got {len(data)}")
            return data

        with store_errors(f"Cannot read {self}"):
            return _ask(self.path, request)

    def _require_unchanged(self) -> None:
        if self.name == self.path and remote_version(self.path) != self.version:  # a hub's commit never changes
            raise InputError(f"{self} has changed since the run started. Run again to index it anew.")


def _ask(url: str, request: Callable[[Any, str], T]) -> T:
    """Of the errors that a store gives, only that of a missing file is an OSError: no other may pass for bad data."""
    store, path = open_url("data.path", url)
    for pause in (*_PAUSES, None):  # fsspec's HTTP client has no retries of its own
        try:
            return request(store, path)
        except Exception as error:
            cause = error.__cause__  # that client also calls a file missing if its server is
            is_missing = isinstance(error, FileNotFoundError) and not isinstance(cause, OSError)
            if isinstance(error, RunError) or (is_missing and getattr(cause, "status", 404) == 404):
                raise
            if pause is None:
                raise RunError(f"Cannot read {url}: {cause_of(error)}.") from None
            time.sleep(pause)
    raise AssertionError


def remote_version(url: str) -> str:
    try:
        return _ask(url, lambda store, path: version_in(store.info(path)))
    except FileNotFoundError:
        return ""


def read_file(path: str) -> bytes:
    return _ask(path, lambda store, name: store.cat_file(name)) if is_url(path) else read_regular(path)


@dataclass(frozen=True)
class ShardCache:
    """A folder of downloaded or decoded blocks. Any number of processes share it, and any may be killed.

    An entry is written under a lock and renamed when it is whole. The least recently read one goes first.
    """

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

    def fetch(self, key: str, size: int, content: Iterable[bytes]) -> BinaryIO:
        """One process makes a missing entry of `content`, and the others wait for it. `size` may be an estimate."""
        try:
            while not (entry := self.open(key)):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._claim(file := self.folder / digest(key)) as partial:
                    if partial and not file.exists():
                        self._write(partial, size, content)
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

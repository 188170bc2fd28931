"""A folder on a disk or in an object store, with only what both can do. Every failure is an OSError."""

import contextlib
import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from trainer.storage.files import exists_now, sync
from trainer.storage.urls import cause_of, is_url, local_path, one_spelling, open_url

_READ_BLOCK, _KEPT_BLOCKS = 16 << 20, 8


@dataclass
class Listing:
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files."""
    folders: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)
    """Also listed as what they lead to. They are never ours."""

    @property
    def names(self) -> set[str]:
        return {*self.sizes, *self.folders, *self.links}


class Folder(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def list(self) -> Listing:
        """Empty if there is no such folder."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """For reading."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The file is durable once the block ends. Raises FileExistsError, then or at once, if it was there before."""

    @abstractmethod
    def overwrite(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """In order. A file that is not there is no error."""

    @abstractmethod
    def move(self, name: str, target: Self) -> None: ...

    def remove_if_empty(self) -> None:  # noqa: B027 (an object store has no empty folders)
        pass

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def touch(self, name: str) -> None:
        self.overwrite(name, b"")

    def has(self, name: str) -> bool:
        """Also a file that another node has just made."""
        return name in self.list().sizes


def folder_at(place: str | Path | Folder, key: str = "checkpoint.dir") -> Folder:
    if isinstance(place, Folder):
        return place
    path = local_path(str(place))
    return RemoteFolder(one_spelling(str(place)), key) if path is None else DiskFolder(path)


@dataclass(frozen=True)
class DiskFolder(Folder):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "DiskFolder":
        return DiskFolder(self.path.parent)

    def __truediv__(self, name: str) -> "DiskFolder":
        return DiskFolder(self.path / name)

    def list(self) -> Listing:
        listing = Listing()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            for entry in entries:
                if entry.is_symlink():
                    listing.links.add(entry.name)
                if entry.is_dir():
                    listing.folders.add(entry.name)
                elif entry.is_file():
                    with contextlib.suppress(FileNotFoundError):  # a live run has pruned it
                        listing.sizes[entry.name] = entry.stat().st_size
        return listing

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return self._write(name, "xb")

    def overwrite(self, name: str, content: bytes) -> None:
        with self._write(name, "wb") as file:
            file.write(content)

    @contextmanager
    def _write(self, name: str, mode: str) -> Iterator[IO[bytes]]:
        is_new = not self.path.is_dir()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for folder in (self.path, *self.path.parents[: 2 * is_new]):
            sync(folder)

    def delete(self, names: Iterable[str]) -> None:
        for file in (self.path / name for name in names):
            if not file.is_symlink():
                file.unlink(missing_ok=True)

    def move(self, name: str, target: "DiskFolder") -> None:
        target.path.mkdir(exist_ok=True)
        shutil.move(self.path / name, target.path / name)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def touch(self, name: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / name).touch()

    def has(self, name: str) -> bool:
        return exists_now(self.path / name)


@dataclass(frozen=True)
class RemoteFolder(Folder):
    url: str
    key: str = field(compare=False)
    """The setting that names it, for messages."""

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "RemoteFolder":
        above = self.url.rpartition("/")[0]
        return RemoteFolder(above, self.key) if is_url(above) else self

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self.url}/{name}", self.key)

    @contextmanager
    def _calling(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """A library's own exceptions cannot always be pickled, to be sent to the other ranks."""
        url = f"{self.url}/{name}".rstrip("/")
        store = open_url(self.key, url)
        try:
            yield store
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url) from None
        except Exception as error:
            raise OSError(errno.EIO, cause_of(error), url) from None

    def list(self) -> Listing:
        # Never `exists` or `isfile`, which answer False when the store cannot be reached.
        listing = Listing()
        with contextlib.suppress(FileNotFoundError), self._calling() as (system, path):
            for entry in system.ls(path, detail=True):
                if not (name := entry["name"].strip("/").removeprefix(path.strip("/")).strip("/")):
                    continue  # the placeholder that a console or a mount makes for the folder itself
                if entry["type"] == "directory":
                    listing.folders.add(name)
                else:
                    listing.sizes[name] = entry["size"]
        return listing

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        # torch reads the end of each tensor's record first, which would empty a read-ahead buffer every time.
        cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _KEPT_BLOCKS}}
        with self._calling(name) as (system, path), system.open(path, "rb", _READ_BLOCK, **cache) as file:
            yield file

    def read(self, name: str) -> bytes:
        with self._calling(name) as (system, path):
            return bytes(system.cat_file(path))

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with self._calling(name) as (system, path):
            file = system.open(path, "xb")
            try:
                yield file
                file.close()
            except BaseException:
                with contextlib.suppress(Exception):  # the store may be what has failed
                    file.discard()
                    file.closed = True  # or its finaliser would upload what it holds
                raise

    def overwrite(self, name: str, content: bytes) -> None:
        with self._calling(name) as (system, path):
            system.pipe_file(path, content)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:  # a bulk delete does not report the files that it failed on
            with contextlib.suppress(FileNotFoundError), self._calling(name) as (system, path):
                system.rm_file(path)

    def move(self, name: str, target: "RemoteFolder") -> None:
        with self._calling(name) as (system, path), target._calling(name) as (_, new_path):
            system.cp_file(path, new_path)
        self.delete([name])

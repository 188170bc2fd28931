"""Files that survive a crash, their digests, and which of them may be replaced: only one that we wrote, unchanged."""

import errno
import fcntl
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from trainer.errors import InputError, some_of

RECORD = ".trainer-files"
"""Marks a folder that a run, an export or a sweep has written, and lists what it wrote there."""
CONFIG_HEADER = "# fsdp-trainer: the resolved config of this run\n"
"""The first line of a run's config.yaml."""
EXPORT_MARKER = "trainer_export.json"
"""Written last into an export, which is whole only if it has one."""
Entry = dict[str, Any]

_MOST_VERSIONS, _KEPT_VERSIONS = 100, 10


def digest(data: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogatepass") if isinstance(data, str) else data)


def file_stamp(file: str | Path) -> str:
    # The change time also moves when a copy keeps the modification time.
    status = os.stat(file)  # noqa: PTH116 (a Path for each of a million files is slow)
    return f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def sync(path: Path) -> None:
    """Works on folders too, where it makes new names and renames durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(file: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a new file to write, which takes the place of `file` if the block ends well. No reader sees half of it.

    Unless it is `durable`, a power cut may leave it damaged.
    """
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(file: Path, content: str | bytes, *, durable: bool = True) -> None:
    with replacing(file, durable=durable) as temporary:
        temporary.write_bytes(as_bytes(content))


def exists_now(path: Path) -> bool:
    """For what another node has just made. NFS remembers a miss for a minute, unless the folder above is opened."""
    for folder in () if path.exists() else reversed(path.absolute().parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))
    return path.exists()


@contextmanager
def locked(file: Path, *, required: bool = True) -> Iterator[None]:
    """Waits for the other processes that hold it. The lock ends with its process. Some network disks have none."""
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(file.open("ab")), fcntl.LOCK_EX)
        except OSError:
            if required:
                raise
        yield


def read_regular(file: str | Path, most: int = -1) -> bytes:
    """Opening a named pipe waits for a writer, and a device may never end."""
    # A file object would double the time that a small file takes.
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", str(file))
        size = status.st_size if most < 0 else min(most, status.st_size)
        data = os.read(descriptor, size)
        while len(data) < size and (rest := os.read(descriptor, size - len(data))):
            data += rest
        return data
    finally:
        os.close(descriptor)


def checksum(file: Path | IO[bytes]) -> str:
    """The `digest` of its content, which need not fit in memory."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            return checksum(opened)
    running = xxhash.xxh3_128()
    while chunk := file.read(4 << 20):
        running.update(chunk)
    return running.hexdigest()


# Each folder that we write to has a record of those files. A checkpoint's record is its manifest.


class OwnedFolder:
    """`unrecorded` names our files in a folder that has no record, such as one that version 0.1 wrote."""

    def __init__(self, path: Path, unrecorded: Callable[[], Iterable[Path]] = tuple) -> None:
        self.path, self._record = path, path / RECORD
        self._entries: dict[str, list[Entry]] = {}
        self._adopted: set[Path] = set()
        if self._record.is_symlink() or (self._record.exists() and not self._record.is_file()):
            raise InputError(f"{self._record} is not the record that fsdp-trainer keeps there. Move it away.")
        if self._record.exists():
            self._entries = _read_record(self._record)
        else:
            self._adopted = {file for file in unrecorded() if _is_plain_file(file)}

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def is_ours(self, file: Path) -> bool:
        if not _is_plain_file(file):
            return False
        entries, status = self._entries.get(self._name(file), []), file.stat()
        if file in self._adopted or any("bytes" not in entry for entry in entries):
            return True
        alike = [entry for entry in entries if entry["bytes"] == status.st_size]
        if any(entry["modified"] == status.st_mtime_ns for entry in alike):  # which spares reading large files
            return True
        return bool(alike) and checksum(file) in {entry["xxh3_128"] for entry in alike}

    def is_free(self, file: Path) -> bool:
        return not os.path.lexists(file) or self.is_ours(file)

    def files(self) -> list[Path]:
        """Those that are ours. A name that leads out of the folder, as through a link, is not."""
        named = [*sorted(self._adopted), *(self.path / name for name in self._entries)]
        return [f for f in named if f.resolve() == self.path.resolve() / self._name(f) and self.is_ours(f)]

    def require_free(self, files: Iterable[Path], advice: str) -> None:
        refuse_in_the_way([file for file in files if not self.is_free(file)], advice)

    def record(self, file: Path, content: Path | None = None) -> None:
        """Call it before the file is put in place. Without `content`, the file is ours whatever it grows into."""
        adopted, self._adopted = sorted(self._adopted), set()
        entries = [self._entry(each, each) for each in adopted] + [self._entry(file, content)]
        if new := [entry for entry in entries if entry not in self._entries.get(entry["file"], [])]:
            with self._record.open("a", encoding="utf-8") as opened:
                opened.write(_as_lines(new))
            sync(self._record)
        for entry in new:
            self._entries.setdefault(entry["file"], []).append(entry)

    def _entry(self, file: Path, content: Path | None) -> Entry:
        if content is None:
            return {"file": self._name(file)}
        status = content.stat()
        sizes = {"bytes": status.st_size, "modified": status.st_mtime_ns}
        return {"file": self._name(file), **sizes, "xxh3_128": checksum(content)}

    def write(self, file: Path, content: str | bytes) -> bool:
        """Atomically. False, with nothing written, if something else is in the way."""
        if not self.is_free(file):
            return False
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as temporary:
            temporary.write_bytes(as_bytes(content))
            self.record(file, temporary)
        if len(self._entries[self._name(file)]) > _MOST_VERSIONS:
            self._forget_old_versions(file)
        return True

    def _forget_old_versions(self, file: Path) -> None:
        """Of a file that is written again and again, such as the report."""
        sync(file.parent)  # or a power cut could bring a forgotten version back
        entries, name = _read_record(self._record), self._name(file)  # another process may have added to it
        entries[name] = self._entries[name][-_KEPT_VERSIONS:]
        write_atomically(self._record, _as_lines(entry for versions in entries.values() for entry in versions))
        sync(self.path)
        self._entries = entries


def _read_record(record: Path) -> dict[str, list[Entry]]:
    entries: dict[str, list[Entry]] = {}
    for line in record.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short
            entry = json.loads(line)
            entries.setdefault(entry["file"], []).append(entry)
    return entries


def _as_lines(entries: Iterable[Entry]) -> str:
    return "".join(f"\n{json.dumps(entry)}" for entry in entries)


def _is_plain_file(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def refuse_in_the_way(foreign: Sequence[Path | str], advice: str) -> None:
    if foreign:
        raise InputError(
            f"{some_of(foreign)} would be replaced, and fsdp-trainer did not write it, or it has been changed since. "
            f"Move it away, or {advice}."
        )


def remove(files: Iterable[Path], within: Path) -> None:
    """Also the folders that this leaves empty, up to but without `within`."""
    for file in files:
        if _is_plain_file(file):
            file.unlink()
        for folder in file.parents[: len(file.relative_to(within).parts) - 1]:
            with suppress(OSError):
                folder.rmdir()

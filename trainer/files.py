"""File operations that survive a crash or a power cut."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

RECORD = ".trainer-files"
"""Marks a folder that a run, an export or a sweep has written, and lists what it wrote there."""


def sync(path: Path) -> None:
    """Works on folders too, where it makes new names and renames durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def temporary_beside(file: Path, content: str | bytes) -> Iterator[Path]:
    """A synced file with that content, to be renamed to `file`."""
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        sync(temporary)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def require_regular(file: str | Path) -> None:
    """Opening a named pipe waits for a writer, and a device may never end."""
    if not stat.S_ISREG(os.stat(file).st_mode):  # noqa: PTH116 (a Path for each of a million files is slow)
        raise OSError(errno.EINVAL, "not a regular file", str(file))


def read_regular(file: str | Path, most: int = -1) -> bytes:
    require_regular(file)
    with open(file, "rb") as opened:  # noqa: PTH123
        return opened.read(most)


def write_atomically(file: Path, text: str) -> None:
    with temporary_beside(file, text) as temporary:
        temporary.replace(file)


def checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while chunk := opened.read(4 << 20):
            digest.update(chunk)
    return digest.hexdigest()

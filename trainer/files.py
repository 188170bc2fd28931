"""File operations that survive a crash or a power cut."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

RECORD = ".trainer-files"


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


def write_atomically(file: Path, text: str) -> None:
    with temporary_beside(file, text) as temporary:
        temporary.replace(file)


def checksum(file: Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as opened:
        while chunk := opened.read(4 << 20):
            digest.update(chunk)
    return digest.hexdigest()

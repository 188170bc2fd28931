"""File operations that survive a crash or a power cut, and digests of files."""

import errno
import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

RECORD = ".trainer-files"
"""Marks a folder that a run, an export or a sweep has written, and lists what it wrote there."""
CONFIG_HEADER = "# fsdp-trainer: the resolved config of this run\n"
"""The first line of a run's config.yaml."""
EXPORT_MARKER = "trainer_export.json"
"""Written last into an export, which is whole only if it has one."""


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


def require_regular(file: str | Path) -> None:
    """Opening a named pipe waits for a writer, and a device may never end."""
    if not stat.S_ISREG(os.stat(file).st_mode):  # noqa: PTH116 (a Path for each of a million files is slow)
        raise OSError(errno.EINVAL, "not a regular file", str(file))


def read_regular(file: str | Path, most: int = -1) -> bytes:
    require_regular(file)
    with open(file, "rb") as opened:  # noqa: PTH123
        return opened.read(most)


def checksum(file: Path | IO[bytes]) -> str:
    """The `digest` of its content, which need not fit in memory."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            return checksum(opened)
    running = xxhash.xxh3_128()
    while chunk := file.read(4 << 20):
        running.update(chunk)
    return running.hexdigest()

"""What describes a checkpoint: the manifest, with each file's size and checksum, and `state.json`."""

import contextlib
import io
import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import xxhash

from trainer import __version__
from trainer.errors import InputError
from trainer.storage.files import checksum, digest
from trainer.storage.folders import Folder, folder_at

MANIFEST = "manifest.json"
Entry = dict[str, Any]
Manifest = dict[str, Entry]
FORMAT = 1
STATE_FILE = "state.json"


class _Hashing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._running, self._size = file, xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._file.write(view)
        self._running.update(view)
        self._size += len(view)
        return len(view)

    def tell(self) -> int:
        return self._size

    def entry(self) -> Entry:
        return {"bytes": self._size, "xxh3_128": self._running.hexdigest()}


@contextlib.contextmanager
def new_file(folder: Folder, name: str, files: Manifest) -> Iterator[io.RawIOBase]:
    """Adds it to `files`. It never replaces a file, so a job that has lost its lease cannot damage a checkpoint."""
    entry = None
    try:
        with folder.create(name) as file:
            yield (stream := _Hashing(file))
            file.flush()
            entry = stream.entry()
    except OSError:
        # If the store's answer was lost, the library's retry has met the first try's file.
        if not (entry and name in folder.list().sizes and _checksum(folder, name) == entry["xxh3_128"]):
            raise
    files[name] = entry


def write_file(folder: Folder, name: str, content: bytes) -> Manifest:
    files: Manifest = {}
    with new_file(folder, name, files) as file:
        file.write(content)
    return files


def write_manifest(checkpoint: Folder, files: Manifest) -> None:
    write_file(checkpoint, MANIFEST, json.dumps({"files": files}, indent=1).encode())


def read_manifest(checkpoint: Folder) -> Manifest | None:
    """None if it is missing or garbled."""
    try:
        listed = json.loads(checkpoint.read(MANIFEST))["files"]
        return {name: {key: entry[key] for key in ("bytes", "xxh3_128")} for name, entry in sorted(listed.items())}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None


def content_digest(checkpoint: Folder) -> str:
    """The manifest holds a checksum of every other file."""
    return digest(checkpoint.read(MANIFEST))


def _checksum(folder: Folder, name: str) -> str:
    with folder.open(name) as file:
        return checksum(file)


def wrong_sizes(checkpoint: Folder, files: Manifest) -> dict[str, str]:
    sizes = checkpoint.list().sizes
    return {
        name: f"{name} has {sizes[name]} bytes, not {entry['bytes']}" if name in sizes else f"{name} is missing"
        for name, entry in files.items()
        if sizes.get(name) != entry["bytes"]
    }


def find_damage(checkpoint: Folder | Path, share: int = 0, shares: int = 1) -> list[str]:
    """Several ranks can each check a share of the files. A store that fails to answer raises, and is no damage."""
    checkpoint = folder_at(checkpoint)
    if (listed := read_manifest(checkpoint)) is None:
        return [f"{MANIFEST} is missing or garbled"] if share == 0 else []
    files = dict(list(listed.items())[share::shares])
    faults = wrong_sizes(checkpoint, files)
    for name in (name for name in files if name not in faults):
        if _checksum(checkpoint, name) != files[name]["xxh3_128"]:
            faults[name] = f"{name} does not match its checksum"
    return [faults[name] for name in sorted(faults)]


def library_versions() -> dict[str, str]:
    versions = {"fsdp-trainer": __version__}
    for library in ("torch", "torch-xla", "diffusers", "transformers", "peft"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def read_state_file(checkpoint: Folder | Path) -> dict[str, Any]:
    plain = json.loads(folder_at(checkpoint).read(STATE_FILE))
    if plain["format"] > FORMAT:
        raise InputError(f"{checkpoint} has format {plain['format']}; this version reads up to {FORMAT}. Upgrade it.")
    return plain

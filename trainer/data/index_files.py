"""Indexes, kept as Arrow files. A file or a shard is read again only if it has a new size, time or ETag."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data import peers
from trainer.data.columns import concatenated, is_valid, texts_of
from trainer.data.processes import map_in_processes
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard, remote_version
from trainer.errors import RunError
from trainer.redaction import with_references, with_values
from trainer.storage.files import digest, locked, replacing
from trainer.storage.urls import is_url

VERSION = 5
"""Raised whenever a listing or its file changes."""
Notes = dict[str, Any]
Scan = tuple[pa.Table, Notes]
_LEAST_DOWNLOADS = 8
_MOST_MAPPED = 10_000
"""Linux allows a process about 65,000 maps."""
_FILES_A_JOB = 4096
_FILES_IN_MEMORY = 100_000
"""Of more, most are not in the page cache, and reading them waits for the disk."""
_OF_FILES, _PRESENCE = ".files", "//is there"
_watched: ContextVar[dict[str, str]] = ContextVar("watched")


def cache_folder(config: DataConfig, name: str) -> Path:
    """In `data.cache_dir` or, if that cannot be written, among this user's temporary files."""
    with contextlib.suppress(OSError):
        (folder := config.cache_root / name).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder.absolute()
    with contextlib.suppress(OSError):
        (own := Path(tempfile.gettempdir(), f"fsdp-trainer-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        if own.lstat().st_uid == os.getuid():
            (own / name).mkdir(parents=True, exist_ok=True)
            return own / name
    raise RunError(f"Cannot write to {config.cache_root}, nor to the temporary folder. Set data.cache_dir.")


def save(file: Path, table: pa.Table, notes: Notes) -> None:
    stored = {"notes": json.dumps(with_references(notes)), "digest": digest(json.dumps(notes))}
    table = table.replace_schema_metadata(stored)
    try:
        with replacing(file) as temporary, pa.ipc.new_file(str(temporary), table.schema) as writer:
            writer.write_table(table)
    except OSError as error:
        raise RunError(f"Cannot write the index {file}: {error}. Set data.cache_dir.") from None


def load(file: Path, *, mapped: bool = True) -> Scan | None:
    """None if it is missing or garbled, or if the environment that its notes refer to has changed."""
    try:
        with (pa.memory_map if mapped else pa.OSFile)(str(file)) as source:
            table = pa.ipc.open_file(source).read_all()
        stored, wanted = table.schema.metadata[b"notes"], table.schema.metadata[b"digest"].decode()
        if digest(stored) != wanted:
            stored = json.dumps(with_values(json.loads(stored)))
        return (table.replace_schema_metadata(), json.loads(stored)) if digest(stored) == wanted else None
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


def start_watching() -> dict[str, str]:
    """Collects the stamp of everything that a listing depends on, for the rest of the process that makes it."""
    _watched.set({})
    return _watched.get()


def watch(path: object) -> None:
    """Call it before reading a folder or a file."""
    _watched.get({})[str(path)] = _stamp(str(path))


def watch_presence(path: object) -> None:
    """For what matters only by being there."""
    watch(f"{path}{_PRESENCE}")


def unwatch(path: object) -> None:
    _watched.get({}).pop(str(path), None)


def are_unchanged(stamps: dict[str, str]) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> str:
    if path.endswith(_PRESENCE):
        return str(Path(path.removesuffix(_PRESENCE)).exists())
    with contextlib.suppress(OSError):
        return digest("/".join(os.listdir(path)))  # noqa: PTH208 (on a mounted bucket, a folder has no time)
    kept = load(Path(path)) if path.endswith(_OF_FILES) else None  # it stands for all the files in it
    return digest(_stamps(kept[1]["root"], kept[0]["file"]).tobytes()) if kept else str(_file_stamp(path))


def _file_stamp(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    except OSError:
        return 0
    # The change time also moves when a copy keeps the modification time.
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _map_files(function: Callable[[list[str]], Any], root: str, names: Any, per_job: int = _FILES_A_JOB) -> list[Any]:
    def job(start: int) -> Any:
        return function([name if name[0] == "/" else f"{root}/{name}" for name in texts_of(names[start:][:per_job])])

    per_job = min(per_job, 16) if is_url(root) else per_job
    waits = is_url(root) or len(names) > _FILES_IN_MEMORY
    return map_in_processes(job, range(0, max(1, len(names)), per_job), _LEAST_DOWNLOADS if waits else 1)


def _stamps(root: str, names: Any) -> np.ndarray:
    stamp = (lambda url: int(digest(remote_version(url))[:15], 16)) if is_url(root) else _file_stamp
    return np.concatenate(_map_files(lambda paths: np.fromiter(map(stamp, paths), np.int64), root, names))


def scan_files(
    root: str, names: Any, scan: Callable[[list[str]], pa.Table], options: object, config: DataConfig
) -> pa.Table:
    """The row that `scan` gives for each of these files. `options` are all that it depends on, besides the file.

    A row with a `retry` is scanned again at the next start, since an error of the disk may pass.
    """
    file = cache_folder(config, "index") / f"{digest(f'{VERSION} {root} {config.split} {options}')}{_OF_FILES}"
    stamps, parts = _stamps(root, names), []
    places = np.full(len(names), -1)
    if kept := load(file):
        parts.append(kept[0].drop_columns(["file", "stamp"]))
        places = pc.index_in(names, kept[0]["file"]).fill_null(-1).to_numpy().astype(np.int64)
        known = np.flatnonzero(places >= 0)
        places[known[kept[0]["stamp"].to_numpy()[places[known]] != stamps[known]]] = -1
    new = np.flatnonzero(places < 0)
    places[new] = sum(map(len, parts)) + np.arange(len(new))
    parts += _map_files(scan, root, names.take(new), min(_FILES_A_JOB, 32 + len(new) // 64))
    found = concatenated(parts).take(places) if kept else concatenated(parts).combine_chunks()
    stamps[is_valid(found, "retry") & (stamps != 0)] = -1
    found = found.select([name for name in found.column_names if name != "retry"])
    save(file, found.append_column("file", names).append_column("stamp", pa.array(stamps)), {"root": root})
    _watched.get({})[str(file)] = digest(stamps.tobytes())
    return found


def scan_shards(
    shards: Sequence[Shard], scans: Sequence[Callable[[DataConfig], Scan]], options: object, config: DataConfig
) -> list[Scan]:
    """Each one's scan is kept, so that a killed start goes on. A remote shard is scanned by the node that owns it."""
    names = [digest(f"{VERSION} {shard.name} {options}") for shard in shards]

    def keep(number: int) -> None:
        shard, name = shards[number], names[number]
        job = partial(_scan_once, shard, name, scans[number])
        found = peers.on_owner(number, job, config) if shard.is_remote else job(config)
        if not _kept_scan(shard, name, config):
            save(_scan_file(name, config), *found)

    missing = [number for number, shard in enumerate(shards) if not _kept_scan(shard, names[number], config)]
    missing.sort(key=lambda number: not peers.is_own(number))
    map_in_processes(keep, missing, _LEAST_DOWNLOADS if shards[0].is_remote else 1)
    kept = (_kept_scan(*pair, config, mapped=len(shards) <= _MOST_MAPPED) for pair in zip(shards, names, strict=True))
    if len(found := list(filter(None, kept))) < len(shards):
        raise RunError(f"A shard such as {shards[0]} changed while it was being indexed. Run again.")
    return found


def _scan_file(name: str, config: DataConfig) -> Path:
    return cache_folder(config, "index/shards") / f"{name}.arrow"


def _kept_scan(shard: Shard, name: str, config: DataConfig, *, mapped: bool = True) -> Scan | None:
    found = load(_scan_file(name, config), mapped=mapped)
    return found if found and found[1]["stamp"] == digest(shard.stamp()) else None


def _scan_once(shard: Shard, name: str, scan: Callable[[DataConfig], Scan], config: DataConfig) -> Scan:
    file = _scan_file(name, config)
    with locked(file.with_suffix(".lock"), required=False):
        found = _kept_scan(shard, name, config)
        if not found:
            stamp = digest(shard.stamp())
            table, notes = scan(config)
            found = table.combine_chunks(), notes | {"stamp": stamp}
            save(file, *found)
    return found

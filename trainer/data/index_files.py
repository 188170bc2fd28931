"""Indexes, kept as memory-mapped Arrow files, and how they know that their data has changed."""

import contextlib
import gc
import json
import mmap
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.distributed.devices import usable_cores
from trainer.distributed.signals import exit_with_parent
from trainer.errors import RunError
from trainer.redaction import with_references, with_values
from trainer.storage.files import digest, file_stamp, replacing

T = TypeVar("T")
R = TypeVar("R")
_CONTEXT = multiprocessing.get_context("fork")
_MOST_PROCESSES = 16
_POLL_SECONDS = 1.0


def in_processes(jobs: Sequence[Callable[[], R]], while_waiting: Callable[[], None] = lambda: None) -> list[R]:
    """Each job in a process of its own. Only the results are pickled. The first error is raised here."""
    processes, results = {}, {}
    try:
        for job in jobs:
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(target=_run, args=(job, sender, os.getpid()))
            process.start()
            processes[receiver] = process
            sender.close()
        while pending := [receiver for receiver in processes if receiver not in results]:
            for ready in multiprocessing.connection.wait(pending, _POLL_SECONDS):
                results[ready] = _result(ready)
            while_waiting()
        return [results[receiver] for receiver in processes]
    finally:
        for receiver, process in processes.items():
            process.kill()
            process.join()
            receiver.close()


def spread_over_cores(function: Callable[[T], R], items: Sequence[T], least: int = 1) -> list[R]:
    """`map`, in at least `least` processes: work that waits for a network needs more of them than there are cores."""
    count = min(len(items), max(least, min(usable_cores(), _MOST_PROCESSES)))
    if count <= 1:
        return list(map(function, items))
    shares = in_processes([lambda at=at: list(map(function, items[at::count])) for at in range(count)])  # type: ignore[misc]
    return [shares[at % count][at // count] for at in range(len(items))]


def _run(job: Callable[[], Any], sender: Any, parent: int) -> None:
    gc.disable()  # it would walk millions of records again and again, and could free the rank's CUDA tensors
    exit_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it
    try:
        sender.send((job(), None))
    except RunError as error:
        sender.send((None, error))
    except Exception:
        sender.send((None, RuntimeError(f"Indexing the data failed:\n{traceback.format_exc()}")))


def _result(receiver: Any) -> Any:
    try:
        result, error = receiver.recv()
    except EOFError:
        raise RunError("A process that indexed the data was killed. The host has probably run out of memory.") from None
    if error:
        raise error
    return result


class SharedCount:
    """Progress that forked processes make, and their parent shows."""

    def __init__(self) -> None:
        self._values = np.frombuffer(mmap.mmap(-1, 16), np.int64)

    def start(self, total: int) -> None:
        self._values[:] = 0, total

    def add(self) -> None:
        """With no lock: a lost count only makes a bar lag."""
        self._values[0] += 1

    @property
    def percent(self) -> int:
        return int(100 * self._values[0] // max(1, self._values[1]))


VERSION = 3
"""Raised whenever a listing or its file changes."""
Notes = dict[str, Any]
_watched: ContextVar[dict[str, str]] = ContextVar("watched")
Scan = tuple[pa.Table, Notes]
_LEAST_DOWNLOADS = 8
_MOST_MAPPED = 10_000
_BYTES_FOR_ONE_CORE = 32 << 20
progress = SharedCount()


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
    table = table.combine_chunks().replace_schema_metadata({"notes": json.dumps(with_references(notes))})
    try:
        with replacing(file) as temporary, pa.ipc.new_file(str(temporary), table.schema) as writer:
            writer.write_table(table)
    except OSError as error:
        raise RunError(f"Cannot write the index {file}: {error}. Set data.cache_dir.") from None


def load(file: Path, *, mapped: bool = True) -> tuple[pa.Table, Notes] | None:
    """None if it is missing or garbled. Linux allows a process about 65,000 maps."""
    try:
        with (pa.memory_map if mapped else pa.OSFile)(str(file)) as source:
            table = pa.ipc.open_file(source).read_all()
        return table.replace_schema_metadata(), with_values(json.loads(table.schema.metadata[b"notes"]))
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


def load_saved(file: Path) -> tuple[pa.Table, Notes]:
    if not (found := load(file)):
        raise RunError(f"The index {file} was removed as the run started. Run again.")
    return found


def start_watching() -> dict[str, str]:
    """Collects the stamp of everything that `watch` is told of, for the rest of the process that lists a source."""
    _watched.set({})
    return _watched.get()


def watch(path: object) -> None:
    """Call it before reading a folder or a file that a listing depends on."""
    _watched.get({})[str(path)] = _stamp(str(path))


def unwatch(path: object) -> None:
    _watched.get({}).pop(str(path), None)


def are_unchanged(stamps: dict[str, str]) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> str:
    try:
        return file_stamp(path).removeprefix(path)
    except OSError:
        return ""


def scan_all(shards: Sequence[Shard], scan: Callable[[Shard], Scan], options: object, config: DataConfig) -> list[Scan]:
    """Each scan is kept, so that a killed start goes on, and new shards cost only themselves.

    `options` are all that `scan` depends on, besides the shard.
    """
    folder = cache_folder(config, "index/shards")
    files = {shard: folder / f"{digest(f'{VERSION} {shard.name} {options}')}.arrow" for shard in shards}

    def kept(shard: Shard) -> Scan | None:
        found = load(files[shard], mapped=len(files) <= _MOST_MAPPED)
        return found if found and found[1]["stamp"] == shard.stamp() else None

    def keep(shard: Shard) -> None:
        stamp = shard.stamp()
        table, notes = scan(shard)
        save(files[shard], table, notes | {"stamp": stamp})
        progress.add()

    missing = [shard for shard in files if not kept(shard)]
    progress.start(len(missing))
    if sum(shard.size for shard in missing) > _BYTES_FOR_ONE_CORE or any(shard.is_remote for shard in missing):
        spread_over_cores(keep, missing, _LEAST_DOWNLOADS if shards[0].is_remote else 1)
    else:
        list(map(keep, missing))
    if len(scans := list(filter(None, map(kept, shards)))) < len(shards):
        raise RunError(f"A shard such as {shards[0]} changed while it was being indexed. Run again.")
    return scans

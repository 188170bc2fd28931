"""The folder of a run's checkpoints: committing, choosing and pruning, with no rename.

A checkpoint exists once its manifest does. While one is being written or deleted, an empty `step-N.unfinished` lies
beside it, which tells what a kill has left from a checkpoint that has lost its manifest.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    find_damage,
    read_manifest,
    write_file,
    write_manifest,
    wrong_sizes,
)
from trainer.checkpoint.upgrade import RENAMED_LEFTOVER
from trainer.errors import InputError, RunError, some_of
from trainer.storage.folders import Folder, Listing, folder_at

STEP = re.compile(r"step-\d{8,}")
_UNFINISHED = ".unfinished"
_SET_ASIDE = re.compile(r"step-\d{8,}\.damaged.*")
_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|\.?(state|history|manifest)\.json(\.\w+\.tmp)?")
Verify = Callable[[Folder], list[str]]
LEASES = ".leases"
RENEW_SECONDS, SILENCE_SECONDS = 4.0, 20.0
_CLOCK_SKEW_SECONDS = 60.0

log = logging.getLogger(__name__)


def step_of(checkpoint: Folder) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _files_of(checkpoint: Folder) -> list[str]:
    """Those that a save writes, with the manifest first."""
    return sorted(filter(_FILE.fullmatch, checkpoint.list().sizes), key=lambda name: name != MANIFEST)


def _empty(checkpoint: Folder) -> None:
    if files := _files_of(checkpoint):
        checkpoint.delete(files)
        checkpoint.remove_if_empty()


def _marked(listing: Listing) -> list[str]:
    marks = (name for name, size in listing.sizes.items() if name.endswith(_UNFINISHED) and not size)
    return [name for mark in marks if mark not in listing.links and STEP.fullmatch(name := mark[: -len(_UNFINISHED)])]


class Lease:
    """One job at a time in `checkpoint.dir`, where there may be no locks. The highest number holds the folder.

    Its job renews it. One that was wrongly taken for dead finds a higher number before it changes anything, and stops.
    """

    def __init__(self, location: Folder) -> None:
        """Takes it, or raises InputError if a live job has it."""
        self._location, self._folder = location, location / LEASES
        self._holder = {"host": socket.gethostname(), "process": os.getpid(), "token": uuid.uuid4().hex}
        self._holder["process_table"] = _process_table()
        self._number = self._take()
        self.is_lost = False
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._renewing.start()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.list().sizes if name.isdecimal())

    def _read(self, number: int) -> dict[str, Any]:
        """Empty while it is being written."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._folder.read(str(number))))
        return {}

    def _content(self, *, released: bool = False) -> bytes:
        return json.dumps(self._holder | {"renewed": time.time(), "released": released}).encode()

    def _take(self) -> int:
        earlier = self._numbers()
        if earlier and self._is_alive(earlier[-1]):
            raise self._in_use(earlier[-1])
        number = max(earlier, default=0) + 1
        try:
            write_file(self._folder, str(number), self._content())
        except FileExistsError:
            raise self._in_use(number) from None
        if (highest := max(self._numbers(), default=number)) > number:
            raise self._in_use(highest)
        self._folder.delete(map(str, earlier))
        return number

    def _is_alive(self, number: int) -> bool:
        """Watches for a renewal, unless its job is known to have ended."""
        first = self._read(number)
        seconds = min(SILENCE_SECONDS, first.get("renewed", time.time()) + _CLOCK_SKEW_SECONDS - time.time())
        deadline, now = time.monotonic() + seconds, first
        while not (now.get("released") or _has_died_here(now)):
            if now != first:
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
            now = self._read(number)
        return False

    def _in_use(self, number: int) -> InputError:
        return InputError(
            f"Another run is using {self._location}{self._whose(number)}. Stop it, or set another checkpoint.dir."
        )

    def _whose(self, number: int) -> str:
        holder = self._read(number)
        return f" (process {holder.get('process')} on {holder.get('host')})" if holder else ""

    def check(self) -> None:
        """Asks the store, and raises if another job has taken over."""
        highest = max(self._numbers(), default=self._number)
        if self.is_lost or highest > self._number:
            self.is_lost = True
            raise RunError(
                f"Another run{self._whose(highest)} has taken over {self._location}, since this one was silent for "
                f"{SILENCE_SECONDS:g} s. This one stops, and saves nothing more."
            )

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            try:
                self._folder.overwrite(str(self._number), self._content())
                self.check()
            except RunError:
                return
            except OSError as error:
                log.warning("The lease of %s is not renewed: %s", self._location, error)

    def release(self) -> None:
        """The file stays, so that the numbers only ever rise."""
        self._ended.set()
        self._renewing.join()
        with contextlib.suppress(OSError):  # the next job then waits for it to run out
            self._folder.overwrite(str(self._number), self._content(released=True))


class CheckpointStore:
    def __init__(self, folder: Folder | Path, lease: Lease | None = None) -> None:
        """Without a lease, whoever writes must hold the lock of the run folder."""
        self.folder, self.lease = folder_at(folder), lease

    def path(self, step: int) -> Folder:
        return self.folder / f"step-{step:08d}"

    def committed(self) -> Iterator[Folder]:
        """Newest first. A folder with such a name, but with no file of a checkpoint, is somebody else's."""
        listing = self.folder.list()
        unfinished = _marked(listing)
        named = (self.folder / name for name in listing.folders if STEP.fullmatch(name))
        for checkpoint in sorted(named, key=step_of, reverse=True):
            if read_manifest(checkpoint) if checkpoint.name in unfinished else _files_of(checkpoint):
                yield checkpoint

    def obstacles(self, after_step: int) -> list[str]:
        """A later checkpoint can share its folder with other files, but not its name with a file or a link."""
        listing = self.folder.list()
        ours = {*(name + _UNFINISHED for name in _marked(listing)), *filter(STEP.fullmatch, listing.folders)}
        steps = {name: name.removesuffix(_UNFINISHED) for name in listing.names - (ours - listing.links)}
        later = (n for n, step in steps.items() if STEP.fullmatch(step) and step_of(self.folder / step) > after_step)
        return [str(self.folder / name) for name in sorted(later)]

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    def begin(self, step: int) -> None:
        self._check_lease()
        checkpoint = self.path(step)
        if read_manifest(checkpoint):
            raise RunError(f"Another run has saved {checkpoint}. Give each run a folder of its own.")
        self.folder.overwrite(checkpoint.name + _UNFINISHED, b"")
        if self.lease:  # the job that held it before may have gone on writing
            _empty(checkpoint)

    def commit(self, step: int, files: Manifest) -> None:
        """Until then, no reader takes this step for a checkpoint."""
        checkpoint = self.path(step)
        if faults := list(wrong_sizes(checkpoint, files).values()):
            raise RunError(f"{checkpoint} does not hold what the ranks wrote: {some_of(faults)}.")
        self._check_lease()
        write_manifest(checkpoint, files)
        self.folder.delete([checkpoint.name + _UNFINISHED])

    def abandon(self, step: int) -> None:
        """Removes a save that has failed, which gives a full disk its room back."""
        self._check_lease()
        self._clear_up(self.path(step))

    def _clear_up(self, checkpoint: Folder) -> None:
        if not read_manifest(checkpoint):
            _empty(checkpoint)
        self.folder.delete([checkpoint.name + _UNFINISHED])

    def prune(self, keep: int | None, newest: int, spared: int | None = None) -> None:
        """Deletes only before `newest`, the step just committed. A folder with no manifest does not count as kept."""
        if not keep:
            return
        older = [checkpoint for checkpoint in self.committed() if step_of(checkpoint) < newest]
        kept = list(itertools.islice(filter(read_manifest, older), keep - 1))
        oldest_kept = step_of(kept[-1]) if kept else newest
        old = [each for each in older if step_of(each) < oldest_kept and step_of(each) != spared]
        if len(kept) < keep - 1 or not old:
            return
        self._check_lease()
        links = self.folder.list().links
        for checkpoint in (checkpoint for checkpoint in old if checkpoint.name not in links):
            self.folder.overwrite(checkpoint.name + _UNFINISHED, b"")
            _empty(checkpoint)
            self.folder.delete([checkpoint.name + _UNFINISHED])

    def remove_leftovers(self) -> None:
        self._check_lease()
        listing = self.folder.list()
        for name in set(_marked(listing)) - listing.links:
            self._clear_up(self.folder / name)
        for name in filter(RENAMED_LEFTOVER.fullmatch, listing.folders - listing.links):
            _empty(self.folder / name)

    def set_aside(self, checkpoint: Folder) -> Folder:
        """File by file: a mounted bucket cannot rename a folder, and other files in it stay where they are."""
        listing = self.folder.list()
        names = (f"{checkpoint.name}.damaged{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        target = self.folder / next(name for name in names if name not in listing.names)
        if checkpoint.name in listing.links:
            Path(str(checkpoint)).rename(str(target))
            return target
        for name in _files_of(checkpoint):
            checkpoint.move(name, target)
        checkpoint.remove_if_empty()
        return target

    def newest_whole(
        self, candidates: Iterator[Folder], verify: Verify = find_damage
    ) -> tuple[Folder | None, dict[Folder, str]]:
        """The first whole candidate, and what is wrong with those before it. None only if nothing was ever saved."""
        damaged: dict[Folder, str] = {}
        for checkpoint in candidates:
            if not (faults := verify(checkpoint)):
                return checkpoint, damaged
            damaged[checkpoint] = "; ".join(faults)
        set_aside = (self.folder / name for name in sorted(self.folder.list().folders) if _SET_ASIDE.fullmatch(name))
        damaged |= dict.fromkeys(filter(_files_of, set_aside), "set aside earlier")
        if damaged:
            listing = "".join(f"\n  {path.name}: {fault}" for path, fault in damaged.items())
            raise InputError(
                f"No checkpoint in {self.folder} is whole:{listing}\nRestore one, or start again in another folder."
            )
        return None, {}


def _process_table() -> str:
    """Containers and machines may share a host name, and still not see each other's processes."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _has_died_here(holder: dict[str, Any]) -> bool:
    if holder.get("process_table") != _process_table():
        return False
    try:
        os.kill(holder["process"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False

"""The folder of a run's checkpoints: committing, choosing and pruning, with no rename.

A checkpoint exists once its manifest does. While one is being written or deleted, an empty `step-N.unfinished` lies
beside it, which tells what a kill has left from a checkpoint that has lost its manifest.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.checkpoint.lease import Lease
from trainer.checkpoint.manifest import MANIFEST, Manifest, find_damage, read_manifest, write_manifest, wrong_sizes
from trainer.checkpoint.upgrade import RENAMED_LEFTOVER
from trainer.errors import InputError, RunError, some_of
from trainer.storage.folders import Folder, Listing, folder_at

STEP = re.compile(r"step-\d{8,}")
_UNFINISHED = ".unfinished"
_SET_ASIDE = re.compile(r"step-\d{8,}\.damaged.*")
_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|\.?(state|history|manifest)\.json(\.\w+\.tmp)?")
Verify = Callable[[Folder], list[str]]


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

    def prune(self, keep: int | None, newest: int) -> None:
        """Deletes only before `newest`, the step just committed. A folder with no manifest does not count as kept."""
        if not keep:
            return
        older = [checkpoint for checkpoint in self.committed() if step_of(checkpoint) < newest]
        kept = list(itertools.islice(filter(read_manifest, older), keep - 1))
        oldest_kept = step_of(kept[-1]) if kept else newest
        if len(kept) < keep - 1 or not (old := [each for each in older if step_of(each) < oldest_kept]):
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

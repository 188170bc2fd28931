"""The `checkpoints/` folder: committing, verifying, choosing and pruning."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.files import checksum, sync, write_atomically
from trainer.ownership import refuse_in_the_way, remove

MANIFEST = "manifest.json"
_COMMITTED = re.compile(r"step-\d{8,}")
_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|\.?(state|manifest)\.json(\.\w+\.tmp)?")
Manifest = dict[str, dict[str, Any]]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def content_digest(checkpoint: Path) -> str:
    """The manifest holds a checksum of every other file."""
    return checksum(checkpoint / MANIFEST)


def _files_of(checkpoint: Path) -> list[Path]:
    """Those that a save writes, with the manifest last."""
    files = [file for file in checkpoint.glob("*") if _FILE.fullmatch(file.name) and file.is_file()]
    return sorted(files, key=lambda file: file.name == MANIFEST)


def _move(source: Path, target: Path) -> Path:
    """By one rename, unless either folder holds other files, which stay where they are."""
    files = _files_of(source)
    if source.is_symlink() or (len(files) == len(list(source.iterdir())) and not os.path.lexists(target)):
        return source.rename(target)
    target.mkdir(exist_ok=True)
    for file in files:
        file.rename(target / file.name)
    sync(target)
    remove(files, within=source.parent)
    return target


def describe_files(files: Iterable[Path]) -> Manifest:
    return {file.name: {"bytes": file.stat().st_size, "xxh3_128": checksum(file)} for file in files}


def find_damage(checkpoint: Path, share: int = 0, shares: int = 1) -> list[str]:
    """What is wrong with a checkpoint. Several ranks can each check a share of its files."""
    try:
        listed = json.loads((checkpoint / MANIFEST).read_text(encoding="utf-8"))["files"]
        expected = [(name, entry["bytes"], entry["xxh3_128"]) for name, entry in sorted(listed.items())]
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return [f"{MANIFEST} is missing or garbled"] if share == 0 else []
    faults = []
    for name, size, digest in expected[share::shares]:
        file = checkpoint / name
        if not file.is_file():
            faults.append(f"{name} is missing")
        elif file.stat().st_size != size:
            faults.append(f"{name} has {file.stat().st_size} bytes, not {size}")
        elif checksum(file) != digest:
            faults.append(f"{name} does not match its checksum")
    return faults


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def partial_path(self, step: int) -> Path:
        return self.path(step).with_suffix(".partial")

    def committed(self) -> list[Path]:
        """Newest first. A folder with such a name, but with no file of a checkpoint, is somebody else's."""
        found = [path for path in self.folder.glob("step-*") if _COMMITTED.fullmatch(path.name) and _files_of(path)]
        return sorted(found, key=step_of, reverse=True)

    def refuse_obstacles(self, after_step: int) -> None:
        """A later checkpoint can share its folder with other files, but not its name with a file or a link."""
        named = [
            path for path in self.folder.glob("step-*") if _COMMITTED.fullmatch(path.name.removesuffix(".partial"))
        ]
        later = [path for path in named if step_of(path.with_suffix("")) > after_step]
        refuse_in_the_way([path for path in later if path.is_symlink() or not path.is_dir()], "set another output_dir")

    def commit(self, step: int, files: Manifest) -> None:
        """Until then, a reader sees no trace of this step."""
        partial = self.partial_path(step)
        write_atomically(partial / MANIFEST, json.dumps({"files": files}, indent=1))
        sync(partial)
        _move(partial, self.path(step))
        sync(self.folder)
        sync(self.folder.parent)

    def prune(self, keep: int | None) -> None:
        for old in self.committed()[keep:] if keep else []:
            if not old.is_symlink():
                # Moved first, so that a kill cannot leave half a checkpoint under a committed name.
                self.discard(_move(old, self._unused(f"{old.name}.pruned")))

    def discard(self, checkpoint: Path) -> None:
        if not checkpoint.is_symlink():
            remove(_files_of(checkpoint), within=self.folder)

    def remove_leftovers(self) -> None:
        for leftover in [*self.folder.glob("step-*.partial"), *self.folder.glob("step-*.pruned*")]:
            self.discard(leftover)

    def set_aside(self, checkpoint: Path) -> Path:
        return _move(checkpoint, self._unused(f"{checkpoint.name}.damaged"))

    def _unused(self, name: str) -> Path:
        paths = (self.folder / f"{name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return next(path for path in paths if not os.path.lexists(path))

    def newest_whole(
        self, candidates: list[Path], verify: Callable[[Path], list[str]] = find_damage
    ) -> tuple[Path | None, dict[Path, str]]:
        """The first whole candidate, and what is wrong with those before it. None only if nothing was ever saved."""
        damaged: dict[Path, str] = {}
        for checkpoint in candidates:
            if not (faults := verify(checkpoint)):
                return checkpoint, damaged
            damaged[checkpoint] = "; ".join(faults)
        damaged |= dict.fromkeys(filter(_files_of, self.folder.glob("step-*.damaged*")), "set aside earlier")
        if damaged:
            listing = "".join(f"\n  {path.name}: {fault}" for path, fault in damaged.items())
            raise InputError(
                f"No checkpoint in {self.folder} is whole:{listing}\nRestore one, or start again in another output_dir."
            )
        return None, {}


def locate(
    path: Path, step: int | None = None, verify: Callable[[Path], list[str]] = find_damage
) -> tuple[Path, list[str]]:
    """The checkpoint that a user means by a run folder or a checkpoint's own folder, and warnings. Changes nothing."""
    is_checkpoint = (path / MANIFEST).is_file() or bool(_COMMITTED.fullmatch(path.name) and path.is_dir())
    store = CheckpointStore(path.parent if is_checkpoint else path / "checkpoints")
    kept = store.committed()
    if step is not None and store.path(step) not in kept:
        steps = ", ".join(str(step_of(checkpoint)) for checkpoint in reversed(kept)) or "none"
        raise InputError(f"{path} has no checkpoint of step {step}. Its steps are: {steps}.")
    if step is not None or is_checkpoint:
        chosen = path if step is None else store.path(step)
        if faults := verify(chosen):
            raise InputError(f"{chosen} is damaged: {'; '.join(faults)}.")
        return chosen, []
    newest, damaged = store.newest_whole(kept, verify)
    if newest is None:
        raise InputError(f"{path} is not a run folder with a checkpoint.")
    return newest, [f"{bad} is damaged ({fault}); using {newest.name}." for bad, fault in damaged.items()]

"""Finds the checkpoint that a user means by a path or a URL. It changes nothing, and needs only leave to read."""

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.manifest import MANIFEST, find_damage
from trainer.checkpoint.store import STEP, CheckpointStore, Verify, step_of
from trainer.config.paths import RunPaths
from trainer.errors import InputError
from trainer.redaction import ENVIRONMENT_REFERENCE
from trainer.storage.folders import DiskFolder, Folder, folder_at
from trainer.storage.object_stores import probe
from trainer.storage.urls import is_plain_place


def locate(key: str, place: str, step: int | None = None, verify: Verify = find_damage) -> tuple[Folder, list[str]]:
    """`place` is a run folder, a `checkpoint.dir` or one checkpoint. Also returns warnings."""
    with reported(f"Cannot read {place}"):
        given = _reached(key, place)
        listing = given.list()
        is_checkpoint = MANIFEST in listing.sizes or bool(STEP.fullmatch(given.name) and listing.names)
        store = CheckpointStore(given.parent if is_checkpoint else _checkpoints_of(key, given))
        if step is not None and store.path(step) not in (kept := list(store.committed())):
            steps = ", ".join(str(step_of(checkpoint)) for checkpoint in reversed(kept)) or "none"
            raise InputError(f"{place} has no checkpoint of step {step}. Its steps are: {steps}.")
        if step is not None or is_checkpoint:
            chosen = given if step is None else store.path(step)
            if faults := verify(chosen):
                raise InputError(f"{chosen} is damaged: {'; '.join(faults)}.")
            return chosen, []
        newest, damaged = store.newest_whole(store.committed(), verify)
    if newest is None:
        raise InputError(f"{key}: {place} is not a run folder with a checkpoint.")
    return newest, [f"{bad} is damaged ({fault}); using {newest.name}." for bad, fault in damaged.items()]


def _reached(key: str, place: str) -> Folder:
    folder = folder_at(place, key)
    if not isinstance(folder, DiskFolder):
        probe(key, str(folder))
    return folder


def _checkpoints_of(key: str, given: Folder) -> Folder:
    folders = given.list().folders
    recorded = RunPaths(given.path).recorded_checkpoint_dir() if isinstance(given, DiskFolder) else None
    if recorded and not any(CheckpointStore(given / "checkpoints").committed()):  # a folder that has moved has its own
        if ENVIRONMENT_REFERENCE.search(recorded):
            raise InputError(f"{given} has its checkpoints in {recorded}. Set that as it was, or give it as {key}.")
        if not is_plain_place(recorded):
            raise InputError(f"{given} has its checkpoints in {recorded}. If you trust that, give it as {key}.")
        return _reached(key, recorded)
    return given if "checkpoints" not in folders and any(map(STEP.fullmatch, folders)) else given / "checkpoints"

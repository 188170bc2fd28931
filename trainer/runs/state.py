"""Finds the checkpoint that a user means, and reads what is not a tensor in it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.manifest import FORMAT, MANIFEST, find_damage, read_state_file
from trainer.checkpoint.store import STEP, CheckpointStore, Verify, step_of
from trainer.checkpoint.upgrade import upgrade_state
from trainer.config.paths import RunPaths
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.fields import from_plain
from trainer.redaction import ENVIRONMENT_REFERENCE
from trainer.runs.best import Best
from trainer.storage.folders import DiskFolder, Folder, folder_at
from trainer.storage.urls import is_plain_place, probe


@dataclass
class Progress:
    step: int = 0
    position: int = 0
    """Samples taken so far."""
    bookmark: dict[str, Any] | None = None
    """Where a data set that is a stream goes on."""
    updates: dict[str, int] = field(default_factory=dict)
    """How many each model has had. A step that was skipped is no update."""
    loss_scale: float | None = None
    clean_steps: int = 0
    schedule_steps: dict[str, int] = field(default_factory=dict)
    """Where each model is in its schedule: the steps so far, less those that were skipped."""
    skipped_steps: int = 0
    """How many were not finite."""
    # What stops a run that has no loss scale.
    recent_skips: list[int] = field(default_factory=list)
    skips_in_a_row: dict[str, int] = field(default_factory=dict)
    """By phase."""
    tuning: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings that `backend.tune` kept, by the devices that it timed them on."""
    changed_state: list[str] = field(default_factory=list)
    """The parameters, buffers and attributes that forward passes change, as `<model>.<name>`."""
    best: Best = field(default_factory=Best)
    watched_values: list[float] = field(default_factory=list)
    """Of `validation.metric`, at each validation, if a scheduler follows it."""
    stopped_by: str | None = None
    """The callback that has finished the run."""


@dataclass
class BaseWeights:
    source: str
    fingerprint: str


@dataclass
class Identity:
    """What a run was trained from and on."""

    config: Config
    bases: dict[str, BaseWeights]
    data: dict[str, Any]
    saved_models: list[str]
    """The models whose weights are in the checkpoint. The others are their base weights."""
    working_directory: str = ""
    """What the config's relative paths are relative to."""
    # Version 0.1 recorded none of these.
    task: dict[str, Any] = field(default_factory=dict)
    """Every field, with its default where the config has none."""
    base_configs: dict[str, Any] | None = None
    start: str | None = None
    """A digest of the checkpoint that `checkpoint.init_from` named."""
    validation: dict[str, Any] | None = None
    """As `data`, and empty if nothing is held out."""

    @property
    def whole_models(self) -> list[str]:
        """The saved models that need no base weights: all but those that are saved as adapters."""
        return [name for name in self.saved_models if self.config.models[name].mode != "lora"]


@dataclass
class RunState:
    progress: Progress
    identity: Identity
    optimizer_values: dict[str, Any] = field(default_factory=dict)
    """Optimizer state that is not a tensor, under the key that it would have as a tensor."""
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def read_state(checkpoint: Folder | Path) -> RunState:
    plain = read_state_file(checkpoint)
    if "own_loop" in plain:
        raise InputError(
            f"{checkpoint} was saved by a loop of your own, with trainer.shard, and has no config. The command line "
            "cannot resume, start from, export or sample it. In that script, call `load`, and save each model's "
            "`state_dict` in the model's own format."
        )
    return from_plain(RunState, upgrade_state(plain))


def locate(key: str, place: str, step: int | None = None, verify: Verify = find_damage) -> tuple[Folder, list[str]]:
    """`place` is one checkpoint, or a run folder or a `checkpoint.dir`, of which this takes the best or the newest.

    Also returns warnings.
    """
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
    chosen = best_checkpoint(store, newest, read_state(newest).progress.best, verify)
    return chosen, [f"{bad} is damaged ({fault}); using {chosen.name}." for bad, fault in damaged.items()]


def best_checkpoint(store: CheckpointStore, newest: Folder, best: Best, verify: Verify = find_damage) -> Folder:
    """The newest, if the run watches no metric."""
    if best.step is None or store.path(best.step) == newest:
        return newest
    checkpoint = store.path(best.step)
    with reported(f"Cannot read {checkpoint}"):
        faults = verify(checkpoint)
    if faults:
        raise InputError(
            f"The best checkpoint, {checkpoint}, is damaged or gone: {'; '.join(faults)}. Restore it, or name another, "
            f"as in: python -m trainer export {newest} -o FOLDER"
        )
    return checkpoint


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

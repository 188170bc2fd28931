"""Opens a run folder for the commands that come after training."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.cli.trust import refuse_chosen_code
from trainer.config.compose import override_saved
from trainer.config.overrides import Override
from trainer.config.paths import RunPaths
from trainer.config.references import restored
from trainer.config.schema import Config
from trainer.distributed.settings import BackendConfig
from trainer.errors import InputError
from trainer.reporting.console import Console
from trainer.runs.locate import locate
from trainer.runs.state import RunState, read_state
from trainer.storage.folders import DiskFolder, Folder, folder_at
from trainer.storage.urls import check_url
from trainer.targets import allow_imports


@dataclass
class SavedRun:
    checkpoint: Folder
    state: RunState
    config: Config
    folder: Path | None
    """None if only its `checkpoint.dir` is known."""


def _run_folder(given: Folder, checkpoint: Folder) -> Path | None:
    if not isinstance(given, DiskFolder):
        return None
    if RunPaths(given.path).config.is_file():
        return given.path
    if isinstance(checkpoint, DiskFolder) and checkpoint.parent.name == "checkpoints":
        return checkpoint.path.parent.parent
    return None if given == checkpoint.parent else given.path


def _with_hidden_values(saved: Config, overrides: Sequence[Override], needs: Sequence[str]) -> Config:
    given = {override.key: override.text for override in overrides}
    trusted = given.get("checkpoint.trust_code", "").lower() == "true"
    found = restored(saved, trusted=trusted)

    def is_missed(key: str) -> bool:
        is_needed = any(fnmatchcase(key, pattern) for pattern in ("pipeline.*", "models.*", *needs))
        return is_needed and key not in given and not key.endswith(".lora.path") and ".optimizer." not in key

    for key in filter(is_missed, found.lost):
        variables = " and ".join(saved.references[key].variables)
        advice = f"Set {variables} as in training, or add" if variables else "Add"
        raise InputError(f"The checkpoint has {key} only as {found.lost[key]}. {advice} {key}=VALUE.")
    for key in filter(is_missed, found.without_credential):
        Console().warn(f"{key} lacks its credential, which no checkpoint holds. If that is needed, add {key}=VALUE.")
    return found.config


def open_saved_run(
    place: str | Path,
    step: int | None,
    overrides: Sequence[Override],
    allowed: Sequence[str],
    needs: Sequence[str] = (),
) -> SavedRun:
    """`allowed` are patterns of the keys that the command takes. It reads those of the models, and `needs`."""
    check_url("RUN_DIR", str(place))
    checkpoint, warnings = locate("RUN_DIR", str(place), step)
    for warning in warnings:
        Console().warn(warning)
    state = read_state(checkpoint)
    config = _with_hidden_values(state.identity.config, overrides, needs)
    # The machine that trained may not be this one, and the command may be run from another folder.
    config.backend, config.devices = BackendConfig(), 1
    holders: list[Any] = [config.pipeline, config.data, config.validation]
    for holder in (*holders, *config.models.values(), *config.data.sources.values()):
        if holder.path and (before := Path(state.identity.working_directory, holder.path)).exists():
            holder.path = str(before)
    # The checkpoint has the adapters, so the file that they started from is not needed.
    for model in config.models.values():
        model.lora.path = None
    config.checkpoint.allow_changes = False  # what was allowed then is in the checkpoint by now
    config.checkpoint.trust_code = False  # no checkpoint vouches for itself
    always = "pipeline.path", "models.*.path", "import_paths", "checkpoint.allow_changes", "checkpoint.trust_code"
    config = override_saved(config, overrides, [*always, *allowed, *state.identity.config.references])
    if not config.checkpoint.trust_code:
        given = {override.key for override in overrides}
        refuse_chosen_code(config, checkpoint, given)
        if "import_paths" not in given:  # a library that looks for an optional module would find it there
            config.import_paths = []
    allow_imports(config.import_paths)
    return SavedRun(checkpoint, state, config, _run_folder(folder_at(place), checkpoint))

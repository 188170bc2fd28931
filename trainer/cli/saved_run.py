"""Opens a run folder for the commands that come after training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoint.state import RunState, read_state
from trainer.checkpoint.store import locate
from trainer.config.compose import override_saved
from trainer.config.overrides import Override
from trainer.config.schema import BackendConfig, Config
from trainer.config.targets import allow_imports
from trainer.reporting.console import Console


@dataclass
class SavedRun:
    checkpoint: Path
    state: RunState
    config: Config

    @property
    def folder(self) -> Path:
        return self.checkpoint.parent.parent if self.checkpoint.parent.name == "checkpoints" else self.checkpoint


def open_saved_run(path: Path, step: int | None, overrides: Sequence[Override], allowed: Sequence[str]) -> SavedRun:
    checkpoint, warnings = locate(path.expanduser(), step)
    for warning in warnings:
        Console().warn(warning)
    state = read_state(checkpoint)
    config = read_state(checkpoint).identity.config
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
    always = "pipeline.path", "models.*.path", "import_paths", "checkpoint.allow_changes"
    config = override_saved(config, overrides, [*always, *allowed])
    allow_imports(config.import_paths)
    return SavedRun(checkpoint, state, config)

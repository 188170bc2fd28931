"""`export.every_checkpoint`: the LoRA and new tokens of each checkpoint, in a folder that outlives the checkpoint."""

import torch

from trainer.checkpoint.store import CheckpointStore
from trainer.config.paths import paths_read, refuse_to_write_inputs
from trainer.errors import RunError
from trainer.export import writer
from trainer.export.folder import ExportFolder
from trainer.families.base import Pipeline
from trainer.reporting.console import Console
from trainer.reporting.run_folder import RunFolder
from trainer.runs.state import read_state
from trainer.storage.ownership import refuse_in_the_way


class LoraExports:
    """For one rank alone."""

    def __init__(self, pipeline: Pipeline, folder: RunFolder, store: CheckpointStore, console: Console) -> None:
        self._pipeline, self._folder, self._store, self._console = pipeline, folder.loras, store, console

    def check(self) -> None:
        config = self._pipeline.config
        refuse_to_write_inputs([self._folder], paths_read(config), "Set another output_dir.")
        if self._folder.exists() and not self._folder.is_dir():
            refuse_in_the_way([self._folder], "set another output_dir")
        if whole := [name for name in config.trained_models if name not in config.add_on_models]:
            self._console.warn(f"export.every_checkpoint leaves out what is trained whole: {', '.join(whole)}.")

    def write(self, step: int) -> None:
        """A failure stops the run, which would otherwise prune the checkpoint. A resume tries again."""
        checkpoint, config = self._store.path(step), self._pipeline.config
        state, target = read_state(checkpoint), ExportFolder(self._folder / f"step-{step:08d}", config.models)
        if writer.is_current(target.path, checkpoint, state, config.export):
            return
        try:
            target.check(adapters=True, single_file=False, is_of_run=True)
            with torch.random.fork_rng(devices=[]):  # building a model draws from the generator that dropout uses
                allowed = config.checkpoint.allow_changes
                writer.export(checkpoint, state, self._pipeline, target, allow_changes=allowed, only_adapters=True)
        except RunError as error:
            raise type(error)(f"The LoRA of step {step} is not exported: {error}") from None

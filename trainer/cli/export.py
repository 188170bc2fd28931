"""The `export` command: one CPU process, no ranks."""

from pathlib import Path

from trainer.cli.saved_run import SavedRun
from trainer.config.paths import is_model_key, paths_read, refuse_to_write_inputs
from trainer.errors import InputError
from trainer.export.model_card import loading_code
from trainer.export.writer import checked_folder, export
from trainer.families.base import open_pipeline
from trainer.reporting.console import Console
from trainer.reporting.logs import capture_library_logs


def export_run(run: SavedRun, output: Path | None) -> None:
    folder, identity = (output or (run.folder or Path()) / "export").expanduser(), run.state.identity
    is_of_run = run.folder is not None and folder.resolve() == (run.folder / "export").resolve()
    for reads in (paths_read(identity.config, identity.working_directory), paths_read(run.config)):
        refuse_to_write_inputs([folder], reads, "Choose another folder with -o.")
        for key in (key for key in reads if is_model_key(key) and not is_of_run):
            if folder.resolve().is_relative_to(reads[key].resolve()):
                raise InputError(f"{folder} is inside {reads[key]}, which {key} reads. Choose another folder with -o.")
    target = checked_folder(folder, run.config, is_of_run=is_of_run)
    pipeline = open_pipeline(run.config, with_weights=False)
    pipeline.skip_all_but([*identity.bases, *identity.saved_models])
    pipeline.fetch()
    capture_library_logs()
    export(run.checkpoint, run.state, pipeline, target, allow_changes=run.config.checkpoint.allow_changes)
    Console().say(
        f"Exported step {run.state.progress.step} to {folder}. Load it with:\n{loading_code(pipeline, folder)}"
    )

"""The `export` command: one CPU process, no ranks."""

from pathlib import Path

from trainer.checkpoint.export import export
from trainer.checkpoint.resume import check_bases
from trainer.checkpoint.state import BaseWeights
from trainer.commands.saved_run import SavedRun
from trainer.pipelines.base import open_pipeline
from trainer.reporting.console import Console
from trainer.reporting.logs import capture_library_logs


def export_run(run: SavedRun, output: Path | None) -> None:
    pipeline = open_pipeline(run.config)
    capture_library_logs()
    identity = run.state.identity
    frozen = {name: spec for name, spec in pipeline.specs.items() if name not in identity.whole_models}
    check_bases(identity, {name: BaseWeights(spec.origin, spec.weights.fingerprint()) for name, spec in frozen.items()})
    folder = output or run.folder / "export"
    export(run.checkpoint, run.state, pipeline, run.config.export, folder)
    Console().say(f"Exported step {run.state.progress.step} to {folder}. Load it with:\n{pipeline.how_to_load(folder)}")

"""The `train` and `sample` commands, as each rank runs them."""

import copy
import functools
import gc
import itertools
import os
import shlex
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from trainer.checkpoint import tensors
from trainer.cli.job import Job
from trainer.config.checks import auto_keys
from trainer.config.schema import Config
from trainer.distributed.signals import StopRequest
from trainer.distributed.world import World
from trainer.errors import EXIT_UNFINISHED, InputError, no_effect
from trainer.export import hub, writer
from trainer.export.folder import ExportFolder, loading_code
from trainer.export.writer import LoraExports
from trainer.reporting.console import Console, capture_library_logs
from trainer.reporting.report import Status, write_report
from trainer.runs.identity import check_base, follow_checkpoint
from trainer.runs.state import best_checkpoint, read_state
from trainer.sharding.state_rules import StateFound
from trainer.storage.files import OwnedFolder
from trainer.storage.folders import Folder
from trainer.training.assembly import micro_batch_rows, open_task
from trainer.training.datasets import open_data
from trainer.training.evaluation import labelled, make_samples
from trainer.training.fit import train_run
from trainer.training.hooks import OnCheckpoint
from trainer.training.preparation import shard_for_samples
from trainer.training.run import Run, open_run


def train(job: Job, world: World, stop: StopRequest) -> int:
    """The run starts again whenever a step is the first to change something that it should have known of."""
    changed_state: list[str] = []
    while True:
        with open_run(copy.deepcopy(job.config), world, in_sweep=job.in_sweep) as run:
            if run.config.checkpoint.trust_code and not (run.start.resumes or changed_state):
                reason = "this run resumes no checkpoint. Give it to the resume, export or sample that needs it"
                run.console.warn(no_effect("checkpoint.trust_code", reason))
            for key in () if changed_state else job.given:
                section, model = [*key.split("."), ""][:2]
                if section == "models" and model in run.pipeline.absent:
                    run.console.warn(no_effect(key, f"this pipeline has no {model}"))
            run.progress.changed_state = sorted({*run.progress.changed_state, *changed_state})
            try:
                return _train(run, stop)
            except StateFound as found:
                run.console.say(str(found))
                changed_state += found.names
        gc.collect()  # the models' memory


def _train(run: Run, stop: StopRequest) -> int:
    world = run.world
    if run.history and not run.has_steps_left:
        world.from_main(functools.partial(_restore_folder, run))
    export_lora = _lora_exports(run)
    if run.has_steps_left:
        if run.last_step == run.total_steps:  # refused now, and not hours in
            world.from_main(functools.partial(_export_folder, run))
        if run.config.export.push_to_hub:
            world.from_main(functools.partial(hub.prepare, run.config.export))
        with _auto_layout(run):
            train_run(run, stop, export_lora)
    elif run.is_finished:
        key = "validation.patience" if run.early_stop else "train.steps"
        advice = "" if run.progress.stopped_by else f" Raise {key} to extend it."
        run.console.say(f"This run is already finished, at step {run.progress.step}.{advice}")
    if not run.is_finished:
        return _report_stop(run)
    world.from_main(functools.partial(_export, run))
    if world.is_main:
        _report_finish(run)
    if run.config.export.push_to_hub:
        url = world.from_main(functools.partial(hub.push, run.folder.export, run.config.export))
        run.console.say(f"Uploaded to {url}")
    return 0


def _auto_layout(run: Run) -> AbstractContextManager[None]:
    if not auto_keys(run.config):
        return nullcontext()
    from trainer.planning.auto import choose_layout

    return choose_layout(run)


def _restore_folder(run: Run) -> None:
    """With nothing left to train, this machine may still lack the run's metrics and its report."""
    run.folder.claim()
    if not run.folder.config.exists():
        run.folder.write_config(run.config)
    run.restore_history()
    if not run.folder.report.exists():
        best = run.progress.best
        status = Status(run.ending, run.total_steps, run.config.validation.key, best.step, best.metrics)
        write_report(run.folder, [], status=status)


def _lora_exports(run: Run) -> OnCheckpoint:
    if not (run.config.export.every_checkpoint and run.config.add_on_models):
        return None
    exports = LoraExports(run.pipeline, run.folder, run.store, run.console)

    def export_lora(step: int) -> None:
        run.world.from_main(functools.partial(exports.write, step))

    run.world.from_main(exports.check)
    if run.start.resumes:  # the run may have been killed between that checkpoint and its export
        export_lora(run.progress.step)
    return export_lora


def _export_folder(run: Run) -> ExportFolder:
    return writer.checked_folder(run.folder.export, run.config, is_of_run=True)


def _export(run: Run) -> None:
    newest = run.store.path(run.progress.step)
    checkpoint = best_checkpoint(run.store, newest, run.progress.best)
    state, just_trained = read_state(checkpoint), newest != run.start.checkpoint
    if just_trained or not writer.is_current(run.folder.export, checkpoint, state, run.config.export):
        allowed = run.config.checkpoint.allow_changes and not (just_trained and checkpoint == newest)
        writer.export(checkpoint, state, run.pipeline, _export_folder(run), allow_changes=allowed)


def _report_stop(run: Run) -> int:
    step = run.progress.step
    was_asked = step >= run.last_step
    needs_folder = was_asked or not run.config.checkpoint.dir
    where = f" with output_dir={shlex.quote(str(run.folder.path))}" if needs_folder else ""
    run.console.say(
        f"Stopped at step {step} of {run.total_steps}; the checkpoint is {run.store.path(step)}\n"
        f"To continue, run the same command{where}" + (" and a later train.stop_at, or none." if was_asked else "")
    )
    return 0 if was_asked else EXIT_UNFINISHED


def _report_finish(run: Run) -> None:
    step, folder = run.progress.step, run.folder
    places: dict[str, Path | Folder] = {
        "metrics": folder.metrics,
        "samples": folder.samples,
        "report": folder.report,
        "checkpoint": run.store.path(step),
        "LoRAs": folder.loras,
        "model": folder.export,
    }
    listing = [f"  {name:<11}{at}" for name, at in places.items() if isinstance(at, Folder) or at.exists()]
    loading = [f"  {line}" for line in loading_code(run.pipeline, folder.export).splitlines()]
    lines = [f"Finished early, at step {step}: {run.early_stop}." if run.early_stop else f"Finished {step} steps."]
    options, best = run.config.validation, run.progress.best
    if best.step:
        value = best.metrics[options.key]
        lines.append(f"The model is that of step {best.step}, with the best {options.key}: {value:.5g}.")
        if best.is_worse_than_baseline(options):
            run.console.warn(
                f"Every validated step is worse than the start, whose {options.key} was {best.baseline:.5g}."
            )
    elif options.keeps_best:
        run.console.warn(f"No validation gave a finite {options.key}, so the model is that of the last step.")
    run.console.say("\n".join([*lines, *listing, "Load the model with:", *loading]))


def sample(config: Config, world: World, checkpoint: Folder, output: Path) -> int:
    from trainer.reporting.grids import grid_files, sample_file  # a job with no samples needs no PIL

    state = read_state(checkpoint)
    saved_models = state.identity.saved_models
    task, pipeline = open_task(config, world)
    data, trained_on = config.data, state.identity.config.data
    has_new_masks = data.has_masks and (data.mask, data.mask_path) != (trained_on.mask, trained_on.mask_path)
    if has_new_masks and not pipeline.inpaints:
        raise InputError("data.mask and data.mask_path apply only to the samples of an inpainting model.")
    capture_library_logs()
    console = Console(enabled=world.is_main)
    for warning in pipeline.sample_warnings():
        console.warn(warning)
    world.from_main(lambda: check_base(state.identity, pipeline, allow_changes=config.checkpoint.allow_changes))
    follow_checkpoint(pipeline.specs, checkpoint, state.identity.whole_models)
    pipeline.follow_adapters(state.identity.config.models)
    requests = task.sample_requests(None) or task.sample_requests(
        open_data(task, world, Console(enabled=False)).training
    )
    if not requests:
        raise InputError("The task of this run makes no samples.")
    changed = state.progress.changed_state
    engine = shard_for_samples(task, requests, saved_models, changed, world)
    engine.state.add_task(task, changed)
    with world.watchdog.patient():
        restorer = tensors.Restorer(engine, checkpoint, {})
        restorer.load_changed_state(with_task=True)
        for name in saved_models:
            restorer.load_weights(name, averaged=config.export.ema)
    rows = micro_batch_rows(config.train, world)
    labels, samples = labelled(requests, make_samples(task, engine, requests, rows, console.progress))
    if world.is_main:
        candidates = (output / f"step-{state.progress.step:08d}-{number}" for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        folder.mkdir(parents=True)
        files = grid_files("grid", labels, samples)
        written = f"{len(samples)} {'video' if pipeline.makes_video else 'image'}(s) and {list(files)[-1]}"
        for number, each in enumerate(samples):
            files |= sample_file(f"{number:03d}", each)
        owned = OwnedFolder(folder)  # its record also keeps these files out of any data set
        for name, content in files.items():
            owned.write(folder / name, content)
        console.say(f"Wrote {written} to {folder}")
    return 0

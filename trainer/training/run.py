"""Opens a run and checks every input. Nothing here loads weights or changes the run folder."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.manifest import read_manifest
from trainer.checkpoint.store import CheckpointStore
from trainer.config.optimizer_rules import refuse_replaced_rates
from trainer.config.schema import Config
from trainer.data.cache import Encoding
from trainer.data.order import Slot
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.families.base import Pipeline
from trainer.optim.schedules import follows_metric
from trainer.reporting.console import Console, capture_library_logs
from trainer.reporting.reporter import check_trackers
from trainer.reporting.run_folder import RunFolder
from trainer.runs import identity
from trainer.runs.best import Best
from trainer.runs.identity import follow_checkpoint
from trainer.runs.state import Identity, Progress
from trainer.storage.files import refuse_in_the_way
from trainer.tasks.base import SampleRequest, Task
from trainer.tasks.rollouts import RewardTuning
from trainer.training import resume
from trainer.training.assembly import fingerprint_bases, open_task
from trainer.training.checkpoint_dir import History, open_store
from trainer.training.datasets import RunData, make_order, open_data, settle_data_defaults, sharing_downloads
from trainer.training.preparation import cacheable, generate_missing_images, may_cache
from trainer.training.rollouts import GroupedOrder, group_size_of
from trainer.training.sample_scores import scored_request


@dataclass
class Run:
    config: Config
    world: World
    console: Console
    folder: RunFolder
    store: CheckpointStore
    task: Task
    pipeline: Pipeline
    data: RunData
    order: GroupedOrder
    start: resume.Start
    identity: Identity
    progress: Progress
    total_steps: int

    @property
    def last_step(self) -> int:
        """Of this process: the run's own last step, or `train.stop_at`."""
        return min(self.total_steps, self.config.train.stop_at or self.total_steps)

    @property
    def early_stop(self) -> str | None:
        """Why the run has finished before its last step."""
        options, progress = self.config.validation, self.progress
        if progress.step >= self.total_steps:
            return None
        if progress.best.is_out_of_patience(options):
            return f"{options.key} has not improved in {progress.best.misses} validation(s)"
        return progress.stopped_by and f"the callback '{progress.stopped_by}' asked for it"

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.total_steps or bool(self.early_stop)

    @property
    def has_steps_left(self) -> bool:
        """In this process."""
        return self.progress.step < self.last_step and not self.early_stop

    @property
    def ending(self) -> str:
        """For the report, once no step is left."""
        if self.early_stop:
            return f"Finished early: {self.early_stop}"
        return "Finished" if self.is_finished else "Stopped, and can be resumed"

    @functools.cached_property
    def history(self) -> History | None:
        return History(self.folder, self.store.folder) if self.config.checkpoint.dir else None

    def restore_history(self) -> None:
        """For rank 0, once the run folder is claimed."""
        if self.history and self.start.checkpoint and self.start.resumes:
            with reported(f"Cannot restore the metrics of {self.start.checkpoint}"):
                for warning in self.history.restore(self.start.checkpoint, self.progress.step):
                    self.console.warn(warning)

    def batches(self) -> Iterator[list[Slot]]:
        """Those that are still to come."""
        return self.order.batches(self.progress.position, self.progress.bookmark)

    def sample_requests(self) -> list[SampleRequest]:
        return self.task.sample_requests(self.data.training) if self.config.sample.every else []

    def cached_encodings(self, requests: list[SampleRequest]) -> list[Encoding]:
        if self.config.validation.scorers and self.task.is_text_to_image and (held_out := self.data.validation):
            requests = [*requests, *(scored_request(held_out, index) for index in range(len(held_out)))]
        encodings = self.task.encodings(self.data.parts, requests) if may_cache(self.task) else []
        console = self.console if self.config.data.cache is True else None
        return cacheable(self.task, encodings, self.identity.saved_models, console)


@contextlib.contextmanager
def open_run(config: Config, world: World, *, in_sweep: bool = False) -> Iterator[Run]:
    folder = RunFolder(config.output_dir)
    world.from_main(lambda: folder.refuse_inputs_inside(config))
    world.from_main(lambda: folder.claim() if folder.path.exists() else None)
    check_trackers(config)
    with open_store(config, folder, world) as store, sharing_downloads(config, world):
        run = _gather_inputs(config, world, folder, store)
        _check_start(run, in_sweep=in_sweep)
        yield run


def _gather_inputs(config: Config, world: World, folder: RunFolder, store: CheckpointStore) -> Run:
    console = Console(enabled=world.is_main)
    task, pipeline = open_task(config, world)
    capture_library_logs()
    start = resume.find_start(config, folder, store, world)
    refuse_replaced_rates(config, start.resumed.identity.config if start.resumed else None)
    if start.state:
        pipeline.follow_adapters(start.state.identity.config.models)
    resume.start_copies(config, pipeline, start)
    resume.check_saved_models(start, config)
    if not start.resumes:
        pipeline.check_new_run()
    if start.checkpoint and start.state:
        whole = [name for name in start.state.identity.whole_models if start.weights_of.get(name) == name]
        follow_checkpoint(pipeline.specs, start.checkpoint, whole)
    resumed_data = start.resumed.identity.config.data if start.resumed else None
    settle_data_defaults(config.data, resumed_data, has_image_processor=pipeline.has_image_processor)

    generated = store.folder / "generated" if config.checkpoint.dir else None
    generate_missing_images(task, world, console, start, generated)
    data = open_data(task, world, console)
    if isinstance(task, RewardTuning):
        for dataset in data.parts:
            task.check_rewards(dataset)
    order = GroupedOrder(make_order(task, data, config.train.batch_size // group_size_of(task)), group_size_of(task))
    total_steps = _total_steps(config, order)

    current = _identify(config, world, pipeline, data, start)
    progress = start.resumed.progress if start.resumed else Progress()
    if start.state:  # weights from `checkpoint.init_from` come with the models' state
        progress.changed_state = start.state.progress.changed_state
    return Run(
        config, world, console, folder, store, task, pipeline, data, order, start, current, progress, total_steps
    )


def _total_steps(config: Config, order: GroupedOrder) -> int:
    if config.train.epochs and not order.steps_per_epoch:
        raise InputError("train.epochs needs a data set with a length, and this stream has none. Set train.steps.")
    steps = config.train.epochs * order.steps_per_epoch if config.train.epochs else config.train.steps or 0
    if all((config.models[name].stop_at or math.inf) < steps for name in config.trained_models):
        raise InputError(f"Every trained model has a stop_at before the last step, {steps}.")
    return steps


def _identify(config: Config, world: World, pipeline: Pipeline, data: RunData, start: resume.Start) -> Identity:
    held_out = data.validation
    return Identity(
        config,
        fingerprint_bases(pipeline, world),
        world.from_main(data.describe),
        [name for name, model in config.models.items() if model.mode != "frozen" or name in start.saved_models],
        str(Path.cwd()),
        task=identity.task_fields(config.task),
        base_configs=identity.base_configs(pipeline),
        start=world.from_main(lambda: resume.start_digest(start, config)),
        validation=world.from_main(held_out.describe) if held_out else {},
        follows_validation=any(follows_metric(config.schedule_for(name)) for name in config.trained_models),
    )


def _check_start(run: Run, *, in_sweep: bool) -> None:
    start, changes = run.start, []
    options = run.config.validation
    is_watched = options.keeps_best or run.identity.follows_validation or in_sweep
    if is_watched and options.key == "validation_loss" and not run.task.has_validation_loss:
        raise InputError(
            "This task's loss does not say how good a model is, so nothing can be ranked by it. Set validation.metric, "
            "with validation.fraction or validation.path."
        )
    if start.resumed:
        changes = identity.check_resumable(start.resumed.identity, run.identity)
        if in_sweep:
            _refuse_stale_score(run, start.resumed.identity, changes)
        _forget_outdated_progress(run, start.resumed.identity)
    if run.has_steps_left:  # now, and not hours in
        run.world.from_main(lambda: refuse_in_the_way(run.store.obstacles(run.progress.step), "use another folder"))
    continuing = [f"Continuing with a change to {change}" for change in changes]
    for warning in [*start.warnings, *run.pipeline.warnings(), *continuing]:
        run.console.warn(warning)
    for checkpoint, fault in start.damaged.items():
        run.console.warn(f"{checkpoint} is damaged: {fault}.")


def _forget_outdated_progress(run: Run, saved: Identity) -> None:
    progress = run.progress
    if saved.config.callbacks != run.config.callbacks:
        progress.stopped_by = None
    if identity.changed_measure(saved, run.identity):
        progress.best, progress.watched_values = Best(), []
    if progress.best.step and run.has_steps_left:
        checkpoint = run.store.path(progress.best.step)
        if not run.world.from_main(lambda: read_manifest(checkpoint)):
            run.console.warn(f"The best checkpoint, {checkpoint}, is gone. The best of the later ones is exported.")
            progress.best = Best()


def _refuse_stale_score(run: Run, saved: Identity, allowed_changes: list[str]) -> None:
    step, differences = run.progress.step, identity.changed_validation(saved, run.identity)
    differences += [f"steps: {step} -> {run.last_step}"] if step > run.last_step else []
    differences += [] if run.has_steps_left else allowed_changes
    if differences:
        raise InputError(
            f"{run.folder.path} was scored under other settings, and cannot be ranked with new jobs:"
            f"{identity.indented(differences)}\nGive the sweep another output_dir."
        )

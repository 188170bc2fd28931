"""The `train` command, as each rank runs it. Every input is checked before the run folder is changed."""

import functools
import math
import shlex
from pathlib import Path
from typing import cast

from trainer.assembly import draft, fingerprint_bases, micro_batch_rows, open_task, uses_graphs
from trainer.backends.signals import StopRequest
from trainer.backends.world import World
from trainer.caching import cacheable, fill_cache
from trainer.checkpoint import export, identity, resume, tensors
from trainer.checkpoint.export_folder import ExportFolder
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.state import Identity, Progress, read_state
from trainer.checkpoint.store import CheckpointStore
from trainer.config.checks import chooses_micro_batch
from trainer.config.schema import Config
from trainer.data.contents import describe
from trainer.data.dataset import Dataset
from trainer.data.loader import Batch, load_batches
from trainer.data.order import Order, Slot
from trainer.errors import EXIT_UNFINISHED, InputError
from trainer.generating import generate_missing_pictures
from trainer.graphs import Graphs
from trainer.loop import Loop
from trainer.optim.ema import Averages
from trainer.optim.optimizers import optimizer_factory
from trainer.planning.auto import choose_micro_batch
from trainer.reporting import logs
from trainer.reporting.console import Console
from trainer.reporting.reporter import PLAN_COLUMNS, Reporter, RunReporter, plan_rows
from trainer.reporting.trackers import check_trackers
from trainer.run_data import open_data
from trainer.run_folder import RunFolder
from trainer.sampling import labelled, make_samples
from trainer.seeding import Draws
from trainer.sharding.engine import Engine
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.step import Stepper
from trainer.tuning import check_tuning
from trainer.validation import validation_loss


def train(config: Config, world: World, stop: StopRequest, *, ranked: bool = False) -> int:
    """A `ranked` run is a job of a sweep."""
    run = _Run(config, world, ranked)
    if run.progress.step < run.last_step:
        run.train(stop)
    elif run.progress.step >= run.total_steps:
        run.console.say(f"This run is already finished, at step {run.progress.step}. Raise train.steps to extend it.")
    return run.conclude()


class _Run:
    def __init__(self, config: Config, world: World, ranked: bool) -> None:
        self.config, self.world = config, world
        self.console = Console(enabled=world.is_main)
        self.folder = RunFolder(config.output_dir)
        self.store = CheckpointStore(self.folder.checkpoints)
        self.folder.refuse_inputs_inside(config)
        world.from_main(lambda: self.folder.claim() if self.folder.path.exists() else None)

        check_trackers(config)
        self.task, self.pipeline = open_task(config, world)
        logs.capture_library_logs()
        self.start = start = resume.find_start(config, self.folder, world)
        if config.data.reduced_decoding is None:
            config.data.reduced_decoding = start.reduced_decoding
        generate_missing_pictures(self.task, self.pipeline, world, self.console)
        self.data = open_data(self.task, world, self.console)
        self.dataset = self.data.training
        self.order = Order(self.dataset.groups(), config.train.batch_size, config.seed)
        epochs = config.train.epochs
        self.total_steps = epochs * self.order.steps_per_epoch if epochs else config.train.steps or 0
        self.last_step = min(self.total_steps, config.train.stop_at or self.total_steps)

        if all((config.models[name].stop_at or math.inf) < self.total_steps for name in config.trained_models):
            raise InputError(f"Every trained model has a stop_at before the last step, {self.total_steps}.")

        saved = [name for name, model in config.models.items() if model.trained or name in start.saved_models]
        self.identity = self._identify(saved)
        self.progress = Progress()
        if start.state and start.resumes:
            self.progress = start.state.progress
            changes = identity.check_resumable(start.state.identity, self.identity)
            start.warnings += [f"Continuing with a change to {change}" for change in changes]
            if ranked:
                self._refuse_stale_score(start.state.identity, changes)
        world.from_main(self._refuse_obstacles)
        for warning in start.warnings:
            self.console.warn(warning)
        for checkpoint, fault in start.damaged.items():
            self.console.warn(f"{checkpoint} is damaged: {fault}.")

    def _identify(self, saved_models: list[str]) -> Identity:
        config, world, held_out = self.config, self.world, self.data.validation
        return Identity(
            config,
            fingerprint_bases(self.pipeline, world),
            world.from_main(lambda: describe(self.dataset)),
            saved_models,
            str(Path.cwd()),
            task=identity.task_fields(config.task),
            base_configs=identity.base_configs(self.pipeline),
            start=resume.start_digest(self.start, config),
            validation=world.from_main(lambda: describe(held_out)) if held_out else {},
        )

    def _refuse_stale_score(self, saved: Identity, allowed_changes: list[str]) -> None:
        step, differences = self.progress.step, identity.changed_validation(saved, self.identity)
        differences += [f"steps: {step} -> {self.last_step}"] if step > self.last_step else []
        differences += allowed_changes if step >= self.last_step else []
        if differences:
            raise InputError(
                f"{self.folder.path} was scored under other settings, and cannot be ranked with new jobs:"
                f"{identity.listed(differences)}\nGive the sweep another output_dir."
            )

    def _refuse_obstacles(self) -> None:
        """Now, and not hours in."""
        if self.progress.step < self.last_step:
            self.store.refuse_obstacles(after_step=self.progress.step)
            if self.last_step == self.total_steps:
                self._export_folder()

    def train(self, stop: StopRequest) -> None:
        config, world = self.config, self.world
        requests = self.task.sample_requests(self.dataset) if config.sample.every else []
        encodings = self.task.encodings(self.data.parts, requests) if config.data.cache else []
        cached = cacheable(encodings, self.identity.saved_models, self.console) if config.data.cache else []
        if chooses_micro_batch(config, world.backend):
            choose_micro_batch(config, world, self.console)
        blueprint = draft(config, self.pipeline, world, self.task.models(), self.start.saved_models, cached)
        check_tuning(config, world, blueprint.plans.values(), self.console)
        factories = {
            name: optimizer_factory(name, config.optimizer_for(name), config.models[name].lr or 0.0, blueprint.engine)
            for name in config.trained_models
        }
        rows = micro_batch_rows(config, world)
        self._open_folder()
        self._introduce(rows)
        self.console.table(PLAN_COLUMNS, plan_rows(blueprint.plans.values()))

        for encoding in cached:
            self.pipeline.caches[encoding.model] = fill_cache(
                encoding, self.identity, self.pipeline, world, self.console
            )

        def prepare(slot: Slot) -> Batch:
            draws = Draws(config.seed, slot.position)
            return self.task.prepare(self.dataset.example(slot.index, draws), draws)

        # Before the weights load: a forked worker would keep the old copy of all host memory that training changes.
        batches = load_batches(self.order.batches(self.progress.position), prepare, rows, config.data.workers, world)
        engine = blueprint.shard()
        optimizers = {name: build(engine.trained_parameters(name)) for name, build in factories.items()}
        for optimizer in optimizers.values():
            engine.prepare_optimizer(optimizer)
        averages = Averages(engine, config.ema_decays)
        with world.watchdog.patient():
            self._restore(engine, optimizers, averages)
            world.barrier()
        reporter = Reporter()
        with world.watchdog.patient():  # a tracker may wait for its server
            if world.is_main:
                reporter = RunReporter(self.folder, self.console, config, blueprint.plans, self.progress.step)
            world.barrier()

        def write_samples(step: int) -> None:
            if requests:
                with averages.applied():
                    samples = make_samples(self.task, engine, requests, rows)
                reporter.samples(step, *labelled(requests, samples))

        def validate(held_out: Dataset) -> float:
            with averages.applied():
                return validation_loss(self.task, engine, held_out, rows)

        graphs = Graphs(cast(Fsdp2Engine, engine), self.task, Console().warn) if uses_graphs(config, world) else None
        stepper = Stepper(config, self.task, engine, optimizers, averages, self.progress, self.total_steps, graphs)
        saver = Saver(self.store, engine, optimizers, averages, self.identity)
        validation = functools.partial(validate, self.data.validation) if self.data.validation else None
        Loop(config, world, stepper, saver, reporter, stop, write_samples, validation).run(batches, self.last_step)
        world.from_main(reporter.close)
        optimizers.clear()  # the export needs the memory

    def _open_folder(self) -> None:
        self.world.from_main(self.folder.claim)
        for folder in (self.folder.path, self.folder.checkpoints):
            self.world.check_shared(folder, "output_dir")

        def prepare_folder() -> None:
            self.folder.write_config(self.config)
            self.store.remove_leftovers()
            for checkpoint in self.start.damaged:
                self.console.say(f"The damaged checkpoint is set aside as {self.store.set_aside(checkpoint)}")

        self.world.from_main(prepare_folder)
        logs.log_to(self.folder.log, self.world.rank)

    def _introduce(self, rows: int) -> None:
        world, batch_size = self.world, self.config.train.batch_size
        if notice := self.pipeline.notice():
            self.console.say(notice, "bold")
        self.console.say(
            f"{len(self.dataset)} samples, {self.total_steps} steps of {batch_size}: "
            f"{world.device_count} {world.backend} device(s) x {rows // world.devices_per_rank} at once "
            f"x {math.ceil(batch_size / (rows * world.size))} accumulation step(s), into {self.folder.path}"
        )
        if self.order.samples_per_epoch < batch_size:
            self.console.warn(
                f"A step never spans two epochs, so each has only {self.order.samples_per_epoch} sample(s)."
            )

    def _restore(self, engine: Engine, optimizers: tensors.Optimizers, averages: Averages) -> None:
        start = self.start
        restorer = None
        if start.checkpoint and start.state:
            restorer = tensors.Restorer(engine, start.checkpoint, start.state.optimizer_values)
            for name in start.saved_models:
                restorer.load_weights(name)
            self.console.say(f"{'Resuming' if start.resumes else 'Starting with the weights'} from {start.checkpoint}")
        for name in averages.state:
            averages.start_from_weights(name)
        if restorer and start.state and start.resumes:
            for name, optimizer in optimizers.items():
                if resume.keeps_optimizer_state(start.state.identity, self.config, name):
                    engine.set_optimizer_state(optimizer, restorer.read_state("optimizer", name))
            for name in averages.state:
                averages.restore(name, restorer.read_state("ema", name))

    def conclude(self) -> int:
        step, folder = self.progress.step, self.folder
        if step < self.total_steps:
            asked = step >= self.last_step
            self.console.say(
                f"Stopped at step {step} of {self.total_steps}; the checkpoint is {self.store.path(step)}\n"
                f"To continue, run the same command with output_dir={shlex.quote(str(folder.path))}"
                + (" and a later train.stop_at, or none." if asked else "")
            )
            return 0 if asked else EXIT_UNFINISHED
        self.world.from_main(self._export)
        places = {
            "metrics": folder.metrics,
            "samples": folder.samples,
            "report": folder.report,
            "checkpoint": self.store.path(step),
        }
        listing = [f"  {name:<11}{path}" for name, path in (places | {"model": folder.export}).items() if path.exists()]
        loading = [f"  {line}" for line in self.pipeline.how_to_load(folder.export).splitlines()]
        self.console.say("\n".join([f"Finished {step} steps.", *listing, "Load the model with:", *loading]))
        return 0

    def _export_folder(self) -> ExportFolder:
        return export.checked_folder(self.folder.export, self.config, is_of_run=True)

    def _export(self) -> None:
        checkpoint = self.store.path(self.progress.step)
        state = read_state(checkpoint)
        just_trained = checkpoint != self.start.checkpoint
        if just_trained or not export.is_current(self.folder.export, checkpoint, state, self.config.export):
            allowed = self.config.checkpoint.allow_changes and not just_trained
            export.export(checkpoint, state, self.pipeline, self._export_folder(), allow_changes=allowed)

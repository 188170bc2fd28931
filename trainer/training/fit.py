"""Sets an open run up, step by step, and trains it."""

import functools
import math
from collections.abc import Collection

import torch

from trainer.checkpoint.dcp_storage import reported
from trainer.config.optimizer_rules import replaces_lr
from trainer.config.schema import Config
from trainer.distributed import xla
from trainer.distributed.devices import peak_flops
from trainer.distributed.signals import StopRequest
from trainer.errors import InputError, no_effect
from trainer.reporting.console import Console, log_to
from trainer.reporting.reporter import PLAN_COLUMNS, Reporter, plan_rows
from trainer.sharding.plan import ModelPlan
from trainer.sharding.state_rules import StateFound
from trainer.training.assembly import Blueprint, micro_batch_rows, start_notes, uses_graphs
from trainer.training.hooks import OnCheckpoint, make_hooks
from trainer.training.loading import load_state, make_stepper, prepare_models, start_loading
from trainer.training.loop import Loop
from trainer.training.optimizers import make_schedule
from trainer.training.preparation import fill_caches
from trainer.training.run import Run
from trainer.training.tuning import tune
from trainer.training.validation import Validator

_CHECKED_STEPS = 20_000  # of a torch scheduler, which takes a fraction of a second for them


def train_run(run: Run, stop: StopRequest, on_checkpoint: OnCheckpoint = None) -> None:
    config, world, task = run.config, run.world, run.task
    requests = run.sample_requests()
    cached = run.cached_encodings(requests)

    # The last checks, on models that have no weights yet.
    blueprint, factories = prepare_models(run, cached)
    _check_speed_settings(run, blueprint)
    _check_schedules(run)
    validator = Validator(task, run.data.validation) if run.data.validation else None

    _open_folder(run)
    _introduce(run, blueprint)
    # No encoder's tokens are split, so every rank takes samples of its own.
    fill_caches(cached, run.identity, task, world.with_context_parallel(1), run.console)

    if tune(run, blueprint, cached):
        blueprint, factories = prepare_models(run, cached)
        world.from_main(functools.partial(run.folder.write_config, config))

    # Before the weights load: a forked worker would keep the old copy of all host memory that training changes.
    batches = start_loading(run, run.batches(), config.data.workers)
    state = load_state(run, task, blueprint, factories, run.progress)
    if run.start.checkpoint:
        verb = "Resuming" if run.start.resumes else "Starting with the weights"
        run.console.say(f"{verb} from {run.start.checkpoint}")

    reporter = None
    with world.watchdog.patient():  # a tracker may wait for its server
        if world.is_main:
            reporter = Reporter(run.folder, run.console, config, state.engine.plans, run.progress.step)
        world.barrier()

    def close_reporter() -> None:
        if reporter:
            reporter.close(run.ending)

    stepper = make_stepper(run, task, state, Console().warn, say=run.console.say, batch_sizes=run.order.batch_sizes)
    hooks = make_hooks(run, state, reporter, requests, validator, on_checkpoint)
    peak = peak_flops(world.device, config.backend)
    try:
        Loop(world, stepper, hooks, stop, peak and peak * world.dims.device_count).run(batches, run.last_step)
    except StateFound:
        world.from_main(close_reporter)
        raise
    world.from_main(close_reporter)
    state.optimizers.clear()  # the export needs the memory


def _open_folder(run: Run) -> None:
    run.world.from_main(run.folder.claim)
    is_shared = not run.config.checkpoint.dir
    for folder in (run.folder.path, run.folder.checkpoints) if is_shared else ():
        run.world.check_shared(folder, "output_dir")
    run.world.from_main(functools.partial(_tidy_folder, run))
    if is_shared or run.world.rank == run.world.local_rank:  # other nodes have only their console
        log_to(run.folder.log, run.world.rank)


def _tidy_folder(run: Run) -> None:
    run.folder.write_config(run.config)
    run.restore_history()
    with reported(f"Cannot tidy {run.store.folder}"):
        run.store.remove_leftovers()
        for checkpoint in run.start.damaged:
            run.console.say(f"The damaged checkpoint is set aside as {run.store.set_aside(checkpoint)}")


def _introduce(run: Run, blueprint: Blueprint) -> None:
    world, console, batch_size = run.world, run.console, run.config.train.batch_size
    rows = micro_batch_rows(run.config.train, world)
    sharing = f", {world.dims.context_size} to a sample," if world.dims.context else ""
    if notice := run.pipeline.notice():
        console.say(notice, "bold")
    console.say(
        f"{run.data.size}, {run.total_steps} steps of {batch_size}: "
        f"{world.dims.device_count} {world.backend} device(s){sharing} "
        f"x micro-batch {rows // world.dims.local_devices} "
        f"x {math.ceil(batch_size / (rows * world.dims.data_size))} accumulation step(s), into {run.folder.path}"
    )
    if 0 < run.order.samples_per_epoch < batch_size:
        console.warn(f"A step never spans two epochs, so each has only {run.order.samples_per_epoch} sample(s).")
    for name in (name for name in run.config.trained_models if replaces_lr(run.config, name)):
        console.say(f"Prodigy goes on with {name} as this run began: at lr=1, not {run.config.models[name].lr:g}.")
    console.table(PLAN_COLUMNS, plan_rows(blueprint.plans.values()))
    for note in start_notes(run.config, blueprint, accumulates=batch_size > rows * world.dims.data_size):
        console.say(f"note: {note}")


def _check_schedules(run: Run) -> None:
    """Whether the real optimizer has the momentum that a scheduler needs is found once that is built."""
    any_optimizer = torch.optim.AdamW([torch.zeros(())])
    for name in run.config.trained_models:
        make_schedule(run.config, name, any_optimizer, run.total_steps).rate(min(run.total_steps, _CHECKED_STEPS))


def _check_recomputation(config: Config, plans: Collection[ModelPlan], console: Console) -> None:
    """The setting for all models passes over one that has no blocks. A model's own setting is refused."""
    has_effect = any(plan.recomputed for plan in plans)
    for plan in plans:
        if plan.recomputed or not config.models[plan.name].recomputes:
            continue
        problem = f"{plan.name} has no repeated blocks to recompute. Name some in models.{plan.name}.wrap.classes."
        if not config.fsdp.activation_checkpointing:
            raise InputError(f"models.{plan.name}.activation_checkpointing: {problem}")
        if plan.parameters >= config.fsdp.small_params or not has_effect:
            console.warn(f"fsdp.activation_checkpointing: {problem}")


def _check_speed_settings(run: Run, blueprint: Blueprint) -> None:
    """Against the devices and the plans, which the config alone does not tell."""
    config, world, console, plans = run.config, run.world, run.console, blueprint.plans.values()
    _check_recomputation(config, plans, console)
    if uses_graphs(config.backend, world) and (obstacle := blueprint.graph_obstacle()):
        raise InputError(f"backend.cuda_graphs cannot capture {obstacle}")
    if config.fsdp.unit_params is not None and world.dims.device_count == 1 and not any(plan.wrapped for plan in plans):
        console.warn(no_effect("fsdp.unit_params", "nothing is sharded on one device"))
    for plan in plans:
        if plan.offload and plan.mode != "train" and config.models[plan.name].resident_blocks is not None:
            reason = f"FSDP offloads all of {plan.name}. It would be streamed with strategy=replicate"
            console.warn(no_effect(f"models.{plan.name}.resident_blocks", reason))
    on_tpu = world.backend == "xla" and xla.has_tpu()
    if on_tpu and config.backend.tpu_flash_attention and not xla.can_trace_kernel():
        console.warn("Flash attention needs jax, which the `tpu` extra installs. Attention will take more memory.")
    if not on_tpu and not config.backend.tpu_flash_attention:
        console.warn(no_effect("backend.tpu_flash_attention", "this run is not on a TPU"))

"""Loads what the steps of an open run need: its batches, and its models with their optimizers."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from trainer.data.cache import Encoding
from trainer.data.loader import Batch, GlobalBatch, load_batches, shared_out
from trainer.data.order import Slot
from trainer.data.streams import Stream
from trainer.optim.ema import Ema
from trainer.optim.in_backward import check_plans
from trainer.optim.updater import Updater
from trainer.runs.state import Progress
from trainer.seeding import Draws
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.tasks.base import Task
from trainer.training import resume
from trainer.training.assembly import Blueprint, make_blueprint, micro_batch_rows, uses_graphs
from trainer.training.evaluation import TrainingState
from trainer.training.graphs import Graphs
from trainer.training.optimizers import OptimizerFactory
from trainer.training.rollouts import group_size_of
from trainer.training.run import Run
from trainer.training.step import Stepper


def start_loading(run: Run, slots: Iterable[list[Slot]], workers: int) -> Iterator[GlobalBatch]:
    task, dataset, seed = run.task, run.data.training, run.config.seed

    def prepare(slot: Slot, *phase: str) -> Batch:
        if not slot.is_straggler:
            dataset.fetch(slot.index)
        first_of_group = slot.position - slot.position % group_size_of(task)  # a group has one caption and one crop
        example = pickle.loads(slot.item) if slot.item else dataset.example(slot.index, Draws(seed, first_of_group))
        return task.prepare(example, Draws(seed, slot.position, *phase))

    redraws = {p.name: lambda slot, name=p.name: prepare(slot, name) for p in task.phases() if p.fresh_draws}
    rows = micro_batch_rows(run.config.train, run.world)
    if isinstance(dataset, Stream):
        workers = min(run.world.gather(workers))
        slots = shared_out(slots, rows, workers, run.world)
    return load_batches(slots, prepare, rows, workers, run.world, task.collate, redraws)


def prepare_models(run: Run, cached: Sequence[Encoding]) -> tuple[Blueprint, dict[str, OptimizerFactory]]:
    """Its models have no weights yet."""
    config, saved, changed = run.config, run.start.saved_models, run.progress.changed_state
    blueprint = make_blueprint(run.task, run.world, run.task.models(), saved, cached=cached, changed_state=changed)
    if config.train.step_in_backward:
        check_plans(blueprint.plans, blueprint.root, run.world)
    factories = {n: OptimizerFactory(config, n, blueprint.root[n], blueprint.engine) for n in config.trained_models}
    for name, factory in factories.items():
        factory.check(blueprint.plans[name], resumes=run.start.resumes)
    return blueprint, factories


def load_state(
    run: Run, task: Task, blueprint: Blueprint, factories: dict[str, OptimizerFactory], progress: Progress
) -> TrainingState:
    engine = blueprint.shard()
    engine.state.add_task(task, progress.changed_state)
    optimizers = {name: factory.build() for name, factory in factories.items()}
    for optimizer in optimizers.values():
        Updater(engine).prepare(optimizer)
    ema = Ema(engine, {name: model.ema_decay for name, model in run.config.models.items()})
    state = TrainingState(engine, optimizers, ema, progress)
    with run.world.watchdog.patient():
        resume.restore(state, run.start, run.config)
        run.world.barrier()
    return state


def make_stepper(run: Run, task: Task, state: TrainingState, warn: Callable[[str], None], **options: Any) -> Stepper:
    """`warn` hears of a step that CUDA graphs cannot capture."""
    graphs = Graphs(cast(Fsdp2Engine, state.engine), task, warn) if uses_graphs(run.config.backend, run.world) else None
    return Stepper(run.config, task, state, run.total_steps, graphs, **options)

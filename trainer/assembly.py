"""From a config to sharded models: meta device, root, plan, engine, weights."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer.backends.devices import default_precision
from trainer.backends.world import World
from trainer.checkpoint.state import BaseWeights
from trainer.composite import Composite
from trainer.config.schema import Config
from trainer.config.targets import instantiate
from trainer.data.cache import Encoding
from trainer.errors import InputError
from trainer.models.reader import WeightReader
from trainer.pipelines.base import Pipeline, open_pipeline
from trainer.sharding.engine import Engine
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import ModelPlan, plan_model
from trainer.sharding.precision import Dtypes, resolve_dtypes
from trainer.tasks.base import Task


def open_task(config: Config, world: World) -> tuple[Task, Pipeline]:
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    with world.first_on_node():
        pipeline = open_pipeline(config)
    task.setup(config, pipeline)
    updated = {name for phase in task.phases() for name in phase.updates if name in task.models()}
    for name in set(config.trained_models) - updated:
        raise InputError(f"models.{name}.mode={config.models[name].mode}, but this task does not train {name}.")
    return task, pipeline


def fingerprint_bases(pipeline: Pipeline, world: World) -> dict[str, BaseWeights]:
    """The ranks share the reading."""
    with world.watchdog.patient():
        own = list(pipeline.specs.items())[world.rank :: world.size]
        parts = world.gather({name: BaseWeights(spec.origin, spec.weights.fingerprint()) for name, spec in own})
    return {name: parts[index % world.size][name] for index, name in enumerate(pipeline.specs)}


def micro_batch_rows(config: Config, world: World) -> int:
    """Samples that one rank computes at once."""
    even_share = math.ceil(config.train.batch_size / world.device_count)
    return min(config.train.micro_batch_size or even_share, even_share) * world.devices_per_rank


@dataclass
class Blueprint:
    """The models on the meta device with their plans. Everything is checked, and nothing is loaded."""

    root: Composite
    plans: dict[str, ModelPlan]
    engine: Engine
    readers: dict[str, WeightReader]

    def shard(self) -> Engine:
        with self.engine.world.watchdog.patient():
            self.engine.shard(self.root, self.plans, self.readers)
            self.engine.world.barrier()
        return self.engine


def model_dtypes(config: Config, pipeline: Pipeline, name: str, world: World, *, checkpointed: bool) -> Dtypes:
    return resolve_dtypes(
        config.precision,
        config.models[name],
        device_default=default_precision(world.device),
        overflows_in_fp16=pipeline.specs[name].traits.overflows_in_fp16,
        checkpointed=checkpointed or config.models[name].trained,
    )


def draft(
    config: Config,
    pipeline: Pipeline,
    world: World,
    called: Collection[str],
    from_checkpoint: Collection[str] = (),
    cached: Sequence[Encoding] = (),
) -> Blueprint:
    """Models in `from_checkpoint` are left empty for it, and stay in the run even if they are not `called`."""
    idle = {encoding.model: encoding.parts for encoding in cached}
    names = [
        name for name in config.models if (name in called and idle.get(name, ()) is not None) or name in from_checkpoint
    ]
    with world.watchdog.patient():
        models = {name: pipeline.specs[name].build_empty() for name in names}
    engine = Fsdp2Engine(world, config.fsdp)
    plans = {}
    for name, model in models.items():
        for part in idle.get(name) or ():
            setattr(model, part, None)
        dtypes = model_dtypes(config, pipeline, name, world, checkpointed=name in from_checkpoint)
        plans[name] = plan_model(name, model, config.models[name], pipeline.specs[name].traits, dtypes)
    readers = {name: WeightReader(pipeline.specs[name], models[name]) for name in names if name not in from_checkpoint}
    return Blueprint(Composite(models, config.trained_models, engine), plans, engine, readers)

"""From a config to sharded models, and what a run says if their layout changes its result or costs it a copy."""

import gc
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from trainer.checkpoint.tensors import RESERVED_NAMES
from trainer.config.checks import apply_device_defaults, check_for_xla, instantiate
from trainer.config.schema import Config, TrainConfig
from trainer.data.cache import Encoding
from trainer.distributed import cuda, xla
from trainer.distributed.cuda import choose_kernels
from trainer.distributed.devices import default_precision, resolve_backend
from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.world import World
from trainer.errors import InputError, suggest
from trainer.families.base import Pipeline, open_pipeline
from trainer.fields import AUTO
from trainer.models.context_plan import has_context_plan, prepare_for_splitting
from trainer.models.spec import WeightReader, apply_parts
from trainer.runs.identity import base_weights
from trainer.runs.state import BaseWeights
from trainer.settings import BackendConfig
from trainer.sharding.composite import Composite
from trainer.sharding.engine import Engine
from trainer.sharding.fsdp1 import Fsdp1Engine
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.modules import has_dropout
from trainer.sharding.plan import ModelPlan, plan_model, shard_count, share_bases, stream_frozen_blocks
from trainer.sharding.precision import TORCH_DTYPES, Dtypes, uncast_parameters
from trainer.sharding.state_rules import LOCAL, entries_of, shown
from trainer.sharding.whole_batch import batch_norms
from trainer.tasks.base import Task
from trainer.tasks.rollouts import RewardTuning

RANDOM_DRAWS_NOTE = (
    "The loss or a model draws random numbers from a global generator, as dropout and torch.randn_like do. They depend "
    "on the devices and the micro-batch size. Those that `prepare` takes from `draws` do not."
)


def open_world(config: Config, rendezvous: Rendezvous, watchdog: Watchdog) -> World:
    backend, local_ranks, local_devices = resolve_backend(config.backend), rendezvous.local_size, 1
    if backend == "xla":
        check_for_xla(config)
        local_devices = xla.start(config.backend, config.devices, rendezvous.size, local_ranks, config.data.cache_root)
    elif config.devices not in (None, local_ranks):
        raise InputError(f"devices={config.devices}, but torchrun started {local_ranks} rank(s) on this node.")
    if backend == "cuda":
        choose_kernels(config.backend)
    shared_memory = config.backend.shared_memory
    world = World(backend, rendezvous, watchdog, local_devices=local_devices, shared_memory=shared_memory)
    return world.with_context_parallel(config.context_parallel)


def open_task(config: Config, world: World) -> tuple[Task, Pipeline]:
    config.backend.name = world.backend
    apply_device_defaults(config, world.backend)
    with world.first_on_node():
        pipeline = open_pipeline(config, with_weights=False)
    task = set_up_task(config, pipeline)
    if not config.checkpoint.init_from:  # whose weights may be of any model
        pipeline.skip_all_but([*task.models(), *map(config.origin_of, task.models())])
    with world.first_on_node():
        pipeline.fetch()
    # The libraries are a million objects, and a collection that walks them stalls one rank, and so all.
    gc.freeze()
    gc.enable()
    return task, pipeline


def set_up_task(config: Config, pipeline: Pipeline) -> Task:
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    task.setup(config, pipeline)
    if not any(phase.every == 1 for phase in task.phases()):
        raise InputError("One of the task's phases must have every=1, so that each step has something to do.")
    fresh = [phase.name for phase in task.phases() if phase.fresh_draws]
    if len(set(fresh)) < len(fresh):
        raise InputError("Phases with fresh_draws need different names, from which their random numbers come.")
    updated = {name for phase in task.phases() for name in phase.updates}
    for name in {*task.models(), *updated} - config.models.keys():
        raise InputError(f"The task uses a model '{name}', which is not in the config. {suggest(name, config.models)}")
    for name in set(config.trained_models) - updated.intersection(task.models()):
        mode = config.models[name].mode
        advice = f" To use its LoRA as it is, add models.{name}.lora.frozen=true." if mode == "lora" else ""
        raise InputError(f"models.{name}.mode={mode}, but this task does not train {name}.{advice}")
    for name in pipeline.helper_loras if isinstance(task, RewardTuning) else ():
        raise InputError(f"models.{name}.helper_lora is off in samples, and this task trains on its own samples.")
    for name, source in config.ema_models.items():
        if name not in task.models():
            raise InputError(
                f"This task does not use {name}. For an EMA to sample and export, set models.{source}.ema."
            )
        if name in updated:
            raise InputError(f"A phase updates {name}, which is an EMA. Update {source} instead.")
    if config.context_parallel > 1 and not can_split_tokens(task):
        raise InputError(
            f"context_parallel={config.context_parallel} needs a model that says how to split its tokens, in a "
            f"`_cp_plan`, as the transformers of Wan, Flux and Qwen-Image do. None of {', '.join(task.models())} does."
        )
    return task


def can_split_tokens(task: Task) -> bool:
    return any(has_context_plan(task.pipeline.specs[name].build_empty()) for name in task.models())


def fingerprint_bases(pipeline: Pipeline, world: World) -> dict[str, BaseWeights]:
    """The ranks share the reading."""
    with world.watchdog.patient():
        own = list(pipeline.used_specs().items())[world.rank :: world.size]
        parts = world.gather({name: base_weights(spec, pipeline.config) for name, spec in own})
    return {name: parts[index % world.size][name] for index, name in enumerate(pipeline.used_specs())}


def micro_batch_rows(train: TrainConfig, world: World) -> int:
    """Samples that one rank computes at once. Until `auto` has chosen, that is one for each device."""
    even_share = math.ceil(train.batch_size / world.dims.data_devices)
    if train.step_in_backward:  # which cannot accumulate
        return even_share
    chosen = 1 if train.micro_batch_size == AUTO else train.micro_batch_size or even_share
    return min(chosen, even_share) * world.dims.local_devices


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

    @property
    def with_batch_norm(self) -> list[str]:
        return [name for name in self.root.trained if batch_norms(self.root[name])]

    def graph_obstacle(self) -> str | None:
        """What keeps CUDA graphs from capturing a step."""
        if wrapped := [plan.name for plan in self.plans.values() if plan.wrapped or plan.streamed]:
            advice = "Set fsdp.strategy=replicate with no offload, or backend.cuda_graphs=false."
            return f"a model that is sharded or offloaded: {', '.join(wrapped)}. {advice}"
        if self.engine.world.dims.context:
            return "the collectives of context_parallel. Set backend.cuda_graphs=false."
        if self.with_batch_norm and self.engine.world.dims.data_size > 1:
            return (
                f"BatchNorm across ranks, which {', '.join(self.with_batch_norm)} has. Set backend.cuda_graphs=false."
            )
        return None


def uses_graphs(backend: BackendConfig, world: World) -> bool:
    return bool(backend.cuda_graphs) and cuda.are_available(world.device)


def make_engine(config: Config, world: World) -> Engine:
    if world.backend == "xla":
        from trainer.sharding.xla import XlaEngine

        return XlaEngine(world, config.fsdp)
    if config.fsdp.engine == "fsdp1":
        return Fsdp1Engine(world, config.fsdp)
    return Fsdp2Engine(world, config.fsdp, static_gradients=uses_graphs(config.backend, world))


def model_dtypes(config: Config, pipeline: Pipeline, name: str, world: World, *, checkpointed: bool) -> Dtypes:
    """Trained and `checkpointed` models keep master weights, whatever their files hold, so no gradient is in fp16."""
    policy, model = config.precision, config.models[name]
    shared = default_precision(world.device) if policy.compute == AUTO else policy.compute
    compute = model.dtype or ("fp32" if shared == "fp16" and pipeline.specs[name].traits.overflows_in_fp16 else shared)
    master = "fp32" if model.ema_of else policy.master  # an EMA's steps are too small for half precision
    return Dtypes(compute, storage=master if checkpointed or model.mode != "frozen" else compute, reduce=policy.reduce)


def lay_out(
    config: Config,
    pipeline: Pipeline,
    engine: Engine,
    called: Collection[str],
    from_checkpoint: Collection[str],
    cached: Sequence[Encoding] = (),
    changed_state: Collection[str] = (),
    *,
    trains: bool = True,
) -> tuple[Composite, dict[str, ModelPlan]]:
    """Models in `from_checkpoint` stay even if not `called`. Unless it `trains`, a family's need no master weights."""
    world, idle = engine.world, {encoding.model: encoding.parts for encoding in cached}
    group_size = config.fsdp.group_size or world.local_size * world.dims.local_devices
    models, plans = {}, {}
    for name in config.models:
        if name in RESERVED_NAMES:
            raise InputError(f"'{name}' cannot be a model's name.")
        if (name in called and idle.get(name, ()) is not None) or name in from_checkpoint:
            models[name] = pipeline.specs[name].build_empty()
            apply_parts(name, models[name], config.models[name].parts)
            for part in idle.get(name) or ():
                setattr(models[name], part, None)
    parameters = sum(parameter.numel() for model in models.values() for parameter in model.parameters())
    limits = config.fsdp.small_params, engine.unit_limit(parameters)
    for name, model in models.items():
        options = config.models[name]
        if options.quantize and name in from_checkpoint and options.mode != "lora":
            raise InputError(
                f"models.{name}.quantize: the checkpoint holds {name} whole. Set models.{name}.path to its export."
            )
        if options.mode == "frozen":
            model.requires_grad_(False)
        dtypes = model_dtypes(config, pipeline, name, world, checkpointed=name in from_checkpoint)
        if not trains and pipeline.specs[name].traits.block_classes:  # it computes wholly in one dtype
            dtypes = replace(dtypes, storage=dtypes.compute)
            for own in uncast_parameters(model, dtypes.compute, autocast=False) if options.mode == "train" else ():
                model.get_parameter(own).requires_grad_(False)  # or these could not stay in fp32 beside the others
        if trains and name in pipeline.helper_loras:
            pipeline.helper_loras[name].apply_to(model, TORCH_DTYPES[dtypes.compute])
        shards = shard_count(options.sharding, world.dims.device_count, group_size)
        found = entries_of(options.ema_of or name, changed_state)
        plan = plan_model(name, model, options, pipeline.specs[name].traits, dtypes, shards, *limits, found)
        plan = stream_frozen_blocks(plan, options.resident_blocks, trains=trains)
        plans[name] = replace(plan, channels_last=bool(config.backend.channels_last), device_type=world.device.type)
        if world.dims.context and has_context_plan(model):
            plans[name] = _with_split_tokens(model, plans[name])
    if engine.shares_bases:
        unchanged = [
            n for n, plan in plans.items() if plan.mode == "lora" or not (plan.trained or n in from_checkpoint)
        ]
        plans = share_bases(plans, {name: config.origin_of(name) for name in unchanged if not plans[name].written})
    plans = {name: engine.adapt(plan) for name, plan in plans.items()}
    averages = [name for name, plan in plans.items() if plan.trained and not config.models[name].trained]
    root = Composite(models, config.trained_models, engine.runtime, averages).train()
    engine.check(root, plans)
    return root, plans


def _with_split_tokens(model: nn.Module, plan: ModelPlan) -> ModelPlan:
    changed = [f"{plan.name}.{entry}" for entry, rule in plan.state.items() if rule != LOCAL]
    if changed or plan.gathered:
        raise InputError(
            f"context_parallel cannot split the tokens of {plan.name}: each rank would change "
            f"{shown(changed) or 'its state'} by its own tokens alone. Set context_parallel=1."
        )
    return replace(plan, context=prepare_for_splitting(plan.name, model, plan.blocks))


def make_blueprint(
    task: Task, world: World, called: Collection[str], from_checkpoint: Collection[str] = (), **options: Any
) -> Blueprint:
    """Models in `from_checkpoint` are left empty for it. The `options` are those of `lay_out`."""
    config, pipeline = task.config, task.pipeline
    with world.watchdog.patient():
        engine = make_engine(config, world)
        root, plans = lay_out(config, pipeline, engine, called, from_checkpoint, **options)
        from_files = [name for name, plan in plans.items() if name not in from_checkpoint or plan.mode == "lora"]
        readers = {name: WeightReader(pipeline.specs[name], root[name]) for name in from_files}
    return Blueprint(root, plans, engine, readers)


def start_notes(config: Config, blueprint: Blueprint, *, accumulates: bool) -> Iterator[str]:
    holders: dict[str, str] = {}
    needs = "the same dtype, quantize, strategy and offload" if blueprint.engine.shares_bases else "the FSDP2 engine"
    for name, plan in blueprint.plans.items():
        if plan.mode == "train" or plan.borrows_base:
            continue
        if (first := holders.setdefault(config.origin_of(name), name)) != name:
            yield f"{name} and {first} each hold the same frozen weights. Holding them once needs {needs}."

    if config.precision.master == "bf16":
        yield "The bf16 master weights and their optimizer state are rounded at random. The draws depend on the layout."
    optimizers = {name: config.optimizer_for(name) for name in config.trained_models}
    if names := [name for name, own in optimizers.items() if own.name == "adamw8bit" and not own._target_]:
        yield f"The 8-bit optimizer state of {', '.join(names)} is quantised in blocks that depend on the layout."

    if names := with_dropout(blueprint.root):
        yield f"Dropout is on in {', '.join(names)}. Its masks depend on the devices and the micro-batch size."
    if accumulates and blueprint.with_batch_norm:
        yield (
            f"BatchNorm in {', '.join(blueprint.with_batch_norm)} sees one micro-step's rows, not the whole batch, so "
            "the result depends on train.micro_batch_size."
        )


def running_state_note(names: Sequence[str]) -> str:
    return (
        f"Each micro-step changes {shown(names)}, as under accumulation in plain PyTorch, so the result depends on "
        "train.micro_batch_size. State that is declared as sum, mean, max, min or same does not."
    )


def with_dropout(root: Composite) -> list[str]:
    return [name for name in root.trained if has_dropout(root[name])]

"""Runs one step of the real task as rank 0 of a fake process group, on tensors that have shapes and no memory."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from trainer.backends.watchdog import Watchdog
from trainer.backends.world import World
from trainer.checkpoint.state import Progress
from trainer.checkpoint.tensors import collect
from trainer.config.schema import Config, ModelConfig
from trainer.data.cache import Cache, Encoding
from trainer.data.image_dataset import Source
from trainer.data.loader import WEIGHT, Batch, GlobalBatch
from trainer.data.order import Slot
from trainer.optim.ema import Ema
from trainer.optim.optimizers import OptimizerFactory
from trainer.pipelines.base import Pipeline
from trainer.planning.dry_run import DryRun
from trainer.planning.ledger import Ledger
from trainer.reporting.console import Console
from trainer.seeding import Draws
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import ModelPlan
from trainer.tasks.base import SampleRequest, Task
from trainer.training.assembly import lay_out, micro_batch_rows
from trainer.training.caching import cacheable
from trainer.training.state import TrainingState
from trainer.training.step import Stepper, StepSettings

T = TypeVar("T")
_NO_DROPOUT = {"dropout_p": 0.0}


@dataclass
class Estimate:
    """Sizes are bytes for one device, except the checkpoint's."""

    plans: dict[str, ModelPlan]
    micro_batch_size: int
    accumulation: int
    device: dict[str, int]
    offloaded: int
    snapshot: int
    """The host copy that a background save takes."""
    checkpoint: int
    collectives: dict[str, int]
    communicated: dict[str, int]
    """The whole tensors' sizes, of which a device sends and receives nearly all (twice that for an all-reduce)."""
    whole_state: dict[str, int]
    """By model and over all devices: weights, optimizer state and EMA."""
    whole_gradients: dict[str, int]
    """The same of the gradients that every phase holds."""

    @property
    def peak(self) -> int:
        return sum(self.device.values())


class _FakeWorld(World):
    def __init__(self, devices: int, nodes: int) -> None:
        self.rank = self.local_rank = 0
        self.size, self.local_size, self.devices_per_rank = devices * nodes, devices, 1
        self.backend, self.device, self.shares_memory = "fake", torch.device("cpu"), False
        self.watchdog = mock.create_autospec(Watchdog, instance=True)  # there is no other rank to watch

    def gather(self, value: T) -> list[T]:
        return [value] * self.size


class _FakeEngine(Fsdp2Engine):
    ledger: Ledger | None = None
    offloaded: Sequence[str] = ()
    gradient_bytes: dict[str, int] | None = None

    def adapt(self, plan: ModelPlan) -> ModelPlan:
        """Host and device are one here, so offloaded tensors are told apart afterwards. Compiled blocks hold less."""
        self.offloaded = [*self.offloaded, *[plan.name] * plan.offload]
        return dataclasses.replace(super().adapt(plan), offload=False, compiled=())

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return [0.0] * len(scalars)

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        if self.ledger:
            self.ledger.after_backward.append((self.ledger.calls.copy(), self.ledger.bytes.copy()))
            for name in self.plans:
                self.ledger.mark(self.local_gradients(name), "gradients", on_host=name in self.offloaded)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        now = {name: _whole_bytes(p.grad for p in self.trained_parameters(name)) for name in self.root.updating}
        before = now if self.gradient_bytes is None else self.gradient_bytes
        self.gradient_bytes = {name: min(now[name], before[name]) for name in now.keys() & before.keys()}


def _whole_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if isinstance(tensor, torch.Tensor))


@dataclass
class _Setup:
    layout: dict[str, ModelConfig]
    engine: _FakeEngine
    ledger: Ledger
    optimizers: dict[str, torch.optim.Optimizer]
    ema: Ema
    stepper: Stepper
    period: int
    """Every phase runs at the multiples of this step."""

    def step_with_every_phase(self, batch: GlobalBatch) -> None:
        progress = self.stepper.progress
        progress.step += -(progress.step + 1) % self.period
        self.stepper.step(batch)

    def mark_lasting_tensors(self) -> dict[str, int]:
        """Returns their whole sizes, by model."""
        sizes = dict.fromkeys(self.engine.plans, 0)
        for name in self.engine.plans:
            states = {
                "optimizer": self.optimizers[name].state if name in self.optimizers else {},
                "ema": self.ema.state.get(name, {}),
            }
            held = {kind: tree_leaves(list(state.values())) for kind, state in states.items()}
            own = [p for key, p in self.engine.parameters(name).items() if key not in self.engine.borrowed[name]]
            for kind, tensors in (held | {"ema" if name in self.engine.root.averages else "weights": own}).items():
                local = [self.engine.local(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
                self.ledger.mark(local, kind, on_host=name in self.engine.offloaded, lasting=True)
                sizes[name] += _whole_bytes(tensors)
        return sizes

    def saved_tensors(self, models: list[str]) -> list[torch.Tensor]:
        return list(collect(self.engine, models, self.optimizers, self.ema.state)[0].values())


class _Zeros(Cache):
    def __init__(self, outputs: Batch) -> None:
        self._layout = {key: (tuple(value.shape[1:]), value.dtype) for key, value in outputs.items()}

    def read(self, key: str) -> Batch:
        return {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in self._layout.items()}


@contextmanager
def fake_world(devices: int, nodes: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices * nodes)
    try:
        yield _FakeWorld(devices, nodes)
    finally:
        dist.destroy_process_group()


def _attention_as_on_a_gpu() -> AbstractContextManager[Any]:
    """With dropout, the CPU's kernel keeps whole attention matrices, and a GPU's does not."""
    attend: Any = torch.nn.functional.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> torch.Tensor:
        return attend(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else attend(*args, **kwargs | _NO_DROPOUT)

    return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", without_dropout)


class Tracer:
    def __init__(self, task: Task, pipeline: Pipeline, world: World) -> None:
        self._task, self._pipeline, self._world = task, pipeline, world
        config, self._dry_run = task.config, DryRun(computes_batch=task.branches_on_batch)
        self._cached: list[Encoding] = []
        if task.reads_images:
            dataset: Any = task.read_images([Source("data.path", "shapes:rings", limit=1)])
            example = dataset.example(0)
        else:
            dataset, example = task.dataset() if config.data.cache else None, task.example_to_plan()
        if config.data.cache:
            encodings = task.encodings([dataset], [SampleRequest("", 0)] if config.sample.every else [])
            self._cached = cacheable(encodings, config.trained_models, Console(enabled=False))
        for encoding in self._cached:
            inputs = {key: value[None] for key, value in next(iter(encoding.inputs())).load().items()}
            engine, ledger = self._sharded(config, [encoding.model], ())
            with ledger, torch.no_grad():
                pipeline.caches[encoding.model] = _Zeros(engine.run(encoding.encode, inputs))
        self._sample = task.prepare(example, Draws(0))
        self._last: _Setup | None = None

    def _sharded(self, config: Config, called: list[str], cached: Sequence[Encoding]) -> tuple[_FakeEngine, Ledger]:
        engine = _FakeEngine(self._world, config.fsdp, static_gradients=config.backend.cuda_graphs)
        engine._adopt(*lay_out(config, self._pipeline, engine, called, (), cached))
        engine._shard_on_meta()
        with Ledger(self._dry_run) as ledger:
            engine._materialise({})
        return engine, ledger

    def plans(self, config: Config) -> Mapping[str, ModelPlan]:
        return self._set_up(config).engine.plans

    def _set_up(self, config: Config) -> _Setup:
        """Layouts that differ only in their micro-batch share their models, which take seconds to build."""
        layout = copy.deepcopy(config.models)
        if self._last is None or self._last.layout != layout:
            engine, ledger = self._sharded(config, self._task.models(), self._cached)
            engine.ledger = ledger
            with ledger:
                optimizers = {
                    name: OptimizerFactory(config, name, engine.root[name], engine).build()
                    for name in config.trained_models
                }
                ema = Ema(engine, config.models)
                state = TrainingState(engine, optimizers, ema, Progress())
                stepper = Stepper(StepSettings.of(config), self._task, state, 1, counts_flops=False)
            period = math.lcm(*(phase.every for phase in self._task.phases()))
            self._last = _Setup(layout, engine, ledger, optimizers, ema, stepper, period)
        return self._last

    def estimate(self, config: Config) -> Estimate:
        world, rows, setup = self._world, micro_batch_rows(config.train, self._world), self._set_up(config)
        engine, ledger = setup.engine, setup.ledger
        accumulation = math.ceil(config.train.batch_size / (rows * world.size))
        # A first, a middle and a last micro-step; further ones repeat the middle, which differs in its collectives.
        traced = min(accumulation, 3 if world.size > 1 else 2)
        with ledger, nullcontext() if config.backend.name == "cpu" else _attention_as_on_a_gpu():
            micro_batches = [
                dict(self._task.collate([self._sample] * rows)) | {WEIGHT: torch.ones(rows)}
                for _ in range(accumulation)
            ]
            slots = [Slot(0, 0)] * rows * world.size
            if config.fsdp.prefetch:  # the first step has no order to prefetch in
                setup.step_with_every_phase(GlobalBatch(slots, rows, micro_batches[:1]))
            ledger.start_step()
            setup.step_with_every_phase(GlobalBatch(slots * traced, rows, micro_batches[:traced]))
        whole_state = setup.mark_lasting_tensors()
        for first in range(0, len(ledger.after_backward), traced) if accumulation > traced else ():
            for total, before, after in zip(
                (ledger.calls, ledger.bytes), *ledger.after_backward[first : first + 2], strict=True
            ):
                total.update({name: (accumulation - traced) * count for name, count in (after - before).items()})
        device = ledger.peak(on_host=False)
        if config.backend.cuda_graphs:  # the graphs keep theirs while a new shape, or a sample, runs eagerly
            device["activations"] *= 2
        with Ledger(self._dry_run):  # an optimizer's evaluation weights are computed for the checkpoint
            saved = setup.saved_tensors([*config.trained_models, *config.ema_models])
        return Estimate(
            plans={
                name: dataclasses.replace(plan, offload=name in engine.offloaded) for name, plan in engine.plans.items()
            },
            micro_batch_size=rows,
            accumulation=accumulation,
            device=device,
            offloaded=sum(ledger.peak(on_host=True).values()) if engine.offloaded else 0,
            snapshot=sum(engine.local(tensor).nbytes for tensor in saved) * config.checkpoint.asynchronous,
            checkpoint=_whole_bytes(saved),
            collectives=dict(ledger.calls) if world.size > 1 else {},
            communicated=dict(ledger.bytes) if world.size > 1 else {},
            whole_state=whole_state,
            whole_gradients=engine.gradient_bytes or {},
        )

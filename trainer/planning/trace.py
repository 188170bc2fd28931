"""Runs one step of the real task as rank 0 of a fake process group, on tensors that have shapes and no memory."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer.assembly import lay_out, micro_batch_rows
from trainer.backends.watchdog import Watchdog
from trainer.backends.world import World
from trainer.caching import cacheable
from trainer.checkpoint.state import Progress
from trainer.checkpoint.tensors import collect
from trainer.config.schema import Config
from trainer.data.cache import Cache, Encoding
from trainer.data.image_dataset import Source
from trainer.data.loader import WEIGHT, Batch, GlobalBatch
from trainer.data.order import Slot
from trainer.optim.ema import Averages
from trainer.optim.optimizers import optimizer_builder
from trainer.pipelines.base import Pipeline
from trainer.planning.ledger import Ledger
from trainer.reporting.console import Console
from trainer.seeding import Draws
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import ModelPlan
from trainer.step import Stepper
from trainer.tasks.base import SampleRequest, Task

T = TypeVar("T")
_MOST_MICRO_STEPS = 3  # a first, a middle and a last: further ones repeat the middle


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

    @property
    def peak(self) -> int:
        return sum(self.device.values())


class _FakeWorld(World):
    def __init__(self, devices: int, nodes: int) -> None:
        self.rank = self.local_rank = 0
        self.size, self.local_size, self.devices_per_rank = devices * nodes, devices, 1
        self.backend, self.device = "fake", torch.device("cpu")
        self.watchdog = mock.create_autospec(Watchdog, instance=True)  # there is no other rank to watch

    def gather(self, value: T) -> list[T]:
        return [value] * self.size


class _FakeEngine(Fsdp2Engine):
    ledger: Ledger | None = None
    offloaded: Sequence[str] = ()

    def host_total(self, values: Sequence[torch.Tensor]) -> float:
        return 1.0

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return [0.0] * len(scalars)

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        if self.ledger:
            self.ledger.after_backward.append((self.ledger.calls.copy(), self.ledger.bytes.copy()))
            for name in self.plans:
                self.ledger.mark(self.local_gradients(name), "gradients", on_host=name in self.offloaded)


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


class Tracer:
    def __init__(self, task: Task, pipeline: Pipeline, world: World) -> None:
        self._task, self._pipeline, self._world = task, pipeline, world
        config = task.config
        self._cached: list[Encoding] = []
        if task.reads_pictures:
            dataset = task.read_pictures([Source("data.path", "shapes:rings", limit=1)])
            example = dataset.example(0)
        else:
            example = (dataset := task.dataset())[0]
        if config.data.cache:
            encodings = task.encodings([dataset], [SampleRequest("", 0)] if config.sample.every else [])
            self._cached = cacheable(encodings, config.trained_models, Console(enabled=False))
        for encoding in self._cached:
            inputs = {key: value[None] for key, value in next(iter(encoding.inputs())).load().items()}
            with self._sharded(config, [encoding.model], ()) as (engine, _), torch.no_grad():
                pipeline.caches[encoding.model] = _Zeros(engine.run(encoding.encode, inputs))
        self._sample = task.prepare(example, Draws(0)) | {WEIGHT: torch.tensor(1.0)}

    @contextmanager
    def _sharded(
        self, config: Config, called: list[str], cached: Sequence[Encoding]
    ) -> Iterator[tuple[_FakeEngine, Ledger]]:
        # Host and device are one here, so offloaded tensors are told apart afterwards. Compiled blocks hold less.
        plain = copy.deepcopy(config)
        for model in plain.models.values():
            model.offload = model.compile = False
        engine = _FakeEngine(self._world, plain.fsdp)
        engine.offloaded = [name for name, model in config.models.items() if model.offload]
        root, plans = lay_out(plain, self._pipeline, engine, called, (), cached)
        engine._adopt(root, plans)
        engine._shard_on_meta()
        with FakeTensorMode(allow_non_fake_inputs=True), Ledger() as ledger:
            engine._materialise({})
            yield engine, ledger

    def plans(self, config: Config) -> dict[str, ModelPlan]:
        return lay_out(
            config, self._pipeline, _FakeEngine(self._world, config.fsdp), self._task.models(), (), self._cached
        )[1]

    def estimate(self, config: Config) -> Estimate:
        world, rows = self._world, micro_batch_rows(config, self._world)
        accumulation = math.ceil(config.train.batch_size / (rows * world.size))
        traced = min(accumulation, _MOST_MICRO_STEPS)
        with self._sharded(config, self._task.models(), self._cached) as (engine, ledger):
            optimizers = {
                name: optimizer_builder(name, config.optimizer_for(name), 1e-5, engine)(engine.trained_parameters(name))
                for name in config.trained_models
            }
            averages = Averages(engine, config.ema_decays)
            stepper = Stepper(config, self._task, engine, optimizers, averages, Progress(), 1)
            micro_batches = [
                {key: torch.empty(rows, *value.shape, dtype=value.dtype) for key, value in self._sample.items()}
                for _ in range(accumulation)
            ]
            kept = any(engine._stays_gathered(plan) and plan.shards > 1 for plan in engine.plans.values())
            if kept or config.fsdp.prefetch:  # only the first step gathers those, and it has no order to prefetch in
                stepper.step(GlobalBatch([Slot(0, 0)], micro_batches[:1]))
            engine.ledger = ledger
            ledger.start_step()
            stepper.step(GlobalBatch([Slot(0, 0)], micro_batches[:traced]))
            for name in engine.plans:
                states = {
                    "optimizer": optimizers[name].state if name in optimizers else {},
                    "ema": averages.state.get(name, {}),
                }
                held = {
                    kind: [t for entries in state.values() for t in entries.values()] for kind, state in states.items()
                }
                for kind, tensors in (held | {"weights": list(engine.parameters(name).values())}).items():
                    local = [engine.local(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
                    ledger.mark(local, kind, on_host=name in engine.offloaded, lasting=True)
            saved = collect(engine, config.trained_models, optimizers, averages.state)[0].values()
            for first in range(0, len(ledger.after_backward), traced) if accumulation > traced else ():
                for total, before, after in zip(
                    (ledger.calls, ledger.bytes), *ledger.after_backward[first : first + 2], strict=True
                ):
                    total.update({name: (accumulation - traced) * count for name, count in (after - before).items()})
            return Estimate(
                plans={
                    name: dataclasses.replace(plan, offload=name in engine.offloaded)
                    for name, plan in engine.plans.items()
                },
                micro_batch_size=rows,
                accumulation=accumulation,
                device=ledger.peak(on_host=False),
                offloaded=sum(ledger.peak(on_host=True).values()),
                snapshot=sum(engine.local(tensor).nbytes for tensor in saved) * config.checkpoint.asynchronous,
                checkpoint=sum(tensor.numel() * tensor.element_size() for tensor in saved),
                collectives=dict(ledger.calls) if world.size > 1 else {},
                communicated=dict(ledger.bytes) if world.size > 1 else {},
            )

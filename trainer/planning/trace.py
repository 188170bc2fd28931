"""Runs each phase of the real task as rank 0 of a fake process group, on tensors that have shapes and no memory."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.checkpoint.tensors import collect
from trainer.config.checks import MICRO_BATCH, Layout, auto_keys, with_layout
from trainer.config.schema import Config
from trainer.data.cache import Encoding
from trainer.data.loader import WEIGHT, Batch, GlobalBatch, stack_samples
from trainer.data.order import Slot
from trainer.data.settings import Source
from trainer.distributed.parallel_dims import rank_share
from trainer.distributed.world import World
from trainer.fields import AUTO
from trainer.models.settings import ModelConfig
from trainer.optim.ema import Ema
from trainer.planning.ledger import CPU, GPU, DryRun, Ledger, Work
from trainer.planning.stand_ins import FakeCache, FakeEngine, attention_as_on_a_gpu, autocast_as_on_a_gpu
from trainer.runs.state import Progress
from trainer.seeding import Draws
from trainer.sharding.plan import ModelPlan
from trainer.sharding.shards import local
from trainer.sharding.whole_batch import WholeBatch
from trainer.tasks.base import Phase, SampleRequest, Task
from trainer.tasks.rollouts import Rollouts
from trainer.torch_internals import tree_leaves
from trainer.training.assembly import can_split_tokens, lay_out, micro_batch_rows
from trainer.training.evaluation import TrainingState, evaluating
from trainer.training.optimizers import OptimizerFactory
from trainer.training.passes import layout_of, loss_shares
from trainer.training.preparation import cacheable, may_cache
from trainer.training.step import Stepper

_RECOMPUTATION = ("activation_checkpointing", "recomputed_blocks")
_CACHING = "caching"
_LONGEST_CAPTION = "word " * 4096


@dataclass
class Estimate:
    """Sizes are bytes for one device, except the checkpoint's."""

    plans: dict[str, ModelPlan]
    micro_batch_size: int
    accumulation: int
    context_parallel: int
    device: dict[str, int]
    """At the peak of a training step, by kind."""
    phases: dict[str, int]
    """The peak of each."""
    offloaded: int
    """The host's memory for offload, in the phase that takes most."""
    streamed: dict[str, list[int]]
    """By model, the size of each block that is streamed, from the next that would stay."""
    uploaded: int
    """What streaming copies in a step."""
    snapshot: int
    """The host copy that a background save takes."""
    checkpoint: int
    collectives: dict[str, int]
    communicated: dict[str, int]
    """The whole tensors' sizes, of which a device sends and receives nearly all (twice that for an all-reduce)."""
    flops_per_sample: float
    """All that the passes of a step execute, recomputation and padding included, over the samples of the batch."""
    busy: list[float]
    """`Speeds.busy` of a step, good only for ranking layouts."""

    @property
    def peak(self) -> int:
        return max(self.phases.values())

    @property
    def peak_with_all_models(self) -> int:
        return max(peak for phase, peak in self.phases.items() if not phase.startswith(_CACHING))


@dataclass
class _Setup:
    config: Config
    engine: FakeEngine
    state: TrainingState
    stepper: Stepper
    period: int
    """Every phase runs at the multiples of this step."""

    def step_with_every_phase(self, batch: GlobalBatch, turn: Phase | None) -> None:
        """Of those that take turns, only `turn`."""
        progress = self.stepper.progress
        progress.step += -(progress.step + 1) % self.period
        self.stepper.fixed_turn = turn
        self.stepper.step(batch)

    def mark_lasting_tensors(self) -> None:
        optimizers, ema = self.state.optimizers, self.state.ema
        for name in self.engine.plans:
            states = {"optimizer": optimizers[name].state if name in optimizers else {}, "ema": ema.state.get(name, {})}
            for kind, state in states.items():
                self.engine.mark_lasting(name, tree_leaves(list(state.values())), kind)


def _drawn_like_the_data(task: Task) -> list[Source]:
    """One generated image for each source, the largest first, since kohya's subsets have settings of their own."""
    data, drawn = task.config.data, Source("data.path", "shapes:rings", limit=1)
    subsets = [source for source in Task.sources(task) if source.is_subset] if data.path or data.sources else []
    subsets.sort(key=lambda source: -math.prod(source.size or [data.trained_resolutions[0]] * 2))
    return [replace(drawn, size=each.size, settings=each.sampling()[0]) for each in subsets] or [drawn]


class Tracer:
    def __init__(self, task: Task, world: World, has_room_for: Callable[[dict[str, int]], bool]) -> None:
        """`has_room_for` tells `data.cache=auto` whether the disk holds entries of these sizes, by encoder."""
        self._task, self.pipeline, self._world = task, task.pipeline, world
        config, self._dry_run = task.config, DryRun(computes_batch=task.branches_on_batch)
        self._requests: list[SampleRequest] = []
        if isinstance(task, Rollouts):
            task.is_planned = True
        if task.reads_images:
            dataset: Any = task.read_images(_drawn_like_the_data(task))
            example = replace(dataset.example(0), caption=_LONGEST_CAPTION)
            # Samples that are not drawn from prompts take less memory than the same rows in training.
            if task.is_text_to_image and task.has_stock_samples:
                self._requests = [replace(each, label=_LONGEST_CAPTION) for each in task.sample_requests(dataset)]
        else:
            dataset, example = task.dataset() if config.data.cache is True else None, task.example_to_plan()
        requests = [SampleRequest("", 0)] if config.sample.every or config.validation.scorers else []
        encodings = task.encodings([dataset], requests) if may_cache(task) else []
        self.cached = cacheable(task, encodings, config.trained_models)
        self._encoders: dict[str, tuple[ModelConfig, FakeEngine]] = {}
        caches = {encoding.model: FakeCache(self._encode(config, encoding, 1)[0]) for encoding in self.cached}
        if config.data.cache == AUTO and not has_room_for({name: each.entry_bytes for name, each in caches.items()}):
            self.cached, caches = [], {}
        task.pipeline.caches.update(caches)
        self._sample = task.prepare(example, Draws(0))
        self._last: _Setup | None = None
        self._other_peaks: dict[str, tuple[dict[str, int], int]] = {}
        self.until_chosen: Layout = {}
        """The values that keys have before `auto` chooses them, besides those that say `auto`."""

    def world_of(self, config: Config) -> World:
        return self._world.with_context_parallel(config.context_parallel)

    def can_split_tokens(self) -> bool:
        return can_split_tokens(self._task)

    def _sharded(
        self, config: Config, called: list[str], cached: Sequence[Encoding] = (), *, trains: bool = True
    ) -> FakeEngine:
        engine = FakeEngine(self.world_of(config), config.fsdp, static_gradients=bool(config.backend.cuda_graphs))
        engine.replicas.keeps_memory = config.backend.name == "cpu" and self._world.size > 1
        engine.pins_offloaded = config.backend.name != "cpu"
        root, plans = lay_out(config, self.pipeline, engine, called, (), cached, trains=trains)
        engine.shard_into(Ledger(self._dry_run), root, plans)
        return engine

    @contextmanager
    def _tracing(self, engine: FakeEngine) -> Iterator[None]:
        with engine.ledger, ExitStack() as stack:
            if self._task.config.backend.name != "cpu":
                stack.enter_context(attention_as_on_a_gpu())
                stack.enter_context(autocast_as_on_a_gpu())
            yield

    def plans(self, config: Config) -> Mapping[str, ModelPlan]:
        return self._set_up(config).engine.plans

    def _set_up(self, config: Config) -> _Setup:
        """Layouts that differ only in their micro-batch share their models, which take seconds to build."""
        for_any_size = with_layout(config, {MICRO_BATCH: None})
        if self._last is None or self._last.config != for_any_size:
            engine = self._sharded(config, self._task.models(), self.cached)
            with engine.ledger:
                optimizers = {
                    name: OptimizerFactory(config, name, engine.root[name], engine).build()
                    for name in config.trained_models
                }
                ema = Ema(engine, {name: model.ema_decay for name, model in config.models.items()})
                state = TrainingState(engine, optimizers, ema, Progress())
                stepper = Stepper(config, self._task, state, 1, counts_flops=False)
            period = math.lcm(*(phase.every for phase in self._task.phases()))
            self._last = _Setup(for_any_size, engine, state, stepper, period)
        return self._last

    def _batch(self, world: World, rows: int, micro_steps: int, held: int) -> tuple[GlobalBatch, list[Batch]]:
        """A batch of `micro_steps`, and all `held` micro-batches that a whole step would have on the device."""
        with self._dry_run.computing_integers():
            collated = [self._task.collate([self._sample] * rows) for _ in range(held)]
        micro_batches = [dict(each) | {WEIGHT: torch.ones(rows)} for each in collated]
        slots = [Slot(0, 0)] * (rows * world.dims.data_size * micro_steps)
        return GlobalBatch(slots, rows, micro_batches[:micro_steps]), micro_batches

    def estimate(self, config: Config, room: float = math.inf) -> Estimate:
        """If a training step alone takes more than `room`, the other phases are not traced."""
        turns: Sequence[Phase | None] = [phase for phase in self._task.phases() if phase.share]
        self._take_first_turns(config, turns)
        estimate = max((self._training(config, turn) for turn in turns or [None]), key=lambda each: each.peak)
        if estimate.peak <= room:
            # Recomputation changes none of them.
            recomputation = [f"models.{name}.{option}" for name in config.models for option in _RECOMPUTATION]
            key = f"{with_layout(config, dict.fromkeys(recomputation))} {self.until_chosen}"
            if key not in self._other_peaks:
                peaks = self._other_phases(config)
                on_host = [self._encoders[encoding.model][1].host_peak() for encoding in self.cached]
                self._other_peaks[key] = peaks, max(on_host, default=0)
            peaks, host_peak = self._other_peaks[key]
            estimate.phases |= peaks
            estimate.offloaded = max(estimate.offloaded, host_peak)
        return estimate

    def _take_first_turns(self, config: Config, turns: Sequence[Phase | None]) -> None:
        """A model that waits for its turn holds its optimizer's state, which its first step makes."""
        setup = self._set_up(config)
        for turn in turns[1:] if not setup.stepper.progress.step else ():
            with self._tracing(setup.engine):
                setup.step_with_every_phase(self._batch(setup.engine.world, 1, 1, 1)[0], turn)
            setup.mark_lasting_tensors()

    def _training(self, config: Config, turn: Phase | None) -> Estimate:
        setup, samples = self._set_up(config), config.train.batch_size
        engine, ledger, world = setup.engine, setup.engine.ledger, setup.engine.world
        rows = micro_batch_rows(config.train, world)
        accumulation = math.ceil(samples / (rows * world.dims.data_size))
        # A first, a middle and a last micro-step; further ones repeat the middle, which differs in its collectives.
        traced = min(accumulation, 3 if world.size > 1 else 2)
        with self._tracing(engine):
            batch, _on_device = self._batch(world, rows, traced, accumulation)
            if config.fsdp.prefetch:  # the first step has no order to prefetch in
                setup.step_with_every_phase(self._batch(world, rows, 1, 1)[0], turn)
            ledger.start_step()
            engine.passes, ledger.work, engine.streamer.bytes_copied = Work(), Work(), 0
            setup.step_with_every_phase(batch, turn)
        setup.mark_lasting_tensors()
        for first in range(0, len(ledger.after_backward), traced) if accumulation > traced else ():
            for total, before, after in zip(
                (ledger.calls, ledger.bytes), *ledger.after_backward[first : first + 2], strict=True
            ):
                total.update({name: (accumulation - traced) * count for name, count in (after - before).items()})
        device = ledger.peak(on_host=False)
        if config.backend.cuda_graphs:  # the graphs keep theirs while a new shape, or a sample, runs eagerly
            device["activations"] *= 2
        with Ledger(self._dry_run):  # an optimizer's evaluation weights are computed for the checkpoint
            saved_models = [*config.trained_models, *config.ema_models]
            saved = list(collect(engine, saved_models, setup.state.optimizers, setup.state.ema.state)[0].values())
        collectives, communicated = (dict(ledger.calls), dict(ledger.bytes)) if world.size > 1 else ({}, {})

        shares = [rank_share(range(samples), rows, rank, world.dims.data_size) for rank in range(world.dims.data_size)]
        computed_rows = [sum(map(len, share)) for share in shares]
        passes, longest = engine.passes, max(computed_rows) / (rows * traced)
        work = Work(passes.flops * longest, passes.operators * accumulation / traced, passes.bytes_written * longest)
        uploaded = engine.streamer.bytes_copied * accumulation // traced
        speeds = CPU if config.backend.name == "cpu" else GPU
        return Estimate(
            plans={name: replace(plan, offload=name in engine.offloaded) for name, plan in engine.plans.items()},
            micro_batch_size=rows,
            accumulation=accumulation,
            context_parallel=config.context_parallel,
            device=device,
            phases={"training": sum(device.values())},
            offloaded=engine.host_peak(),
            streamed=engine.streamed_sizes(),
            uploaded=uploaded,
            snapshot=sum(local(tensor).nbytes for tensor in saved) * config.checkpoint.asynchronous,
            checkpoint=sum(tensor.numel() * tensor.element_size() for tensor in saved),
            collectives=collectives,
            communicated=communicated,
            flops_per_sample=passes.flops / (rows * traced) * sum(computed_rows) * config.context_parallel / samples,
            busy=speeds.busy(work, sum(collectives.values()), sum(communicated.values()), uploaded),
        )

    def _other_phases(self, config: Config) -> dict[str, int]:
        task, setup, world = self._task, self._set_up(config), self.world_of(config)
        rows = micro_batch_rows(config.train, world)
        peaks = {f"{_CACHING} {each.model}": self.caching_peak(config, each, rows) for each in self.cached}
        if task.generates_images and self._requests:
            peaks["class images"] = self._generating_peak(config)
        if config.validation.path or config.validation.fraction:
            with self._evaluating(setup.engine), setup.state.evaluation_weights():
                batch, [micro_batch] = self._batch(world, rows, 1, 1)
                setup.engine.root.whole_batch = WholeBatch(layout_of(batch, world))
                if task.has_validation_loss:
                    setup.engine.run(loss_shares, task.for_validation(), micro_batch, task.phases()[0].name)
                setup.engine.root.whole_batch = None
                setup.engine.run(task.validation_outputs, micro_batch)
                if config.validation.scorers and self._requests:
                    setup.engine.run(task.sample, self._requests[:1] * rows)
            peaks["validation"] = setup.engine.peak()
        if config.sample.every and self._requests:
            options, family = config.sample, task.pipeline
            images = options.per_prompt * (len(options.prompts or ()) or family.sampled_prompts)
            share = min(rows, math.ceil(images / world.dims.data_size))
            with self._evaluating(setup.engine), setup.state.evaluation_weights():
                setup.engine.run(task.sample, self._requests[:1] * share)
            peaks["sampling"] = setup.engine.peak()
        return peaks

    @contextmanager
    def _evaluating(self, engine: FakeEngine) -> Iterator[None]:
        with self._tracing(engine), evaluating(engine):
            engine.ledger.start_step()
            yield

    def _encode(self, config: Config, encoding: Encoding, rows: int) -> tuple[Batch, int]:
        """The outputs, and the peak."""
        model = encoding.model
        if model not in self._encoders or self._encoders[model][0] != config.models[model]:
            self._encoders[model] = copy.deepcopy(config.models[model]), self._sharded(config, [model])
        engine = self._encoders[model][1]
        with self._evaluating(engine):
            outputs = engine.run(encoding.encode, stack_samples([next(iter(encoding.inputs())).load()] * rows))
        return outputs, engine.peak()

    def caching_peak(self, config: Config, encoding: Encoding, rows: int) -> int:
        return self._encode(config, encoding, rows)[1]

    def streamed_while_caching(self, config: Config, encoding: Encoding) -> dict[str, list[int]]:
        self._encode(config, encoding, 1)
        return self._encoders[encoding.model][1].streamed_sizes()

    def _generating_peak(self, config: Config) -> int:
        """The images are made before `auto` has chosen its keys."""
        config = with_layout(config, dict.fromkeys(auto_keys(self._task.config), AUTO) | self.until_chosen)
        staged = [each for each in self.cached if each.parts is None]
        engine = self._sharded(config, self._task.models(), staged, trains=False)
        with self._evaluating(engine):
            engine.run(self._task.sample, self._requests[:1] * micro_batch_rows(config.train, engine.world))
        return engine.peak()

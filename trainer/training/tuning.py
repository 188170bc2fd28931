"""`backend.tune`: tries the faster paths on the device, and keeps those that win and agree with the eager step."""

import copy
import gc
import itertools
import logging
import math
import random
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from trainer.config.checks import Layout, apply_layout, as_overrides, value_of
from trainer.data.cache import Encoding
from trainer.data.loader import GlobalBatch
from trainer.distributed import cuda
from trainer.distributed.cuda import Mark
from trainer.distributed.devices import device_name, memory_bytes, peak_memory_bytes
from trainer.distributed.world import World
from trainer.errors import Restart, RunError, no_effect
from trainer.fields import AUTO
from trainer.seeding import generator_states, set_generator_states
from trainer.sharding.shards import gradients_of
from trainer.sharding.state_rules import StateFound
from trainer.storage.files import digest
from trainer.tasks.base import Phase
from trainer.tasks.rollouts import Rollouts
from trainer.training.assembly import Blueprint, micro_batch_rows
from trainer.training.graphs import TOLERANCES
from trainer.training.loading import load_state, make_stepper, prepare_models, start_loading
from trainer.training.run import Run

_WARM_UP_STEPS = 2  # the first compiles, and the second captures a graph
_LEAST_TIMED_STEPS, _MOST_TIMED_STEPS, _TIMED_SECONDS = 3, 30, 2.0
_COMPARED_ELEMENTS = 4096  # of each gradient, since a copy of all might not fit the host
_LOSS_SCALE = 256.0  # the usual start overflows for a few steps, whose gradients cannot be compared
_LEAST_STEPS, _LEAST_SECONDS = 200, 600.0  # of the rest of a run that `auto` tunes
_HOPED_GAIN = 0.1  # of the rest of the run, which must pay for a trial
_LEAST_GAIN = 1.02  # any less is noise
_COMPILE_SECONDS = 180.0  # for each shape
_INSPECTED_BATCHES, _MOST_SHAPES = 16, 8
_FAILURE_WAIT = timedelta(seconds=60)

log = logging.getLogger(__name__)


@dataclass
class Trial:
    step_seconds: float
    """Of the fastest step, which other programs have disturbed least."""
    total_seconds: float
    outcome: dict[str, torch.Tensor]
    """Of the first step: the losses, and a spread of this rank's gradients for each phase and model."""
    tolerance: float

    def disagreement(self, eager: "Trial", world: World) -> str | None:
        if self.outcome.keys() != eager.outcome.keys():
            return "it computes other terms"
        for name, expected in eager.outcome.items():
            found = self.outcome[name]
            error = float((found - expected).norm()) if found.shape == expected.shape else math.inf
            errors, sizes = zip(*world.gather((error, float(expected.norm()))), strict=True)
            if not math.hypot(*errors) <= self.tolerance * math.hypot(*sizes):
                return f"{name} is off by {math.hypot(*errors) / (math.hypot(*sizes) or 1):.2g}"
        return None


def run_trial(run: Run, cached: Sequence[Encoding], batch: GlobalBatch, least_seconds: float = 0.0) -> Trial:
    """A step that takes less than `least_seconds` is not worth timing well."""
    world, started = run.world, time.perf_counter()
    shared = run.task.config, run.task.pipeline, run.task.progress_bar
    task = copy.deepcopy(run.task, {id(each): each for each in shared})  # its loss may change it
    progress = replace(copy.deepcopy(run.progress), loss_scale=_LOSS_SCALE)
    state = load_state(run, task, *prepare_models(run, cached), progress)
    engine = state.engine
    stepper = make_stepper(run, task, state, _refuse, counts_flops=False)
    period = math.lcm(*(phase.every for phase in task.phases()))
    spreads: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)

    def keep_gradients(phase: Phase) -> None:
        """Under `train.step_in_backward`, a few at a time."""
        for name in phase.updates:
            present, gradients = gradients_of(engine.trained_parameters(name))
            for at, each in zip(itertools.compress(itertools.count(), present), gradients, strict=True):
                spread = each.flatten()[:: 1 + each.numel() // _COMPARED_ELEMENTS]
                spreads[f"the gradient of {name} in {phase.name}"][at] = spread.to("cpu", torch.float32, copy=True)

    def step() -> tuple[float, dict[str, float]]:
        progress.step = run.progress.step + -(run.progress.step + 1) % period  # at which every phase runs
        before = Mark(world.device)
        queued = stepper.step(batch)
        after = Mark(world.device)
        after.wait()
        return world.largest([after.seconds_since(before)])[0], stepper.conclude(queued)

    stepper.on_gradients = keep_gradients
    turns: Sequence[Phase | None] = [phase for phase in task.phases() if phase.share]
    losses = []
    for turn in turns or [None]:  # each is compared, and the last is timed
        stepper.fixed_turn = turn
        first_seconds, metrics = step()
        losses += [value for key, value in metrics.items() if key.split("/")[0] == "loss"]
    stepper.on_gradients = lambda phase: None
    outcome = {key: torch.cat([own[at] for at in sorted(own)]) for key, own in spreads.items()}
    outcome["the loss"] = torch.tensor(losses)
    seconds = [first_seconds]
    while min(seconds) >= least_seconds and not _is_timed_well(seconds[_WARM_UP_STEPS:]):
        seconds.append(step()[0])
    tolerance = max(TOLERANCES[plan.dtypes.compute] for plan in engine.plans.values())
    return Trial(min(seconds), world.largest([time.perf_counter() - started])[0], outcome, tolerance)


def _is_timed_well(seconds: list[float]) -> bool:
    return len(seconds) >= _MOST_TIMED_STEPS or (len(seconds) >= _LEAST_TIMED_STEPS and sum(seconds) >= _TIMED_SECONDS)


def _refuse(warning: str) -> NoReturn:
    raise RunError(warning.partition("from now on: ")[2])


class TrialFailed(Exception):
    """On every rank. The message is the reason."""


@dataclass(frozen=True)
class Candidate:
    name: str
    settings: Layout
    seconds_per_shape: float = 0.0
    """What it takes to set up, if it does that again for each shape of a batch."""


def tune(run: Run, blueprint: Blueprint, cached: Sequence[Encoding]) -> Layout:
    """Writes its choice into the run's config, and returns it. A run keeps the choice that it made on such devices."""
    config, world = run.config, run.world
    if not config.backend.tune or world.backend == "xla" or config.fsdp.engine != "fsdp2":
        return {}
    sharded = [name for name, plan in blueprint.plans.items() if plan.wrapped]
    devices = world.from_main(lambda: f"{world.size} x {device_name(world.device)}, sharding {sharded}")
    if world.dims.context:
        devices += f", {world.dims.context_size} to a sample"
    is_short = run.total_steps - run.progress.step < _LEAST_STEPS
    if devices in run.progress.tuning:
        kept = _unset(run, run.progress.tuning[devices])
        run.console.say(f"Tuned as before: {' '.join(as_overrides(kept)) or 'no change'}")
    elif config.backend.tune == AUTO and (is_short or isinstance(run.task, Rollouts)):  # trials would pay for rewards
        return {}
    else:
        generators = generator_states([random, np.random])  # each step seeds torch's own
        chosen = Tuner(run, blueprint, cached).choose()
        set_generator_states([random, np.random], generators)
        _free_memory(run)
        if chosen is None:
            return {}
        kept = run.progress.tuning[devices] = chosen
    _apply(run, kept)
    return kept


class Tuner:
    """Each candidate is tried on top of those that have won so far."""

    def __init__(self, run: Run, blueprint: Blueprint, cached: Sequence[Encoding]) -> None:
        self._run, self._blueprint, self._cached = run, blueprint, cached
        self._is_auto = run.config.backend.tune == AUTO
        self._samples = micro_batch_rows(run.config.train, run.world) * run.world.dims.data_size
        steps_left = run.total_steps - run.progress.step
        self._micro_steps = steps_left * math.ceil(run.config.train.batch_size / self._samples)

    def choose(self) -> Layout | None:
        """None if the run is not tuned."""
        run, started = self._run, time.monotonic()
        if not any(self._candidates()):
            if not self._is_auto:
                run.console.warn(no_effect("backend.tune=true", "every setting that it would try is set already"))
            return None
        try:
            best = eager = self._try("eager", {}, _LEAST_SECONDS / self._micro_steps if self._is_auto else 0.0)
        except TrialFailed as failure:
            run.console.say(f"Not tuned, since a trial step failed: {failure}")
            return None
        if self._is_auto and eager.step_seconds * self._micro_steps < _LEAST_SECONDS:
            return None
        run.console.say("Timing the faster paths, which can take minutes. backend.tune=false skips this.")
        kept: Layout = {}
        dropped = []
        for candidate in self._candidates():
            try:
                best = self._improve_on(best, eager, kept, candidate)
                kept |= candidate.settings
            except TrialFailed as failure:
                dropped.append(f"{candidate.name} ({failure})")
        gain = f"{' '.join(as_overrides(kept))}, {eager.step_seconds / best.step_seconds:.2f}x as fast"
        run.console.say(
            f"Tuned in {time.monotonic() - started:.0f} s: {gain if kept else 'no change'}."
            + (f" Dropped: {', '.join(dropped)}." if dropped else "")
        )
        return kept

    def _candidates(self) -> Iterator[Candidate]:
        run, root = self._run, self._blueprint.root
        models, device, offered = run.config.models, run.world.device, []
        # A few steps cannot show that a user's own code never calls `view`, or has no state that a graph would freeze.
        is_trusted = not self._is_auto or _is_built_in(run)
        has_convolutions = any(type(module) is nn.Conv2d for module in root.modules())
        if has_convolutions and is_trusted:
            offered.append(Candidate("channels-last", {"backend.channels_last": True}))
        if has_convolutions and device.type == "cuda":
            offered.append(Candidate("cuDNN's benchmark", {"backend.cudnn_benchmark": True}, 5.0))
        if device.type == "cuda":
            offered.append(Candidate("cuDNN's attention", {"backend.attention": "cudnn"}, 1.0))
        # A frozen encoder takes as long to compile, and has less to gain.
        heavy = [name for name in self._blueprint.plans if models[name].trained or models[name].source]
        offered.append(Candidate("compile", {f"models.{name}.compile": True for name in heavy}, _COMPILE_SECONDS))
        if is_trusted and self._allows_graphs():
            offered.append(Candidate("CUDA graphs", {"backend.cuda_graphs": True}, 1.0))
        for candidate in offered:
            if unset := _unset(run, candidate.settings):
                yield replace(candidate, settings=unset)

    def _allows_graphs(self) -> bool:
        run, world = self._run, self._run.world
        # Graphs keep their activations while a new shape, or a sample, runs eagerly.
        room = memory_bytes(world.device, run.config.backend, world.local_size) - 2 * peak_memory_bytes(world.device)
        can_capture = cuda.are_available(world.device) and not self._blueprint.graph_obstacle()
        can_capture &= not run.config.train.step_in_backward
        return can_capture and not isinstance(run.task, Rollouts) and min(world.gather(room)) > 0

    def _improve_on(self, best: Trial, eager: Trial, kept: Layout, candidate: Candidate) -> Trial:
        settings, cost = kept | candidate.settings, best.total_seconds
        if candidate.seconds_per_shape:
            shapes = self._count_shapes(settings)
            if shapes > _MOST_SHAPES:
                raise TrialFailed("the batches have too many shapes")
            cost += shapes * candidate.seconds_per_shape
        if self._is_auto and cost > _HOPED_GAIN * best.step_seconds * self._micro_steps:
            raise TrialFailed("the run is too short")
        trial = self._try(candidate.name, settings)
        if disagreement := trial.disagreement(eager, self._run.world):
            raise TrialFailed(disagreement)
        if best.step_seconds < _LEAST_GAIN * trial.step_seconds:
            raise TrialFailed(f"{best.step_seconds / trial.step_seconds:.2f}x as fast")
        return trial

    def _batches(self, count: int) -> Iterator[GlobalBatch]:
        """The first micro-step of each of the run's next steps."""
        batches = itertools.islice(self._run.batches(), count)
        return start_loading(self._run, (slots[: self._samples] for slots in batches), workers=0)

    def _count_shapes(self, settings: Layout) -> int:
        with _under(self._run, settings):
            batches = self._batches(_INSPECTED_BATCHES)
            tensors = [filter(torch.is_tensor, batch.micro_batches[0].values()) for batch in batches]
            shapes = {tuple(value.shape for value in values) for values in tensors}
        return max(self._run.world.gather(len(shapes)))

    def _try(self, name: str, settings: Layout, least_seconds: float = 0.0) -> Trial:
        run = self._run
        note = run.folder.path / f".tuning-failed-{digest(f'{name} {self._samples}')[:8]}"
        if any(run.world.gather(note.exists())):
            raise TrialFailed("it failed on some ranks only")
        _free_memory(run)
        try:
            with _under(run, settings):
                return run_trial(run, self._cached, next(self._batches(1)), least_seconds)
        except StateFound:
            raise
        except Exception as error:
            log.info("The trial of %s failed.", name, exc_info=True)
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")
            place = "".join(traceback.format_tb(error.__traceback__))
        if not self._all_ranks_failed_at(name, place):
            note.touch()
            raise Restart(
                f"The trial of {name} failed on rank {run.world.rank}: {reason}. The next start leaves it out."
            )
        raise TrialFailed(reason)

    def _all_ranks_failed_at(self, name: str, place: str) -> bool:
        """Otherwise their collectives no longer match, and nothing can call a rank out of one."""
        world = self._run.world
        keys = [f"failed/{name}/{rank}" for rank in range(world.size)]
        world.store.set(keys[world.rank], place)
        try:
            with world.watchdog.patient():
                world.store.wait(keys, _FAILURE_WAIT)
        except dist.DistError:
            return False
        return len({world.store.get(key) for key in keys}) == 1


def _is_built_in(run: Run) -> bool:
    targets = run.config.pipeline._target_, *(model._target_ for model in run.config.models.values())
    return run.task.is_built_in and all(target.startswith("trainer.") for target in targets if target)


def _free_memory(run: Run) -> None:
    gc.collect()  # the sharded models of the last trial are a reference cycle
    if run.world.backend == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _unset(run: Run, settings: Layout) -> Layout:
    return {key: value for key, value in settings.items() if value_of(run.config, key) is None}


def _apply(run: Run, settings: Layout) -> None:
    apply_layout(run.config, settings)
    if run.world.backend == "cuda":
        cuda.choose_kernels(run.config.backend)


@contextmanager
def _under(run: Run, settings: Layout) -> Iterator[None]:
    _apply(run, settings)
    try:
        yield
    finally:
        _apply(run, dict.fromkeys(settings))

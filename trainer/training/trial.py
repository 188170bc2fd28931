"""Times a few steps under the config as it stands, on models and a task that are then thrown away."""

import copy
import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from trainer.data.cache import Encoding
from trainer.data.loader import GlobalBatch
from trainer.distributed.streams import Mark
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.tasks.base import Phase, Task
from trainer.training.graphs import TOLERANCES
from trainer.training.loading import load_state, make_stepper, prepare_models
from trainer.training.run import Run

_WARM_UP_STEPS = 2  # the first compiles, and the second captures a graph
_LEAST_TIMED_STEPS, _MOST_TIMED_STEPS, _TIMED_SECONDS = 3, 30, 2.0
_COMPARED_ELEMENTS = 4096  # of each gradient, since a copy of all might not fit the host
_LOSS_SCALE = 256.0  # the usual start overflows for a few steps, whose gradients cannot be compared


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
    task = _copy_of(run.task)
    progress = dataclasses.replace(copy.deepcopy(run.progress), loss_scale=_LOSS_SCALE)
    state = load_state(run, task, *prepare_models(run, cached), progress)
    engine, outcome = state.engine, dict[str, torch.Tensor]()
    stepper = make_stepper(run, task, state, _refuse, counts_flops=False)
    period = math.lcm(*(phase.every for phase in task.phases()))

    def keep_gradients(phase: Phase) -> None:
        for name in phase.updates:
            spreads = [
                each.flatten()[:: 1 + each.numel() // _COMPARED_ELEMENTS] for each in engine.local_gradients(name)
            ]
            on_host = [spread.float().cpu() for spread in spreads]
            outcome[f"the gradient of {name} in {phase.name}"] = torch.cat([torch.zeros(0), *on_host])

    def step() -> tuple[float, dict[str, float]]:
        progress.step = run.progress.step + -(run.progress.step + 1) % period  # at which every phase runs
        before = Mark(world.device)
        queued = stepper.step(batch)
        after = Mark(world.device)
        after.wait()
        return world.largest([after.seconds_since(before)])[0], stepper.conclude(queued)

    stepper.on_gradients = keep_gradients
    first_seconds, metrics = step()
    stepper.on_gradients = lambda phase: None
    outcome["the loss"] = torch.tensor([value for key, value in metrics.items() if key.split("/")[0] == "loss"])
    seconds = [first_seconds]
    while min(seconds) >= least_seconds and not _is_timed_well(seconds[_WARM_UP_STEPS:]):
        seconds.append(step()[0])
    tolerance = max(TOLERANCES[plan.dtypes.compute] for plan in engine.plans.values())
    return Trial(min(seconds), world.largest([time.perf_counter() - started])[0], outcome, tolerance)


def _is_timed_well(seconds: list[float]) -> bool:
    return len(seconds) >= _MOST_TIMED_STEPS or (len(seconds) >= _LEAST_TIMED_STEPS and sum(seconds) >= _TIMED_SECONDS)


def _copy_of(task: Task) -> Task:
    """Its loss may change it."""
    shared = task.config, task.pipeline, task.progress_bar
    return copy.deepcopy(task, {id(each): each for each in shared})


def _refuse(warning: str) -> NoReturn:
    raise RunError(warning.partition("from now on: ")[2])

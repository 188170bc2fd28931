"""Runs a task's rollouts: repeats each example for its group, generates once, and compares rewards across the ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainer.data.loader import WEIGHT, Batch, GlobalBatch
from trainer.data.order import Order, Slot
from trainer.data.streams import StreamOrder
from trainer.distributed.parallel_dims import BatchLayout
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.sharding.engine import Engine
from trainer.sharding.entry import explained
from trainer.sharding.state.agreement import differs
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.state_rules import TASK, shown
from trainer.tasks.base import Metric, Task
from trainer.tasks.rollouts import ADVANTAGE, REWARD, Rollouts, rewards_and_metrics
from trainer.training.evaluation import evaluating
from trainer.training.passes import copy_to_device, layout_of


def group_size_of(task: Task) -> int:
    return task.group_size if isinstance(task, Rollouts) else 1


class GroupedOrder:
    """An `Order` whose examples each fill `size` rows in a row. Every row has a position, and so draws, of its own."""

    def __init__(self, order: Order | StreamOrder, size: int) -> None:
        self._order, self._size = order, size
        self.samples_per_epoch = self._order.samples_per_epoch * size
        self.steps_per_epoch = self._order.steps_per_epoch
        self.batch_sizes = {examples * size for examples in self._order.batch_sizes}

    def batches(self, position: int = 0, bookmark: dict[str, Any] | None = None) -> Iterator[list[Slot]]:
        batches = self._order.batches(position // self._size, bookmark)
        return batches if self._size == 1 else map(self._repeated, batches)

    def _repeated(self, slots: list[Slot]) -> list[Slot]:
        return [replace(slot, position=slot.position * self._size + row) for slot in slots for row in range(self._size)]


@dataclass
class RolledOut:
    micro_batches: list[Batch] = field(default_factory=list)
    """What each of this rank's micro-batches gains, on the device."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Over the global batch."""


def roll_out(task: Task, engine: Engine, batch: GlobalBatch) -> RolledOut:
    """It waits for the device, since rewards are compared on the hosts."""
    if not isinstance(task, Rollouts):
        return RolledOut()
    made, measured = [], []
    with evaluating(engine), explained(engine.plans, engine.config.engine), _refusing_changes(task, engine.state):
        for micro_batch in copy_to_device(batch.micro_batches, engine):
            result = engine.run(task.rollout, micro_batch)
            made.append({key: value for key, value in result.items() if not isinstance(value, Metric)})
            measured.append(_measured(result, len(micro_batch[WEIGHT])))
            engine.world.watchdog.tick()

    layout = layout_of(batch, engine.world)
    columns = _of_global_batch(measured, layout, engine.world)
    if engine.world.dims.context:
        _share_rewards(made, columns, layout)
    metrics = {f"metric/{name}": float(values.mean()) for name, values in columns.items()}
    if REWARD in columns and task.group_size > 1:
        rewards = _in_groups(columns[REWARD], task.group_size)
        metrics["metric/reward_deviation"] = float(rewards.std(1).mean())
        advantages = task.advantages(rewards).flatten().float()
        for micro_step, own in enumerate(made):
            span = layout.span(micro_step)
            own[ADVANTAGE] = advantages[span.start : span.stop] if span else torch.zeros(1)
    to_device = engine.runtime.to_device
    return RolledOut([{key: to_device(value) for key, value in own.items()} for own in made], metrics)


@contextmanager
def _refusing_changes(task: Rollouts, tracker: StateTracker) -> Iterator[None]:
    """Each rank has other rollouts, so what they change could not be the same on any layout."""
    known = set(tracker.discovery.found)
    with tracker.undone():
        before = {} if task.is_planned else tracker.values(tracker.slots)
        yield
        device, found = tracker.world.device, tracker.discovery.found - known
        changed = [name for name, value in before.items() if differs(tracker.slots[name].get(), value, None, device)]
        # A model's other attributes are caches, such as those that generation fills.
        changed += [name for name in found if name.startswith(f"{TASK}.") or tracker.is_saved_by_torch(name)]
        if changed and not task.is_planned:
            raise RunError(
                f"`rollout` changes {shown(sorted(changed))}, and must change no state. Keep a running baseline in "
                "`advantages`, which sees the rewards of the whole batch, and change anything else in `loss`."
            )


def _measured(result: Mapping[str, torch.Tensor | Metric], rows: int) -> Batch:
    """On the host."""
    measured = rewards_and_metrics(result)
    for name, values in measured.items():
        if values.shape != (rows,):
            raise RunError(
                f"The rollout's '{name}' must have one value for each sample, not shape {list(values.shape)}."
            )
    return {name: values.cpu().double() for name, values in measured.items()}


def _of_global_batch(measured: list[Batch], layout: BatchLayout, world: World) -> Batch:
    """From each of this rank's micro-batches, the values of all samples: in order, and without padding."""
    columns = {name: torch.zeros(layout.samples, dtype=torch.float64) for name in measured[0]}
    own = [(layout.span(micro_step), values) for micro_step, values in enumerate(measured)]
    for of_rank in world.gather_rows(own):
        for span, values in of_rank:
            for name, column in columns.items():
                column[span.start : span.stop] = values[name][: len(span)]
    return columns


def _share_rewards(made: list[Batch], columns: Batch, layout: BatchLayout) -> None:
    """Each of the ranks that share a sample has judged it, and a judge need not say the same twice."""
    for micro_step, own in enumerate(made):
        span = layout.span(micro_step)
        for name in own.keys() & columns.keys():
            own[name] = torch.zeros_like(own[name], device="cpu")
            own[name][: len(span)] = columns[name][span.start : span.stop]


def _in_groups(rewards: torch.Tensor, size: int) -> torch.Tensor:
    """A step has whole groups. The few micro-batches that `plan` and the tuner try may end inside one."""
    filled = torch.nn.functional.pad(rewards, (0, -len(rewards) % size))
    return filled.view(-1, size)

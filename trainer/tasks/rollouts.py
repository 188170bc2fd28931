"""Tasks that train on what their own models generate, and the rewards that judge it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainer.data.loader import WEIGHT, Batch
from trainer.errors import InputError, RunError, suggest
from trainer.fields import bounded
from trainer.sharding.composite import Composite
from trainer.tasks.base import Metric, Task
from trainer.tasks.scorers import scorer_label

REWARD, ADVANTAGE = "reward", "advantage"
Reward = Callable[..., torch.Tensor]
"""Takes the models and, by keyword, lists with an entry for each sample. Returns their values, on the host."""
_LEAST_DEVIATION = 1e-4


@dataclass
class Rollouts(Task):
    """Generates once a step, and then trains on the result. Each example fills `group_size` rows of the batch."""

    group_size: int = bounded(1, least=1)

    has_validation_loss = False
    is_planned = False
    """`plan` is tracing it, so its tensors have shapes and no values."""

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.config.backend.name == "xla" or self.config.backend.cuda_graphs:
            raise InputError("A task that generates as it trains cannot use backend=xla or backend.cuda_graphs.")
        if self.config.train.batch_size % self.group_size:
            raise InputError(
                f"train.batch_size={self.config.train.batch_size} counts rollouts, so it must be a multiple of "
                f"task.group_size={self.group_size}."
            )

    @abstractmethod
    def rollout(self, models: Composite, batch: Batch) -> Mapping[str, torch.Tensor | Metric]:
        """Tensors that `loss` finds in this micro-batch. With a `reward` among them, it also finds an `advantage`.

        It runs without gradients. Every rank must call the same models in the same order.
        """

    def validation_outputs(self, models: Composite, batch: Batch) -> Batch:
        """Of one rollout for each held-out example."""
        return rewards_and_metrics(self.rollout(models, batch))

    def advantages(self, rewards: torch.Tensor) -> torch.Tensor:
        """From the rewards of the global batch, with a row for each group."""
        deviation = rewards.std(1, keepdim=True)
        return (rewards - rewards.mean(1, keepdim=True)) / (deviation + _LEAST_DEVIATION)


@dataclass
class RewardTuning(Rollouts):
    """Its reward is the weighted sum of `rewards`: frozen models and Python functions."""

    group_size: int = bounded(8, least=2)
    rewards: list[str] = field(default_factory=list)
    reward_weights: list[float] | None = None

    def finish_setup(self) -> None:
        super().finish_setup()
        if not self.rewards:
            raise InputError("Set task.rewards: a list of frozen models, or of functions such as my_module.my_reward.")
        weights = self.reward_weights or [1.0] * len(self.rewards)
        if len(weights) != len(self.rewards):
            raise InputError(f"task.reward_weights has {len(weights)} value(s), for {len(self.rewards)} task.rewards.")
        if len(set(map(scorer_label, self.rewards))) < len(self.rewards):
            raise InputError("Two of task.rewards end in the same name, under which their values would be logged.")
        for name in self.rewards:
            if name in self.config.models and self.config.models[name].trained:
                raise InputError(f"task.rewards: {name} is trained, and a reward model must be frozen.")
            if name not in self.config.models and scorer_label(name) == name:
                raise InputError(
                    f"task.rewards: '{name}' is no model, and no function such as module.function. "
                    f"{suggest(name, self.config.models)}"
                )
        self._weights = dict(zip(self.rewards, weights, strict=True))

    @functools.cached_property
    def _rewards(self) -> dict[str, Reward]:
        """Not in `setup`: the `sample` command must not import what a checkpoint names."""
        return {name: self.open_reward(name) for name in self.rewards}

    def check_rewards(self, dataset: Any) -> None:
        """Before training, for the training data and for the held-out data."""
        self._rewards  # noqa: B018 (opened on first use)

    @abstractmethod
    def open_reward(self, name: str) -> Reward:
        """Checks one of `rewards`."""

    def score(self, models: Composite, batch: Batch, /, **samples: Any) -> Batch:
        """For `rollout`: the `reward`, and its parts."""
        rows, parts = len(batch[WEIGHT]), {}
        # Every rank must call a model. A function may be slow, and is spared the rows that count for nothing.
        counts = not self.is_planned and bool(batch[WEIGHT].any())
        for name, reward in self._rewards.items():
            parts[name] = reward(models, **samples) if counts or name in self.config.models else torch.zeros(rows)
            if counts and not parts[name].isfinite().all():
                raise RunError(f"At step {self.step}, the reward {name} is not finite: {parts[name].tolist()}.")
        total = torch.stack([self._weights[name] * values for name, values in parts.items()]).sum(0)
        named = {f"{REWARD}/{scorer_label(name)}": values for name, values in parts.items()}
        return {REWARD: total, **named} if len(parts) > 1 else {REWARD: total}


def rewards_and_metrics(rollout: Mapping[str, Any]) -> Batch:
    rewards = {name: values for name, values in rollout.items() if name.partition("/")[0] == REWARD}
    return rewards | {name: torch.as_tensor(each.values) for name, each in rollout.items() if isinstance(each, Metric)}

"""State in a task that generates as it trains."""

from dataclasses import dataclass

import pytest
import torch

from tests.support.ranks import train
from tests.support.toys import POINTS, regression_loss
from trainer import Metric, Rollouts


@dataclass
class Baseline(Rollouts):
    group_size: int = 2
    is_kept_in_rollout: bool = False
    baseline = torch.zeros(())

    def dataset(self):
        return POINTS

    def prepare(self, example, draws):
        return {"points": example + draws.normal("noise", (3,))}

    def rollout(self, models, batch):
        reward = -regression_loss(models, batch["points"])
        if self.is_kept_in_rollout:
            self.baseline = self.baseline + reward.mean()
        return {"reward": reward}

    def advantages(self, rewards):
        self.baseline = (self.baseline + rewards.mean().float()) / 2
        return rewards - self.baseline

    def loss(self, models, batch, phase):
        return {"policy": batch["advantage"] * regression_loss(models, batch["points"]), "kept": Metric(self.baseline)}

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]


def test_a_baseline_is_kept_by_advantages_and_refused_in_a_rollout(toy, tmp_path):
    job = *toy, f"task._target_={__name__}.Baseline", "train.steps=4"
    train(*job, "train.stop_at=2", "train.micro_batch_size=1")
    baseline = 0
    for row in train(*job, ranks=1).metrics:
        baseline = (baseline + row["metric/reward"]) / 2
        assert row["metric/kept"] == pytest.approx(baseline, rel=1e-5)
    refused = train(*job, "+task.is_kept_in_rollout=true", f"output_dir={tmp_path / 'other'}", ranks=1, status=1)
    assert "`rollout` changes" in refused.output
    assert "baseline" in refused.output

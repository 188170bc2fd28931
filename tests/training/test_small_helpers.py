"""A setting for all models runs beside helpers that it has little or nothing to act on."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.support import toys
from tests.support.marks import wide
from tests.support.ranks import train
from tests.training.test_failures import only_error


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, points):
        return points * self.scale


def helped_loss(models, points):
    return toys.regression_loss(models, models["temperature"](models["squash"](points)))


@dataclass
class Helped(toys.Regression):
    def loss(self, models, batch, phase):
        return helped_loss(models, batch["points"])


HELPERS = [
    f"task._target_={__name__}.Helped",
    "+models.squash._target_=torch.nn.Tanh",
    f"+models.temperature={{_target_: {__name__}.Temperature, mode: train, lr: 1e-2}}",
]


@pytest.mark.parametrize(
    "settings",
    [
        ["fsdp.activation_checkpointing=true", "fsdp.offload=true", "fsdp.wrap_policy=layer"],
        wide(["fsdp.activation_checkpointing=true", "fsdp.engine=fsdp1"]),
        wide(["fsdp.strategy=hybrid", "fsdp.prefetch=2", "fsdp.small_params=0", "backend.channels_last=true"]),
    ],
)
def test_the_result_is_plain_pytorch(settings, toy):
    models = toys.start() | {"squash": nn.Tanh(), "temperature": Temperature()}
    rates = dict.fromkeys(("first", "last", "temperature"), 1e-2)
    phase = tuple(rates), lambda positions, indices: helped_loss(models, toys.POINTS[indices]).mean()
    expected = toys.reference.fit(models, rates, [phase], toys.reference.batches(10, 4, 6))
    run = train(*toy, *HELPERS, *settings)
    assert run.losses == pytest.approx([row["loss"] for row in expected], rel=1e-4)
    assert "no repeated blocks" not in run.output
    toys.assert_exported(run, models)


def test_recomputing_that_cannot_be_done_is_not_passed_over_in_silence(toy):
    large = train(*toy, "fsdp.activation_checkpointing=true", "fsdp.small_params=10", "train.stop_at=1", ranks=1)
    assert "warning: fsdp.activation_checkpointing: last has no repeated blocks" in large.output
    refused = train(*toy, "models.last.activation_checkpointing=true", ranks=1, status=2)
    assert "models.last.wrap.classes" in only_error(refused)

"""`train.step_in_backward` against the usual step, which other tests hold to plain PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.distributed.test_second_device import device, on_device, runtime  # noqa: F401
from tests.distributed.test_second_device import pytestmark as needs_second_device
from tests.support.compare import assert_identical, assert_same_updates
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import config_of, exported_weights, train
from trainer.errors import InputError

NO_CLIP, IN_BACKWARD = "train.max_grad_norm=null", "train.step_in_backward=true"


def assert_same_run(run, usual, tolerance):
    for row, wanted in zip(run.metrics, usual.metrics, strict=True):
        assert [row["loss"], row["grad_norm"]] == pytest.approx([wanted["loss"], wanted["grad_norm"]], rel=tolerance)
    torch.testing.assert_close(run.weights, usual.weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [
        ["optimizer=adafactor", "optimizer.eps=null", "fsdp.activation_checkpointing=true", "models.unet.ema=0.5"],
        wide(["precision=bf16"]),  # with fp32 masters, whose gradients come in buckets
        wide(["optimizer=adamw8bit"]),
        wide(["optimizer=muon"]),
    ],
)
def test_it_is_the_usual_step_across_a_resume(layout, settings, tmp_path):
    job = *settings, *layout, NO_CLIP, "train.steps=4"
    train(*job, IN_BACKWARD, "train.stop_at=2", ranks=1)
    run = train(*job, IN_BACKWARD, ranks=1)
    assert_same_run(run, train(*job, f"output_dir={tmp_path / 'usual'}", ranks=1), 1e-5)


class Positions(nn.Module):
    """With one row, the gradient of `table` is a view of the one that goes on to the layer."""

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(3, 3), nn.Parameter(torch.ones(3))

    def forward(self, points):
        return self.layer(points) + self.table[None]


@pytest.mark.parametrize(
    "job",
    [
        [],
        ["precision=bf16"],
        [f"models.first._target_={__name__}.Positions", "train.batch_size=1", "optimizer=adafactor"],
        ["task._target_=tests.support.toys.BadRows", "+task.at=[3]"],
        ["task._target_=tests.support.toys.BadRows", "+task.at=[3]", "+task.kind=loss alone"],
    ],
    ids=["tied and unused weights", "buckets", "a gradient that is a view", "bad gradients", "a bad loss"],
)
def test_awkward_steps_are_the_usual_ones(job, toy, tmp_path):
    run = train(*toy, *job, NO_CLIP, IN_BACKWARD, ranks=1)
    usual = train(*toy, *job, NO_CLIP, f"output_dir={tmp_path / 'usual'}", ranks=1)
    assert [row["skipped"] for row in run.metrics] == [row["skipped"] for row in usual.metrics]
    assert_identical(run.weights, usual.weights)


def count_gradients(stepper):
    parameters = stepper._engine.trained_parameters("unet")
    held = lambda: sum(p.numel() for p in parameters if p.grad is not None) / sum(map(torch.numel, parameters))  # noqa: E731
    stepper.on_gradients = lambda phase: print(f"holds {held()}", flush=True)


@needs_second_device
def test_bf16_weights_learn_with_few_gradients_at_once_and_no_wait(settings, base, on_device, device, tmp_path):  # noqa: F811
    job = *settings, NO_CLIP, "train.steps=4", "train.batch_size=2", "roles.text_encoders=frozen", "precision=bf16"
    job = *job, "optimizer=adafactor", "optimizer.eps=null", "precision.master=bf16", "models.unet.lr=1e-2"
    run = on_device(*job, IN_BACKWARD, prepare=Counting(device))
    held = [float(line.split()[1]) for line in run.output.splitlines() if line.startswith("holds")]
    assert sum(held) == pytest.approx(1)
    assert max(held) < 0.2
    usual = train(*job, f"output_dir={tmp_path / 'usual'}", ranks=1)
    unet = lambda weights: {key: value.float() for key, value in weights.items() if key.startswith("unet.")}  # noqa: E731
    assert_same_updates(unet(run.weights), unet(usual.weights), unet(exported_weights(base)), 0.3)


@dataclass
class Counting:
    device: object

    def __call__(self, rank):
        self.device(rank)
        BeforeStep(4, None, count_gradients)(rank)


def test_the_tuner_compares_its_gradients(toy, tmp_path):
    job = *toy, NO_CLIP, IN_BACKWARD, "backend.tune=true", "fsdp.compile=false", "backend=cpu"
    job = *job, f"models.first._target_={__name__}.Convolving"
    assert "is off by" not in (output := train(*job, ranks=1).output)
    assert "Tuned in" in output


class Convolving(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Unflatten(1, (3, 1, 1)), nn.Conv2d(3, 3, 1), nn.Flatten())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["train.max_grad_norm=1"], "train.max_grad_norm=null"),
        (["train.micro_batch_size=2"], "cannot be accumulated"),
        (["optimizer=prodigy"], "each parameter by itself"),
        (["fsdp.engine=fsdp1"], "fsdp.engine=fsdp2"),
    ],
)
def test_a_config_that_needs_all_gradients_is_refused(settings, words, toy):
    with pytest.raises(InputError, match=words):
        config_of(*toy, NO_CLIP, IN_BACKWARD, *settings)


@pytest.mark.parametrize(
    ("ranks", "settings", "words"),
    [
        (2, [], "needs devices=1"),
        (1, ["precision=fp16"], "overflows fp16"),
        (1, ["fsdp.offload=true"], "models.first.offload=false"),
    ],
)
def test_a_run_that_it_would_change_is_refused(ranks, settings, words, toy):
    assert words in train(*toy, NO_CLIP, IN_BACKWARD, *settings, ranks=ranks, status=2).output


def test_a_weight_that_gets_its_gradient_in_two_parts_stops_the_run(toy):
    assert "gets two gradients" in train(*toy, NO_CLIP, IN_BACKWARD, "+task.kind=reentrant", ranks=1, status=1).output

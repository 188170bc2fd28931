"""The host reads each step late, and still learns everything about it. test_second_device.py finds the waits."""

import functools
import json
import random

import pytest
import torch

from tests.support import toys
from tests.support.compare import assert_metrics
from tests.support.faults import BeforeStep
from tests.support.operators import WatchSteps
from tests.support.ranks import train
from trainer.optim.schedules import LossScale, UpdateCount
from trainer.training.step import Stepper


def test_a_read_in_a_loss_would_be_found(toy, tmp_path):
    watch = WatchSteps(tmp_path / "seen.json", range(2, 3))
    train(*toy, "+task.kind=exact level", ranks=1, prepare=watch)
    assert "tolist in forward" in watch.read()[0]["reads"]


def record_lags(file, rank):
    lags = []

    def conclude(stepper, queued, conclude=Stepper.conclude):
        lags.append(stepper.progress.step - queued.number)
        file.write_text(json.dumps(lags))
        return conclude(stepper, queued)

    Stepper.conclude = conclude


def test_every_step_is_logged_late(toy, tmp_path):
    run = train(*toy, "train.steps=30", ranks=1, prepare=functools.partial(record_lags, tmp_path / "lags"))
    assert [row["step"] for row in run.metrics] == list(range(1, 31))
    *earlier, last = json.loads((tmp_path / "lags").read_text())
    assert (min(earlier), last) == (1, 0)
    assert max(earlier) <= 8


def fail(stepper):
    raise ValueError("on purpose")


def test_a_failure_logs_the_steps_before_it(toy):
    run = train(*toy, ranks=1, prepare=BeforeStep(5, None, fail), status=1)
    assert_metrics(run, toys.fit(toys.start())[:4])


@pytest.mark.parametrize(
    "layout",
    [
        ["fsdp.strategy=replicate"],
        ["fsdp.offload=true"],
        ["optimizer._target_=torch.optim.RMSprop"],
        ["optimizer=sgd", "optimizer.eps=null", "optimizer.momentum=0.9"],
    ],
)
def test_an_overflow_holds_the_schedule_and_the_average_back(layout, toy, tmp_path):
    """One run reads each step at once, since it saves, and the other reads none before its end."""
    settings = *toy, *layout, "precision=fp16", "precision.initial_scale=64", "models.last.ema=0.5"
    late = train(*settings, "+task.kind=overflows")
    prompt = train(*settings, "+task.kind=overflows", "checkpoint.every=1", f"output_dir={tmp_path / 'prompt'}")
    assert [row["skipped"] for row in late.metrics] == [False, True, False, False, False, False]
    assert [row["lr/last"] * 300 for row in late.metrics] == pytest.approx([1, 2, 2, 3, 3, 2.25])
    assert late.losses[2:] == prompt.losses[2:]
    torch.testing.assert_close(late.weights, prompt.weights, atol=0, rtol=0)


def test_the_device_finds_its_place_in_a_schedule_however_late_the_host_is():
    rng = random.Random(0)
    count, done, unread = UpdateCount(5, may_skip=True, device=torch.device("cpu")), 5, []
    for _ in range(300):
        unread.append(rng.random() < 0.3)
        count.attempt(torch.tensor(unread[-1]))
        done += not unread[-1]
        for _ in range(rng.choice([0, 0, rng.randint(0, len(unread))])):
            count.confirm(skipped=unread.pop(0))
        assert count.look_up(lambda updates: 2.0 * updates) == 2 * done


def test_the_loss_scale_moves_as_torchs_does():
    rng, ours = random.Random(0), LossScale(1024, 0, 3, torch.device("cpu"))
    theirs = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=3)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for _ in range(100):
        overflows = rng.random() < 0.2
        optimizer.zero_grad()
        theirs.scale(weight * (torch.inf if overflows else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(overflows))
        assert ours.scale == theirs.get_scale()

"""A rare step that is not finite is skipped and counted. Many stop the run."""

import math

import pytest
import torch
from torch import nn

from tests.optim import jobs
from tests.optim.test_presets import recorded, stored
from tests.support.compare import assert_identical
from tests.support.marks import wide
from tests.support.operators import WatchSteps
from tests.support.ranks import train
from trainer.runs.state import Progress, read_state
from trainer.training.step import NotFinite, count_skips

STOCK = {
    "adamw": ["ema=0.5"],
    "sgd": ["optimizer.name=sgd", "optimizer.momentum=0.9", "ema=0.5"],
}
NAN_AT_3 = "+task.overflows_at=3", "+task.factor=nan"
EVERY_CHECKPOINT = "checkpoint.every=1", "checkpoint.keep=9"


def assert_step_3_changed_nothing(run):
    assert [row["step"] for row in run.metrics if row["skipped"]] == [3]
    before, after = (run.folder / "checkpoints" / f"step-{step:08d}" for step in (2, 3))
    assert_identical(stored(after), stored(before))
    assert read_state(after).optimizer_values == read_state(before).optimizer_values


def test_the_presets_skip_on_the_device(tmp_path):
    watch = WatchSteps(tmp_path / "seen.json", range(2, 5))
    settings = "+experiment=optimizers", *NAN_AT_3, "data.workers=1", f"output_dir={tmp_path / 'run'}"
    run = recorded(*settings, prepare=watch)
    assert {read for step in watch.read() for read in step["reads"]} <= {"tolist in conclude"}
    for name in jobs.PRESETS:
        jobs.assert_weights(jobs.exported(run.folder / "export", name), jobs.replayed(run, name, skip=3))


@pytest.mark.parametrize(
    "layout",
    [
        ["precision=bf16", "precision.master=bf16"],
        ["optimizer._target_=torch.optim.RMSprop", "fsdp.strategy=replicate"],
        wide(["fsdp.offload=true"]),
        wide(["fsdp.engine=fsdp1"]),
    ],
)
def test_weights_state_and_average_are_untouched(layout, tmp_path):
    assert_step_3_changed_nothing(train(*jobs.job(tmp_path, **STOCK), *NAN_AT_3, *EVERY_CHECKPOINT, *layout))


def test_the_run_goes_on_as_without_that_step_and_keeps_its_count(tmp_path):
    settings = *jobs.job(tmp_path, adamw=["ema=0.5"]), *NAN_AT_3
    assert "Step 3 is not finite, and was skipped (1 so far)" in train(*settings, "train.stop_at=6").output
    run = train(*settings, ranks=1)
    assert [row.get("skipped_steps") for row in run.metrics] == [None] * 2 + [1] * 6

    from diffusers.training_utils import EMAModel

    average = EMAModel(jobs.fit("adamw", lambda model: [], steps=0).model.parameters(), decay=0.5)
    plain = jobs.fit(
        "adamw",
        lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
        skip=3,
        after_step=lambda model: average.step(model.parameters()),
    )
    average.copy_to(plain.model.parameters())
    jobs.assert_weights(jobs.exported(run.folder / "export", "adamw"), plain)


def normalised():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


BAD_ROWS = "task._target_=tests.support.toys.BadRows"


def test_running_statistics_survive_a_bad_row(toy):
    run = train(*toy, BAD_ROWS, "+task.at=[1,4]", f"models.first._target_={__name__}.normalised")
    assert [row["step"] for row in run.metrics if row["skipped"]] == [1, 4]
    assert run.weights["first.1.running_var"].isfinite().all()
    assert run.weights["first.1.running_mean"].abs().min() > 0


def test_a_run_that_is_never_finite_stops_with_advice(toy):
    run = train(*toy, BAD_ROWS, "+task.at=[1,2,3,4,5,6]", "+task.kind=loss alone", ranks=1, status=1)
    assert "At step 2, loss is not finite" in run.output
    assert "Try lower learning rates or precision=fp32" in run.output
    assert not list((run.folder / "checkpoints").iterdir())


def stops_at(is_bad, steps=1000, every=1):
    progress = Progress()
    for step in range(1, steps + 1):
        skipped = {"main": False} | ({"other": is_bad(step)} if step % every == 0 else {})
        try:
            count_skips(progress, step, skipped, {"loss": math.nan}, is_final=step == steps)
        except NotFinite:
            return step
    return None


def test_what_is_rare_and_what_is_many():
    assert stops_at(lambda step: step % 20 in (0, 1) and step < 60) is None
    assert stops_at(lambda step: step % 25 == 0) is None
    assert stops_at(lambda step: step >= 50) == 54
    assert stops_at(lambda step: step % 3 == 0) == 30
    assert stops_at(lambda step: True, every=16) == 80
    assert stops_at(lambda step: True, steps=1) == 1
    assert stops_at(lambda step: step >= 9, steps=10) == 10

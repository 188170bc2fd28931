"""Metrics of the whole validation set, the best checkpoint, early stops, and a user's callbacks."""

import copy
import itertools
import json
import re
import shutil

import pytest
import torch

from tests.support import judged, toys
from tests.support.compare import assert_identical
from tests.support.judged import HELD_OUT, predict
from tests.support.ranks import command, exported_weights, train
from trainer.errors import TRUST_CODE

BEST_AT_2 = "+task.scores=[1,5,4,5,nan,9]", "validation.metric=score", "validation.goal=max", "validation.every=1"
RECORDER = "+callbacks.recorder._target_=tests.support.judged.Recorder"


@pytest.fixture
def job(toy):
    return [*toy, *judged.SETTINGS]


@pytest.fixture(scope="module")
def plain():
    """The models of plain PyTorch after each step, from step 1."""
    models, snapshots = toys.start(), []
    toys.fit(models, after_step=lambda: snapshots.append(copy.deepcopy(models)))
    return snapshots


def kept_steps(run):
    return sorted(int(folder.name.removeprefix("step-")) for folder in (run.folder / "checkpoints").glob("step-*"))


def exported_step(folder):
    return json.loads((folder / "trainer_export.json").read_text())["step"]


@pytest.mark.parametrize(("ranks", "layout"), [(2, "train.micro_batch_size=1"), (1, "validation.batch_size=5")])
def test_metrics_are_those_of_the_whole_set_on_any_layout(job, plain, ranks, layout):
    """Seven rows leave one of two ranks with only padding."""
    run = train(*job, layout, "validation.every=3", ranks=ranks)
    for step in (3, 6):
        predicted = predict(plain[step - 1], HELD_OUT).detach()
        error = (predicted - HELD_OUT).square().mean()
        expected = {"mse": error, "median": predicted.median(), "rows": 7}
        expected |= {"sign": (HELD_OUT[:, 0] > 0).float().mean(), "mean": HELD_OUT[:, 0].mean()}
        found = {key: value for key, value in run.metrics[step - 1].items() if key.startswith("validation")}
        expected = {f"validation/{name}": float(value) for name, value in expected.items()}
        assert found == pytest.approx(expected | {"validation_loss": float(error)}, abs=1e-5)
    _, indices = toys.reference.batches(10, 4, 1)[0]
    assert run.metrics[0]["metric/mean"] == pytest.approx(toys.POINTS[indices, 0].mean().item(), abs=1e-6)
    assert all(f"  {name} " in run.output and f", {name} " in run.output for name in ("sign", "mean"))
    report = (run.folder / "report.html").read_text()
    assert all(f"<b>{name}</b>" in report for name in ("sign", "mean", "median"))


def test_a_named_set_is_used_whole_and_outputs_are_averaged_by_default(toy):
    settings = "task._target_=tests.support.judged.Counting", "validation.path=301", "validation.batch_size=100"
    run = train(*toy, *settings, "train.steps=1", "train.batch_size=64", ranks=1)
    assert run.metrics[-1]["validation/row"] == 150


@pytest.mark.smoke
def test_the_best_step_is_kept_through_a_resume_and_exported_after_an_early_stop(job, plain, tmp_path, capsys):
    settings = *job, *BEST_AT_2, "validation.patience=3", "checkpoint.every=1", "checkpoint.keep=1"
    stopped = train(*settings, "train.stop_at=3")
    assert "Stopped, and can be resumed" in (stopped.folder / "report.html").read_text()
    refused = train(*settings, "validation.goal=min", ranks=1, status=2)
    assert "validation.goal: max -> min" in refused.output

    run = train(*settings, ranks=1)
    assert (len(run.metrics), kept_steps(run)) == (5, [2, 5])
    toys.assert_exported(run, plain[1])
    assert "The model is that of step 2, with the best validation/score: 5." in run.output
    assert "| `validation/score` | 5 |" in (run.folder / "export/README.md").read_text()
    report = (run.folder / "report.html").read_text()
    assert "Finished early: validation/score has not improved in 3" in report
    assert "<td>validation/score</td><td>5</td><td>not finite</td><td>5</td>" in report

    command("export", run.folder, TRUST_CODE, "-o", tmp_path / "best")
    assert_identical(exported_weights(tmp_path / "best"), run.weights)
    command("export", run.folder, TRUST_CODE, "--step", 5, "-o", tmp_path / "last")
    assert exported_step(tmp_path / "last") == 5
    assert "already finished, at step 5" in train(*settings, ranks=1).output

    shutil.move(run.folder / "checkpoints/step-00000002", tmp_path / "moved")
    command("export", run.folder, TRUST_CODE, "-o", tmp_path / "other", status=2)
    assert "is damaged or gone" in capsys.readouterr().err
    shutil.move(tmp_path / "moved", run.folder / "checkpoints/step-00000002")

    longer = train(*settings, "validation.patience=4", ranks=1)
    assert kept_steps(longer) == [6]
    toys.assert_exported(longer, plain[5])


def test_a_fresh_machine_gets_the_best_model_and_the_report_from_checkpoint_dir(job, plain, tmp_path):
    settings = *job, *BEST_AT_2, "validation.patience=1", f"checkpoint.dir={tmp_path / 'store'}"
    shutil.rmtree(train(*settings, ranks=1).folder)
    run = train(*settings, ranks=1)
    toys.assert_exported(run, plain[1])
    assert "Finished early" in (run.folder / "report.html").read_text()


def test_another_metric_starts_the_search_again(job, plain):
    train(*job, *BEST_AT_2, "train.stop_at=3", ranks=1)
    run = train(*job, *BEST_AT_2, "validation.goal=min", "checkpoint.allow_changes=true", ranks=1)
    toys.assert_exported(run, plain[3])


def test_a_run_that_only_gets_worse_says_so(job):
    run = train(*job, "validation.metric=loss", "validation.every=2", "+optimizer.args.maximize=true", ranks=1)
    start = float(re.search(r"Before training, validation_loss is (\S+)\.\n", run.output)[1])
    assert start < min(row["validation_loss"] for row in run.metrics if "validation_loss" in row)
    assert "Every validated step is worse than the start" in run.output


def test_a_wrong_metric_is_refused_before_a_long_wait(job):
    run = train(*job, "train.steps=500", "validation.metric=meadian", "validation.goal=min", ranks=1, status=2)
    assert "Did you mean 'median'?" in run.output
    assert run.metrics == []
    # What a callback adds is known only once it has run, and those steps are kept.
    soon = train(*job, RECORDER, "train.steps=3", "validation.metric=meadian", "validation.goal=min", ranks=1, status=2)
    assert ("Did you mean 'median'?" in soon.output, len(list(soon.folder.glob("checkpoints/*")))) == (True, 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["validation.metric=loss"], "needs data to validate on"),
        (["validation.fraction=0.2", "validation.metric=recall"], "needs validation.goal=min or"),
        (["validation.fraction=0.2", "validation.goal=max"], "needs a validation.metric"),
        (["validation.fraction=0.2", "validation.patience=2"], "Set validation.every"),
        (["+callbacks.mine=3"], "callbacks.mine needs a class"),
        (["+callbacks.mine._target_=torch.nn.Linear"], "is not a subclass of Callback"),
        ([RECORDER, "+callbacks.recorder.stop=1"], "Did you mean 'stop_at'?"),
        (["schedule.args.gamma=0.5"], "needs a schedule._target_"),
        (["export.push_to_hub=true"], "such as owner/name"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_start(settings, words, tmp_path, capsys):
    command("+experiment=vae", *settings, f"output_dir={tmp_path / 'run'}", status=2)
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_task_with_its_own_data_is_told_how_to_read_validation_path(toy):
    assert "needs its validation_dataset(path)" in train(*toy, "validation.path=more", ranks=1, status=2).output


def test_a_callback_adds_metrics_keeps_its_state_and_stops_the_run_from_one_rank(job, plain):
    settings = *job, RECORDER, "+callbacks.recorder.stop_at=5", "validation.every=2"
    train(*settings, "train.stop_at=3", ranks=1)
    run = train(*settings)
    assert "Finished early, at step 5: the callback 'recorder' asked for it" in run.output
    assert "events: start 0, validation 2, start 3, validation 4, validation 5\n" in run.output
    assert "whole: True at 5" in run.output
    assert [row["total"] for row in run.metrics] == pytest.approx(list(itertools.accumulate(run.losses)))
    assert run.metrics[3]["validation/at_ones"] == pytest.approx(predict(plain[3], torch.ones(1, 3)).sum().item(), 1e-4)
    toys.assert_exported(run, plain[4])
    assert "<b>total</b>" in (run.folder / "report.html").read_text()
    assert "already finished" in train(*settings, ranks=1).output


def test_a_callbacks_state_that_cannot_be_saved_is_refused_before_the_first_step(toy):
    run = train(*toy, "+callbacks.mine._target_=tests.support.judged.Unsavable", ranks=1, status=1)
    assert "callbacks.mine cannot go into a checkpoint" in run.output
    assert run.metrics == []


def test_the_report_of_a_failed_run_says_why(toy):
    run = train(*toy, "task._target_=tests.support.toys.Fragile", "seed=1", "checkpoint.every=1", ranks=1, status=1)
    assert "Failed: ValueError: on purpose</p>\n<p>2 of 6 steps</p>" in (run.folder / "report.html").read_text()

"""`-m`, with ranks of its own for each job."""

import csv
from pathlib import Path

import pytest
import yaml

from tests.support import judged
from tests.support.compare import assert_identical
from tests.support.ranks import command, exported_weights, read_metrics, train

CONF = Path(__file__).parents[1] / "conf"


def results(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def sweep(folder, *settings, status=0):
    command("-m", "--config-dir", CONF, "+experiment=toy", f"output_dir={folder}", *settings, status=status)
    return results(folder)


def test_grid_goes_on_past_a_failed_job_and_resumes(toy, tmp_path, capfd, forked_ranks):
    """One job fails part of the way. The second sweep saves at other steps, and so lets it pass."""
    folder = tmp_path / "my sweep (é)"
    grid = (
        "task._target_=tests.support.toys.Fragile",
        "models.first.lr=0.01,0.02",
        "seed=0,1",
        "checkpoint.every=1",
        "checkpoint.asynchronous=false",
    )
    rows = sweep(folder, *grid, status=1)
    assert [row["status"] for row in rows] == ["finished"] * 3 + ["failed"]
    assert (rows[-1]["models.first.lr"], rows[-1]["seed"]) == ("0.01", "1")
    objectives = [read_metrics(folder / row["folder"])[-1]["validation_loss"] for row in rows[:3]]
    assert objectives == sorted(objectives) == pytest.approx([float(row["objective"]) for row in rows[:3]], rel=1e-5)
    alone = train(*toy, "models.first.lr=0.02", "seed=1", "validation.fraction=0.1")
    assert [row["loss"] for row in read_metrics(folder / "models.first.lr=0.02,seed=1")] == alone.losses
    assert_identical(exported_weights(folder / "models.first.lr=0.02,seed=1" / "export"), alone.weights)

    capfd.readouterr()
    rows = sweep(folder, grid[0], "models.first.lr=choice(0.01)", "seed=0,1", "checkpoint.every=2")
    assert [row["status"] for row in rows] == ["finished"] * 2
    output = capfd.readouterr().out
    assert output.count("already finished") == output.count("Resuming from") == 1


@pytest.mark.smoke
def test_optuna_ranks_by_the_best_value_of_the_metric(tmp_path, forked_ranks):
    rows = sweep(
        tmp_path,
        "+sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "models.last.lr=tag(log,interval(1e-3,1e-1))",
        "devices=1",
        *judged.SETTINGS,
        *("validation.metric=mse", "validation.goal=max", "validation.every=2"),
    )
    assert [row["status"] for row in rows] == ["finished"] * 3
    assert len({row["objective"] for row in rows}) == 3
    highest = [max(row.get("validation/mse", 0) for row in read_metrics(tmp_path / job["folder"])) for job in rows]
    assert highest == sorted(highest, reverse=True) == pytest.approx([float(row["objective"]) for row in rows], 1e-5)
    assert highest[0] > read_metrics(tmp_path / rows[0]["folder"])[-1]["validation/mse"]
    chosen = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (chosen["best_value"], str(chosen["best_params"]["models.last.lr"])) == (
        highest[0],
        rows[0]["models.last.lr"],
    )


@pytest.mark.wide
@pytest.mark.parametrize(("optimizers", "jobs"), [("choice(adam)", 1), ("adam,adamw", 2)])
def test_submitit_local(optimizers, jobs, tmp_path):
    rows = sweep(tmp_path, "+launcher=local", f"models.last.optimizer={optimizers}", "devices=1")
    assert [row["status"] for row in rows] == ["finished"] * jobs
    assert all((tmp_path / row["folder"] / "export").is_dir() for row in rows)


def test_a_typo_stops_a_sweep_before_any_job(tmp_path, capsys):
    for setting, words in [
        ("train.stpes=1,2", "train.steps"),
        ("precision=bf16,fp61", "'fp16'"),
        ("validation.goal=min,max", "cannot be swept"),
        ("export.push_to_hub=me/model", "Upload the winner"),
    ]:
        command("-m", "+experiment=vae", setting, f"output_dir={tmp_path / 'sweep'}", status=2)
        assert words in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


@pytest.mark.wide
def test_a_sweep_over_the_batch_size_scores_a_contrastive_loss_on_the_same_batches(tmp_path, forked_ranks):
    still = "models.first.lr=1e-12", "models.last.lr=1e-12", "train.steps=1", "validation.fraction=0.4"
    rows = sweep(tmp_path, "task._target_=tests.training.test_phases.Contrastive", "train.batch_size=2,3", *still)
    assert float(rows[0]["objective"]) == pytest.approx(float(rows[1]["objective"]), abs=1e-5)

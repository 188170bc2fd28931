"""launch/slurm.sh under a real Slurm."""

import os
import sys
import time
from dataclasses import dataclass

import pytest

from tests.support.compare import assert_identical
from tests.support.processes import ROOT, steps_done
from tests.support.ranks import CONF, Run, train
from tests.support.slurm import slurm_cluster
from tests.support.toys import Regression

pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]
SETTINGS = "+experiment=toy", "train.steps=200", "checkpoint.every=0", "data.workers=1"


@dataclass
class Unhurried(Regression):
    """Outlasts its time limit, until a file tells it not to."""

    def loss(self, models, batch, phase):
        time.sleep(0 if os.path.exists(os.environ["HURRY"]) else 1)  # noqa: PTH110
        return super().loss(models, batch, phase)


def submit(slurm, tmp_path, *options, **variables):
    options = "--parsable", "--gpus-per-node=0", "--cpus-per-task=2", f"--output={tmp_path / 'output'}", *options
    settings = f"--config-dir={CONF}", *SETTINGS, f"task._target_={__name__}.Unhurried"
    variables = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "HURRY": str(tmp_path / "hurry")} | variables
    (tmp_path / "output").touch()
    return slurm.run("sbatch", *options, "launch/slurm.sh", *settings, **variables)


def wait_while_alive(slurm, job, tmp_path, condition):
    slurm.wait_for(lambda: condition() or slurm.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
    assert condition(), (tmp_path / "output").read_text()


def reach_time_limit(slurm, job, tmp_path):
    """Brings the limit within the script's 300 s, so that slurmctld sends the signal at its next round."""
    restarts = slurm.job(job)["Restarts"]
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_while_alive(slurm, job, tmp_path, lambda: slurm.job(job)["Restarts"] != restarts)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")


def assert_ends_as_unbroken(slurm, job, tmp_path, folder):
    (tmp_path / "hurry").touch()
    wait_while_alive(slurm, job, tmp_path, lambda: slurm.job(job)["JobState"] == "COMPLETED")
    run, unbroken = Run(0, "", folder), train(*SETTINGS, f"output_dir={tmp_path / 'unbroken'}")
    assert run.losses == unbroken.losses
    assert_identical(run.weights, unbroken.weights)
    assert "Traceback" not in (tmp_path / "output").read_text()


def test_one_node_saves_at_each_time_limit_requeues_and_resumes(tmp_path):
    with slurm_cluster(1) as slurm:
        job = submit(slurm, tmp_path, "--ntasks-per-node=2", RUNS=str(tmp_path))
        for _ in range(2):
            done = steps_done(tmp_path / job)
            wait_while_alive(slurm, job, tmp_path, lambda done=done: steps_done(tmp_path / job) > done)
            reach_time_limit(slurm, job, tmp_path)
            assert (tmp_path / job / "checkpoints" / f"step-{steps_done(tmp_path / job):08d}").is_dir()
        assert_ends_as_unbroken(slurm, job, tmp_path, tmp_path / job)
    assert (tmp_path / "output").read_text().count("Resuming from") == 2


def test_scancel_saves_and_does_not_requeue(tmp_path):
    with slurm_cluster(1) as slurm:
        job = submit(slurm, tmp_path, "--ntasks-per-node=2", RUNS=str(tmp_path))
        wait_while_alive(slurm, job, tmp_path, lambda: steps_done(tmp_path / job))
        slurm.run("scancel", job)
        slurm.wait_for(lambda: slurm.job(job)["JobState"] not in ("RUNNING", "COMPLETING"))
        assert (slurm.job(job)["JobState"], slurm.job(job)["Restarts"]) == ("CANCELLED", "0")
    saved = tmp_path / job / "checkpoints" / f"step-{steps_done(tmp_path / job):08d}"
    assert (saved / "manifest.json").is_file(), (tmp_path / "output").read_text()

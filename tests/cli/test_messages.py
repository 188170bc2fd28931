"""Mishaps around a run: each works, or ends it with one message that names the cause."""

import os
import resource
import shutil
import signal
import time
from dataclasses import dataclass

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import get_worker_info

from tests.support.faults import BeforeStep
from tests.support.ranks import train
from tests.support.toys import Regression
from tests.training.test_failures import only_error
from trainer import RunError


def limit_file_size(process, size):
    """The kernel refuses to grow any file past this, in /dev/shm too, as it does when the disk is full."""
    process.rlimit(resource.RLIMIT_FSIZE, (size, size))


@dataclass
class Unlucky(Regression):
    def prepare(self, example, draws):
        assert get_worker_info()
        if self.kind == "no shared memory":
            limit_file_size(psutil.Process(), 1)
        if self.kind == "exits":
            os._exit(3)
        if self.kind == "refuses":
            raise RunError("The archive is offline.")
        return super().prepare(example, draws) | {"level": torch.ones((), requires_grad=self.kind == "has a graph")}


@dataclass
class KillChildren:
    number: int

    def __call__(self, stepper):
        for child in psutil.Process().children():
            child.send_signal(self.number)
        time.sleep(0.3)  # so that SIGCHLD arrives here, and not while the rank waits for a batch


@pytest.mark.parametrize(
    ("number", "advice"), [(signal.SIGKILL, "out of memory"), (signal.SIGBUS, "/dev/shm is probably full")]
)
def test_loader_workers_are_killed_during_a_step(number, advice, toy):
    fault = BeforeStep(2, 1, KillChildren(number))
    message = only_error(train(*toy, "data.workers=2", prepare=fault, status=1, seconds=60))
    assert f"worker of rank 1 was killed by signal {number}" in message
    assert advice in message


def test_a_loader_worker_that_is_no_longer_needed_may_die(toy):
    run = train(*toy, "data.workers=1", ranks=1, prepare=BeforeStep(6, 0, KillChildren(signal.SIGKILL)), seconds=60)
    assert "Traceback" not in run.output
    assert run.weights


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("no shared memory", "/dev/shm is probably full"),
        ("has a graph", "requires_grad"),
        ("exits", "exited with status 3"),
        ("refuses", "The archive is offline."),
    ],
)
def test_a_loader_worker_fails_while_the_rank_waits(kind, words, toy):
    task = f"task={{_target_: {__name__}.Unlucky, kind: {kind}}}"
    assert words in only_error(train(*toy, task, "data.workers=1", ranks=1, status=1, seconds=60))


@dataclass
class FillDiskUnder:
    folder: object

    def __call__(self, stepper):
        for file in list(self.folder.iterdir()):
            file.unlink()
            file.symlink_to("/dev/full")


@pytest.mark.parametrize("step", [2, 6])
def test_the_disk_under_tensorboard_fills(step, toy, tmp_path):
    fault = BeforeStep(step, 0, FillDiskUnder(folder := tmp_path / "run" / "tensorboard"))
    assert f"No space left on device: {folder}" in only_error(train(*toy, prepare=fault, status=1, seconds=60))


@pytest.mark.parametrize("step", [2, 6])
def test_the_process_of_wandb_dies(step, toy):
    fault = BeforeStep(step, 0, KillChildren(signal.SIGKILL))
    run = train(*toy, "wandb.project=p", ranks=1, prepare=fault, status=1, seconds=60)
    assert "Weights & Biases failed" in only_error(run)
    assert len(train(*toy, ranks=1).losses) == 6


def test_tensorboard_shows_each_step_once_after_a_failure(toy):
    stopped = train(*toy, "checkpoint.every=2", "train.stop_at=3", ranks=1)
    shutil.rmtree(stopped.folder / "checkpoints" / "step-00000003")
    time.sleep(1)  # event files are read in the order of their names, which start with the second
    run = train(*toy, ranks=1)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx(run.losses)


def test_trust_code_is_reported_only_where_no_checkpoint_is_resumed(toy):
    settings, warning = (*toy, "checkpoint.trust_code=true"), "checkpoint.trust_code has no effect"
    assert train(*settings, "train.stop_at=1", ranks=1).output.count(warning) == 1
    assert warning not in train(*settings, "train.stop_at=2", ranks=1).output

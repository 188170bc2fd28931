"""Work that progresses is never a stall, however long it takes and whoever waits for it. A hang still is."""

import time
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import command, train
from tests.support.toys import Regression

STALL = "backend.stall_seconds=1.5"
LONGER = 3.5


def repeat(work):
    deadline = time.monotonic() + LONGER
    while time.monotonic() < deadline:
        work()


def generate():
    """The host mostly waits, as it does for a GPU."""
    layer = nn.Linear(3, 3)
    repeat(lambda: (layer(torch.ones(3)), time.sleep(0.2)))


def multiply():
    matrix = torch.ones(1024, 1024)
    repeat(lambda: matrix @ matrix)


def compile_slowly():
    def backend(graph, inputs):
        time.sleep(LONGER)  # as for a compiler in another process
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(3))


def work_for_long(stepper):
    for work in (generate, multiply, compile_slowly):
        work()


def test_one_rank_works_for_long_while_the_other_waits(toy):
    assert len(train(*toy, STALL, prepare=BeforeStep(2, 1, work_for_long)).metrics) == 6


@dataclass
class SlowSamples(Regression):
    def prepare(self, example, draws):
        time.sleep(LONGER / 8)
        return super().prepare(example, draws)


def test_a_worker_prepares_a_batch_of_slow_samples(toy):
    slow = f"task._target_={__name__}.SlowSamples", "train.batch_size=8", "train.steps=1", "data.workers=1"
    assert len(train(*toy, STALL, *slow, ranks=1).metrics) == 1


def spin(stepper):
    generate()
    while True:
        pass


def test_a_loop_that_never_ends_is_a_stall_also_after_slow_work(toy):
    run = train(*toy, STALL, ranks=1, prepare=BeforeStep(2, 0, spin), status=1, seconds=60)
    assert "No rank has made progress for 1.5 s" in run.output


@pytest.mark.parametrize(("seconds", "steps"), [(1.5, 60), wide(15, 400)])
def test_long_sampling_in_a_run_and_by_the_command(seconds, steps, tmp_path, forked_ranks):
    settings = "devices=1", f"backend.stall_seconds={seconds}", f"sample.steps={steps}"
    job = "+experiment=sd_unet_te", "backend=cpu", "train.steps=1", "train.batch_size=2", "sample.prompts=[a ring]"
    command(*job, *settings, f"output_dir={tmp_path}")
    command("sample", tmp_path, *settings)
    assert (tmp_path / "samples" / "step-00000001-1" / "grid.png").is_file()

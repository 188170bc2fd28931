"""`plan` and `auto` with `context_parallel`."""

import re

import pytest

from tests.planning.test_planning import planned
from tests.support import wan
from tests.support.ranks import train
from trainer.planning.planner import room_for_tensors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wan.Model.saved("t2v", tmp_path_factory.mktemp("wan"), ffn_dim=2048)


@pytest.fixture
def job(model, settings):
    """Of 768 tokens, whose activations outweigh all else."""
    frozen = "models.text_encoder.mode=frozen", "data.path=shapes:rings", "data.resolution=128", "train.batch_size=1"
    return *model.settings(settings), *frozen, "fsdp.activation_checkpointing=true", "devices=2"


def test_a_budget_and_auto_propose_it_when_one_sample_does_not_fit(job, capsys):
    whole, split = (planned(capsys, *job, f"context_parallel={degree}") for degree in (1, 2))
    assert split["device"]["activations"] < 0.6 * whole["device"]["activations"]
    assert split["collectives"]["all_to_all"] == 2 * 3 * 4 + 2, "four in each pass over a block, and the output"

    budget = (whole["peak"] + split["peak"]) / 2 * 1e6 / room_for_tensors(1e6)
    found = planned(capsys, *job, f"--budget={budget / 1e6:f}MB")
    assert "context_parallel=2" in found["overrides"]
    assert not planned(capsys, *job, f"--budget={budget / 1e6:f}MB", "context_parallel=1", status=1)["fits"]
    assert "context_parallel=2" not in planned(capsys, *job, f"--budget={3 * budget / 1e6:f}MB")["overrides"]

    run = train(*job, "train.micro_batch_size=auto", f"backend.memory_gb={budget / 1e9:f}", status=2)
    assert re.search(r"With these settings it needs .*\n.*context_parallel=2", run.output)

"""A run that an earlier release stopped keeps its order, its held-out rows and its record of the data."""

import json
import runpy
import shutil

import pytest

from tests.support.released import FIXTURES
from tests.support.sources import read
from trainer import Conversations
from trainer.data.dataset import Dataset
from trainer.data.listing import Needs
from trainer.data.order import Order
from trainer.data.settings import DataConfig

HOME = FIXTURES / "3d3ed40" / "data"
RECORDED = json.loads((HOME / "recorded.json").read_text())
outcome = runpy.run_path(HOME.parent / "record_data.py")["outcome"]


def reopened(case, home=HOME):
    path, options = home / case["path"], case["options"] | {"version": 1, "shuffle": "blocks"}
    if path.suffix == ".jsonl":
        return Conversations("data.path", str(path), DataConfig(**options), lambda row: 0)
    return read(path, needs=Needs(pixels=path.suffix != ".txt", masks=True), **options)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['path']} {case['options']}")
def test_the_data_of_a_release_opens_as_it_did(case):
    found = outcome(reopened(case), Order, Dataset.describe)
    assert (found["held_out"], found["order"]) == (case["held_out"], case["order"])
    assert {key: found["described"][key] for key in case["described"]} == case["described"]


def test_a_change_that_the_release_would_have_noticed_is_noticed(tmp_path):
    case = next(case for case in RECORDED if (case["path"], case["options"]) == ("files", {"check": "read"}))
    home = shutil.copytree(HOME, tmp_path / "data")
    (home / "files" / "2_set" / "03.txt").write_text("another")
    assert (
        outcome(reopened(case, home), Order, Dataset.describe)["described"]["fingerprint"]
        != case["described"]["fingerprint"]
    )

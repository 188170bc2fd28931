"""What the releases made of the runs in tests/fixtures. The record_runs.py of each says how."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.compare import difference
from tests.support.ranks import train

FIXTURES = Path(__file__).parents[1] / "fixtures"
_INPUTS = (
    *("8ecfc4d/vision_tower", "8ecfc4d/language_model", "8ecfc4d/runs/own_task/stopped/painted"),
    *("format-1/model", "format-1/data"),
)


class ReleasedRun:
    """A copy, in `folder`, of the working folder of a release's run. Commands must be given from there."""

    def __init__(self, release, name, folder):
        self.recorded = FIXTURES / release / "runs" / name
        self.unbroken = json.loads((self.recorded / "unbroken.json").read_text())
        for source in (FIXTURES / path for path in (f"{release}/project", *_INPUTS)):
            shutil.copytree(source, folder / source.name)
        shutil.copytree(self.recorded / "stopped", folder / "stopped")

    def train_to_the_end(self, output_dir, **options):
        """Gives the release's command line, and holds the result to that of the release's unbroken run."""
        run = train(*self.unbroken["settings"], f"output_dir={output_dir}", config_dir=Path("project"), **options)
        assert run.losses == pytest.approx(self.unbroken["losses"], abs=1e-5, rel=0)
        self.assert_exported(run.folder / "export", "unbroken.safetensors", atol=2e-5)
        if (self.recorded / "unbroken.png").exists():
            grid = Image.open(run.folder / "samples" / "step-00000006.png")
            assert difference(grid, Image.open(self.recorded / "unbroken.png")) <= 1
        return run

    def assert_exported(self, export, recorded_file, atol):
        wanted = load_file(self.recorded / recorded_file)
        files = {key.partition(":")[0] for key in wanted}
        found = {f"{file}:{key}": value for file in files for key, value in load_file(export / file).items()}
        torch.testing.assert_close(found, wanted, atol=atol, rtol=0)

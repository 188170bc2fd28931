"""What release 8ecfc4d made of the runs in tests/fixtures/8ecfc4d. Its record_runs.py says how."""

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
RELEASE = FIXTURES / "8ecfc4d"
INPUTS = (
    *(RELEASE / name for name in ("project", "vision_tower", "language_model")),
    *(FIXTURES / "format-1" / name for name in ("model", "data")),
)


def repeat_run(name, folder, monkeypatch, **options):
    """Gives the released run's command line in a copy of its working folder, and holds the result to the release's."""
    for source in INPUTS:
        shutil.copytree(source, folder / source.name)
    monkeypatch.chdir(folder)
    recorded = RELEASE / "runs" / name
    unbroken = json.loads((recorded / "unbroken.json").read_text())
    run = train(*unbroken["settings"], "output_dir=run", config_dir=folder / "project", **options)
    assert run.losses == pytest.approx(unbroken["losses"], abs=1e-5, rel=0)

    wanted = load_file(recorded / "unbroken.safetensors")
    files = {key.partition(":")[0] for key in wanted}
    found = {f"{file}:{key}": value for file in files for key, value in load_file(f"run/export/{file}").items()}
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)
    if (recorded / "unbroken.png").exists():
        assert difference(Image.open("run/samples/step-00000006.png"), Image.open(recorded / "unbroken.png")) <= 1
    return run

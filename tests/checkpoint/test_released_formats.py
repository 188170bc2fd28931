"""Run folders that releases wrote. Never make these fixtures again: a new format gets a new one beside them."""

import json
import shutil

import pytest

from tests.support.compare import assert_close
from tests.support.ranks import command, train
from tests.support.reference import load, modules_of
from tests.support.released import FIXTURES, RELEASE, repeat_run


@pytest.mark.parametrize("name", ["format-1"])
def test_resumes_and_exports(name, tmp_path):
    """The fixture is a run stopped at step 3, with its base model, its data, and what the unbroken run gave."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    unbroken = json.loads((folder / "unbroken.json").read_text())
    command("export", folder / "run", f"pipeline.path={folder / 'model'}", "-o", tmp_path / "early")
    assert (tmp_path / "early" / "pytorch_lora_weights.safetensors").is_file()
    shutil.copytree(folder / "unbroken", folder / "run" / "export")
    (folder / "run" / "export" / "notes.txt").write_text("kept")
    places = f"pipeline.path={folder / 'model'}", f"data.path={folder / 'data'}", f"output_dir={folder / 'run'}"
    run = train(*unbroken["settings"], *places, "export.merge_lora=true", ranks=3)
    assert "Resuming from" in run.output
    assert "reduced_decoding: false" in (run.folder / "config.yaml").read_text()
    assert run.losses == pytest.approx(unbroken["losses"], abs=1e-5)
    assert (run.folder / "export" / "notes.txt").read_text() == "kept"
    exported = load(run.folder / "export")
    for model, wanted in modules_of(load(folder / "unbroken")).items():
        assert_close(getattr(exported, model), wanted)


@pytest.mark.parametrize("name", ["lora_with_ema", "vae_gan", "llava_on_fsdp1", "own_task"])
def test_a_run_stopped_under_the_release_ends_as_its_unbroken_run_did(name, tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "runs" / name / "stopped", tmp_path / "run")
    run = repeat_run(name, tmp_path, monkeypatch)
    assert "Resuming from run/checkpoints/step-00000003" in run.output
    assert "Continuing with a change" not in run.output

"""Run folders that releases wrote. Never make these fixtures again: a new format gets a new one beside them."""

import json
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.compare import assert_close
from tests.support.ranks import command, train
from tests.support.reference import load, modules_of
from tests.support.released import FIXTURES, ReleasedRun
from trainer.checkpoint.manifest import write_file, write_manifest
from trainer.checkpoint.upgrade import released_target, upgrade_targets
from trainer.errors import TRUST_CODE
from trainer.storage.folders import folder_at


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


STOPPED = [
    *(("8ecfc4d", name) for name in ("lora_with_ema", "vae_gan", "llava_on_fsdp1", "own_task")),
    *(("3d3ed40", name) for name in ("lora_with_ema", "own_family", "own_job")),
]


@pytest.fixture
def released(release, name, tmp_path, monkeypatch):
    """Each release's project has a module of the same name, which `export` imports into this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield ReleasedRun(release, name, tmp_path)
    sys.modules.pop("own_code", None)


@pytest.mark.parametrize(("release", "name"), STOPPED)
def test_a_run_stopped_under_a_release_ends_as_its_unbroken_run_did(released):
    run = released.train_to_the_end("stopped")
    assert "Resuming from stopped/checkpoints/step-00000003" in run.output
    assert "Continuing with a change" not in run.output
    # A cache of the release would have been found.
    assert sorted(folder.name for folder in Path("cache").glob("encoded/*")) == released.unbroken.get("caches", [])


@pytest.mark.parametrize(("release", "name"), STOPPED)
def test_a_checkpoint_of_a_release_is_exported_as_the_release_did(released, name):
    """Only code of the user's own needs their trust."""
    trust = [TRUST_CODE, f"import_paths=[{Path('project').absolute()}]"] if name.startswith("own_") else []
    command("export", "stopped", *trust, "-o", "early")
    released.assert_exported(Path("early"), "stopped.safetensors", atol=0)


@pytest.mark.parametrize(
    ("release", "name"),
    [("8ecfc4d", "own_task"), pytest.param("3d3ed40", "own_family", marks=pytest.mark.smoke), ("3d3ed40", "own_job")],
)
def test_code_written_for_a_release_trains_and_samples_as_it_did(released):
    released.train_to_the_end("new")


@pytest.mark.parametrize(("release", "name"), [("8ecfc4d", "lora_with_ema"), ("3d3ed40", "lora_with_ema")])
def test_the_config_file_of_a_released_run_serves_as_an_experiment(released):
    shutil.copy("stopped/config.yaml", "project/experiment/again.yaml")
    assert "trainer.pipelines." in Path("stopped/config.yaml").read_text()
    run = train("+experiment=again", "output_dir=new", "train.stop_at=2", "import_paths=[]", config_dir=Path("project"))
    assert run.losses == pytest.approx(released.unbroken["losses"][:2], abs=1e-5, rel=0)


RELEASED_TARGETS = {
    "pipelines": "chat.ChatModel chat.TinyChatModel clip.Clip clip.TinyClip flux.Flux flux2_klein.Flux2Klein "
    "listed.ListedModels miniature.Miniature qwen_image.QwenImage qwen_image_edit.QwenImageEdit sd3.Sd3 sdxl.Sdxl "
    "stable_diffusion.StableDiffusion vision_language.TinyVisionLanguage vision_language.VisionLanguage z_image.ZImage",
    "tasks": "autoencoder.Autoencoder captioning.Captioning clip.Contrastive controlnet.ControlNet diffusion.Diffusion "
    "dmd2.Dmd2 dpo.Dpo dreambooth.DreamBooth lcm.Lcm repa.Repa vae_gan.VaeGan vlm_chat.Chat "
    "networks.feature_discriminator networks.feature_projector networks.patch_discriminator networks.projector "
    "networks.transformer_encoder",
}


def test_every_target_that_a_release_stored_is_found_and_keeps_its_cache_key():
    for target in (
        f"trainer.{package}.{name}" for package, names in RELEASED_TARGETS.items() for name in names.split()
    ):
        upgraded = upgrade_targets({"models": {"any": {"_target_": target}}})["models"]["any"]
        assert callable(pkgutil.resolve_name(upgraded["_target_"]))
        assert upgrade_targets(upgraded) == upgraded
        assert released_target(upgraded["_target_"]) == target


def test_only_whole_names_of_targets_are_upgraded():
    others = {"task": {"_target_": "trainer.pipelines_of_mine.Task", "note": "trainer.pipelines.flux.Flux"}}
    assert upgrade_targets(others) == others
    assert upgrade_targets({"_target_": "trainer.pipelines.flux:Flux"}) == {"_target_": "trainer.families.flux:Flux"}


def test_the_newest_fixture_holds_no_path_of_a_machine():
    absolute = re.compile(rb"/(tmp|home|root|work|usr|var|opt|Users)/")
    assert [file for file in (FIXTURES / "3d3ed40" / "runs").rglob("*.*") if absolute.search(file.read_bytes())] == []


def test_the_command_line_refuses_a_checkpoint_of_an_own_loop(toy, tmp_path, capsys):
    checkpoint = folder_at(tmp_path / "own" / "step-00000002")
    state = json.dumps({"format": 1, "versions": {}, "own_loop": {}})
    write_manifest(checkpoint, write_file(checkpoint, "state.json", state.encode()))
    message = "was saved by a loop of your own"
    for name in ("export", "sample"):
        command(name, checkpoint.parent, status=2)
        assert message in capsys.readouterr().err
    for key in ("checkpoint.init_from", "checkpoint.dir"):
        assert message in train(*toy, f"{key}={checkpoint.parent}", status=2).output

"""Only what the trainer wrote is ever replaced or deleted."""

import functools
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from diffusers import StableDiffusionPipeline

from tests.cli.test_sweep import sweep
from tests.support import tiny
from tests.support.compare import assert_identical
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import command, exported_weights, train
from trainer.checkpoint.manifest import find_damage
from trainer.checkpoint.store import CheckpointStore
from trainer.storage.files import RECORD, OwnedFolder

# Some are near the trainer's own, and none is in its way.
NAMES = (
    *("notes.txt", ".git", ".DS_Store", "photo.png", "step-1.png", "step-00000001.best", "model.fp16.safetensors"),
    *("report (1).html", ".export.partial", ".export.replaced", "step-00000000", "step-00000077.pruned", "unet_old"),
)


def state_of(path):
    return os.readlink(path) if path.is_symlink() else "folder" if path.is_dir() else path.read_bytes()  # noqa: PTH115


def snapshot(folder):
    return {path: state_of(path) for path in folder.rglob("*") if path.name != ".lock"}


class Scatter:
    """Puts a file, a folder or a link into every folder under a root."""

    def __init__(self, seed, outside):
        self.rng, self.outside, self.placed = random.Random(seed), outside, {}
        outside.mkdir()
        (outside / "config.json").write_text("kept")
        self.placed[outside / "config.json"] = b"kept"

    def into(self, root):
        for folder in [root, *(p for p in sorted(root.rglob("*")) if p.is_dir() and not p.is_symlink())]:
            if folder in self.placed or os.path.lexists(path := folder / self.rng.choice(NAMES)):
                continue
            kind = self.rng.choice(["file", "folder", "empty folder", "link", "link to a file", "broken link"])
            if "link" in kind:
                path.symlink_to(self.outside / {"link": "", "link to a file": "config.json"}.get(kind, "nothing"))
            elif "folder" in kind:
                path.mkdir()
            if file := {"file": path, "folder": path / "mine.bin"}.get(kind):
                file.write_bytes(self.rng.randbytes(9))
                self.placed[file] = state_of(file)
            self.placed[path] = state_of(path)

    def check(self):
        assert {path: state_of(path) for path in self.placed} == self.placed
        assert [path.name for path in self.outside.iterdir()] == ["config.json"]


@pytest.mark.parametrize("seed", [wide(0), 1])
def test_foreign_files_survive_every_command(seed, quick, tmp_path, forked_ranks):
    run, other, scatter = tmp_path / "run", tmp_path / "other", Scatter(seed, tmp_path / "outside")
    settings = *quick, "checkpoint.every=1", "checkpoint.keep=2", "sample.every=2", "sample.steps=1", "data.cache=true"
    settings = *settings, "schedule=constant", "sample.prompts=cat", f"data.cache_dir={tmp_path / 'cache'}"
    train(*settings, "train.steps=2", "export.shard_megabytes=0.01", ranks=1)
    command("export", run, "-o", other)
    newest = run / "checkpoints" / "step-00000004"
    for write in (
        lambda: train(*settings, "train.steps=4", "profile=3", ranks=1 + seed),
        lambda: command("export", run, "--step=3", "-o", other, "export.single_file=true"),
        lambda: command("export", run, "--dtype=bf16"),
        lambda: command("sample", run, "owl"),
        lambda: os.truncate(newest / "state.json", 9),
        lambda: train(*settings, "train.steps=6", ranks=1),
    ):
        for root in (run, other, tmp_path / "cache"):
            scatter.into(root)
        write()
        scatter.check()
    kept = CheckpointStore(run / "checkpoints").committed()
    assert {path.name: find_damage(path) for path in kept} == {"step-00000006": [], "step-00000005": []}
    assert not list(run.glob("export/unet/*-of-*"))
    assert StableDiffusionPipeline.from_pretrained(run / "export").unet.dtype.itemsize == 4


def test_foreign_files_survive_a_sweep(tmp_path, forked_ranks):
    folder, scatter = tmp_path / "sweep", Scatter(0, tmp_path / "outside")
    settings = "devices=1", "seed=choice(0)", "checkpoint.keep=1"
    sweep(folder, *settings, "train.steps=2")
    scatter.into(folder)
    assert [row["status"] for row in sweep(folder, *settings, "train.steps=3")] == ["finished"]
    scatter.check()


@pytest.mark.parametrize("name", ["results.csv", "multirun.yaml"])
def test_a_sweep_refuses_to_replace_a_file(name, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    command("-m", "+experiment=vae", "seed=0,1", f"output_dir={tmp_path}", status=2)
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert snapshot(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize(
    "name", ["report.html", "train.log", "samples/step-00000002.png", "tensorboard", "wandb_id", "link to report.html"]
)
def test_a_file_in_the_way_of_a_run_is_refused(name, toy, tmp_path):
    (file := tmp_path / "run" / name.removeprefix("link to ")).parent.mkdir(parents=True)
    file.symlink_to(tmp_path / "nothing") if "link" in name else file.write_text("mine")
    before = snapshot(tmp_path)
    assert f"{file} would be replaced" in train(*toy, ranks=1, status=2).output
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "export/first/config.json", "checkpoints/step-00000008"])
def test_a_file_that_the_user_has_put_in_a_run_is_refused_before_training(name, toy):
    run = train(*toy, ranks=1)
    (run.folder / name).write_text("mine")
    before = snapshot(run.folder)
    assert f"{name} would be replaced" in train(*toy, "train.steps=8", ranks=1, status=2).output
    assert snapshot(run.folder) == before


def write_report(stepper):
    Path(stepper._task.config.output_dir, "report.html").write_text("mine")


def test_what_comes_in_the_way_later_is_kept_and_so_is_another_programs_lock(toy, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".lock").write_text("mine")
    run = train(*toy, ranks=1, prepare=BeforeStep(2, 0, write_report))
    assert [(run.folder / name).read_text() for name in ("report.html", ".lock")] == ["mine"] * 2
    assert "report.html is not written" in (run.folder / "train.log").read_text()


@pytest.fixture(scope="module")
def first_run(shared_settings, tmp_path_factory):
    return train(*shared_settings, "train.steps=1", f"output_dir={tmp_path_factory.mktemp('first') / 'run'}", ranks=1)


@pytest.fixture
def first(first_run, tmp_path):
    """A copy that keeps no file times, as `cp -r` makes."""
    return shutil.copytree(first_run.folder, tmp_path / "first", copy_function=shutil.copy)


def test_what_a_run_reads_is_never_written(first, quick, tmp_path, capsys):
    linked = tmp_path / "linked"
    linked.mkdir()
    for part in (first / "export").iterdir():
        (linked / part.name).symlink_to(part)
    second = train(*quick, f"pipeline.path={linked}", "train.steps=1", ranks=1).folder
    before = snapshot(tmp_path)
    for output in (first / "export", linked, linked / "new", first):
        command("export", second, "-o", output, status=2)
        assert "pipeline.path reads" in capsys.readouterr().err
    for key, path in (("pipeline.path", "export"), ("checkpoint.init_from", "checkpoints/step-00000001")):
        refused = train(*quick, f"output_dir={first}", f"{key}={first / path}", ranks=1, status=2)
        assert f"{key} reads" in refused.output
    assert "pipeline.path reads" in train(*quick, f"output_dir={linked}", f"pipeline.path={linked}", status=2).output
    assert snapshot(tmp_path) == before


@pytest.mark.smoke
def test_an_export_keeps_photos_a_run_and_an_edited_card(first, tmp_path):
    export = first / "export"
    tiny.write_images(export / "photos", 2)
    shutil.copytree(first / "checkpoints", export / "run" / "checkpoints")
    (export / "README.md").write_text("My model")
    mine = {path: state for path, state in snapshot(export).items() if {"photos", "run", "README.md"} & {*path.parts}}
    command("export", export / "run", "--dtype=fp16", "-o", export)
    assert mine.items() <= snapshot(export).items()
    assert {weight.dtype.itemsize for weight in exported_weights(export).values()} == {2}


def test_an_export_writes_through_no_link(first, tmp_path, capsys):
    (first / "export" / "vae").rename(tmp_path / "vae")
    (first / "export" / "vae").symlink_to(tmp_path / "vae")
    before = snapshot(tmp_path)
    command("export", first, "--dtype=fp16", status=2)
    assert "vae would be replaced" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("holds", [None, "lost+found", ".git"])
def test_an_export_fills_a_folder_in_place_as_a_mount_point_needs(holds, first, tmp_path):
    (tmp_path / "mount" / (holds or "")).mkdir(parents=True)
    inode, beside = (tmp_path / "mount").stat().st_ino, tmp_path.stat().st_mtime_ns
    command("export", first, "-o", tmp_path / "mount")
    assert ((tmp_path / "mount").stat().st_ino, tmp_path.stat().st_mtime_ns) == (inode, beside)
    assert_identical(exported_weights(tmp_path / "mount"), exported_weights(first / "export"))


@pytest.mark.parametrize("edited", [False, True])
def test_an_export_with_no_record_is_exported_over(edited, first):
    export = first / "export"
    command("export", first, "export.shard_megabytes=0.01", "export.single_file=true")
    (export / RECORD).unlink()
    text = re.sub(r".*ComfyUI.*\n\n", "", (export / "README.md").read_text())  # no card of that time had such a note
    (export / "README.md").write_text(text.replace("steps", "steps, well" * edited or "steps"))
    mine = [
        export / name for name in ("unet/diffusion_pytorch_model.fp16.safetensors", "pytorch_lora_weights.safetensors")
    ]
    for file in mine:
        file.write_text("mine")
    card = (export / "README.md").stat().st_ino
    command("export", first)
    assert [file.read_text() for file in mine] == ["mine"] * 2
    assert ((export / "README.md").stat().st_ino == card) == edited
    assert not [*export.glob("unet/*-of-*"), *export.glob("unet/*index*"), *export.glob("single*")]


def test_a_record_names_nothing_outside_its_folder_and_outlives_a_torn_line(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (tmp_path / "outside").write_text("kept")
    (folder / RECORD).write_text('{"file": "../outside"}\n{"file": "a", "byt')
    assert OwnedFolder(folder).write(folder / "b", "ours")
    assert OwnedFolder(folder).files() == [folder / "b"]
    (folder / "b").write_text("mine")
    assert not OwnedFolder(folder).write(folder / "b", "ours")


def replace_vae(model, stepper):
    tiny.tiny_pipeline(seed=1).vae.save_pretrained(model / "vae")


def edit_scheduler(model, stepper):
    file = model / "scheduler" / "scheduler_config.json"
    file.write_text(file.read_text().replace("epsilon", "v_prediction"))


def remove_vae(model, stepper):
    shutil.rmtree(model / "vae")


@pytest.mark.parametrize(
    ("change", "words"),
    [(replace_vae, "The frozen vae"), (edit_scheduler, "prediction_type"), (remove_vae, "changed or removed")],
)
def test_a_base_that_changes_during_the_run_is_not_exported(change, words, quick, base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    fault = BeforeStep(2, 0, functools.partial(change, model))
    run = train(*quick, f"pipeline.path={model}", "train.steps=2", ranks=1, prepare=fault, status=2)
    assert words in run.output
    assert not (run.folder / "export").exists()
    command("export", run.folder, f"pipeline.path={base}")

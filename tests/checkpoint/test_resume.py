"""A run that stops and goes on is the run that never stopped."""

import json
import shutil

import pytest
import torch

from tests.support import reference, tiny
from tests.support.compare import assert_follows, assert_identical, without_timings
from tests.support.marks import wide
from tests.support.ranks import exported_weights, train
from trainer.checkpoint.tensors import stored_tensors


def steps_kept(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


@pytest.mark.parametrize("precision", [wide("fp32"), wide("bf16"), "fp16"])
def test_resume_is_bit_identical(precision, quick, tmp_path):
    """Step 4 is inside the second epoch. The UNet has dropout, and the fp16 scale both falls and grows."""
    tiny.tiny_pipeline(dropout=0.2).save_pretrained(tmp_path / "model")
    settings = [*quick, f"pipeline.path={tmp_path / 'model'}", f"precision={precision}", "train.steps=8"]
    settings += ["train.micro_batch_size=2", f"precision.initial_scale={2**20}", "precision.growth_interval=2"]
    unbroken = train(*settings, f"output_dir={tmp_path / 'unbroken'}")
    assert len(train(*settings, "train.stop_at=4").metrics) == 4
    resumed = train(*settings)
    assert "Resuming" in resumed.output
    assert without_timings(resumed.metrics) == without_timings(unbroken.metrics)
    assert_identical(resumed.weights, unbroken.weights)
    if precision == "fp16":
        assert {row["skipped"] for row in resumed.metrics} == {True, False}


def test_resume_on_other_layouts(settings, expected):
    train(*settings, "train.stop_at=4")
    other = ["models.unet.wrap.policy=whole", "models.text_encoder.strategy=replicate", "train.micro_batch_size=4"]
    train(*settings, *other, "train.stop_at=7", ranks=1)
    other = ["models.unet.wrap.policy=size", "models.unet.wrap.min_params=3000", "models.unet.strategy=grad_op"]
    run = train(*settings, *other, "models.unet.activation_checkpointing=true", "train.micro_batch_size=1", ranks=3)
    assert_follows(run, expected())


def test_checkpoint_holds_trained_models_under_their_own_names(quick, base):
    run = train(*quick, "train.steps=1", "models.unet.activation_checkpointing=true")
    checkpoint = run.folder / "checkpoints" / "step-00000001"
    pipe = tiny.tiny_pipeline()
    names = {f"{m}.{name}" for m in ("unet", "text_encoder") for name, _ in getattr(pipe, m).named_parameters()}
    state = {f"optimizer.{name}.{entry}" for name in names for entry in ("step", "exp_avg", "exp_avg_sq")}
    assert stored_tensors(checkpoint).keys() == names | state
    saved = json.loads((checkpoint / "state.json").read_text())
    assert saved["format"] == 1
    assert saved["identity"]["bases"]["vae"]["source"] == str(base / "vae")
    sizes = [file.stat().st_size for file in checkpoint.glob("*.distcp")]
    assert len(sizes) == 2
    assert max(sizes) < 1.5 * min(sizes)


@pytest.mark.smoke
def test_finished_run_says_so_and_can_be_extended(toy, tmp_path):
    settings = [*toy, "schedule=constant", "checkpoint.every=1", "checkpoint.keep=2"]
    finished = train(*settings, "train.steps=3")
    written = (finished.folder / "metrics.jsonl").read_bytes()
    assert "already finished" in train(*settings, "train.steps=3").output
    assert (finished.folder / "metrics.jsonl").read_bytes() == written
    extended = train(*settings, "train.steps=5")
    assert steps_kept(extended) == ["step-00000004", "step-00000005"]
    assert_identical(extended.weights, train(*settings, "train.steps=5", f"output_dir={tmp_path / 'once'}").weights)


def test_changed_meaning_is_listed_and_needs_the_flag(quick, tmp_path):
    run = train(*quick, "train.stop_at=2", ranks=1)
    before = {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file() and file.name != ".lock"}
    other = tiny.write_images(tmp_path / "other", 9)
    changes = [f"data.path={other}", "seed=1", "train.batch_size=4", "models.vae.mode=train", "optimizer=sgd"]
    changes += ["models.text_encoder.mode=frozen", "optimizer.eps=null", "train.steps=4"]
    refused = train(*quick, *changes, status=2).output
    for line in ("seed: 0 -> 1", "train.batch_size: 6 -> 4", "models.vae.mode: frozen -> train", "samples: 13 -> 9"):
        assert line in refused
    assert "Traceback" not in refused
    assert {file: file.read_bytes() for file in before} == before

    continued = train(*quick, *changes, "checkpoint.allow_changes=true")
    assert [row["step"] for row in continued.metrics] == [1, 2, 3, 4]
    # The text encoder is frozen now, but keeps what it had learned.
    key = "text_encoder.final_layer_norm.weight"
    assert not torch.equal(continued.weights[key], torch.ones(8))


def test_moved_files_resume_but_another_frozen_base_does_not(quick, base, images, tmp_path, expected):
    train(*quick, "train.stop_at=2", ranks=1)
    tiny.tiny_pipeline(seed=1).vae.save_pretrained(tmp_path / "vae")
    refused = train(*quick, f"models.vae.path={tmp_path / 'vae'}", "checkpoint.allow_changes=true", status=2)
    assert "The frozen vae" in refused.output
    moved = shutil.copytree(base, tmp_path / "model"), shutil.copytree(images, tmp_path / "data")
    assert_follows(train(*quick, f"pipeline.path={moved[0]}", f"data.path={moved[1]}"), expected())


def test_init_from_takes_only_the_weights(quick, images, tmp_path, base):
    first = train(*quick, "train.steps=3", f"output_dir={tmp_path / 'first'}", ranks=1)
    second = train(*quick, f"checkpoint.init_from={first.folder}")
    assert_follows(second, reference.train(first.folder / "export", images))
    assert exported_weights(base).keys() == second.weights.keys()


def test_saves_by_the_clock(toy):
    run = train(*toy, "train.steps=3", "checkpoint.every=0", "checkpoint.every_minutes=1e-6", "checkpoint.keep=null")
    assert len(steps_kept(run)) == 3


def test_a_folder_of_other_files_is_not_overwritten(quick, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text("mine: true")
    assert "not a run folder" in train(*quick, status=2).output
    assert (tmp_path / "run" / "config.yaml").read_text() == "mine: true"

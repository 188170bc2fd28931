"""A schedule-free optimizer trains at one point, and everything else must see the other."""

import copy

import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file
from schedulefree import AdamWScheduleFree

from tests.optim import jobs
from tests.optim.jobs import POINTS, exported, job, outputs_in
from tests.support import reference
from tests.support.compare import assert_identical
from tests.support.ranks import command, sample, train
from trainer.errors import TRUST_CODE

MODELS = {
    "preset": ["optimizer=schedule_free"],
    "own": ["optimizer._target_=schedulefree.AdamWScheduleFree", "strategy=replicate"],
    "averaged": ["optimizer=schedule_free", "ema=0.5"],
    "adapted": ["optimizer=schedule_free", "mode=lora", "lora.rank=2", "lora.targets=[wide]"],
}


def schedule_free(model):
    return AdamWScheduleFree([p for p in model.parameters() if p.requires_grad], 0.01)


def add_lora(model):
    reference.add_lora("adapted", model, ["wide"], 2, 2)


def evaluation_models(steps, *, ema=True):
    models = {
        name: jobs.fit(name, schedule_free, steps=steps, adapt=add_lora if name == "adapted" else None).model
        for name in MODELS
    }
    if ema:
        average = EMAModel(copy.deepcopy(models["averaged"]).parameters(), decay=0.5)
        jobs.fit("averaged", schedule_free, steps=steps, after_step=lambda model: average.step(model.parameters()))
        average.copy_to(models["averaged"].parameters())
    return models


def assert_outputs(models, outputs):
    torch.testing.assert_close(outputs, torch.cat([model(POINTS) for model in models.values()]), atol=2e-5, rtol=0)


def assert_exported(models, folder):
    loaded = {name: jobs.Net() for name in models}
    for name, model in loaded.items():
        model.load_state_dict(exported(folder, name))
    assert_outputs(models, torch.cat([model(POINTS) for model in loaded.values()]))


def with_base(folder, base, models):
    return *job(folder, **models), f"+models.adapted.path={base}", "export.merge_lora=true"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that validates, samples and saves as it goes, and one that does none of that."""
    folder = tmp_path_factory.mktemp("schedule_free")
    (folder / "base").mkdir()
    save_file(reference.seeded("adapted", jobs.Net).state_dict(), folder / "base" / "model.safetensors")
    settings = *with_base(folder / "busy", folder / "base", MODELS), "fsdp.strategy=grad_op"
    busy = (
        *settings,
        f"validation.path={folder / 'points'}",
        "validation.every=1",
        "sample.every=1",
        "checkpoint.every=2",
    )
    (folder / "points").touch()
    train(*busy, "train.stop_at=5")
    halfway = sample(quiet := train(*settings, f"output_dir={folder / 'quiet'}", "train.stop_at=5"))
    return train(*busy), train(*settings, f"output_dir={quiet.folder}"), halfway


def test_evaluating_changes_no_result(runs):
    busy, quiet, _ = runs
    assert busy.losses == quiet.losses
    assert_identical(busy.weights, quiet.weights)


def test_validation_and_the_export_use_them(runs):
    busy, *_ = runs
    for step in (3, 8):
        wanted = sum(jobs.errors(model, -POINTS).mean().item() for model in evaluation_models(step).values())
        assert busy.metrics[step - 1]["validation_loss"] == pytest.approx(wanted, abs=2e-5)
    assert_exported(evaluation_models(8), busy.folder / "export")


def test_the_commands_use_them_from_a_checkpoint_in_mid_run(runs, tmp_path):
    busy, _, [image] = runs
    assert_outputs(evaluation_models(5), outputs_in(image))
    command("export", busy.folder, TRUST_CODE, "--step", 6, "export.ema=false", "-o", tmp_path / "export")
    assert_exported(evaluation_models(6, ema=False), tmp_path / "export")


@pytest.mark.smoke
def test_a_new_run_starts_from_them(runs, tmp_path):
    frozen_in_effect = {name: [*keys, "lr=1e-30"] for name, keys in MODELS.items()}
    start = f"checkpoint.init_from={runs[0].folder}", "train.steps=1"
    run = train(*with_base(tmp_path, runs[0].folder.parent / "base", frozen_in_effect), *start, ranks=1)
    assert_exported(evaluation_models(8, ema=False), run.folder / "export")

"""`train.micro_batch_size=auto`, on CPU ranks that are told how much memory they have."""

import math
import random

import pytest
import yaml

from tests.planning.test_planning import planned
from tests.support import toys
from tests.support.compare import assert_follows, assert_metrics
from tests.support.marks import wide
from tests.support.ranks import command, config_of, train
from trainer.config.checks import chooses_micro_batch
from trainer.planning import budget
from trainer.planning.planner import open_planner

AUTO = "train.micro_batch_size=auto"


def just_room_for(peak):
    """A small device gives 10% to the allocator and an eighth to the libraries."""
    return f"backend.memory_gb={1.001 * peak / 0.775 / 1e9:.12f}"


def test_it_is_the_default_on_gpus_only(toy):
    assert [chooses_micro_batch(config_of(*toy), name) for name in ("cuda", "cpu", "xla")] == [True, False, False]
    assert not chooses_micro_batch(config_of(*toy, "train.micro_batch_size=2"), "cuda")
    assert not chooses_micro_batch(config_of(*toy, "fsdp.engine=fsdp1"), "cuda")


def test_sizes_never_pad_more_than_they_must():
    for share in range(1, 70):
        sizes = budget.micro_batch_sizes(share)
        for most in range(1, share + 1):
            chosen = next(size for size in sizes if size <= most)
            assert math.ceil(share / chosen) == math.ceil(share / most)
            assert chosen == 1 or math.ceil(share / (chosen - 1)) > math.ceil(share / chosen)


def test_it_picks_the_largest_that_fits_and_changes_no_result(settings, expected, capsys):
    settings = *settings, "train.batch_size=13"
    room = just_room_for(planned(capsys, *settings, "devices=2", "train.micro_batch_size=3")["peak"])
    run = train(*settings, AUTO, room)
    assert "Chose train.micro_batch_size=3, for" in run.output
    assert "x micro-batch 3 x 3 accumulation" in run.output
    assert_follows(run, expected(batch_size=13))


@pytest.fixture
def crowded(capsys, tmp_path):
    """A run whose activations outweigh its weights, on a device that one sample just does not fit."""
    settings = "+experiment=sd_unet_te", "backend=cpu", "devices=1", "train.batch_size=2", "data.resolution=128"
    settings = *settings, "sample.every=0", "train.steps=1", "roles.denoiser=lora", f"output_dir={tmp_path / 'run'}"
    return *settings, AUTO, just_room_for(0.9 * planned(capsys, *settings, "train.micro_batch_size=1")["peak"])


@pytest.mark.wide
def test_it_recomputes_where_one_sample_does_not_fit(crowded):
    run = train(*crowded, ranks=1)
    assert "models.unet.activation_checkpointing=true" in run.output
    models = yaml.safe_load((run.folder / "config.yaml").read_text())["models"]
    assert [models[name]["activation_checkpointing"] for name in ("unet", "text_encoder")] == [True, None]


@pytest.mark.wide
def test_it_obeys_the_user_and_names_what_would_fit(crowded, tmp_path, capsys):
    run = train(*crowded, "fsdp.activation_checkpointing=false", ranks=1, status=2)
    assert "does not fit" in run.output
    assert not (tmp_path / "run").exists()
    [advice] = [line.split() for line in run.output.splitlines() if "activation_checkpointing=true" in line]
    assert planned(capsys, *crowded, *advice)["peak"] <= budget.room_for_tensors(planned(capsys, *crowded)["budget"])


def test_a_task_that_cannot_be_estimated_still_trains(toy):
    run = train(*toy, AUTO, "+task.kind=needs real ranks")
    assert "cannot be estimated (AssertionError" in run.output
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


@pytest.mark.parametrize("other", ["fsdp.engine=fsdp1", "backend=xla"])
def test_other_engines_refuse_it(other, capsys):
    command("+experiment=vae", AUTO, other, status=2)
    assert AUTO in capsys.readouterr().err


@pytest.mark.wide
def test_the_bound_that_skips_layouts_is_below_their_estimates(settings):
    config, rng = (
        config_of(*settings, "precision=bf16", "train.batch_size=16", "models.unet.ema=true"),
        random.Random(0),
    )
    with open_planner(config, 2, 1) as planner:
        rungs = budget.ladder(planner._plans, 2, 8, fixed=())
        layouts = [rungs[0], *(rung | {budget.MICRO_BATCH: rng.randint(1, 8)} for rung in rng.sample(rungs, 7))]
        peaks = [planner._try(layout).peak for layout in layouts]
        ratios = [planner._at_least(layout) / peak for layout, peak in zip(layouts, peaks, strict=True)]
    assert 0.8 < min(ratios) <= max(ratios) <= 1.001


@pytest.mark.parametrize(
    ("card", "settings"),
    [
        (8, ["pipeline=sd15", "roles.denoiser=lora", "roles.text_encoders=frozen"]),
        wide(80, ["pipeline=sdxl"]),
        wide(48, ["pipeline=flux", "roles.denoiser=lora", "roles.text_encoders=frozen"]),
    ],
)
def test_the_defaults_fit_the_usual_cards(card, settings, capsys):
    plan = planned(capsys, "+experiment=sd_unet_te", *settings, f"backend.memory_gb={card}")
    assert 0.5 * card < plan["peak"] / 1e9 < 0.9 * card - 1
    assert all("micro_batch_size" in key or "activation_checkpointing" in key for key in plan["overrides"])

"""`context_parallel`: ranks that share a sample's tokens train as one process does."""

import functools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.families import test_families, test_language_families
from tests.families.test_families import family_of  # noqa: F401 (a fixture)
from tests.families.test_language_families import configure, pairs  # noqa: F401 (fixtures)
from tests.support import ranks, split_tokens, wan
from tests.support.compare import assert_close, assert_follows, assert_metrics, difference, weights_of
from tests.support.language_families import FAMILIES
from tests.support.marks import wide, wide_but
from tests.support.ranks import command, config_of, run_job, sample
from tests.tasks.test_denoiser_jobs import encoder, folder_of, others, settings_of  # noqa: F401 (fixtures)
from tests.tasks.test_nft import job_of  # noqa: F401 (a fixture)
from trainer.cli.job import Job
from trainer.errors import InputError

# ruff: noqa: F811 (fixtures)
CONF = Path(__file__).parents[1] / "conf"
RECOMPUTING = "fsdp.activation_checkpointing=true"


def train(*settings, degree=1, copies=1, **options):
    """On `copies` groups of `degree` ranks."""
    return ranks.train(*settings, f"context_parallel={degree}", ranks=degree * copies, config_dir=CONF, **options)


@pytest.fixture
def clips(tmp_path):
    return "+experiment=split_tokens", f"output_dir={tmp_path / 'run'}"


def assert_like_plain_pytorch(run, rows, models):
    assert_metrics(run, rows)
    torch.testing.assert_close(run.weights, weights_of(models), atol=1e-5, rtol=0)


def assert_same_runs(run, alone):
    assert run.losses == pytest.approx(alone.losses, abs=1e-5, rel=1e-5)
    assert [row["grad_norm"] for row in run.metrics] == pytest.approx([r["grad_norm"] for r in alone.metrics], rel=1e-3)
    files = [file.relative_to(alone.folder) for file in alone.folder.glob("export/**/*.safetensors")]
    assert files
    for file in files:
        torch.testing.assert_close(load_file(run.folder / file), load_file(alone.folder / file), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", wide_but(["experts"], wan.KINDS))
def test_wan_follows_the_stock_pipeline_as_the_degree_changes(kind, settings, tmp_path):
    """Three ranks divide neither its 8 tokens nor its 4 heads. The second step has a short batch."""
    model = wan.Model.saved(kind, tmp_path / "model", num_attention_heads=4)
    frames, captions = wan.write_clips(tmp_path / "clips", 5, (model.side,) * 2, frames=5)
    settings = (
        *model.settings(settings),
        f"data.path={tmp_path / 'clips'}",
        "data.frames=5",
        "roles.text_encoders=train",
    )
    train(*settings, "train.stop_at=1", "fsdp.strategy=replicate", degree=2)
    train(*settings, "train.stop_at=2", "train.micro_batch_size=1", degree=3)
    train(*settings, "train.stop_at=3", RECOMPUTING, "fsdp.small_params=0", degree=2, copies=2)
    run, expected = train(*settings), wan.fit(model, frames, captions, [*model.denoisers, "text_encoder"])
    assert_metrics(run, expected.rows)
    exported = model.load(run.folder / "export")
    for name in (*model.denoisers, "text_encoder"):
        assert_close(getattr(exported, name), getattr(expected.pipe, name), 1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize(("degree", "copies"), [(2, 2), wide(3, 1)])
def test_a_loss_may_read_a_block_and_the_whole_batch(degree, copies, clips):
    """Of three ranks, one has no head. In the third step, a second group has no sample."""
    settings = *clips, "task.kind=awkward", "validation.path=.", "validation.every=4"
    run = train(*settings, RECOMPUTING, "train.micro_batch_size=1", degree=degree, copies=copies)
    rows, models = split_tokens.fit("awkward")
    assert_like_plain_pytorch(run, rows, models)
    errors = split_tokens.error(split_tokens.denoise(models, split_tokens.HELD_OUT))
    assert run.metrics[-1]["validation/ranked"] == pytest.approx((errors * torch.arange(5)).sum().item(), rel=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize(
    "layout",
    [
        ["fsdp.strategy=hybrid", "fsdp.group_size=2"],
        ["fsdp.strategy=grad_op", "backend.shared_memory=true"],
        ["fsdp.offload=true", "fsdp.wrap_policy=size", "fsdp.min_params=1"],
    ],
)
def test_other_layouts_and_batch_norm_beside_it(layout, clips):
    run = train(*clips, *layout, "+models.text.args.norm=true", "+models.wan.args.heads=3", degree=2, copies=2)
    assert_like_plain_pytorch(run, *split_tokens.fit("plain", heads=3, norm=True))


@pytest.mark.wide
def test_blocks_may_be_compiled(clips):
    run = train(*clips, "models.wan.compile=true", RECOMPUTING, degree=2)
    assert_like_plain_pytorch(run, *split_tokens.fit("plain"))


@pytest.mark.wide
def test_a_loss_may_differentiate_through_the_model(clips):
    assert_like_plain_pytorch(train(*clips, "task.kind=penalty", degree=2), *split_tokens.fit("penalty"))


def test_ranks_with_other_masks_for_their_tokens_still_draw_alike_in_the_loss(clips):
    run = train(*clips, "+models.wan.args.dropout=0.5", "train.steps=2", "task.kind=draws", RECOMPUTING, degree=3)
    assert [row["metric/kinds"] for row in run.metrics] == pytest.approx([1, 1])


def test_flux_follows_the_stock_pipeline_with_trained_text_encoders(family_of, settings, images):
    """Its 7 tokens of text are not even."""
    family = family_of("flux")
    settings = family.settings(settings, 1e-3)
    train(*settings, "train.stop_at=1")
    run = train(*settings, RECOMPUTING, "train.micro_batch_size=4", degree=2)
    assert_follows(run, test_families.fit(family, images, family.trained), tolerance=5e-6)
    [image] = sample(run, *test_families.SAMPLING, "context_parallel=2")
    assert difference(image, family.draw(family.load(run.folder / "export"))) <= 1


@pytest.mark.parametrize(("name", "degree"), [("qwen_image", 2), wide("qwen_image", 4), wide("qwen_image_edit", 3)])
def test_families_with_masked_prompts_follow_their_stock_pipelines(name, degree, configure, folder_of, pairs):
    cached = "roles.text_encoders=frozen", "data.cache=true"
    run_job(Job(configure(*cached, "train.stop_at=2", RECOMPUTING, f"context_parallel={degree}")), degree)
    run = run_job(Job(configure(*cached)), 1)
    expected = test_language_families.fit(name, folder_of(name), pairs, ["transformer"])
    assert_metrics(run, expected.rows)
    assert_close(FAMILIES[name].load(run.folder / "export").transformer, expected.pipe.transformer, 1e-5)


@pytest.mark.parametrize(
    ("job", "family", "lora"),
    [
        ("dmd2_gan", "flux", True),
        *[wide("dpo", "qwen_image", True), wide("lcm", "flux", False), wide("repa", "qwen_image", False)],
        wide("nft", "qwen_image", True),
    ],
)
def test_jobs_with_several_models_train_as_on_one_rank(job, family, lora, settings_of, job_of, tmp_path):
    make = job_of if job == "nft" else functools.partial(settings_of, job)
    settings = *make(family, lora=lora), "train.steps=2"
    alone = train(*settings, f"output_dir={tmp_path / 'alone'}")
    assert_same_runs(train(*settings, RECOMPUTING, "fsdp.small_params=0", degree=2, copies=1 + (job == "nft")), alone)


def test_the_first_ranks_reward_counts(job_of, tmp_path):
    settings = *job_of("flux"), "train.steps=1", "task.rewards=[tests.support.wan_tasks.fickle,contrast]"
    assert_same_runs(train(*settings, degree=2), train(*settings, f"output_dir={tmp_path / 'alone'}"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [("fsdp.engine=fsdp1", "needs fsdp.engine=fsdp2"), ("backend=xla", "does not work with backend=xla")],
)
def test_other_engines_refuse_it(setting, message, settings):
    with pytest.raises(InputError, match=f"context_parallel {message}"):
        config_of(*settings, setting, "context_parallel=2")


def test_a_job_with_nothing_to_split_is_refused(settings, capsys):
    command("plan", *settings, "context_parallel=2", status=2)
    assert "None of " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        (["context_parallel=3"], 2, "context_parallel=3 must divide the number of devices, 2"),
        (["context_parallel=2", "task.kind=own noise"], 1, "have made other values of its clips"),
        wide(["context_parallel=2", "task.kind=inner feature"], 2, "'blocks.0.attn2.to_k' in wan cannot be read"),
    ],
)
def test_what_cannot_be_computed_stops_the_run(settings, status, message, clips):
    assert message in ranks.train(*clips, *settings, config_dir=CONF, status=status).output

"""`nft`, against plain PyTorch and the stock pipelines."""

import functools
import json

import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from safetensors.torch import load_file

from tests.planning.test_planning import planned
from tests.support import families, language_families, papers, reference, rewards, tiny
from tests.support.marks import wide, wide_but
from tests.support.ranks import sample, train
from tests.tasks.test_denoiser_jobs import assert_matches, folder_of  # noqa: F401 (a fixture)

CAPTIONS = ["big cat", "red owl", "dog", "big red dog", "owl"]


@pytest.fixture
def job_of(folder_of, settings, tmp_path):  # noqa: F811
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(CAPTIONS))

    def make(family="sd15", *, lora=False):
        denoiser = "unet" if family in ("sd15", "sdxl", "ddpm") else "transformer"
        if family == "ddpm":
            tiny.tiny_ddpm().save_pretrained(tmp_path / "ddpm")
        path = tmp_path / "ddpm" if family == "ddpm" else folder_of(family)
        job = ["+experiment=nft", f"pipeline={family}", f"pipeline.path={path}"]
        job += [setting for setting in settings if not setting.startswith(("+experiment", "pipeline", "models"))]
        job += [f"data.path={prompts}", f"models.{denoiser}.lr={papers.RATE}", "models.old.ema=0.6"]
        job += [f"train.steps={rewards.STEPS}", f"train.batch_size={rewards.BATCH}", f"task.group_size={rewards.GROUP}"]
        job += ["task.steps=2", "task.timesteps=2", "task.beta=0.5", "task.max_advantage=1", "task.kl_weight=30"]
        job += [f"task.guidance={papers.GUIDANCE}", "+models.contrast._target_=tests.support.rewards.Contrast"]
        job += ["task.rewards=[tests.support.rewards.redness,contrast]", "task.reward_weights=[1,-0.5]"]
        job += ["roles.denoiser=lora", f"models.{denoiser}.lora={{rank: 2, targets: [to_q, to_v]}}"] * lora
        job += [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (family in ("sd3", "flux"))
        return job + [f"pipeline.prompt_tokens={language_families.PROMPT_TOKENS}"] * (
            family in language_families.FAMILIES
        )

    return make


@pytest.fixture(scope="module")
def by_the_paper(folder_of):  # noqa: F811
    @functools.cache
    def fit(name, lora):
        if name == "sd3":
            family = papers.Flow(reference.load(folder_of(name), kind=StableDiffusion3Pipeline))
        else:
            family = papers.NoisePrediction(reference.load(folder_of(name)))
        return rewards.nft(family, CAPTIONS, lora=lora), family

    return fit


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["dora", "lokr", "loha"])
def test_the_policy_and_its_ema_may_be_adapters_of_any_kind(kind, job_of, folder_of, monkeypatch):  # noqa: F811
    monkeypatch.setattr(reference, "add_lora", functools.partial(reference.add_lora, kind=kind))
    rows = rewards.nft(papers.NoisePrediction(reference.load(folder_of("sd15"))), CAPTIONS, lora=True)
    run = train(*job_of(lora=True), f"models.unet.lora.kind={kind}", "fsdp.small_params=0")
    assert run.losses == pytest.approx([row["loss"] for row in rows], rel=2e-4)


@pytest.mark.parametrize(
    ("family", "lora", "layout"),
    [
        ("sd15", False, "fsdp.strategy=grad_op"),
        ("sd3", True, "fsdp.activation_checkpointing=true"),
        wide("sd15", True, "fsdp.offload=true"),
        wide("sd3", False, "fsdp.strategy=replicate"),
        wide("sd15", False, "fsdp.engine=fsdp1"),
    ],
)
def test_it_follows_its_paper_on_any_layout_and_pays_for_each_rollout_once(
    family, lora, layout, job_of, by_the_paper, tmp_path
):
    """Groups span ranks and micro-steps. An epoch ends with one group, which leaves a rank without a row."""
    job, wanted = job_of(family, lora=lora), by_the_paper(family, lora)
    assert_matches(train(*job, f"output_dir={tmp_path / 'alone'}", ranks=1), *wanted)

    sharded = [*job, "fsdp.small_params=0", "fsdp.wrap_policy=whole", layout]
    environment = {rewards.CALLS: str(calls := tmp_path / "calls.jsonl")}
    train(*sharded, "train.micro_batch_size=2", "train.stop_at=2", environment=environment)
    run = train(*sharded, "train.micro_batch_size=1", "data.cache=true", environment=environment)
    assert_matches(run, *wanted)
    drawn = [CAPTIONS[index] for _, indices in rewards.grouped_batches(len(CAPTIONS)) for index in indices]
    assert sorted(map(json.loads, calls.read_text().splitlines())) == sorted(drawn)


@pytest.mark.parametrize(
    "family",
    wide_but(["qwen_image_edit"], ["sdxl", "flux", "ddpm", *sorted(language_families.FAMILIES.keys() - {"krea2"})]),
)
def test_it_trains_every_family_alike_on_one_and_two_ranks(family, job_of, images, tmp_path):
    job = [*job_of(family, lora=family != "ddpm"), "train.steps=2", "train.batch_size=3", "task.timesteps=1"]
    job += [f"data.path={images}", f"data.conditioning_path={images}"] * (family == "qwen_image_edit")
    job += ["task.rewards=[contrast]", "task.reward_weights=null", "validation.fraction=0.2"]
    alone = train(*job, f"output_dir={tmp_path / 'alone'}", ranks=1)
    # One rank decodes two images and the other one, with a sharded VAE: in rollouts, in validation and in samples.
    samples = "sample.every=2", "sample.steps=2", "sample.prompts=[owl]", "sample.per_prompt=3"
    job += ["fsdp.small_params=0", "fsdp.wrap_policy=whole", "data.cache=true", *samples] * (family != "ddpm")
    sharded = train(*job)
    for key in ("loss", "grad_norm", "metric/reward", "validation/reward"):
        assert sharded.metrics[-1][key] == pytest.approx(alone.metrics[-1][key], rel=2e-3)
    if family != "ddpm":
        adapter = load_file(alone.folder / "export" / "pytorch_lora_weights.safetensors")
        assert any(value.any() for name, value in adapter.items() if "lora_B" in name)


def test_a_group_shares_one_caption_and_sampling_imports_no_reward(job_of, tmp_path):
    folder = tiny.write_images(tmp_path / "images", 1)
    next(folder.glob("*.txt")).write_text("\n".join(CAPTIONS))
    job = *job_of(), f"data.path={folder}", "data.caption_per_line=true", "train.batch_size=3", "task.timesteps=1"
    run = train(*job, ranks=1, environment={rewards.CALLS: str(calls := tmp_path / "calls.jsonl")})
    groups = torch.tensor([CAPTIONS.index(json.loads(line)) for line in calls.read_text().splitlines()]).view(4, 3)
    assert (groups == groups[:, :1]).all()
    assert len(groups.unique()) > 1

    missing = "task.rewards=[not_installed.reward,contrast]"
    assert len(sample(run, missing, "sample.prompts=[owl]", "sample.steps=1", ranks=1)) == 2
    refused = train(*job, missing, f"output_dir={tmp_path / 'other'}", ranks=1, status=2)
    assert "not_installed.reward cannot be imported" in refused.output
    assert not refused.folder.exists()


def test_plan_holds_one_base_and_calls_no_reward_function(job_of, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv(rewards.CALLS, str(calls := tmp_path / "calls.jsonl"))
    job = "devices=2", "precision=fp32", "validation.fraction=0.2", "fsdp.strategy=replicate", "task.timesteps=1"
    shared = planned(capsys, *job_of(lora=True), *job)
    without_reference = planned(capsys, *job_of(lora=True), *job, "task.kl_weight=0")
    assert shared["models"].keys() - without_reference["models"].keys() == {"reference"}
    assert shared["device"]["weights"] == without_reference["device"]["weights"]
    assert shared["flops_per_sample"] > without_reference["flops_per_sample"]
    assert "validation" in shared["phases"]
    assert not calls.exists()

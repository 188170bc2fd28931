"""Whatever trains in plain PyTorch trains here: weights used outside their call, branches and buffers."""

from dataclasses import dataclass

import pytest
import torch

from tests.support import research
from tests.support.marks import wide
from tests.support.ranks import train
from tests.support.research import JOBS, RARER_JOBS, assert_match_plain_pytorch, settings_of
from trainer.sharding.transforms import checkpoint_eagerly

NEED_ALL_ROWS = ("batch_norm", "penalised_batch_norm")
ANY_ROWS = [job for job in JOBS if job not in NEED_ALL_ROWS]
EVERY_MODULE = "fsdp.wrap_policy=size", "fsdp.min_params=1"
LAYOUTS = {
    "defaults": (2, JOBS | RARER_JOBS, []),
    "a unit for each module, 3 ranks": (3, JOBS | RARER_JOBS, [*EVERY_MODULE, "backend.shared_memory=true"]),
    "grad_op, accumulation, prefetch": (
        2,
        [*ANY_ROWS, *RARER_JOBS],
        ["fsdp.strategy=grad_op", "train.micro_batch_size=1", "fsdp.prefetch=1"],
    ),
    "activation checkpointing": (2, JOBS, ["fsdp.activation_checkpointing=true"]),
    "replicate": (2, JOBS | RARER_JOBS, ["fsdp.strategy=replicate"]),
    "one device": (1, JOBS, []),
}
WIDE_LAYOUTS = {
    "whole": (2, JOBS, ["fsdp.wrap_policy=whole"]),
    "offload, accumulation": (2, ANY_ROWS, ["fsdp.offload=true", "train.micro_batch_size=2"]),
    "hybrid, accumulation": (4, ANY_ROWS, ["fsdp.strategy=hybrid", "fsdp.group_size=2", "train.micro_batch_size=1"]),
    "replicate, accumulation": (2, ANY_ROWS, ["fsdp.strategy=replicate", "train.micro_batch_size=1"]),
}


@pytest.mark.parametrize("layout", [*LAYOUTS, *(wide(name) for name in WIDE_LAYOUTS)])
def test_research_jobs_match_plain_pytorch(layout, tmp_path):
    ranks, jobs, settings = (LAYOUTS | WIDE_LAYOUTS)[layout]
    assert_match_plain_pytorch(jobs, tmp_path, *settings, ranks=ranks)


@pytest.mark.parametrize(
    "settings",
    [
        ["precision=bf16", "fsdp.activation_checkpointing=true"],
        ["precision=fp16", "precision.initial_scale=16", "fsdp.strategy=replicate"],
    ],
    ids=["bf16, sharded", "fp16, replicated"],
)
def test_they_follow_it_in_half_precision(settings, tmp_path):
    assert_match_plain_pytorch(JOBS, tmp_path, *settings, tolerance=4e-2)


def test_a_block_that_is_never_called_survives_accumulation_in_bf16(tmp_path):
    settings = "precision=bf16", "fsdp.strategy=grad_op", "train.micro_batch_size=1"
    assert_match_plain_pytorch(["uncalled_blocks"], tmp_path, *settings, *EVERY_MODULE, tolerance=4e-2)


def test_checkpointing_sees_the_device_of_a_block_that_is_called_by_keyword(monkeypatch):
    """torch restores the RNG state of that device, so that the recomputation draws the same dropout masks."""
    seen, infer = [], torch.utils.checkpoint._infer_device_type
    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *args: seen.append(infer(*args)) or "cpu")
    block = research.Block().to("meta")
    output = checkpoint_eagerly(block, block.forward, (), {"hidden": torch.empty(2, 4, device="meta")})
    output.sum().backward()
    assert set(seen) == {"meta"}


def test_buffers_resume_on_another_number_of_ranks(tmp_path):
    jobs = ["batch_norm", "spectral_norm", "running_mean"]
    train(*settings_of(jobs, tmp_path), "train.stop_at=2")
    assert "Resuming" in assert_match_plain_pytorch(jobs, tmp_path, ranks=3).output


def test_fsdp1_has_batch_norm_across_ranks_and_names_what_it_cannot_do(tmp_path):
    assert_match_plain_pytorch(["batch_norm", "running_mean"], tmp_path, "fsdp.engine=fsdp1", "fsdp.wrap_policy=whole")
    for job in ("called_children", "inner_feature"):
        run = train(
            *settings_of([job], tmp_path), "fsdp.engine=fsdp1", f"output_dir={tmp_path / f'{job} run'}", status=1
        )
        assert f"The loss uses {job} in a way" in run.output
        assert "fsdp.engine=fsdp2" in run.output
        assert "Traceback" not in run.output


@dataclass
class LateFeature(research.Research):
    """The same model, whose loss reads an inner feature only from the third step on."""

    def loss(self, models, batch, phase):
        return (research.inner_feature if self.step > 2 else research.plain)(models["clipped"], batch["images"])


@pytest.mark.smoke
def test_units_are_held_only_once_a_job_needs_it(tmp_path):
    settings = [*settings_of(["clipped"], tmp_path), f"task._target_={__name__}.LateFeature"]
    train(*settings, "train.stop_at=2")
    assert "stay gathered" not in (tmp_path / "run" / "train.log").read_text()
    run = train(*settings, f"output_dir={tmp_path / 'whole'}")
    assert (run.folder / "train.log").read_text().count("the loss reads a feature from inside") == 1
    assert torch.tensor(run.losses).isfinite().all()


def test_a_run_says_when_its_result_depends_on_the_layout(toy, tmp_path):
    run = train(*settings_of(["batch_norm"], tmp_path), "train.micro_batch_size=2", "train.steps=1", ranks=1)
    assert "note: BatchNorm in batch_norm sees one micro-step's rows" in run.output
    assert "Dropout" not in run.output
    settings = "models.first._target_=tests.support.toys.Stateful", "train.steps=1", f"output_dir={tmp_path / 'toy'}"
    assert "note: Dropout is on in first." in train(*toy, *settings, ranks=1).output

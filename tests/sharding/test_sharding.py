"""The faults that several models under FSDP are known for, on toy models whose right result is plain to see."""

import functools
import json

import pytest
import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import load_model
from torch.distributed.tensor import DTensor

from tests.support import reference, toys
from tests.support.compare import assert_identical, assert_metrics, assert_same_updates, weights_of
from tests.support.marks import wide_but
from tests.support.ranks import train
from tests.support.toys import assert_exported, fit, start
from trainer.optim.updater import Updater

ENGINES = ["fsdp.engine=fsdp2", "fsdp.engine=fsdp1"]


@pytest.mark.parametrize("engine", ENGINES)
def test_odd_model_and_a_frozen_one_between_two_trained_ones(engine, toy):
    models = start()
    train(*toy, engine, "train.stop_at=3")
    run = train(*toy, engine, ranks=3)
    assert_metrics(run, fit(models))
    assert_exported(run, models)


def test_checkpoints_cross_engines_with_their_averages(toy):
    models = start()
    average = EMAModel(models["first"].parameters(), decay=0.2)
    rows = fit(models, after_step=lambda: average.step(models["first"].parameters()))
    settings = [*toy, "models.first.ema=0.2"]
    train(*settings, "train.stop_at=2")
    train(*settings, "fsdp.engine=fsdp1", "train.stop_at=4", ranks=3)
    run = train(*settings, "fsdp.offload=true")
    assert_metrics(run, rows)
    average.copy_to(models["first"].parameters())
    assert_exported(run, models)


@pytest.mark.parametrize("layout", ["fsdp.strategy=full", "fsdp.strategy=grad_op", "fsdp.engine=fsdp1"])
def test_methods_other_than_forward(layout, toy):
    models = start()
    run = train(*toy, layout, "+task.kind=methods", "models.first.methods=[encode]", "train.micro_batch_size=1")
    assert_metrics(run, fit(models, toys.method_loss))
    assert_exported(run, models)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_with_no_gradient_is_named(engine, toy):
    run = train(*toy, engine, "+task.kind=forgets last", status=1)
    assert "last is marked as trained, but the loss gives it no gradient" in run.output
    assert run.metrics == []


def test_fsdp1_says_when_it_loses_gradients(toy):
    run = train(*toy, "fsdp.engine=fsdp1", "precision=bf16", "+task.kind=unused call", status=1)
    assert "FSDP1 lost gradients of first" in run.output


@pytest.mark.parametrize("engine", ENGINES)
def test_a_float_timestep_and_buffers_are_not_rounded_to_bf16(engine, toy):
    """The model itself asserts what it is given."""
    run = train(*toy, engine, "precision=bf16", "+task.kind=exact level")
    rows = fit(models := start())
    assert run.losses == pytest.approx([row["loss"] for row in rows], rel=5e-3)
    assert_same_updates(run.weights, weights_of(models), weights_of(start()), 0.03)


def test_one_clip_over_a_sharded_and_a_replicated_model(toy):
    modes = "models.first.mode=frozen", "models.middle.mode=train", "models.middle.lr=1", "models.last.lr=1"
    update = "optimizer=sgd", "optimizer.eps=null", "schedule.warmup_steps=0", "train.max_grad_norm=1", "train.steps=1"
    run = train(*toy, *modes, *update, "+task.kind=norms 3 and 4", "models.last.strategy=replicate")
    [row] = run.metrics
    assert [row["grad_norm/middle"], row["grad_norm/last"], row["grad_norm"]] == pytest.approx([3, 4, 5])
    models = start()
    models["middle"].bias.data[0] -= 3 * 0.2
    models["last"].bias.data[2] -= 4 * 0.2
    assert_exported(run, models)


def test_overflow_on_one_rank_skips_the_update_everywhere(toy, tmp_path):
    settings = *toy, "precision=fp16", "precision.initial_scale=64", "models.last.ema=0.5", "checkpoint.every=1"
    run = train(*settings, "+task.kind=overflows", "train.stop_at=3")
    assert [(row["skipped"], row["loss_scale"]) for row in run.metrics] == [(False, 64), (True, 64), (False, 32)]
    assert [row["lr/last"] for row in run.metrics] == pytest.approx([1e-2 / 3, 2e-2 / 3, 2e-2 / 3])
    first, second, third = (sorted(step.glob("*.distcp")) for step in sorted((run.folder / "checkpoints").iterdir()))
    assert [file.read_bytes() for file in first] == [file.read_bytes() for file in second]
    assert [file.read_bytes() for file in second] != [file.read_bytes() for file in third]


def test_a_model_stops_at_its_step(toy):
    models = start()
    run = train(*toy, "models.first.stop_at=2")
    assert_metrics(run, fit(models, names=lambda step: ("first", "last") if step < 2 else ("last",)))
    assert_exported(run, models)


def test_validation_uses_the_average_and_leaves_training_alone(toy):
    settings = *toy, "validation.fraction=0.3", "models.first.ema=0.9", "models.last.ema=0.9", "fsdp.strategy=grad_op"
    run = train(*settings, "validation.every=2", "train.micro_batch_size=1")
    once = train(*settings, f"output_dir={run.folder}-once", ranks=1)
    assert run.losses == pytest.approx(once.losses, abs=1e-6)
    torch.testing.assert_close(run.weights, once.weights, atol=2e-5, rtol=0)
    assert [row["step"] for row in run.metrics if "validation_loss" in row] == [2, 4, 6]
    models = start()
    for name, model in models.items():
        load_model(model, run.folder / "export" / name / "model.safetensors")
    held_out = sorted(range(10), key=lambda index: reference.seed_of("validation", index))[:3]
    wanted = toys.regression_loss(models, toys.POINTS[held_out]).mean().item()
    assert [r.metrics[-1]["validation_loss"] for r in (run, once)] == pytest.approx([wanted] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("target", "words"),
    [("torch.optim.Adafactor", "sharded parameters"), ("tests.support.toys.Normalised", "another result")],
)
def test_an_optimizer_that_differs_on_shards_is_refused(target, words, toy, tmp_path):
    assert words in train(*toy, f"optimizer._target_={target}", "optimizer.eps=null", status=2).output
    assert not (tmp_path / "run").exists()


def test_any_optimizer_that_passes_the_probe_trains_and_resumes(toy):
    settings = *toy, "optimizer._target_=torch.optim.RMSprop", "optimizer.args.alpha=0.9", "optimizer.momentum=0.5"
    train(*settings, "train.stop_at=2")
    resumed, unbroken = train(*settings, ranks=3), train(*settings, f"{toy[1]}-once", ranks=1)
    assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-5)
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=2e-5, rtol=0)
    assert resumed.losses != pytest.approx([row["loss"] for row in fit(start())], abs=1e-3)


def record_shares(folder, rank):
    def held(tensors):
        return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)

    def step(updater, optimizer, *arguments, take_step=Updater.step):
        take_step(updater, optimizer, *arguments)
        parameters = optimizer.param_groups[0]["params"]
        shares = [parameters, [p.grad for p in parameters if p.grad is not None]]
        shares.append([state["exp_avg"] for state in optimizer.state.values()])
        if not (folder / f"{rank}.json").exists():
            (folder / f"{rank}.json").write_text(json.dumps([held(tensors) for tensors in shares]))

    Updater.step = step


@pytest.mark.parametrize("engine", wide_but(["fsdp.engine=fsdp2"], ENGINES))
def test_each_rank_holds_its_share(engine, settings, base, tmp_path):
    train(*settings, engine, "train.steps=1", ranks=4, prepare=functools.partial(record_shares, tmp_path))
    whole = sum(parameter.numel() for parameter in reference.load(base).unet.parameters())
    shares = torch.tensor([json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)])
    assert shares.sum(0).tolist() == [whole] * 3
    assert shares.max() < 1.02 * whole / 4


def test_prefetching_crosses_models_and_changes_nothing(toy):
    """Validation runs on other weights between the steps, so a gather that was left over would show."""
    settings = *toy, "validation.fraction=0.3", "validation.every=1", "models.last.ema=0.9", "fsdp.small_params=0"
    run = train(*settings, "fsdp.prefetch=2", "profile=2")
    plain = train(*settings, f"output_dir={run.folder}-plain")
    for key in ("loss", "validation_loss"):
        assert [row[key] for row in run.metrics] == [row[key] for row in plain.metrics]
    assert_identical(run.weights, plain.weights)
    events = json.loads((run.folder / "profile" / "step-00000002-rank-0.json").read_text())["traceEvents"]
    starts = {event["name"]: event["ts"] for event in sorted(events, key=lambda event: -event.get("ts", 0))}
    assert starts["FSDP::forward_prefetch for last"] < starts["middle"]

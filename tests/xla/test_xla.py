"""Real torch-xla on virtual CPU devices, and FSDP on the oldest torch that the package allows."""

import functools
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support import stateful, wan
from tests.support.compare import assert_follows, assert_identical, assert_same_updates, difference
from tests.support.experiments import CASES, settings_of
from tests.support.processes import running, wait_for
from tests.support.ranks import command, exported_weights, sample, train
from trainer.training.step import Stepper

UNOPTIMISED = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}


def on_xla(*settings, devices=4, **options):
    return train(*settings, "backend=xla", f"devices={devices}", ranks=1, environment=UNOPTIMISED, **options)


def record_shares(file, rank):
    """After each step: how much of the UNet's weights and optimizer state each device holds."""

    def step(stepper, batch, take_step=Stepper.step):
        import torch_xla.distributed.spmd as xs

        metrics = take_step(stepper, batch)
        state, shares = stepper._optimizers["unet"].state, []
        for tensors in (list(state), [entries["exp_avg_sq"] for entries in state.values()]):
            shards = [xs.XLAShardedTensor(tensor).local_shards for tensor in tensors]
            shares.append(sum(each[0].data.numel() for each in shards) / sum(t.numel() for t in tensors))
        file.write_text(json.dumps(shares))
        return metrics

    Stepper.step = step


def test_fsdp2_on_torch_2_9(settings, expected):
    assert torch.__version__.startswith("2.9.")
    layout = "models.unet.strategy=grad_op", "models.text_encoder.strategy=replicate", "train.micro_batch_size=2"
    assert_follows(train(*settings, *layout), expected())


def test_the_average_of_uneven_shards_on_torch_2_9(toy, tmp_path):
    settings = *toy, "models.first.ema=0.5"
    whole = train(*settings, f"output_dir={tmp_path / 'whole'}", ranks=1)
    torch.testing.assert_close(train(*settings).weights, whole.weights)


def test_torchrun_takes_the_time_to_save_from_its_variable_on_torch_2_9(tmp_path):
    """With its own 30 s, this rank would get to the end."""
    rank = "--no-python", "sh", "-c", f"trap '' TERM; touch {tmp_path}/started; sleep 20; touch {tmp_path}/ended"
    torchrun = (
        sys.executable,
        "-m",
        "trainer.distributed.torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    with running(*torchrun, *rank, log=tmp_path / "log", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1") as agent:
        wait_for((tmp_path / "started").exists, agent, tmp_path / "log")
        agent.terminate()
        agent.wait(60)
    assert not (tmp_path / "ended").exists()


def test_matches_plain_pytorch_sharded_and_without_recompiling(settings, expected, tmp_path):
    run = on_xla(*settings, prepare=functools.partial(record_shares, tmp_path / "shares"))
    assert_follows(run, expected(), tolerance=1e-4)
    assert json.loads((tmp_path / "shares").read_text()) == pytest.approx([1 / 4] * 2, rel=0.02)
    compilations = [row["compilations"] for row in run.metrics]
    assert compilations[0] > 0
    assert set(compilations[2:]) == {compilations[2]}


def test_a_run_moves_between_engines(settings, expected):
    train(*settings, "train.stop_at=2")
    layout = "models.unet.strategy=hybrid", "fsdp.group_size=2", "models.text_encoder.strategy=replicate"
    run = on_xla(*settings, *layout, "train.stop_at=6", "train.micro_batch_size=1", "checkpoint.every=5")
    shutil.rmtree(run.folder / "checkpoints" / "step-00000006")  # to go on from step 5, saved in the background
    run = train(*settings, "fsdp.engine=fsdp1", "train.stop_at=8")
    assert "step-00000005" in run.output
    assert_follows(train(*settings), expected(), tolerance=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_every_experiment(name, settings, base, images, tmp_path):
    case = CASES[name](base, images, tmp_path / "data")
    recomputing = f"fsdp.activation_checkpointing={name in ('lora_and_ema', 'llava', 'vae')}"
    case.check(on_xla(*settings_of(case, settings), recomputing, devices=2), tolerance=1e-4)


def test_bf16_with_caches_samples_and_validation(settings, base, tmp_path):
    settings = [*settings, "train.steps=2", "data.cache=true", "validation.fraction=0.2", "models.unet.ema=0.5"]
    settings += ["sample.every=2", "sample.steps=2", "sample.prompts=red cat", "models.text_encoder.mode=frozen"]
    run, plain = on_xla(*settings, "precision=bf16", devices=2), train(*settings, f"output_dir={tmp_path / 'plain'}")
    assert run.losses == pytest.approx(plain.losses, rel=2e-2)
    assert run.losses != pytest.approx(plain.losses, rel=1e-6)
    assert_same_updates(run.weights, plain.weights, exported_weights(base), 0.5)
    assert run.metrics[-1]["validation_loss"] == pytest.approx(plain.metrics[-1]["validation_loss"], rel=2e-2)
    assert len(list(run.folder.glob("samples/*.png"))) == 2
    drawn = sample(plain, "backend=xla", "devices=2", ranks=1, environment=UNOPTIMISED)
    assert max(map(difference, drawn, sample(plain))) <= 1


# In lcm, another micro-batch size on the CPU moves a weight by 1e-4, and a decay of 0.55 by 2e-2.
@pytest.mark.parametrize(
    ("job", "tolerance"), [("lcm models.target.ema=0.5", 1e-3), ("dmd2 roles.denoiser=lora task.steps=1", 1e-4)]
)
def test_copies_of_a_model(job, tolerance, settings, tmp_path):
    def trained(run):
        return load_file(run.folder / "export" / "pytorch_lora_weights.safetensors") if "lora" in job else run.weights

    kept = [setting for setting in settings if not setting.startswith(("+experiment", "models"))]
    settings = [*f"+experiment={job}".split(), *kept, "train.steps=5", "models.unet.lr=0.01"]
    run, on_cpu = on_xla(*settings, devices=2), train(*settings, f"output_dir={tmp_path / 'cpu'}", ranks=1)
    assert run.losses == pytest.approx(on_cpu.losses, rel=1e-3)
    torch.testing.assert_close(trained(run), trained(on_cpu), atol=tolerance, rtol=0)


def test_two_experts_on_clips(settings, tmp_path):
    model, (clips, captions) = wan.Model.saved("experts", tmp_path / "model"), wan.write_clips(tmp_path / "clips", 5)
    settings = *model.settings(settings), f"data.path={tmp_path / 'clips'}", "roles.text_encoders=frozen"
    assert_follows(on_xla(*settings, devices=2), wan.fit(model, clips, captions, model.denoisers), tolerance=1e-4)


def test_parts_have_their_own_rates(toy, tmp_path):
    settings = *toy, "models.first.parts={slow: {match: [scale, bias], lr: 1e-3, weight_decay: 1.0}}"
    on_xla(*settings, "train.stop_at=3")
    on_cpu = train(*settings, f"output_dir={tmp_path / 'cpu'}", ranks=1)
    torch.testing.assert_close(on_xla(*settings).weights, on_cpu.weights, atol=1e-5, rtol=0)


def test_a_step_that_is_not_finite_is_skipped(toy, tmp_path):
    settings = *toy, "task._target_=tests.support.toys.BadRows", "+task.at=[3]", "models.last.ema=0.5"
    run = on_xla(*settings, devices=2)
    assert [row["step"] for row in run.metrics if row["skipped"]] == [3]
    torch.testing.assert_close(run.weights, train(*settings, f"output_dir={tmp_path / 'cpu'}", ranks=1).weights)


def test_resume_is_bit_identical(toy, tmp_path):
    settings = *toy, "models.first.ema=0.5", "optimizer=sgd", "optimizer.eps=null", "optimizer.momentum=0.9"
    hybrid = *settings, "models.first.strategy=hybrid", "fsdp.group_size=3"
    on_xla(*hybrid, "train.stop_at=3", devices=6)
    resumed, unbroken = on_xla(*hybrid, devices=6), on_xla(*hybrid, f"output_dir={tmp_path / 'once'}", devices=6)
    assert_identical(resumed.weights, unbroken.weights)
    on_cpu = train(*settings, f"output_dir={tmp_path / 'cpu'}")
    assert resumed.losses == pytest.approx(on_cpu.losses, abs=1e-5)
    torch.testing.assert_close(resumed.weights, on_cpu.weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "setting", ["precision=fp16", "fsdp.offload=true", "fsdp.engine=fsdp1", "models.unet.compile=true"]
)
def test_what_xla_cannot_do_is_refused(setting, settings, capsys):
    command(*settings, "backend=xla", setting, status=2)
    assert "backend=xla" in capsys.readouterr().err


def test_state_leaves_the_padding_of_a_short_batch_out(tmp_path):
    xla = {"ranks": 1, "environment": UNOPTIMISED}
    layout, jobs = ("backend=xla", "devices=2"), ["codebook", "act_norm", "batch_norm"]
    stateful.assert_all_match(stateful.train_jobs(jobs, tmp_path, *layout, **xla), jobs, tolerance=1e-2)
    run = stateful.train_jobs(["codebook"], tmp_path / "other", *layout, declared=False, status=1, **xla)
    assert "codebook.blocks.0.inner.codes would count the padding" in run.output


def test_state_under_fsdp2_on_torch_2_9(tmp_path):
    run = stateful.train_jobs(stateful.JOBS, tmp_path, "precision=bf16", "fsdp.activation_checkpointing=true")
    stateful.assert_all_match(run, stateful.JOBS, tolerance=6e-2)

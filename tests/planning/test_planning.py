"""`plan` against real steps, and the figures that a run reports about its own work."""

import functools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from tests.support import tiny
from tests.support.compare import assert_follows, assert_metrics, assert_same_updates, weights_of
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import command, train
from tests.support.toys import assert_exported, fit, start
from trainer.training.passes import FlopCounter
from trainer.training.step import Stepper


def planned(capsys, *arguments, status=0):
    capsys.readouterr()
    command("plan", *arguments, "--json", status=status)
    return json.loads(capsys.readouterr().out)


def record_collectives(file, rank):
    """Of the last step, where they leave the rank."""
    calls, sizes = Counter(), Counter()

    def counting(name, call, size_of):
        def counted(*args, **kwargs):
            calls[name] += size_of(*args, **kwargs) > 0
            sizes[name] += size_of(*args, **kwargs)
            return call(*args, **kwargs)

        return counted

    for name, function, key in (
        ("all_gather", "all_gather_single", "output_tensor"),
        ("reduce_scatter", "reduce_scatter_single", "input"),
        ("all_reduce", "all_reduce", None),
    ):
        size_of = functools.partial(lambda *args, key, **kwargs: kwargs.get(key, args and args[0]).nbytes, key=key)
        setattr(torch.distributed, function, counting(name, getattr(torch.distributed, function), size_of))

    def step(stepper, batch, take_step=Stepper.step):
        calls.clear()
        sizes.clear()
        metrics = take_step(stepper, batch)
        if rank == 0:
            file.write_text(json.dumps([calls, sizes]))
        return metrics

    Stepper.step = step


@pytest.mark.parametrize(
    "layout",
    [
        wide(["precision=bf16", "fsdp.small_params=0", "train.batch_size=13", "train.micro_batch_size=1"]),
        ["models.unet.strategy=grad_op", "models.text_encoder.strategy=replicate", "train.micro_batch_size=2"],
    ],
)
def test_collectives_and_checkpoint_size_equal_a_real_run(layout, settings, tmp_path, capsys):
    plan = planned(capsys, *settings, *layout, "devices=2")
    run = train(*settings, *layout, "train.steps=2", prepare=functools.partial(record_collectives, tmp_path / "seen"))
    assert [plan["collectives"], plan["communicated"]] == json.loads((tmp_path / "seen").read_text())
    stored = torch.distributed.checkpoint.FileSystemReader(run.folder / "checkpoints" / "step-00000002").read_metadata()
    assert plan["checkpoint"] == sum(4 * entry.size.numel() for entry in stored.state_dict_metadata.values())


@pytest.mark.smoke
def test_budget_gives_overrides_that_fit_or_says_that_none_do(toy, capsys):
    settings = "--config-dir", Path(__file__).parents[1] / "conf", *toy, "devices=3", "train.batch_size=3000"
    roomy = planned(capsys, *settings, "--budget=1GB")
    assert "models.first.strategy=replicate" in roomy["overrides"]
    tight = planned(capsys, *settings, f"--budget={roomy['peak'] / 3e6:f}MB", "models.last.strategy=full")
    assert tight["peak"] <= tight["budget"]
    assert not any(override.startswith("models.last.strategy") for override in tight["overrides"])
    again = planned(capsys, *settings, *tight["overrides"], "models.last.strategy=full")
    assert again["peak"] == pytest.approx(tight["peak"], abs=64), "but for a few scalars that an earlier trace left"
    assert not planned(capsys, *settings, "--budget=0.00001MB", status=1)["fits"]


def test_a_built_in_family_is_planned_offline(tmp_path):
    arguments = (
        "plan",
        "+experiment=sd_unet_te",
        "pipeline=sd15",
        "devices=8",
        "--nodes=8",
        "data.cache=true",
        "sample.every=0",
        "--json",
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    plan = json.loads(subprocess.check_output([sys.executable, "-m", "trainer", *arguments], env=offline))
    assert plan["models"].keys() == {"unet", "text_encoder"}
    assert plan["device"]["optimizer"] == pytest.approx(8 * (859_520_964 + 123_060_480) / 64, rel=0.02)
    assert plan["peak"] < 4 * 859_520_964, "no device holds a whole model"


def test_flops_agree_with_torchs_counter():
    unet, encoder = tiny.tiny_unet(), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def loss():
        return unet(torch.ones(2, 4, 4, 4), 5, encoder(torch.ones(2, 6, 8, requires_grad=True))).sample.sum()

    with FlopCounter() as ours:
        loss()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as theirs:
        loss().backward()
    assert ours.total == theirs.get_total_flops()


def test_profile_and_utilisation(toy):
    run = train(*toy, "profile=2", "backend.peak_tflops=1e-6")
    trace = json.loads((run.folder / "profile" / "step-00000002-rank-1.json").read_text())
    assert {"first", "middle", "last"} <= {event.get("name") for event in trace["traceEvents"]}
    row = run.metrics[1]
    # Four 3x3 products a sample, with gradients of 1, 2, 1 and 2 of their operands.
    assert row["flops_per_second"] / row["samples_per_second"] == pytest.approx(2 * 9 * (4 + 6))
    assert row["utilisation"] == pytest.approx(row["flops_per_second"] / 2e6)


def compile_scalar_code(rank):
    """Which spares Inductor from trying out each of the processor's vector instruction sets."""
    torch._inductor.config.cpp.vec_isa_ok = False


@pytest.mark.slow
def test_fsdp_compile_on_two_ranks_matches_plain_pytorch(toy):
    run = train(*toy, "fsdp.compile=true", "profile=2", prepare=compile_scalar_code)
    assert_metrics(run, fit(models := start()))
    assert_exported(run, models)
    events = json.loads((run.folder / "profile" / "step-00000002-rank-1.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Torch-Compiled Region") for event in events) == 4


@pytest.mark.wide
def test_a_compiled_run_matches_an_eager_one(toy):
    run = train(*toy, "models.first.compile=true", "models.first.activation_checkpointing=true", "profile=2")
    assert_metrics(run, fit(models := start()))
    assert_exported(run, models)
    assert "Compiled" in (run.folder / "profile" / "step-00000002-rank-0.json").read_text()


@pytest.mark.wide
def test_fsdp_compile_reaches_every_model_on_one_device_in_bf16(toy):
    """`middle` and `last` have no blocks, and are compiled whole."""
    run = train(*toy, "fsdp.compile=true", "precision=bf16", "profile=2", ranks=1)
    rows = fit(models := start())
    assert run.losses == pytest.approx([row["loss"] for row in rows], rel=1e-2)
    assert_same_updates(run.weights, weights_of(models), weights_of(start()), 0.03)
    events = json.loads((run.folder / "profile" / "step-00000002-rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Torch-Compiled Region") for event in events) == 4


def check_layouts(stepper):
    def check(convolution, args, output):
        assert args[0].is_contiguous(memory_format=torch.channels_last)
        assert not args[0].is_contiguous()
        print("channels come last", flush=True)

    stepper._engine.root["unet"].conv_out.register_forward_hook(check)


@pytest.mark.wide
def test_channels_last_changes_no_result(settings, expected):
    layout = "backend.channels_last=true", "models.unet.activation_checkpointing=true", "models.vae.strategy=replicate"
    run = train(*settings, *layout, "models.vae.mode=train", prepare=BeforeStep(10, 0, check_layouts))
    assert "channels come last" in run.output
    assert_follows(run, expected(trained=("unet", "text_encoder", "vae")))


def test_the_optimizers_state_is_counted_once(capsys):
    frugal = "backend=cpu", "devices=1", "train.batch_size=1", "fsdp.activation_checkpointing=true"
    device = planned(capsys, "+experiment=sd_unet_te", *frugal)["device"]
    assert device["activations"] < device["optimizer"] / 4


def test_repa_is_planned_without_a_download(base, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    family = "pipeline=sd15", f"pipeline.path={base}", f"data.resolution={tiny.SIDE}"
    plan = planned(capsys, "+experiment=repa", *family, "train.batch_size=1")
    assert sum(unit["parameters"] for unit in plan["models"]["encoder"]["units"]) == 86_580_480


def count_flops(file, rank):
    """Of each sample of the last step. torch has no formula for the CPU's attention, so it gets flash attention's."""
    aten = torch.ops.aten
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
            *shapes[:4]
        ),
    }

    def step(stepper, batch, take_step=Stepper.step):
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            queued = take_step(stepper, batch)
        file.with_suffix(f".{rank}").write_text(str(counter.get_total_flops() / len(batch.slots)))
        return queued

    Stepper.step = step


@pytest.mark.parametrize("ranks", [1, wide(2)])
def test_planned_flops_are_those_of_a_real_run(ranks, settings, expected, tmp_path, capsys):
    """With a short last micro-step, and some of the blocks recomputed."""
    whole = *settings, "train.batch_size=7", "train.micro_batch_size=3", "models.unet.activation_checkpointing=true"
    some = *whole, "models.unet.recomputed_blocks=2"
    none, planned_some, planned_all = (
        planned(capsys, *each, f"devices={ranks}")["flops_per_sample"] for each in (whole[:-1], some, whole)
    )
    run = train(*some, ranks=ranks, prepare=functools.partial(count_flops, tmp_path / "flops"))
    counted = sum(float(file.read_text()) for file in tmp_path.glob("flops.*"))
    assert planned_some == pytest.approx(counted, rel=1e-6)
    assert none < planned_some < planned_all
    assert_follows(run, expected(batch_size=7))


QWEN_LORA = (
    *("+experiment=sd_unet_te", "pipeline=qwen_image", "roles.denoiser=lora", "roles.text_encoders=frozen"),
    *("models.transformer.quantize=nf4", "train.batch_size=1", "data.resolution=512", "--caption-tokens=30"),
)


@pytest.mark.wide
def test_an_encoder_that_is_larger_than_the_card_must_be_offloaded_to_fill_its_cache(capsys):
    fixed = planned(
        capsys, *QWEN_LORA, "data.cache=true", "models.text_encoder.offload=false", "--budget=16GB", status=1
    )
    assert fixed["peak"] == fixed["phases"]["caching text_encoder"] > 16e9
    assert "models.text_encoder.offload=true" in planned(capsys, *QWEN_LORA, "--budget=16GB")["overrides"]


def test_the_peak_is_that_of_the_largest_phase(settings, capsys):
    job = "+experiment=dreambooth", *settings[1:], "task.instance_prompt=a", "task.class_prompt=b", "data.cache=true"
    job = *job, "roles.denoiser=lora", "roles.text_encoders=frozen", "validation.fraction=0.2", "sample.every=5"
    plan = planned(capsys, *job, "devices=1", "fsdp.activation_checkpointing=true", "train.batch_size=1")
    phases = plan["phases"]
    assert phases.keys() == {
        "training",
        "caching vae",
        "caching text_encoder",
        "class images",
        "validation",
        "sampling",
    }
    assert plan["peak"] == max(phases.values())
    assert min(phases["validation"], phases["sampling"]) > plan["device"]["weights"] > 0

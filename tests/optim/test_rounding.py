"""bf16 master weights make fp32's progress in every optimizer, resume exactly, and stay equal on all ranks."""

import functools
import math
import pkgutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.optim import jobs
from tests.support.compare import assert_identical
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import config_of, train
from trainer.errors import InputError
from trainer.optim.rounding import stochastic_rounding
from trainer.sharding.shards import local
from trainer.training.optimizers import HIDDEN, PRESETS

BF16 = "precision=bf16", "precision.master=bf16"


class OutOfPlace(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - self.defaults["lr"] * parameter.grad


class ThroughFp32(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = (parameter.data.float() - self.defaults["lr"] * parameter.grad).to(parameter.dtype)


def preset(name, **options):
    def make(parameters, lr):
        optimizer = pkgutil.resolve_name(PRESETS[name])([{"params": parameters, HIDDEN: True}], lr=lr, **options)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make


def torchaos(parameters, lr):
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters, lr)


OPTIMIZERS = {
    "adamw": preset("adamw", fused=True),
    "adamw, foreach": preset("adamw", foreach=True, amsgrad=True),
    "sgd": preset("sgd", fused=True, momentum=0.5),
    "prodigy": lambda parameters, lr: preset("prodigy", d0=lr, growth_rate=1.0, d_coef=1e-9)(parameters, 1.0),
    **{name: preset(name) for name in ("adam", "adafactor", "muon", "schedule_free", "adamw8bit")},
    **{name: getattr(torch.optim, name) for name in ("RMSprop", "NAdam", "Adamax", "Adagrad")},
    "torchao's, compiled": torchaos,
    "out of place": OutOfPlace,
    "through fp32": ThroughFp32,
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_updates_far_below_a_weights_precision_add_up_as_in_fp32(make):
    generator = torch.Generator().manual_seed(0)
    start = (0.1 + 0.1 * torch.rand(256, 320, generator=generator)).bfloat16()  # spaced by 5e-4 or more
    gradient = torch.randn(start.shape, generator=generator).sign()
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        optimizer = make([weight := nn.Parameter(start.to(dtype, copy=True))], lr=5e-5)
        for step in range(12):
            weight.grad = gradient.to(dtype, copy=True)
            # fp32 goes through it too, and must not notice.
            with stochastic_rounding(1000 * step, weight.numel()):
                optimizer.step()
        moved.append(((start.float() - weight.detach().float()) * gradient).mean().item())
    assert moved[0] > 1e-5
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


def test_a_second_moment_decays():
    weight = nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for step in range(201):
        weight.grad = torch.full_like(weight, float(step == 0))
        with stochastic_rounding(1000 * step, weight.numel()):
            optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].float().mean() == pytest.approx(0.001 * 0.999**200, rel=0.01)


def test_exact_results_are_kept_in_any_shape():
    special = torch.tensor([0.0, math.inf, -math.inf, 1.0, -3.0, 1e-38]).bfloat16()
    every_bit = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)
    mixed = [torch.ones(3), torch.ones(0, 3).bfloat16(), torch.ones(1, 400, 300).bfloat16().mT, special.clone()]
    row = torch.arange(400.0).remainder(7)
    expected = [tensor * 2 for tensor in mixed]
    with stochastic_rounding(0, 0):
        torch._foreach_mul_(mixed, [2.0] * 4)
        summed, not_numbers = torch.add(mixed[2], row.bfloat16(), alpha=2), every_bit.repeat(50).bfloat16()
    assert_identical(mixed, expected)
    assert_identical(summed, (expected[2] + 2 * row).bfloat16())
    assert not_numbers.isnan().all()


MODELS = {name: [f"optimizer.name={name}", "ema=0.5"] for name in ("adamw", "sgd", *jobs.PRESETS)}
MODELS["stock"] = ["optimizer._target_=torch.optim.RMSprop"]


def compare_copies(stepper):
    engine = stepper._engine
    for name in engine.root.trained:
        weights = torch.cat([local(p).detach().flatten() for p in engine.trained_parameters(name)])
        assert weights.dtype == torch.bfloat16
        dist.all_gather_object(everyones := [None] * engine.world.size, weights)
        assert torch.equal(weights, everyones[(engine.world.rank + engine.plans[name].shards) % engine.world.size])
    print("the copies agree", flush=True)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, [f"+models.{name}.strategy=replicate" for name in ("adamw", "muon", "stock")]),
        wide(4, ["fsdp.strategy=hybrid", "fsdp.group_size=2"]),
        wide(3, ["fsdp.offload=true"]),
        wide(2, ["fsdp.engine=fsdp1", "+models.adamw.strategy=replicate"]),
    ],
)
def test_a_resume_is_exact_and_copies_stay_equal(ranks, layout, tmp_path):
    names = ("adamw", "sgd", "schedule_free", "stock") if "fsdp.engine=fsdp1" in layout else MODELS
    job = functools.partial(jobs.job, **{name: MODELS[name] for name in names})
    unbroken = train(*job(tmp_path / "once"), *BF16, *layout, ranks=ranks, prepare=BeforeStep(8, None, compare_copies))
    assert "the copies agree" in unbroken.output
    assert "rounded at random" in unbroken.output
    train(*job(tmp_path / "twice"), *BF16, *layout, "train.stop_at=4", ranks=ranks)
    resumed = train(*job(tmp_path / "twice"), *BF16, *layout, ranks=ranks)
    assert resumed.losses == unbroken.losses
    assert_identical(resumed.weights, unbroken.weights)


def test_a_run_and_its_average_move_as_with_fp32_masters(tmp_path):
    def movement(*precision):
        settings = jobs.job(tmp_path / precision[-1], net=["ema=0.9"])
        run = train(*settings, "models.net.lr=3e-5", "schedule=constant", "train.steps=100", *precision, ranks=1)
        return run.weights["net.wide.weight"].float()

    start = jobs.fit("net", lambda model: [], steps=0).model.wide.weight.detach()
    exact = movement("precision=bf16", "precision.master=fp32") - start
    rounded = movement(*BF16) - start.bfloat16().float()
    assert (rounded * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.1)


def test_xla_refuses_bf16_masters():
    with pytest.raises(InputError, match=r"precision\.master=bf16 does not work with backend=xla"):
        config_of("+experiment=sd_unet_te", "backend=xla", *BF16)


@pytest.mark.wide
def test_the_compiled_8_bit_step_that_gpus_take_is_rounded_too():
    from trainer.optim import adamw8bit

    optimizer = adamw8bit.AdamW8bit([weight := nn.Parameter(torch.full((256, 256), 0.75).bfloat16())], 1e-4)
    optimizer._step_blocks = adamw8bit._compiled_step
    for step in range(10):
        weight.grad = torch.ones_like(weight)
        with stochastic_rounding(1000 * step, weight.numel()):
            optimizer.step()
    assert 0.75 - weight.float().mean().item() == pytest.approx(1e-3, rel=0.05)

"""Models that are not sharded: plain parameters, with the results of sharded ones."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tests.support import toys
from tests.support.compare import assert_follows, assert_metrics, assert_same_updates, weights_of
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import exported_weights, train
from trainer.sharding import replicas
from trainer.sharding.engine import Engine


def check_plain(names, stepper):
    root = stepper._engine.root
    for name in names:
        assert {type(parameter) for parameter in root[name].parameters()} == {nn.Parameter}
        assert not any(isinstance(module, FSDPModule) for module in root[name].modules())
    assert isinstance(root, FSDPModule) == (len(names) < 3)
    assert {parameter.dtype for parameter in root["unet"].parameters() if not parameter.requires_grad} == {
        torch.bfloat16
    }
    assert {parameter.dtype for parameter in root["unet"].parameters() if parameter.requires_grad} == {torch.float32}


@pytest.mark.parametrize(
    ("ranks", "layout", "plain"),
    [
        (1, [], ("unet", "text_encoder", "vae")),
        (2, ["fsdp.strategy=replicate"], ("unet", "text_encoder", "vae")),
        (2, ["models.unet.strategy=replicate"], ("unet", "vae")),
    ],
)
def test_no_hooks_and_no_dtensors(ranks, layout, plain, settings):
    check = BeforeStep(2, None, functools.partial(check_plain, plain))
    train(*settings, *layout, "models.unet.mode=lora", "precision=bf16", "train.steps=2", ranks=ranks, prepare=check)


def with_small_buckets(rank):
    """Prints how many all-reduces each backward pass has started before it reaches the first model."""
    replicas.BUCKET_PARAMETERS, started = 1500, []
    all_reduce = torch.distributed.all_reduce

    def counted(*args, **kwargs):
        started.append(kwargs.get("async_op", False))
        return all_reduce(*args, **kwargs)

    def backward(engine, loss, backward=Engine.backward):
        started.clear()
        weight = next(engine.root["unet"].conv_in.parameters())
        weight.register_hook(lambda _: print(f"rank {rank} overlaps {sum(started)}.", flush=True))
        backward(engine, loss)

    torch.distributed.all_reduce, Engine.backward = counted, backward


def test_the_all_reduce_overlaps_the_last_backward_pass(settings, expected):
    layout = "fsdp.strategy=replicate", "train.micro_batch_size=2", "fsdp.activation_checkpointing=true"
    run = train(*settings, *layout, prepare=with_small_buckets)
    first, last = [int(line.split()[-1][:-1]) for line in run.output.splitlines() if "rank 0 overlaps" in line][:2]
    assert first == 0
    assert last > 5
    assert_follows(run, expected())


@pytest.mark.parametrize("precision", [wide("bf16"), "fp16"])
def test_half_precision_equals_fsdps(precision, settings, base, tmp_path):
    """The same casts, products and fp32 sums. FSDP's hooks only reorder the sums of activations' gradients."""
    settings = *settings, f"precision={precision}", "precision.initial_scale=256", "train.steps=2"
    settings = *settings, "train.micro_batch_size=2", "fsdp.activation_checkpointing=true", "models.vae.mode=train"
    replicated = train(*settings, "fsdp.strategy=replicate", prepare=with_small_buckets)
    sharded = train(*settings, f"output_dir={tmp_path / 'sharded'}")
    assert replicated.losses[0] == sharded.losses[0]
    assert replicated.metrics[0]["grad_norm"] == pytest.approx(sharded.metrics[0]["grad_norm"], rel=2e-4)
    assert replicated.losses == pytest.approx(sharded.losses, rel=1e-3)
    assert_same_updates(
        replicated.weights, sharded.weights, exported_weights(base), {"bf16": 0.1, "fp16": 0.02}[precision]
    )


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), (3, ["fsdp.strategy=replicate", "train.micro_batch_size=1"])])
def test_tied_and_unused_parameters(ranks, layout, toy):
    train(*toy, *layout, "train.stop_at=2", ranks=ranks)
    train(*toy, "train.stop_at=4")
    run = train(*toy, *layout, ranks=ranks)
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
def test_a_task_that_recomputes_by_reentrant_checkpoints(precision, tolerance, toy):
    run = train(*toy, "fsdp.strategy=replicate", "+task.kind=reentrant", f"precision={precision}")
    rows = toys.fit(models := toys.start(), toys.twice_loss)
    assert run.losses == pytest.approx([row["loss"] for row in rows], rel=tolerance)
    assert_same_updates(run.weights, weights_of(models), weights_of(toys.start()), 5 * tolerance)


def test_a_model_may_change_its_weights_in_place():
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=1.0), nn.Linear(4, 4))
    bucket = replicas.Bucket(
        [*model.parameters()], replicas.homes_of(model), torch.bfloat16, torch.float32, lambda *_: None
    )
    bucket.lend(training=True)
    model(torch.arange(5)).sum().backward()
    assert bucket.used == (True,) * 3


def test_a_unit_size_on_one_device_is_reported(toy):
    assert "nothing is sharded on one device" in train(*toy, "fsdp.unit_params=9", "train.steps=1", ranks=1).output


def test_a_mode_that_a_task_sets_lasts_for_one_step(toy):
    assert len(train(*toy, "+task.kind=evaluates", ranks=1).metrics) == 6


def test_ranks_that_use_different_parameters_are_stopped(toy):
    run = train(*toy, "+task.kind=branches", "fsdp.strategy=replicate", status=1)
    assert "use the same parameters" in run.output
    assert run.metrics == []


@pytest.mark.parametrize("seed", range(10))
def test_buckets_sum_the_gradients_that_autograd_gives(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(replicas, "BUCKET_PARAMETERS", rng.choice([1, 40, 1000]))
    model = nn.ParameterList(torch.randn([rng.randint(1, 9) for _ in range(rng.randint(1, 3))]) for _ in range(8))
    model.append(model[0])
    homes, masters = replicas.homes_of(model), list(model.parameters())
    made = [
        replicas.Bucket(part, homes, torch.bfloat16, torch.float32, lambda bucket, complete: bucket.take_back())
        for part in replicas.in_buckets(masters)
    ]
    passes = [rng.sample(range(9), rng.randint(1, 6)) for _ in range(3)]
    wanted = {}
    for used in passes:
        copies = {master: master.detach().bfloat16().requires_grad_() for master in masters}
        sum(copies[model[at]].square().sum() for at in used).backward()
        wanted |= {m: wanted.get(m, 0) + copy.grad.float() for m, copy in copies.items() if copy.grad is not None}
        for bucket in made:
            bucket.lend(training=True)
        sum(model[at].square().sum() for at in used).backward()
        for bucket in made:
            bucket.take_back()
    for bucket in made:
        if bucket.used:
            bucket.give_gradients_to_masters()
    assert model[0] is model[8] is masters[0]
    torch.testing.assert_close([m.grad for m in masters], [wanted.get(m) for m in masters], atol=0, rtol=0)

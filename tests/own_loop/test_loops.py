"""Users' loops under `trainer.shard`, against the same loops in plain PyTorch."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainer
from tests.own_loop.scripts import Plain, Tower, assert_same, gan, habits, joined, outcome, regression, rows, sharded
from tests.support.ranks import run_function

MIXED = {
    "strategy": {"encoder": "replicate", "head": "grad_op", "frozen": "full"},
    "wrap_policy": {"head": "size", "frozen": "whole"},
    "min_params": 20,
    "activation_checkpointing": {"encoder": True, "head": True},
    "offload": {"frozen": True},
}


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (1, {"offload": True}),
        (2, MIXED),
        (2, {"strategy": "replicate"}),
        (3, {"offload": True}),
        (2, {"strategy": "hybrid", "group_size": 2, "find_unused_parameters": True}),
    ],
)
def test_two_trained_models_and_a_frozen_one(ranks, options):
    assert_same(sharded(regression, ranks, **options), regression(Plain))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
@pytest.mark.parametrize(("ranks", "options"), [(1, {"activation_checkpointing": True}), (2, MIXED)])
def test_half_precision_follows_autocast_and_the_loss_scaler(precision, tolerance, ranks, options):
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    found = sharded(regression, ranks, precision=precision, optimizer=sgd, **options)
    assert_same(found, regression(Plain, precision=precision, optimizer=sgd), tolerance)
    assert not torch.equal(found["losses"], regression(Plain, optimizer=sgd)["losses"])


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"clears": False}),
        (2, {"clears": False, "activation_checkpointing": {"generator": True}}),
        (2, {"strategy": "replicate", "freezes": True}),
        (3, {"freezes": True}),
    ],
)
def test_a_gan_with_two_optimizers(ranks, options):
    assert_same(sharded(gan, ranks, **options), gan(Plain))


@pytest.mark.parametrize(("script", "before", "after"), [(regression, 3, 1), (gan, 1, 2), (gan, 2, 3)])
def test_a_resume_in_mid_epoch_on_another_count(script, before, after, tmp_path):
    first = sharded(script, before, tmp_path, 5, asynchronous_checkpoints=True)
    assert_same(joined(first, sharded(script, after, tmp_path)), script(Plain))


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "full"), (2, "replicate"), (3, "full")])
def test_weights_can_be_used_between_the_calls(ranks, strategy):
    assert_same(sharded(habits, ranks, strategy=strategy), habits(Plain))


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.NAdam])
def test_any_optimizer_steps_a_sharded_and_a_plain_model_together(optimizer, tmp_path):
    options = {"optimizer": optimizer, "strategy": {"head": "replicate", "ema": "replicate"}}
    first = sharded(regression, 2, tmp_path, 4, **options)
    assert_same(
        joined(first, sharded(regression, 2, tmp_path, **options)), regression(Plain, optimizer=optimizer), 1e-4
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.tower = nn.Embedding(5, 4, max_norm=1.0), Tower(4, 2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return self.tower(x + self.table(torch.arange(5)).mean(0))


def with_state(start, folder=None, epochs=2, **options):
    """A mean over tokens, with a model that counts its rows and writes to a parameter."""
    torch.manual_seed(torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
    models = {"model": Stateful()}
    loop = start(models, **options)
    optimizer, losses = torch.optim.SGD(models["model"].parameters(), 0.1), []
    if folder:
        loop.load(folder, optimizer=optimizer)
    for _ in range(epochs):
        for x, y in loop.loader(DataLoader(rows(11), batch_size=4)):
            counted = y > -0.5
            loss = ((models["model"](x) - y).square() * counted).sum() / counted.sum().clamp(min=1)
            loop.backward(loss, count=counted.sum())
            loop.step(optimizer)
            losses.append(loop.mean(loss, count=counted.sum()))
    if folder:
        loop.save(folder, optimizer=optimizer)
    return outcome(loop, models, losses)


def test_state_that_a_pass_changes_and_a_mean_over_tokens(tmp_path):
    declared = {"state": {"model": {"sum": "seen"}}, "written": {"model": ["table.weight"]}}
    first = sharded(with_state, 1, tmp_path, 1)
    assert_same(joined(first, sharded(with_state, 2, tmp_path, 1, **declared)), with_state(Plain))


def undeclared():
    with pytest.raises(trainer.RunError, match=r'written=\{"model": \["seen", "table.weight"\]\}'):
        with_state(trainer.shard)
    with pytest.raises(trainer.RunError, match=r'(?s)model.seen .* state=\{"model": \{"RULE": \["seen"\]\}\}'):
        with_state(trainer.shard, written={"model": ["seen", "table.weight"]})


def test_state_that_cannot_be_combined_is_named():
    run_function(undeclared, 2)


def partly_half(folder):
    """Its base is in bf16 but for one layer, and the script seeds each rank on its own."""
    torch.manual_seed(0)
    model = Tower(4, 2).requires_grad_(False)
    model.blocks.bfloat16()
    model.last.requires_grad_()
    model.tau, exact = 1.0, model.first.weight.clone()
    sharded = trainer.shard({"model": model}, save_frozen=False, activation_checkpointing=True)
    torch.manual_seed(torch.distributed.get_rank())
    if not sharded.load(folder):
        sharded.backward(model(torch.randn(2, 4)).mean())
        sharded.step(torch.optim.SGD(model.parameters(), 0.1))
        model.requires_grad_(False).tau = 0.5
        sharded.save(folder)
    weights = sharded.state_dict("model")
    assert not weights or torch.equal(weights["first.weight"], exact)
    return weights, torch.rand(()), model.tau


def test_a_resume_has_what_was_trained_and_each_ranks_generator(tmp_path):
    first, second = (run_function(partly_half, 2, tmp_path).results for _ in range(2))
    assert_same(second, first, 0)
    assert first[0][1] != first[1][1]


def two_rhythms(start, keeps, **options):
    """The second model is called by a child. It either accumulates, or has a loss of its own."""
    torch.manual_seed(0)
    models = {"first": Tower(4, 4), "second": Tower(4, 2)}
    loop = start(models, **options)
    first, second = models.values()
    of_first, of_second = (torch.optim.SGD(model.parameters(), 0.1) for model in models.values())
    for number, (x, y) in enumerate(loop.loader(DataLoader(rows(), batch_size=4))):
        loop.backward((second.last(second.first(first(x))) - y).square().mean())
        loop.step(of_first, keep_other_gradients=keeps)
        if not keeps:
            if start is Plain:
                of_second.zero_grad()
            loop.backward(second.last(second.first(x)).square().mean())
        if number % 2 or not keeps:
            loop.step(of_second)
    return outcome(loop, models, [])


@pytest.mark.parametrize(("keeps", "strategy"), [(True, "full"), (False, "replicate")])
def test_gradients_that_a_step_leaves_are_dropped_unless_they_are_kept(keeps, strategy):
    assert_same(sharded(two_rhythms, 2, keeps, strategy=strategy), two_rhythms(Plain, keeps))

"""`optimizer._target_`: anything works unsharded, and what cannot work on shards is refused."""

import pytest
import torch
from prodigyopt import Prodigy

from tests.optim import jobs, own
from tests.optim.jobs import assert_follows, exported, job
from tests.support.compare import assert_identical
from tests.support.ranks import train


def target(name, *keys):
    return [f"optimizer._target_={name if '.' in name else f'tests.optim.own.{name}'}", *keys]


def plain(make, **options):
    return lambda model: make(list(model.parameters()), **{"lr": 0.01} | options)


def eager(rank):
    torch.compiler.set_stance("force_eager")  # torchao compiles for each shape


def test_any_optimizer_works_unsharded_and_resumes_exactly(tmp_path):
    from torchao.optim import AdamW8bit

    models = {
        "prodigy": (target("prodigyopt.Prodigy", "lr=1", "optimizer.args.d0=1e-3"), plain(Prodigy, lr=1, d0=1e-3)),
        "adafactor": (target("torch.optim.Adafactor"), plain(torch.optim.Adafactor)),
        "quantized": (target("torchao.optim.AdamW8bit"), plain(AdamW8bit)),
        **{
            name.lower() + "_": (target(name), plain(getattr(own, name)))
            for name in ("Hoarder", "with_hook", "wrapped")
        },
    }
    settings = job(tmp_path / "run", **{name: keys for name, (keys, _) in models.items()})
    unbroken = train(*settings, f"output_dir={tmp_path / 'once'}", ranks=1, prepare=eager)
    train(*settings, "train.stop_at=4", ranks=1, prepare=eager)
    resumed = train(*settings, ranks=1, prepare=eager)
    assert resumed.losses == unbroken.losses
    assert_identical(resumed.weights, unbroken.weights)

    moved = *settings, f"output_dir={tmp_path / 'moved'}"
    train(*moved, "train.stop_at=3", "fsdp.strategy=replicate", ranks=2, prepare=eager)
    refusal = train(*moved, ranks=2, status=2).output
    for words in ("of prodigy", "models.prodigy.optimizer=prodigy", "models.prodigy.strategy=replicate"):
        assert words in refusal
    for run in (resumed, train(*moved, ranks=1, prepare=eager)):
        for name, (_, make) in models.items():
            assert_follows(run, name, jobs.fit(name, make), 0.02 if name == "quantized" else 1e-3)


def test_own_groups_keep_their_rates_and_nested_state_is_sharded_again(tmp_path):
    names = {"function": "with_groups", "kind": "WithGroups", "hoarder": "Hoarder"}
    settings = job(tmp_path / "run", **{name: target(kind) for name, kind in names.items()})
    train(*settings, "train.stop_at=3", ranks=1)
    train(*settings, "train.stop_at=6", ranks=2)
    run = train(*settings, ranks=3)
    for name, kind in names.items():
        assert_follows(run, name, expected := jobs.fit(name, plain(getattr(own, kind))))
        is_still = torch.equal(exported(run.folder / "export", name)["wide.bias"], expected.start.wide.bias)
        assert is_still == (name != "hoarder")


@pytest.mark.smoke
def test_a_rate_that_the_optimizer_lowers_stays_lowered(tmp_path):
    settings = *job(tmp_path, net=target("Packed", "optimizer.momentum=0.9")), "schedule=constant"
    train(*settings, "schedule.warmup_steps=0", "train.stop_at=4", ranks=1)
    run = train(*settings, "schedule.warmup_steps=0", ranks=1)
    assert_follows(run, "net", jobs.fit("net", plain(own.Packed, momentum=0.9), scheduled=False))


def test_an_optimizer_that_draws_at_random_moves_all_copies_alike(tmp_path):
    alone = train(*job(tmp_path / "alone", net=target("Langevin")), ranks=1)
    copied = train(*job(tmp_path / "copied", net=target("Langevin", "strategy=replicate")))
    assert copied.losses == pytest.approx(alone.losses, abs=1e-5)
    assert alone.losses != pytest.approx(jobs.fit("net", plain(torch.optim.SGD)).losses, abs=1e-3)


def test_an_allowed_change_of_rate_beats_the_saved_groups(tmp_path):
    settings = job(tmp_path, net=target("Hoarder"))
    train(*settings, "train.stop_at=4", ranks=1)
    part = "+models.net.parts={head: {match: [head], lr: 1e-30}}"
    run = train(*settings, part, "checkpoint.allow_changes=true", ranks=1)
    halfway, weights = jobs.fit("net", plain(own.Hoarder), steps=4).model, exported(run.folder / "export", "net")
    torch.testing.assert_close(weights["head.weight"], halfway.head.weight, atol=1e-6, rtol=0)
    assert (weights["narrow.weight"] - halfway.narrow.weight).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("name", "ranks", "settings", "words"),
    [
        ("torch.optim.LBFGS", 1, [], "needs a closure"),
        ("NeedsClosure", 1, [], "needs a closure"),
        ("not_an_optimizer", 1, [], "which is not an optimizer"),
        ("torch.optim.Muon", 1, [], "models.net.optimizer=muon"),
        ("torch.optim.Rprop", 1, ["+models.net.parts={a: {match: [head], weight_decay: 1}}"], "no weight decay"),
        ("LocalMomentum", 2, [], "different 'sum' on each rank"),
        ("LayerWise", 2, ["fsdp.engine=fsdp1"], "models.net.strategy=replicate fsdp.engine=fsdp2"),
    ],
)
def test_what_cannot_work_is_refused_at_start(name, ranks, settings, words, tmp_path):
    output = train(*job(tmp_path / "run", net=target(name)), *settings, ranks=ranks, status=2).output
    assert "The optimizer of net" in output
    assert words in output
    assert not (tmp_path / "run").exists()


def test_state_that_cannot_be_sharded_again_resumes_unsharded(tmp_path):
    settings = job(tmp_path, net=target("LayerWise"))
    train(*settings, "train.stop_at=4")
    refusal = train(*settings, status=2).output
    assert "cannot resume on sharded parameters" in refusal
    assert "models.net.strategy=replicate" in refusal
    run = train(*settings, "+models.net.strategy=replicate")
    assert_follows(run, "net", jobs.fit("net", plain(own.LayerWise)))

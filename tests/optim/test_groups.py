"""`models.<name>.parts` with a rate or a weight decay of their own."""

import pytest
import torch
from schedulefree import AdamWScheduleFree

from tests.optim import jobs, own
from tests.optim.jobs import assert_follows, assert_weights, exported, job
from tests.optim.replay import AdamW8bitOnShards, RecordGradients
from tests.support.operators import WatchSteps
from tests.support.ranks import config_of, train
from trainer.errors import InputError

PARTS = "parts={slow: {match: [wide, head], lr: 0.002}, decayed: {match: [head, conv.weight], weight_decay: 2.0}}"


def groups_of(model):
    slow, decayed = {"lr": 0.002}, {"weight_decay": 2.0}
    groups = [
        {"params": [*model.wide.parameters()], **slow},
        {"params": [*model.head.parameters()], **slow, **decayed},
        {"params": [model.conv.weight], **decayed},
    ]
    taken = {p for group in groups for p in group["params"]}
    return [*groups, {"params": [p for p in model.parameters() if p not in taken]}]


def by_group(make):
    return lambda model: [make(group.pop("params"), **{"lr": 0.01} | group) for group in groups_of(model)]


def muon(model):
    hidden, optimizers = {model.conv.weight, model.wide.weight, model.experts_proj, model.narrow.weight}, []
    for group in groups_of(model):
        options = {"lr": 0.01} | {key: value for key, value in group.items() if key != "params"}
        optimizers += [
            jobs.muon_on([p], momentum=jobs.MUON_MOMENTUM, **options)
            if p in hidden
            else torch.optim.AdamW([p], **options)
            for p in group["params"]
        ]
    return optimizers


def sorts_itself(model):
    """A part's rate scales that of the optimizer's own group."""
    return [
        own.WithGroups(group["params"], group.get("lr", 0.01), group.get("weight_decay", 0))
        for group in groups_of(model)
    ]


def adamw8bit(model):
    return AdamW8bitOnShards(groups_of(model), model.wide.weight, 0.01)


STOCK = {"adamw": by_group(torch.optim.AdamW), "sgd": by_group(torch.optim.SGD)}
ELEMENT_WISE = STOCK | {"schedule_free": by_group(AdamWScheduleFree)}


def models_with_parts(names):
    return {name: [f"optimizer={name}", PARTS] for name in names}


def test_parts_are_groups_for_every_optimizer(tmp_path):
    presets = ELEMENT_WISE | {"adafactor": by_group(jobs.adafactor), "muon": muon, "adamw8bit": adamw8bit}
    settings = job(tmp_path, **models_with_parts(presets), own=["optimizer._target_=tests.optim.own.WithGroups", PARTS])
    settings += [f"+models.muon.optimizer.args.momentum={jobs.MUON_MOMENTUM}"]
    train(*settings, "train.stop_at=4", ranks=1, prepare=RecordGradients())
    run = train(*settings, ranks=2, prepare=RecordGradients())
    for name, make in (presets | {"own": sorts_itself}).items():
        assert_follows(run, name, jobs.replayed(run, name, make))


@pytest.mark.smoke
def test_a_part_scales_the_step_that_prodigy_finds(tmp_path):
    """The authors' class takes no other rate than 0 for a group, which this part's rate is as good as."""
    from prodigyopt import Prodigy

    keys = "optimizer=prodigy", "optimizer.args.d0=1e-3", "lr=1", "parts={still: {match: [wide], lr: 1e-20}}"

    def make(model):
        return Prodigy([p for name, p in model.named_parameters() if not name.startswith("wide")], d0=1e-3)

    assert_follows(train(*job(tmp_path, net=keys), ranks=1), "net", jobs.fit("net", make))


def test_groups_follow_the_schedule_past_an_overflow_with_no_reads(tmp_path):
    watch = WatchSteps(tmp_path / "seen.json", range(2, 5))
    fp16 = "precision=fp16", "precision.initial_scale=64", "+task.overflows_at=3", "data.workers=1"
    run = train(*job(tmp_path / "run", **models_with_parts(STOCK)), *fp16, ranks=1, prepare=watch)
    assert {read for step in watch.read() for read in step["reads"]} <= {"tolist in conclude"}
    for name, make in STOCK.items():
        assert_weights(exported(run.folder / "export", name), jobs.fit(name, make, skip=3), 0.05)


def test_fsdp1_has_groups_and_evaluation_weights(tmp_path):
    # FSDP1 decays a parameter that has no gradient.
    models = {name: [*keys, "optimizer.weight_decay=0"] for name, keys in models_with_parts(ELEMENT_WISE).items()}
    settings = *job(tmp_path, **models), "fsdp.engine=fsdp1"
    train(*settings, "train.stop_at=4")
    run = train(*settings, ranks=3)
    undecayed = by_group(lambda parameters, **options: torch.optim.AdamW(parameters, **{"weight_decay": 0} | options))
    for name, make in (ELEMENT_WISE | {"adamw": undecayed}).items():
        assert_follows(run, name, jobs.fit(name, make))
    with pytest.raises(InputError, match=r"models\.adamw\.parts needs fsdp\.use_orig_params=true"):
        config_of(*settings, "fsdp.use_orig_params=false")

"""`schedule._target_`, against the same torch schedulers on real optimizers."""

import pytest
import torch
from torch.optim import lr_scheduler

from tests.support import judged, reference, toys
from tests.support.ranks import config_of, train
from trainer.errors import InputError
from trainer.training.optimizers import make_schedule

TORCH = "torch.optim.lr_scheduler"


def warm_then_halve(optimizer, peak):
    parts = lr_scheduler.LinearLR(optimizer, 0.25, total_iters=peak), lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lr_scheduler.SequentialLR(optimizer, list(parts), [peak])


def test_one_cycle_with_its_momentum_and_a_plateau_across_a_skipped_step_and_a_resume(toy):
    scores, skipped = [3, 2, 2, 4, 1, 1], 2
    settings = (
        *toy,
        *judged.SETTINGS,
        f"+task.scores={scores}",
        f"+task.bad_step={skipped}",
        *("validation.metric=score", "validation.goal=max", "validation.every=1", "schedule.warmup_steps=0"),
        f"schedule={{_target_: {TORCH}.OneCycleLR, args: {{max_lr: 0.05, pct_start: 0.5}}}}",
        f"models.last.schedule={{_target_: {TORCH}.ReduceLROnPlateau, args: {{factor: 0.5, patience: 0}}}}",
    )
    train(*settings, "train.stop_at=3", ranks=1)
    assert "validation.every: 1 -> 2" in train(*settings, "validation.every=2", ranks=1, status=2).output
    run = train(*settings)

    models = toys.start()
    first, last = (torch.optim.AdamW(models[name].parameters(), 1e-2, eps=reference.EPS) for name in ("first", "last"))
    cycle = lr_scheduler.OneCycleLR(first, 0.05, total_steps=6, pct_start=0.5)
    plateau = lr_scheduler.ReduceLROnPlateau(last, "max", factor=0.5, patience=0)
    for row, (_, indices) in zip(run.metrics, reference.batches(10, 4, 6), strict=True):
        assert [row["lr/first"], row["lr/last"]] == [each.param_groups[0]["lr"] for each in (first, last)]
        if row["step"] != skipped:
            first.zero_grad(), last.zero_grad()
            toys.regression_loss(models, toys.POINTS[indices]).mean().backward()
            torch.nn.utils.clip_grad_norm_([*models["first"].parameters(), *models["last"].parameters()], 0.5)
            first.step(), last.step(), cycle.step()
        plateau.step(scores[row["step"] - 1])
        error = toys.regression_loss(models, judged.HELD_OUT).mean().item()
        assert row["validation_loss"] == pytest.approx(error, abs=1e-5)


def schedule_of(*settings, steps=6):
    config = config_of("+experiment=toy", "schedule.warmup_steps=0", *settings)
    schedule = make_schedule(config, "first", torch.optim.Adagrad([torch.zeros(())]), steps)
    return [schedule.rate(done) / 1e-2 for done in range(steps)]


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ([f"schedule._target_={__name__}.warm_then_halve", "schedule.args.peak=3"], [0.25, 0.5, 0.75, 1, 0.5, 0.25]),
        (
            [f"schedule._target_={TORCH}.CosineAnnealingLR", "schedule.warmup_steps=3"],
            [1 / 3, 2 / 3, 1, 1, 0.75, 0.25],
        ),
        (
            ["schedule._target_=transformers.get_linear_schedule_with_warmup", "schedule.args.num_warmup_steps=2"],
            [0, 0.5, 1, 0.75, 0.5, 0.25],
        ),
        ([f"schedule._target_={TORCH}.StepLR", "schedule.args.step_size=1", "models.first.schedule=constant"], [1] * 6),
    ],
)
def test_rates(settings, factors):
    assert schedule_of(*settings) == pytest.approx(factors)


@pytest.mark.parametrize(
    ("target", "arguments", "words"),
    [
        ("StepLR", "{}", "cannot be built: .*step_size"),
        ("OneCycleLR", "{max_lr: 1}", "must support momentum"),
        ("OneCycleLR", "{max_lr: 1, cycle_momentum: false, total_steps: 3}", "OneCycleLR (fails|gives)"),
        ("ReduceLROnPlateau", "{}", "Set validation.every"),
        ("Nothing", "{}", "cannot be imported"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused(target, arguments, words):
    with pytest.raises(InputError, match=words):
        schedule_of(f"schedule={{_target_: {TORCH}.{target}, args: {arguments}}}")

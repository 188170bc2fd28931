"""Jobs with several phases, and losses that look at the whole global batch, against plain PyTorch."""

import random
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.nn.functional import cross_entropy

from tests.support import reference, toys
from tests.support.compare import assert_metrics
from tests.support.marks import wide
from tests.support.ranks import train
from tests.support.toys import POINTS
from trainer import Metric, Phase, Task

STEPS = 6


def towers(models, points):
    return models["first"](points), models["last"](models["middle"](points.flip(1))).tanh()


@dataclass
class Contrastive(toys.Regression):
    def loss(self, models, batch, phase):
        left, right = towers(models, batch["points"])
        if self.kind == "centred":  # the second gather depends on the first
            right = right - models.gather(right).mean(0)
        logits = left @ models.gather(right).T
        rows = models.total(batch["sample_weight"].gt(0).sum())
        return {"loss": logits.logsumexp(1) - (left * right).sum(1), "rows": Metric(rows.expand(len(left)))}


def contrastive_loss(kind):
    def loss(models, points):
        left, right = towers(models, points)
        right = right - right.mean(0) if kind == "centred" else right
        return cross_entropy(left @ right.T, torch.arange(len(points)), reduction="none")

    return loss


@pytest.mark.parametrize(
    ("ranks", "kind", "layout"),
    [
        (2, "plain", []),
        (2, "centred", ["train.micro_batch_size=2"]),
        (1, "plain", ["train.micro_batch_size=3"]),
        wide(3, "plain", ["train.micro_batch_size=1", "fsdp.strategy=replicate"]),
        wide(2, "plain", ["train.micro_batch_size=2", "fsdp.strategy=grad_op"]),
        wide(2, "plain", ["fsdp.engine=fsdp1"]),
    ],
)
def test_a_contrastive_loss_sees_the_whole_batch(ranks, kind, layout, toy):
    settings = f"task._target_={__name__}.Contrastive", f"+task.kind={kind}", "train.batch_size=7"
    run = train(*toy, *settings, *layout, ranks=ranks)
    models = toys.start()
    phase = ("first", "last"), lambda positions, indices: contrastive_loss(kind)(models, POINTS[indices]).mean()
    rows = reference.fit(models, {"first": 1e-2, "last": 1e-2}, [phase], reference.batches(10, 7, STEPS))
    assert run.losses == pytest.approx([row["loss"] for row in rows], abs=1e-5)
    assert [row["metric/rows"] for row in run.metrics] == pytest.approx([7, 3] * 3)
    toys.assert_exported(run, models)


@dataclass
class AboveTheMean(Contrastive):
    def loss(self, models, batch, phase):
        """The count depends on the mean, through a comparison."""
        first, weights = batch["points"][:, 0], batch["sample_weight"]
        above = models.total(((first > models.total((first * weights).sum())) * weights).sum())
        return super().loss(models, batch, phase)["loss"] + above

    def validation_dataset(self, path):
        return -POINTS


@pytest.mark.parametrize(("ranks", "rows"), [(2, 1), wide(1, 3), wide(3, 3)])
def test_a_loss_that_spans_the_batch_is_validated_in_global_batches(ranks, rows, toy):
    settings = f"task._target_={__name__}.AboveTheMean", "+task.kind=centred", "validation.path=points", "train.steps=1"
    layout = "validation.batch_size=7", "train.batch_size=9", f"train.micro_batch_size={rows}"
    run = train(*toy, *settings, *layout, ranks=ranks)
    models = toys.start()
    for name in ("first", "last"):
        load_model(models[name], run.folder / "export" / name / "model.safetensors")
    losses = [
        contrastive_loss("centred")(models, points) + (points[:, 0] > points[:, 0].mean()).float().mean()
        for points in (-POINTS).split(7)
    ]
    assert run.metrics[-1]["validation_loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def test_a_total_that_depends_on_another_through_a_comparison_is_exact_under_accumulation(toy):
    settings = f"task._target_={__name__}.AboveTheMean", "+task.kind=centred", "train.micro_batch_size=1"
    centred = contrastive_loss("centred")

    def loss(models, points):
        return centred(models, points) + (points[:, 0] > points[:, 0].mean()).float().mean()

    assert_metrics(train(*toy, *settings, ranks=1), toys.fit(toys.start(), loss))


def critic_loss(models, points, noise, scale):
    return (models["last"](models["first"](points).detach() + scale * noise) - points).square().mean(1)


def student_loss(models, hidden):
    return models["last"](hidden).square().mean(1)


@dataclass
class Alternating(Task):
    """Two critic phases a step, the second on fresh noise, and the student at every third step."""

    def dataset(self):
        return POINTS

    def phases(self):
        critic = Phase("critic", ("last",)), Phase("again", ("last",), fresh_draws=True)
        return [*critic, Phase("student", ("first",), every=3)]

    def prepare(self, example, draws):
        return {"points": example, "noise": draws.normal("noise", (3,))}

    def loss(self, models, batch, phase):
        if phase != "student":
            scale = self.step_draws.random("scale").random()
            return {"error": critic_loss(models, batch["points"], batch["noise"], scale)}
        with models.tap("first", "layers.0") as features:
            models["first"](batch["points"])
        return {"error": student_loss(models, features["layers.0"])}


def alternate(models):
    optimizers = {name: torch.optim.AdamW(models[name].parameters(), eps=reference.EPS) for name in ("first", "last")}
    rows = []
    for step, (positions, indices) in enumerate(reference.batches(10, 4, STEPS), 1):
        points, scale = POINTS[indices], random.Random(reference.seed_of(0, "step", step, "scale")).random()
        rows.append({"lr/first": (rate := 1e-2 * reference.warm_cosine(step - 1, STEPS)), "lr/last": rate})
        for phase, name in [("critic", "last"), ("again", "last"), *[("student", "first")] * (step % 3 == 0)]:
            nn.ModuleDict(models).zero_grad()
            noise = reference.normal(positions, "again/noise" if phase == "again" else "noise", (3,))
            if phase == "student":
                loss = student_loss(models, models["first"].layers[0](points)).mean()
            else:
                loss = critic_loss(models, points, noise, scale).mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(models[name].parameters(), reference.MAX_NORM)
            optimizers[name].param_groups[0]["lr"] = rate
            optimizers[name].step()
            rows[-1] |= {f"loss/{phase}/error": loss.item(), f"grad_norm/{phase}/{name}": norm.item()}
    return rows


def test_each_schedule_spans_the_run_and_the_metrics_keep_phases_apart(toy):
    settings = [*toy, f"task._target_={__name__}.Alternating"]
    train(*settings, "train.stop_at=4", "train.micro_batch_size=1")
    run, models = train(*settings, ranks=3), toys.start()
    for row, wanted in zip(run.metrics, alternate(models), strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)
        assert ("loss/student/error" in row) == (row["step"] % 3 == 0)
    toys.assert_exported(run, models)


@dataclass
class Repeated(toys.Regression):
    def phases(self):
        return [Phase("critic", ("last",))] * 5 + [Phase("student", ("first",))] * (self.step % 2 == 0)


def test_phases_that_repeat_or_that_the_task_leaves_out(toy):
    run = train(*toy, f"task._target_={__name__}.Repeated", ranks=1)
    for name in ("first", "last"):
        rates = [1e-2 * reference.warm_cosine(step, STEPS) for step in range(STEPS)]
        assert [row[f"lr/{name}"] for row in run.metrics] == pytest.approx(rates)
    row = run.metrics[0]
    assert row["loss"] == pytest.approx(sum(row[f"loss/critic.{number}/critic"] for number in range(1, 6)))


@dataclass
class Ragged(toys.Regression):
    def dataset(self):
        return range(len(POINTS))

    def prepare(self, example, draws):
        return {"points": POINTS[: example + 1]}

    def collate(self, samples):
        if self.kind == "stacks":
            return super().collate(samples)
        lengths = torch.tensor([len(sample["points"]) for sample in samples])
        return {"points": torch.cat([sample["points"] for sample in samples]), "lengths": lengths}

    def loss(self, models, batch, phase):
        errors = toys.regression_loss(models, batch["points"])
        return torch.stack([part.mean() for part in errors.split(batch["lengths"].tolist())])


def test_a_task_collates_rows_of_different_lengths(toy):
    settings, models = [*toy, f"task._target_={__name__}.Ragged"], toys.start()
    assert "give the task a `collate`" in train(*settings, "+task.kind=stacks", ranks=1, status=1).output

    def loss(positions, indices):
        return torch.stack([toys.regression_loss(models, POINTS[: index + 1]).mean() for index in indices]).mean()

    rates = {"first": 1e-2, "last": 1e-2}
    rows = reference.fit(models, rates, [(rates, loss)], reference.batches(10, 4, STEPS))
    run = train(*settings)
    assert run.losses == pytest.approx([row["loss"] for row in rows], abs=1e-5)
    toys.assert_exported(run, models)

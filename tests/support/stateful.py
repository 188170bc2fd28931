"""Modules whose forward pass changes them, written as for plain PyTorch. One run trains any number side by side."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.ao.nn import qat
from torch.ao.quantization import get_default_qat_qconfig
from torch.nn.functional import batch_norm, normalize, one_hot

import trainer
from tests.support import reference
from tests.support.ranks import train
from tests.support.together import flow

POINTS = torch.randn(13, 4, generator=torch.Generator().manual_seed(0)) + torch.arange(13.0)[:, None] / 4
RATE, STEPS, BATCH = 0.02, 5, 6
"""Steps of 6, 6, 1, 6 and 6 rows: in the third, a second rank has only padding."""


def error(output):
    return (output.float().flatten(1) - 0.5).square().mean(1)


def called(net, points):
    return error(net(points))


def cells(points):
    return (points[:, 0] * 2).long().clamp(0, 5)


class Between(nn.Module):
    """Two blocks, to be sharded and recomputed, of which the first holds `inner`."""

    class Block(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.layer = inner, nn.Linear(4, 4)

        def forward(self, points):
            return self.layer(self.inner(points)).tanh()

    def __init__(self, inner):
        super().__init__()
        self.blocks = nn.ModuleList([self.Block(inner), self.Block(nn.Identity())])

    def forward(self, points):
        return self.blocks[1](self.blocks[0](points))


class Codebook(nn.Module):
    """Its steps are far below what bf16 can add to its values."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(6, 4) + 3, requires_grad=False)

    def forward(self, points):
        chosen = one_hot(cells(points), 6).float()[..., None]
        output = points + (chosen * self.codes).sum(1) / 3
        sums = (chosen * points[:, None]).sum(0)
        self.codes.data.mul_(0.9995).add_(sums, alpha=0.0005)
        return output


class ReplacedCodebook(Codebook):
    def forward(self, points):
        output = points + self.codes[cells(points)] / 3
        self.codes = nn.Parameter(self.codes * 0.9 + points.mean(0) * 0.1, requires_grad=False)
        return output


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
        self.is_ready = False

    def forward(self, points):
        if not self.is_ready:
            self.shift.data, self.log_scale.data = -points.mean(0), -points.std(0).log()
            self.is_ready = True
        return (points + self.shift) * self.log_scale.exp()


class MaxNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4, max_norm=0.5)

    def forward(self, points):
        return points + self.table(cells(points))


class LateReset(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, points):
        self.calls += 1
        if self.calls == 4:
            self.gain.detach()[:2].data.fill_(0.25)
        return points * self.gain


class Swapped(nn.Linear):
    """Computes with other weights, and then takes its own back."""

    def forward(self, points):
        own = self.weight.data
        self.weight.data = own.sign()
        with torch.no_grad():
            rough = super().forward(points)
        self.weight.data = own
        return super().forward(points) + rough / 9


class Statistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(6, dtype=torch.long))
        self.register_buffer("highest", torch.full((4,), -torch.inf))
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.lowest = 9.0

    def forward(self, points):
        output = points - self.mean + self.counts.sum() / 99 + self.lowest / 9
        self.counts += one_hot(cells(points), 6).sum(0)
        self.highest = torch.maximum(self.highest, points.amax(0))
        self.mean.data.lerp_(points.mean(0), 0.5)
        self.lowest = min(self.lowest, points.min().item())
        return output


class Normaliser(nn.Module):
    """Its buffers start as None, or are registered in the first call, and it has a method of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)
        self.rows = 0

    def update(self, points):
        if self.mean is None:
            self.mean = torch.zeros(4)
            self.register_buffer("history", torch.zeros(0))
        self.rows += len(points)
        self.mean = self.mean + (points - self.mean).sum(0) / self.rows
        self.history = torch.cat([self.history, self.mean[:1]])

    def forward(self, points):
        return points - self.mean


class LazyMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, points):
        self.mean = points.mean(0) if self.mean is None else self.mean.lerp(points.mean(0), 0.5)
        return points - self.mean


def normalised(net, points):
    net.blocks[0].inner.update(points)
    return called(net, points)


class OwnBatchNorm(nn.Module):
    """torch's kernel leaves no mark on the statistics that it writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("variance", torch.ones(2))

    def forward(self, points):
        return batch_norm(points.view(-1, 2, 2), self.mean, self.variance, training=True).flatten(1)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.schedule = {"calls": 0}

    def get_extra_state(self):
        return self.schedule

    def set_extra_state(self, state):
        self.schedule = state

    def forward(self, points):
        self.schedule["calls"] += 1
        return points / self.schedule["calls"]


class Cached(nn.Module):
    """None of this is state, though the ranks disagree on it."""

    def __init__(self):
        super().__init__()
        self.table, self.table_rows, self.last_output, self.last_mean = None, 0, None, 0.0

    def forward(self, points):
        if (rows := len(points) * int(2 + cells(points).sum())) > self.table_rows:
            self.table, self.table_rows = torch.ones(rows, 4), rows
        self.last_output = points * self.table[: len(points)]
        self.last_mean = points.mean().item()
        return self.last_output + 0 * self.last_mean


class Schedules(nn.Module):
    """Plain attributes in their usual forms, beside two that only keep activations."""

    def __init__(self):
        super().__init__()
        self.temperature, self.steps, self.attention, self.penalty, self.level = 1.0, 0, None, 0, None
        self.decays = np.ones(2)

    def forward(self, points):
        self.steps += 1
        self.decays *= 0.9
        self.temperature = np.maximum(self.temperature * np.exp(-0.2), 0.1)
        self.level = 2.0 if self.level is None else self.level * 0.8
        self.attention, self.penalty = points.detach().softmax(1), points.square().mean(1)
        return points * float(self.temperature * self.decays[0] * self.level) + self.steps / 9


class ClippedGru(nn.GRU):
    def forward(self, points):
        for weight in self.parameters():
            weight.data.clamp_(-0.2, 0.2)
        return super().forward(points[:, None])[0][:, 0]


class WithOwnApply(nn.Module):
    """As a torchmetrics metric, it moves a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.table = torch.arange(4.0)

    def _apply(self, function, recurse=True):
        self.table = function(self.table)
        return super()._apply(function, recurse)

    def forward(self, points):
        return points + self.table


class Posterior(ActNorm):
    @dataclass
    class Output:
        distribution: torch.distributions.Normal

    def forward(self, points):
        return self.Output(torch.distributions.Normal(super().forward(points), 1.0))


def by_its_children(net, points):
    return error(net.blocks[1](net.blocks[0].inner(points).distribution.log_prob(points) / 9))


def observed():
    """Its fused kernel resizes buffers, and leaves no mark on them."""
    options = get_default_qat_qconfig("x86")
    layer = nn.Linear(4, 4)
    layer.qconfig = options
    return qat.Linear.from_float(layer)


class Scaled(nn.Parameter):
    def value(self):
        return self * self.multiplier


class WithAttributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.bias = Scaled(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.gain.multiplier, self.bias.multiplier = 0.3, -2.0

    def forward(self, points):
        return points * self.gain.value() + self.bias * self.bias.multiplier


def with_penalty(net, points):
    penalty = sum(each.value().float().square().sum() for each in net.parameters() if isinstance(each, Scaled))
    return called(net, points) + penalty


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = Between(nn.Identity())
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", normalize(torch.randn(16, 4)))
        self.register_buffer("at", torch.tensor(0))

    def forward(self, points):
        with torch.no_grad():
            for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
                key.data = key.data * 0.9 + query.data * 0.1
            keys = normalize(self.key(points * 0.9).float())
        queries = normalize(self.query(points).float())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue[(self.at + torch.arange(len(keys))) % 16] = keys
        self.at += len(keys)
        return -logits.float().log_softmax(1)[:, 0]


@dataclass
class Job:
    build: Callable
    state: dict = field(default_factory=dict)
    """What it needs declared on several ranks."""
    loss: Callable = called


def around(kind, state=None, loss=called):
    return Job(lambda: Between(kind()), {"gather": ["inner"]} if state is None else state, loss)


JOBS = {
    "codebook": around(Codebook),
    "replaced_codebook": around(ReplacedCodebook),
    "act_norm": around(ActNorm),
    "max_norm": around(MaxNorm, {"gather": ["table"]}),
    "swapped": around(lambda: Swapped(4, 4), {}),
    "statistics": around(Statistics, {"sum": ["counts"], "max": ["highest"], "mean": ["mean"], "min": ["lowest"]}),
    "normaliser": around(Normaliser, loss=normalised),
    "own_batch_norm": around(OwnBatchNorm),
    "annealed": around(Annealed, {}),
    "schedules": around(Schedules),
    "own_apply": around(WithOwnApply, {}),
    "cached": around(Cached, {}),
    "with_attributes": around(WithAttributes, {}, with_penalty),
    "moco": Job(MoCo, {"gather": ["*"]}, lambda net, points: net(points)),
}
RARER_JOBS = {
    "recurrent": around(lambda: ClippedGru(4, 4, batch_first=True), {}),
    "observed": around(observed, {}),
    "by_children": around(Posterior, {"gather": ["*"]}, by_its_children),
    "lazy_mean": around(LazyMean),
    "late_reset": around(LateReset, {}),
    "batch_norm": around(lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten()), {}),
}


def job_of(name):
    return (JOBS | RARER_JOBS)[name]


def build(job):
    return job_of(job).build()


@dataclass
class SideBySide(trainer.Task):
    looks_ahead: bool = False

    def dataset(self):
        return POINTS

    def prepare(self, example, draws):
        return {"points": example}

    def loss(self, models, batch, phase):
        if self.looks_ahead:
            models.total(batch["sample_weight"].sum())
        return {job: job_of(job).loss(models[job], batch["points"]) for job in self.config.models}


def base_settings(folder, task=f"{__name__}.SideBySide"):
    settings = ["+experiment=custom", f"task._target_={task}", f"output_dir={folder / 'run'}", "backend=cpu"]
    settings += ["data.workers=0", "train.max_grad_norm=null", "optimizer=sgd", "optimizer.weight_decay=0"]
    return [*settings, "optimizer.momentum=0", f"train.steps={STEPS}", f"train.batch_size={BATCH}"]


def settings_of(jobs, folder, *, declared=True):
    settings = base_settings(folder)
    for job in jobs:
        model = {"_target_": f"{__name__}.build", "args": {"job": job}, "mode": "train", "lr": RATE}
        settings.append(f"+models.{job}={flow(model | ({'state': job_of(job).state} if declared else {}))}")
    return settings


def in_plain_pytorch(net, loss, micro_batch=BATCH):
    """The losses. `net` is trained."""
    losses, optimizer = [], torch.optim.SGD([each for each in net.parameters() if each.requires_grad], RATE)
    for _, indices in reference.batches(len(POINTS), BATCH, STEPS):
        optimizer.zero_grad()
        losses.append(0.0)
        for points in POINTS[indices].split(micro_batch):
            (share := loss(net, points).sum() / len(indices)).backward()
            losses[-1] += share.item()
        optimizer.step()
    return losses


def exported_state(folder):
    extra = folder / "extra_state.pt"
    return load_file(folder / "model.safetensors") | (torch.load(extra) if extra.exists() else {})


def assert_moved_alike(found, wanted, start, tolerance, name):
    """Relative to how far each entry has moved, so that a lost write shows however small it was."""
    assert found.keys() == wanted.keys(), name
    for key, value in wanted.items():
        if not torch.is_tensor(value):
            assert found[key] == value, f"{name}.{key}"
            continue
        value = value.double()
        before = start[key].double().nan_to_num(0, 0, 0) if key in start and start[key].shape == value.shape else 0
        gap, distance = (found[key].double() - value).norm(), (value - before).norm()
        # In half precision, MoCo's key encoder follows the rounded weights of the other.
        rounding = value.norm() * 2**-9 if key.startswith("key.") and tolerance > 0.01 else 1e-6
        assert gap <= tolerance * distance + rounding, f"{name}.{key} is off by {gap:.3g}, and moved {distance:.3g}"


def assert_matches(run, name, build, loss, tolerance=1e-4, micro_batch=BATCH):
    net = reference.seeded(name, build)
    start = copy.deepcopy(net.state_dict())
    losses = in_plain_pytorch(net, loss, micro_batch)
    found = [row.get(f"loss/{name}", row["loss"]) for row in run.metrics]
    torch.testing.assert_close(found, losses, rtol=tolerance, atol=0, msg=f"{name}: {{}}".format)
    assert_moved_alike(exported_state(run.folder / "export" / name), net.state_dict(), start, tolerance, name)


def assert_all_match(run, jobs, **options):
    for job in jobs:
        assert_matches(run, job, job_of(job).build, job_of(job).loss, **options)


def train_jobs(jobs, folder, *settings, declared=True, **options):
    return train(*settings_of(jobs, folder, declared=declared), *settings, **options)

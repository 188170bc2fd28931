"""Small models and tasks of a user's own, for `+experiment=toy`."""

import functools
import random
import time
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_model
from torch import nn
from torch.distributed import get_backend, get_world_size
from torch.distributed import get_rank as rank
from torch.utils.checkpoint import checkpoint

from tests.support import reference
from tests.support.compare import assert_close
from trainer import Task

POINTS = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))


class Odd(nn.Module):
    """What trips FSDP up: tied weights, a scalar, three rows on two ranks, an unused layer and an unsaved buffer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.layers[1].weight = self.layers[0].weight
        self.unused = nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("table", torch.tensor([997.0, 1.0, 2.0]), persistent=False)

    def forward(self, points, level=None):
        assert self.table.dtype == torch.float32
        assert level is None or level.tolist() == [997.0] * len(level)
        return self.layers[1](self.layers[0](points).tanh()) * self.scale + (self.table % 3).to(points.dtype)

    def encode(self, points):
        return {"code": self.layers[0](points) * self.scale}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3))
        self.register_buffer("running_mean", torch.zeros(3))

    def forward(self, points):
        self.running_mean.lerp_(points.float().mean(0), 0.5)
        return self.layers(points - self.running_mean.to(points.dtype))


def regression_loss(models, points):
    return (models["last"](models["middle"](models["first"](points))).float() - points).square().mean(1)


def twice_loss(models, points, call=lambda model, hidden: model(hidden)):
    hidden = models["last"](call(models["last"], call(models["last"], models["first"](points))))
    return (hidden.float() - points).square().mean(1)


def method_loss(models, points):
    """A method other than `forward` comes first, twice, and last."""
    hidden = models["first"](models["first"].encode(models["first"].encode(points)["code"])["code"])
    return (models["first"].encode(models["last"](hidden))["code"] - points).square().mean(1)


@dataclass
class Regression(Task):
    kind: str = "plain"
    weight: float = 1.0

    def dataset(self):
        return POINTS

    def prepare(self, example, draws):
        time.sleep(0.08 * (self.kind == "slow data"))
        return {"points": example, "level": torch.tensor(997.0)}

    def loss(self, models, batch, phase):
        points = batch["points"]
        if self.kind == "methods":
            return method_loss(models, points)
        if self.kind == "reentrant":
            return twice_loss(models, points, functools.partial(checkpoint, use_reentrant=True))
        assert self.kind != "reads a tensor" or points.isfinite().all()
        assert self.kind != "draws on the host" or random.random() < 1
        if self.kind == "evaluates":
            assert models["first"].unused.training
            models["first"].unused.eval()
        if self.kind == "rebinds a buffer":
            models["first"].table = models["first"].table + 0
        assert self.kind != "reads the step" or self.step > 0
        assert self.kind != "needs real ranks" or get_backend() == "gloo"
        if self.kind == "branches":
            extra = models.within("first", lambda first: first.unused(points) if rank() else first.layers[0](points))
            return regression_loss(models, points) + extra.sum(1)
        if self.kind == "forgets last":
            return models["first"](points).square().mean(1)
        if self.kind == "norms 3 and 4":
            # At zero only the biases have gradients, and `scale` and the first layer have none.
            zeros = torch.zeros_like(points)
            return 3 * models["middle"](zeros)[:, 0] + 4 * models["last"](zeros)[:, 2]
        if self.kind in ("exact level", "unused call"):
            with torch.set_grad_enabled(self.kind == "unused call"):
                models["first"](points, batch["level"])
        overflows = self.kind == "overflows" and self.step == 2 and rank() == 1
        return regression_loss(models, points) * (1e30 if overflows else self.weight)


@dataclass
class BadRows(Regression):
    """The last rank alone meets them."""

    at: list[int] = field(default_factory=list)

    def loss(self, models, batch, phase):
        is_bad = self.step in self.at and rank() == get_world_size() - 1
        if self.kind == "loss alone":
            return regression_loss(models, batch["points"]) + (torch.inf if is_bad else 0)
        return regression_loss(models, batch["points"] * (torch.nan if is_bad else 1))


@dataclass
class FromFiles(Regression):
    def dataset(self):
        return self.validation_dataset(self.config.data.path)

    def validation_dataset(self, path):
        return torch.load(path)


class Normalised(torch.optim.SGD):
    """Looks across rows, and so gives each shard another step than the whole tensor gets."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
            local /= local.norm()
        super().step()


@dataclass
class Fragile(Regression):
    def loss(self, models, batch, phase):
        if (self.config.seed, self.config.models["first"].lr, self.config.checkpoint.every, self.step) == (
            1,
            0.01,
            1,
            3,
        ):
            raise ValueError("on purpose")
        return super().loss(models, batch, phase)


BUILDERS = {"first": Odd, "middle": lambda: nn.Linear(3, 3), "last": lambda: nn.Linear(3, 3)}


def start():
    return {name: reference.seeded(name, build) for name, build in BUILDERS.items()}


def fit(models, loss=regression_loss, names=("first", "last"), **options):
    phase = names, lambda positions, indices: loss(models, POINTS[indices]).mean()
    return reference.fit(models, {"first": 1e-2, "last": 1e-2}, [phase], reference.batches(10, 4, 6), **options)


def assert_exported(run, models):
    for name, build in BUILDERS.items():
        load_model(exported := build(), run.folder / "export" / name / "model.safetensors")
        assert_close(exported, models[name])

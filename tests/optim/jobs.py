"""A small job for optimizers, and the same training in plain PyTorch with the libraries' own optimizers."""

import contextlib
import copy
import functools
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from tests.optim.replay import AdamW8bitOnShards, Replay
from tests.support import reference
from trainer import SampleRequest, Task

POINTS = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
PRESETS = ("adafactor", "prodigy", "muon", "schedule_free", "adamw8bit")
# With 1 - momentum a power of two, every way to compute the average rounds alike, on any processor.
MUON_MOMENTUM = 0.875
STEPS = 8


class Net(nn.Module):
    """Uneven shards, ranks with no rows, a scalar, an unused layer, fused experts, and a matrix of 17 8-bit blocks."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 3)
        self.conv = nn.Conv2d(1, 17, (1, 2))
        self.wide = nn.Linear(34, 128)
        self.experts_proj = nn.Parameter(torch.randn(2, 5, 128) / 12)
        self.narrow = nn.Linear(5, 2)
        self.head = nn.Linear(2, 3)
        self.unused = nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, points):
        points = points + self.table((points[:, 0].float() * 9).long() % 7)
        hidden = self.wide(self.conv(points[:, None, None]).flatten(1).tanh()).tanh()
        return self.head(self.narrow((hidden @ self.experts_proj.mT).tanh().sum(0))) * self.scale


def errors(model, points):
    return (model(points).float() - points).square().mean(1)


@dataclass
class EachAlone(Task):
    overflows_at: int = 0
    factor: float = 1e30

    def dataset(self):
        return POINTS

    def validation_dataset(self, path):
        return -POINTS

    def prepare(self, example, draws):
        return {"points": example}

    def loss(self, models, batch, phase):
        factor = self.factor if self.overflows_at and self.step == self.overflows_at else 1
        return {name: errors(models[name], batch["points"]) * factor for name in self.config.models}

    def sample_requests(self, dataset):
        return [SampleRequest("outputs", 0)]

    def sample(self, models, requests):
        """The pixels are the bytes of every model's outputs."""
        outputs = torch.cat([models[name](POINTS) for name in self.config.models]).numpy()
        return [Image.fromarray(outputs.view(np.uint8).reshape(-1, 4, 3))] * len(requests)


def outputs_in(image):
    return torch.from_numpy(np.array(image).reshape(-1, 12).view(np.float32))


def job(folder, **models):
    """Settings for copies of `Net`, each with its own keys."""
    settings = ["+experiment=custom", "task._target_=tests.optim.jobs.EachAlone", f"output_dir={folder}"]
    settings += ["backend=cpu", "backend.shared_memory=false", "data.workers=0", "fsdp.wrap_policy=whole"]
    settings += ["schedule=cosine", "schedule.warmup_steps=3", "sample.every=0", "train.max_grad_norm=null"]
    settings += [f"train.steps={STEPS}", "train.batch_size=4"]
    for name, keys in models.items():
        own = "_target_=tests.optim.jobs.Net", "mode=train", "lr=0.01", *keys
        settings += [f"+models.{name}.{key}" for key in own]
    return settings


class OnMatrices:
    """Gives an optimizer views of the parameters, such as a convolution's weight as a matrix."""

    def __init__(self, make, parameters, views_of):
        self._views_of = views_of
        self._views = {p: [nn.Parameter(view) for view in views_of(p.data)] for p in parameters}
        self._inner = make([view for views in self._views.values() for view in views])
        self.param_groups = self._inner.param_groups

    def step(self):
        for parameter, views in self._views.items():
            for at, view in enumerate(views):
                view.grad = None if parameter.grad is None else self._views_of(parameter.grad)[at]
        self._inner.step()


def adafactor(parameters, lr=1e-2, **options):
    from transformers.optimization import Adafactor

    def views_of(tensor):
        if tensor.ndim == 4:
            return [tensor.flatten(1)]
        return [tensor.flatten(0, 1) if tensor.ndim == 3 else tensor]

    options = {"relative_step": False, "scale_parameter": False} | options
    return OnMatrices(lambda views: Adafactor(views, lr, **options), parameters, views_of)


def muon_on(parameters, lr=1e-2, **options):
    return OnMatrices(
        lambda views: torch.optim.Muon(views, lr, adjust_lr_fn="match_rms_adamw", **options),
        parameters,
        lambda tensor: list(tensor) if tensor.ndim == 3 else [tensor.flatten(1)],
    )


def muon(model):
    hidden = [model.conv.weight, model.wide.weight, model.experts_proj, model.narrow.weight, model.unused.weight]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    return [muon_on(hidden, momentum=MUON_MOMENTUM), torch.optim.AdamW(rest, 1e-2)]


def reference_optimizers(name, model):
    """As tests/conf/experiment/optimizers.yaml sets them."""
    from prodigyopt import Prodigy
    from schedulefree import AdamWScheduleFree

    return {
        "adafactor": lambda: adafactor(model.parameters(), weight_decay=0.1),
        "prodigy": lambda: Prodigy(model.parameters(), weight_decay=0.1, d0=1e-3),
        "muon": lambda: muon(model),
        "schedule_free": lambda: AdamWScheduleFree(model.parameters(), 1e-2, weight_decay=0.1),
        "adamw8bit": lambda: AdamW8bitOnShards([{"params": model.parameters()}], model.wide.weight, 1e-2),
    }[name]()


@dataclass
class Trained:
    start: nn.Module
    model: nn.Module
    """With its evaluation weights."""
    losses: list


def fit(name, make, *, steps=STEPS, skip=None, adapt=None, on_gradients=None, after_step=None, scheduled=True):
    """`make(model)` gives an optimizer, or a list of them. The schedule is always that of all `STEPS`."""
    model = reference.seeded(name, Net)
    model.scale.data = model.scale.data.reshape(1)
    if adapt:
        adapt(model)
    start, made, losses = copy.deepcopy(model), make(model), []
    optimizers = made if isinstance(made, list) else [made]
    rates = [(group, float(group["lr"])) for optimizer in optimizers for group in optimizer.param_groups]
    switch(optimizers, "train")
    for number, (_, indices) in enumerate(reference.batches(len(POINTS), 4, steps), 1):
        if number == skip:
            continue
        for group, rate in rates if scheduled else ():
            rate *= reference.warm_cosine(len(losses), STEPS)
            group["lr"] = torch.tensor(rate) if torch.is_tensor(group["lr"]) else rate
        model.zero_grad()
        (loss := errors(model, POINTS[indices]).mean()).backward()
        losses.append(loss.item())
        if on_gradients:
            on_gradients(model, number)
        for optimizer in optimizers:
            is_compiled = "8bit" in type(optimizer).__name__
            with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
                optimizer.step()
        if after_step:
            after_step(model)
    switch(optimizers, "eval")
    return Trained(start, model, losses)


def replayed(run, name, make=None, *, skip=None, tolerance=1e-4):
    """`fit`, on the gradients that `RecordGradients` saw. They must be within `tolerance` of plain PyTorch's."""
    make = make or functools.partial(reference_optimizers, name)
    return fit(name, make, skip=skip, on_gradients=Replay(run, name, tolerance))


def switch(optimizers, mode):
    for optimizer in optimizers:
        getattr(optimizer, mode, lambda: None)()


def exported(folder, name):
    return load_file(folder / name / "model.safetensors")


def assert_weights(weights, expected, tolerance=1e-3):
    """The tolerance is a share of how far each tensor has moved."""
    start = expected.start.state_dict()
    for key, wanted in expected.model.state_dict().items():
        error, moved = (weights[key].view_as(wanted) - wanted).norm(), (wanted - start[key]).norm()
        assert error <= tolerance * moved, f"{key} is off by {error}, and has moved by {moved}"


def losses_of(run, name):
    return [row.get(f"loss/{name}", row["loss"]) for row in run.metrics]


def assert_follows(run, name, expected, tolerance=1e-3):
    torch.testing.assert_close(
        losses_of(run, name), expected.losses, atol=0, rtol=tolerance / 10, msg=lambda m: name + m
    )
    assert_weights(exported(run.folder / "export", name), expected, tolerance)

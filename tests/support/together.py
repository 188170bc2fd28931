"""Trains any models in one run, each on a loss of its own, and compares each with plain PyTorch."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_model
from torch import nn

from tests.support.ranks import train
from trainer import Task

SAMPLES, STEPS = 4, 3
TOLERANCES = 1e-4, 1e-3
"""Shares of the loss, and of how far training moved the weights."""


@dataclass
class Inputs:
    rows: dict
    """Tensors with a row for each sample. The key `_` is passed by position."""
    constants: dict = field(default_factory=dict)
    joined: tuple = ()
    """The rows that the model takes concatenated, not stacked."""

    def call(self, model, rows):
        arguments = {key: value.flatten(0, 1) if key in self.joined else value for key, value in rows.items()}
        return model(*([arguments.pop("_")] if "_" in arguments else []), **arguments, **self.constants)


def normal(*shape):
    return torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(sum(shape)))


def tokens(length=7, below=30):
    return torch.randint(3, below, (SAMPLES, length), generator=torch.Generator().manual_seed(length))


def switch_off_randomness(model):
    for module in model.modules():
        if "Drop" in type(module).__name__ or type(module).__name__ == "StochasticDepth":
            vars(module).update({key: 0.0 for key in ("p", "drop_prob") if key in vars(module)})


def per_sample_loss(model, inputs, rows):
    """The squared distance of every output from a fixed pattern."""
    switch_off_randomness(model)
    output, count = inputs.call(model, rows), len(next(iter(rows.values())))
    if isinstance(output, Mapping):  # a contrastive model's logits compare samples with each other
        output = [value for key, value in output.items() if not key.startswith("logits_per")]
    outputs = output if isinstance(output, list | tuple) else [output]
    tensors = [t for t in outputs if isinstance(t, torch.Tensor) and t.is_floating_point() and t.shape[:1] == (count,)]
    flat = [tensor.float().reshape(count, -1) for tensor in tensors]
    return torch.stack([(t - torch.arange(t.shape[1]).cos()).square().mean(1) for t in flat]).sum(0)


@dataclass
class EachOnItsOwn(Task):
    inputs_file: str = ""

    @functools.cached_property
    def inputs(self):
        return {name: Inputs(**fields) for name, fields in torch.load(self.inputs_file).items()}

    def dataset(self):
        return list(range(SAMPLES))

    def prepare(self, example, draws):
        return {f"{name}/{key}": rows[example] for name, own in self.inputs.items() for key, rows in own.rows.items()}

    def loss(self, models, batch, phase):
        return {
            name: per_sample_loss(models[name], own, {key: batch[f"{name}/{key}"] for key in own.rows})
            for name, own in self.inputs.items()
        }


@dataclass
class Entrant:
    """Creating one trains `model` in plain PyTorch."""

    name: str
    settings: dict
    """Those under `models.<name>`."""
    model: nn.Module
    inputs: Inputs
    load: Callable[[Path], nn.Module]
    """Opens the export as a user would."""
    step_length: float = 0.02
    """The norm of the first update, which sets the learning rate unless that is given."""
    lr: float | None = None
    tolerances: tuple = TOLERANCES

    def __post_init__(self):
        self.start = {key: value.clone() for key, value in self.model.state_dict().items()}
        self.losses = []
        parameters = [parameter for parameter in self.model.train().parameters() if parameter.requires_grad]
        for _ in range(STEPS):
            loss = per_sample_loss(self.model, self.inputs, self.inputs.rows).mean()
            self.losses.append(loss.item())
            if parameters:
                loss.backward()
                norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).item()
                self.lr = self.lr or float(f"{self.step_length / norm:.3g}")
                torch.optim.SGD(parameters, self.lr).step()
                self.model.zero_grad()

    def override(self):
        return f"+models.{self.name}={flow(({'mode': 'train', 'lr': self.lr} if self.lr else {}) | self.settings)}"

    def loss_gap(self, losses):
        return max(abs(got - wanted) / wanted for got, wanted in zip(losses, self.losses, strict=True))

    def weight_gap(self, model):
        """The larger of the parameters' and the buffers', which move much further."""
        got, wanted = model.state_dict(), self.model.state_dict()
        assert {key: value.shape for key, value in got.items()} == {key: value.shape for key, value in wanted.items()}
        parameters = wanted.keys() & dict(self.model.named_parameters(remove_duplicate=False)).keys()

        def distance(other, keys):
            return math.hypot(*((other[key].double() - wanted[key].double()).nan_to_num(1e9).norm() for key in keys))

        groups = parameters, wanted.keys() - parameters
        return max(distance(got, keys) / (distance(self.start, keys) + 1e-6) for keys in groups)

    def losses_in(self, run):
        return [row.get(f"loss/{self.name}", row["loss"]) for row in run.metrics]  # a lone term has no name

    def assert_matched(self, run):
        loss_gap = self.loss_gap(self.losses_in(run))
        weight_gap = self.weight_gap(self.load(run.folder / "export" / self.name))
        assert loss_gap < self.tolerances[0], f"the loss differs by {loss_gap:.2g} of itself"
        assert weight_gap < self.tolerances[1], f"the weights differ by {weight_gap:.2g} of their update"
        return loss_gap, weight_gap


def flow(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str)


def settings_for(entrants, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({entrant.name: vars(entrant.inputs) for entrant in entrants}, folder / "inputs.pt")
    return [
        *("+experiment=custom", f"task._target_={__name__}.EachOnItsOwn", f"+task.inputs_file={folder / 'inputs.pt'}"),
        *("backend=cpu", "data.workers=0", f"train.steps={STEPS}", f"train.batch_size={SAMPLES}"),
        # Adam would hide a gradient of the wrong scale, and clipping would couple the models.
        *("optimizer=sgd", "optimizer.weight_decay=0", "train.max_grad_norm=null"),
        f"output_dir={folder / 'run'}",
        *(entrant.override() for entrant in entrants),
    ]


def train_together(entrants, folder, *settings, **options):
    return train(*settings_for(entrants, folder), *settings, **options)


def stock_loader(kind):
    """`from_pretrained`, which must find every tensor."""
    options = {"use_kernels": False} if hasattr(kind, "config_class") else {}  # or it would fetch code from the hub

    def load(folder):
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
        assert not report["missing_keys"], f"the export lacks {report['missing_keys']}"
        return model

    return load


def state_loader(build):
    def load(folder):
        load_model(model := build(), folder / "model.safetensors")
        return model

    return load

"""A toy task with validation metrics, callbacks and scorers, as a user would write them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.distributed import get_rank, get_world_size

from tests.support.toys import Regression
from trainer import Callback, Metric

HELD_OUT = torch.randn(7, 3, generator=torch.Generator().manual_seed(1))
SETTINGS = "task._target_=tests.support.judged.Judged", "validation.path=held-out"


def predict(models, points):
    return models["last"](models["middle"](models["first"](points))).float()


@dataclass
class Judged(Regression):
    scores: list[float] = field(default_factory=list)
    """The metric `score` at each step, from step 1."""
    bad_step: int = 0

    def validation_dataset(self, path):
        return HELD_OUT

    def loss(self, models, batch, phase):
        first = batch["points"][:, 0]
        is_bad = torch.is_grad_enabled() and self.step == self.bad_step
        error = super().loss(models, batch, phase) * (torch.nan if is_bad else 1)
        return {"mse": error, "sign": Metric(first > 0), "mean": Metric(first.mean())}

    def validation_outputs(self, models, batch):
        points = batch["points"]
        return {"predicted": predict(models, points), "points": points, "text": [f"{p[0]:.3f}" for p in points]}

    def validation_metrics(self, outputs):
        from torchmetrics import MeanSquaredError, SumMetric

        assert torch.equal(outputs["points"], HELD_OUT)
        assert outputs["text"] == [f"{point[0]:.3f}" for point in HELD_OUT]
        error, rows = MeanSquaredError(), SumMetric()
        error.update(outputs["predicted"], outputs["points"])
        rows.update(torch.ones(len(outputs["points"])))
        scripted = {"score": self.scores[self.step - 1]} if self.scores else {}
        return {"mse": error.compute(), "rows": rows.compute(), "median": outputs["predicted"].median(), **scripted}


@dataclass
class Counting(Regression):
    def validation_dataset(self, path):
        return torch.arange(float(path))[:, None].expand(-1, 3)

    def validation_outputs(self, models, batch):
        return {"row": batch["points"][:, 0]}


@dataclass
class Recorder(Callback):
    stop_at: int = 0

    def __post_init__(self):
        self.total, self.events = torch.zeros(()), []

    def on_start(self, run):
        self.events.append(f"start {run.step}")

    def on_step(self, run, metrics):
        self.total += metrics["loss"]
        metrics["total"] = self.total
        if run.step == self.stop_at and get_rank() == get_world_size() - 1:
            run.stop()

    def on_validation(self, run, metrics):
        metrics["validation/at_ones"] = run.evaluate(predict, torch.ones(1, 3)).sum()
        self.events.append(f"validation {run.step}")

    def on_checkpoint(self, run, checkpoint):
        if run.is_main:
            print(f"whole: {(run.folder / checkpoint / 'manifest.json').is_file()} at {run.step}")

    def on_end(self, run):
        if run.is_main:
            print(f"events: {', '.join(self.events)}")

    def state_dict(self):
        return {"total": self.total, "events": self.events}

    def load_state_dict(self, state):
        self.total, self.events = state["total"], state["events"]


@dataclass
class Unsavable(Callback):
    def state_dict(self):
        return {"file": Recorder()}


def redness(images, prompts):
    return [np.asarray(image)[..., 0].mean() + len(prompt) for image, prompt in zip(images, prompts, strict=True)]


def one_number(images, prompts):
    return 0.5

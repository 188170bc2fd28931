"""Tasks with data of their own, for the models of `+experiment=toy`."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributed import get_rank
from torch.utils.data import IterableDataset
from transformers import BatchEncoding

from tests.support.toys import regression_loss
from trainer import Metric, Task

POINTS = torch.randn(11, 3, generator=torch.Generator().manual_seed(1))


@dataclass
class Colours(Task):
    """The cheapest task on the built-in images."""

    def prepare(self, example, draws):
        return {"points": example.pixels.mean((1, 2)) + len(example.caption)}

    def loss(self, models, batch, phase):
        return regression_loss(models, batch["points"])


class Plain(IterableDataset):
    """Another order in each epoch, and no state."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return random.Random(self.epoch).sample(range(len(POINTS)), len(POINTS))

    def __iter__(self):
        return (POINTS[at] for at in self.order())


class Stateful(Plain):
    """Counts what it reads in a file."""

    def __init__(self, log=None, lag=0):
        self.at, self.log, self.lag = 0, log, lag

    def __iter__(self):
        for at in self.order()[self.at :]:
            self.at += 1
            if self.log:
                with self.log.open("a") as lines:
                    print(at, file=lines)
            yield POINTS[at]
        self.at = 0

    def state_dict(self):
        return {"at": torch.tensor(max(0, self.at - self.lag))}

    def load_state_dict(self, state):
        self.at = int(state["at"])


def hub_stream():
    """Its shuffle buffer is not in its state."""
    import datasets

    rows = datasets.Dataset.from_dict({"x": POINTS.tolist()}).to_iterable_dataset(num_shards=2)
    return rows.shuffle(seed=0, buffer_size=4).map(lambda row: {"x": row["x"]})


STREAMS = {
    "plain": Plain,
    "stateful": Stateful,
    "inexact": lambda: Stateful(lag=1),
    "hub": hub_stream,
    "generator": lambda: (point + random.random() for point in POINTS),
    "by rank": lambda: iter(POINTS[get_rank() :: 2]),
    "empty": lambda: iter(()),
}


@dataclass
class Own(Task):
    kind: str = "values"

    def dataset(self):
        return STREAMS[self.kind]() if self.kind in STREAMS else POINTS

    def row_weights(self, dataset):
        return [0, 3, *[0] * 8, 1] if self.kind == "weighted" else None

    def prepare(self, example, draws):
        points = torch.tensor(example["x"]) if isinstance(example, dict) else example
        others = {"text": str(points.tolist()), "tags": [None, {"a": 1}], "array": points.numpy(), "number": 2}
        others["nested"] = {"points": points}
        return {"points": points, **others}

    def collate(self, samples):
        batch = super().collate(samples)
        return batch | {"encoded": BatchEncoding(batch["nested"])}

    def loss(self, models, batch, phase):
        points = batch["encoded"].points
        if not points.is_meta and type(points) is torch.Tensor:
            assert batch["text"] == [str(row) for row in points.tolist()]
            assert np.array_equal(batch["array"].cpu(), points.cpu())
        assert (batch["tags"], batch["number"].shape) == ([[None, {"a": 1}]] * len(points), (len(points),))
        return {"error": regression_loss(models, points), "first": Metric(points[:, 0])}

"""A family's own methods on plain stock models in this process, with no engine."""

from types import SimpleNamespace

import torch

from tests.support import reference
from trainer.sharding.composite import Composite


class _NoTransfers:
    world = SimpleNamespace(dims=SimpleNamespace(local_devices=1), largest=list)
    to_device = to_host = staticmethod(lambda tensor: tensor)


class PlainModels(Composite):
    def __init__(self, pipe, **others):
        super().__init__(reference.modules_of(pipe) | others, (), _NoTransfers())
        self.compute_dtypes = {name: torch.float32 for name, _ in self.named_children()}

    def within(self, name, compute, *arguments):
        return compute(self[name], *arguments)


def stacked(rows):
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}

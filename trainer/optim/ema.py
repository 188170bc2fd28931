"""Exponential moving averages of trained weights, in fp32, sharded and placed like the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from trainer.sharding.engine import Engine, LiveState

ENTRY = "average"


class Averages:
    def __init__(self, engine: Engine, decays: Mapping[str, float]) -> None:
        self._engine, self._decays = engine, decays
        self.state: dict[str, LiveState] = {
            model: {p: {ENTRY: engine.empty_like(p, torch.float32)} for p in engine.trained_parameters(model)}
            for model in decays
        }

    def _shards(self, model: str) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """This rank's part of the averages, and of the weights."""
        state, local = self.state[model], self._engine.local
        return [local(entries[ENTRY]) for entries in state.values()], [local(parameter) for parameter in state]

    @torch.no_grad()
    def start_from_weights(self, model: str) -> None:
        _copy(*self._shards(model))
        self._engine.flush()

    @torch.no_grad()
    def update(self, model: str, updates_done: int) -> None:
        """The decay rises to its limit as in diffusers' EMAModel, so that a short run is not held to its start."""
        if model in self.state:
            decay = min(self._decays[model], updates_done / (updates_done + 9)) if updates_done > 1 else 0.0
            averages, weights = self._shards(model)
            torch._foreach_lerp_(averages, [weight.float() for weight in weights], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The models compute with their averages inside. It runs between steps, when the gradients' memory is free."""
        with torch.no_grad():
            kept = {model: [weight.clone() for weight in self._shards(model)[1]] for model in self.state}
            for model in self.state:
                averages, weights = self._shards(model)
                _copy(weights, averages)
        yield
        with torch.no_grad():
            for model, originals in kept.items():
                _copy(self._shards(model)[1], originals)
        self._engine.flush()


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

"""Exponential moving averages of trained weights, in fp32, sharded and placed like the weights."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from trainer.optim.update_count import UpdateCount
from trainer.sharding.engine import Engine, LiveState
from trainer.sharding.local_step import local_shards

ENTRY = "average"


class Ema:
    def __init__(self, engine: Engine, decays: Mapping[str, float]) -> None:
        self._engine, self._decays = engine, decays
        self.state: dict[str, LiveState] = {
            model: {p: {ENTRY: engine.empty_like(p, torch.float32)} for p in engine.trained_parameters(model)}
            for model in decays
        }
        self._local: dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}

    def _shards(self, model: str) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """This rank's part of the averages, and of the weights."""
        if model not in self._local:
            state = self.state[model]
            self._local[model] = local_shards([entries[ENTRY] for entries in state.values()]), list(state)
        averages, parameters = self._local[model]
        return averages, local_shards(parameters)  # torch 2.9 replaces uneven shards in the first forward pass

    def restore(self, model: str, state: LiveState) -> None:
        self.state[model] |= state
        self._local.pop(model, None)

    @torch.no_grad()
    def start_from_weights(self, model: str) -> None:
        _copy(*self._shards(model))
        self._engine.flush()

    @torch.no_grad()
    def update(self, model: str, count: UpdateCount, skipped: torch.Tensor) -> None:
        """Call it once the gradients are freed, since it may need as much memory."""
        if model not in self.state:
            return
        averages, weights = self._shards(model)
        weights = list(map(torch.Tensor.float, weights))
        share = count.look_up(functools.partial(self._share_of_weights, model))
        if isinstance(share, torch.Tensor):  # a fused lerp takes only numbers
            changes = torch._foreach_sub(weights, averages)
            torch._foreach_mul_(changes, (share * ~skipped).to(averages[0].device))
            torch._foreach_add_(averages, changes)
        else:
            torch._foreach_lerp_(averages, weights, share)

    def _share_of_weights(self, model: str, updates_done: int) -> float:
        """The decay rises to its limit as in diffusers' EMAModel, so that a short run is not held to its start."""
        return 1 - min(self._decays[model], updates_done / (updates_done + 9)) if updates_done > 1 else 1.0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The models compute with their averages inside. It runs between steps, when the gradients' memory is free."""
        self._engine.end_inference()  # a model that is still gathered would not see its shards change
        with torch.no_grad():
            kept = {model: [weight.clone() for weight in self._shards(model)[1]] for model in self.state}
            for model in self.state:
                averages, weights = self._shards(model)
                _copy(weights, averages)
        yield
        self._engine.end_inference()
        with torch.no_grad():
            for model, originals in kept.items():
                _copy(self._shards(model)[1], originals)
        self._engine.flush()


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

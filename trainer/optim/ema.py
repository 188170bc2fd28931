"""The weights that are evaluated in place of the trained ones: moving averages, and an optimizer's own."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trainer.optim.schedules import UpdateCount
from trainer.optim.shards import Rate, lerp_
from trainer.optim.updater import parameters_of
from trainer.sharding.engine import Engine, LiveState
from trainer.sharding.shards import local_shards
from trainer.sharding.state.tracker import copy_state

ENTRY = "average"


class Ema:
    """Updates a trained model's own average, which is `state`, and the models that are its `ema_of`."""

    def __init__(self, engine: Engine, decays: Mapping[str, float]) -> None:
        self._engine, self._decays = engine, decays
        self.state: dict[str, LiveState] = {
            model: {p: {ENTRY: engine.saved.empty_like(p, torch.float32)} for p in engine.trained_parameters(model)}
            for model in engine.root.trained
            if decays[model]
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
        self._engine.runtime.flush()

    @torch.no_grad()
    def update(self, model: str, count: UpdateCount, found_inf: torch.Tensor | None) -> None:
        if model in self.state:
            _move(*self._shards(model), count.look_up(functools.partial(self._share_of_weights, model)), found_inf)
        for name in (name for name in self._engine.root.averages if self._engine.plans[name].ema_of == model):
            _move(*self._beside_source(name), 1 - self._decays[name], found_inf)
            self._copy_state(name)

    @torch.no_grad()
    def start_from_source(self, name: str) -> None:
        _copy(*self._beside_source(name))
        own, source = (self._engine.saved.buffers(model) for model in (name, str(self._engine.plans[name].ema_of)))
        constant = [key for key in own if key not in self._engine.plans[name].state]
        _copy([own[key] for key in constant], [source[key] for key in constant])
        self._copy_state(name)
        self._engine.runtime.flush()

    def _beside_source(self, name: str) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """This rank's part of an `ema_of` model, and of the model that it follows."""
        engine, source = self._engine, str(self._engine.plans[name].ema_of)
        return local_shards(engine.trained_parameters(name)), local_shards(engine.trained_parameters(source))

    def _copy_state(self, name: str) -> None:
        """What forward passes change, and no optimizer."""
        engine, plan = self._engine, self._engine.plans[name]
        copy_state(engine.state, str(plan.ema_of), name)
        own, source = engine.parameters(name), engine.parameters(str(plan.ema_of))
        frozen = [key for key in plan.written if not source[key].requires_grad]
        _copy(local_shards([own[key] for key in frozen]), local_shards([source[key] for key in frozen]))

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
        self._engine.runtime.flush()


def _move(
    averages: list[torch.Tensor], weights: list[torch.Tensor], share: Rate, found_inf: torch.Tensor | None
) -> None:
    if averages[0].device.type == "xla":  # it has no fused kernels, and its host skips
        torch._foreach_lerp_(averages, weights, float(share))
    else:
        lerp_(averages, weights, share, found_inf)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


@contextmanager
def evaluation_mode(engine: Engine, optimizers: Iterable[Any]) -> Iterator[None]:
    """`train()` undoes `eval()` only up to rounding, so the weights are put back from a copy.

    It runs between steps, when the gradients' memory is free.
    """
    if not (switched := list(filter(has_modes, optimizers))):
        yield
        return
    engine.end_inference()  # a model that is still gathered would not see its shards change
    with torch.no_grad():
        kept = [[weight.clone() for weight in local_shards(parameters_of(optimizer))] for optimizer in switched]
        for optimizer in switched:
            optimizer.eval()
    yield
    engine.end_inference()
    with torch.no_grad():
        for optimizer, originals in zip(switched, kept, strict=True):
            optimizer.train()
            torch._foreach_copy_(local_shards(parameters_of(optimizer)), originals)

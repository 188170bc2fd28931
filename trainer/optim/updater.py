"""The one implementation of clipping and stepping, for the command line's loop and for a user's own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.local_step import (
    SkipsOnDevice,
    is_fused,
    local_step,
    parameters_of,
    state_entries,
    steps_locally,
    stock_step,
    told_of_inf,
)
from trainer.optim.rounding import stochastic_rounding
from trainer.seeding import derive_seed, same_draws_on_all_ranks
from trainer.sharding.engine import Engine
from trainer.sharding.shards import local

Gradients = Mapping[str, list[Tensor]]
"""This rank's shards of them, by model."""


def fastest_options(preset: str, backend: str) -> dict[str, Any]:
    """For torch's Adam, AdamW and SGD."""
    return {"foreach": True} if preset == "sgd" or backend == "xla" else {"fused": True}


class Updater:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._world = engine, engine.world
        self._is_xla = engine.world.backend == "xla"
        self._bf16_elements: WeakKeyDictionary[Optimizer, int | None] = WeakKeyDictionary()

    def prepare(self, optimizer: Optimizer) -> None:
        """Under XLA, state that the first step made would not be sharded, and would give that step its own graph."""
        if not self._is_xla:
            return
        for parameter in parameters_of(optimizer):
            state = {} if isinstance(optimizer, torch.optim.SGD) else {"step": torch.zeros(())}
            for entry in state_entries(optimizer):
                state[entry] = self._engine.saved.empty_like(parameter, parameter.dtype)
            optimizer.state[parameter] = state
        self._engine.runtime.flush()

    def norms(self, gradients: Gradients, also_summed: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Each model's gradient norm, and the sums over the ranks of some other scalars, in one collective."""
        squares = [self._own_square(model, shards) for model, shards in gradients.items()]
        totals = self._world.dims.total(torch.stack([*squares, *also_summed]))
        return totals[: len(squares)].sqrt(), totals[len(squares) :]

    def _own_square(self, model: str, shards: list[Tensor]) -> Tensor:
        shards = list(filter(Tensor.numel, shards))
        if not shards:
            return torch.zeros((), device=self._world.device)
        if self._is_xla:
            norm = torch.nn.utils.get_total_norm(shards)
        else:  # `get_total_norm` loops over them in Python
            norm = torch.stack(torch._foreach_norm(shards)).norm()
        copies = self._world.dims.copies(self._engine.plans[model].shards)
        return norm.to(self._world.device, torch.float32) ** 2 / copies

    def clip(self, gradients: Gradients, norm: Tensor, limit: float | None, loss_scale: Tensor | None = None) -> None:
        """`norm` is that of the gradients once they are divided by `loss_scale`, as they are here."""
        if not limit and loss_scale is None:
            return
        factor = (limit / (norm + 1e-6)).clamp(max=1.0) if limit else torch.ones_like(norm)
        self.scale(gradients, factor if loss_scale is None else factor / loss_scale)

    def scale(self, gradients: Gradients, factor: Tensor) -> None:
        for shards in filter(None, gradients.values()):
            torch._foreach_mul_(shards, factor.to(shards[0].device))

    def skips_on_device(self, optimizer: Optimizer, models: Sequence[str]) -> bool:
        """Whether `step` takes `found_inf`, and a tensor for `lr`."""
        if self._is_xla or any(self._engine.plans[model].offload for model in models):
            return False
        return is_fused(optimizer) or isinstance(optimizer, SkipsOnDevice)

    def step(self, optimizer: Optimizer, lr: float | Tensor | None = None, found_inf: Tensor | None = None) -> None:
        """Changes nothing if `found_inf` is 1. Without `lr`, each group steps at the rate that it holds."""
        if self._is_xla:
            stock_step(optimizer, lr)
            return
        with self._rounding(optimizer), told_of_inf(optimizer, found_inf):
            if steps_locally(optimizer):
                local_step(optimizer, lr)
            else:
                # An optimizer that adds noise would otherwise move the copies of a model apart.
                with same_draws_on_all_ranks(self._next_shared_seed(), self._world.device):
                    stock_step(optimizer, lr)

    def _rounding(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Its seed follows from the step's, so a resume needs no generator's state."""
        if optimizer not in self._bf16_elements:
            weights = [local(p) for p in parameters_of(optimizer) if p.dtype == torch.bfloat16]
            self._bf16_elements[optimizer] = sum(map(torch.numel, weights)) if weights else None
        elements = self._bf16_elements[optimizer]
        return nullcontext() if elements is None else stochastic_rounding(self._next_shared_seed(), elements)

    def _next_shared_seed(self) -> int:
        runtime = self._engine.runtime
        runtime.shared_seed = derive_seed(runtime.shared_seed, "optimizer")
        return runtime.shared_seed

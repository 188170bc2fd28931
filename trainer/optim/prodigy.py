"""Prodigy (Mishchenko and Defazio, 2023) on shards, with the arithmetic of the authors' `prodigyopt`.

Their class reads two numbers from the device for each tensor, and sums over ranks only on CUDA and only under FSDP1.
Here the estimate `d` of the step size stays on the device, and takes one all-reduce of two numbers.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from trainer.optim.shards import ShardedOptimizer, descend_, lerp_, zeros_like
from trainer.optim.updater import Group
from trainer.sharding.shards import local, local_shards, sharded_like

_CHUNK_ELEMENTS = 1 << 25  # bounds the temporaries of the foreach operators


class _Chunk(NamedTuple):
    """This rank's shards of some parameters of one group."""

    group: Group
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    p0: list[torch.Tensor]
    s: list[torch.Tensor]
    exp_avg: list[torch.Tensor]
    exp_avg_sq: list[torch.Tensor]


class Prodigy(ShardedOptimizer):
    """All groups share `d`, and each multiplies it by its own rate."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self._beta1, self._beta2 = betas
        self._beta3 = math.sqrt(self._beta2) if beta3 is None else beta3
        self._decouple, self._corrects_bias, self._safeguards_warmup = decouple, use_bias_correction, safeguard_warmup
        self._d0, self._d_coef, self._growth_rate = d0, d_coef, growth_rate

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if not (active := self.with_gradients()):
            return
        shared: Any = self.state
        if "d" not in shared:
            zero = local(active[0][1]).new_zeros((), dtype=torch.float64)
            shared |= {"d": zero + self._d0, "d_max": zero + self._d0, "d_numerator": zero.clone(), "k": zero.clone()}
        d, number = shared["d"], shared["k"] + 1
        correction = (1 - self._beta2**number).sqrt() / (1 - self._beta1**number) if self._corrects_bias else 1.0
        chunks = [chunk for group in self.param_groups for chunk in self._chunks(group)]
        sums = d.new_zeros(2)
        for chunk in chunks:
            sums += self._move_averages(chunk, d, chunk.group["lr"] * correction)
        has_gradient = self._estimate(*self.shards.sum(sums))
        for chunk in chunks:
            self._move_weights(chunk, d, shared["d"], chunk.group["lr"] * correction * has_gradient.double())

    def _chunks(self, group: Group) -> Iterator[_Chunk]:
        batches: list[list[torch.Tensor]] = [[]]
        size = 0
        for parameter in (p for p in group["params"] if p.grad is not None):
            weight, state = local(parameter), self.state[parameter]
            if not state:
                state["p0"] = sharded_like(parameter, weight.detach().clone())
                state |= {entry: zeros_like(parameter) for entry in ("s", "exp_avg", "exp_avg_sq")}
            if size > _CHUNK_ELEMENTS:
                batches.append([])
                size = 0
            if weight.numel():
                batches[-1].append(parameter)
                size += weight.numel()
        for batch in filter(None, batches):
            lists: list[list[Any]] = [batch, [p.grad for p in batch]]
            lists += [[self.state[p][entry] for p in batch] for entry in ("p0", "s", "exp_avg", "exp_avg_sq")]
            yield _Chunk(group, *map(local_shards, lists))

    def _move_averages(self, chunk: _Chunk, d: torch.Tensor, rate: Any) -> torch.Tensor:
        """Returns the chunk's terms of the numerator and of the denominator of the next estimate."""
        gradients, dtype = chunk.gradients, chunk.weights[0].dtype
        if chunk.group["weight_decay"] and not self._decouple:
            torch._foreach_add_(gradients, chunk.weights, alpha=chunk.group["weight_decay"])
        products = torch._foreach_sub(chunk.p0, chunk.weights)
        torch._foreach_mul_(products, gradients)
        progress = torch.cat(list(map(torch.flatten, products))).sum(dtype=torch.float32)
        del products

        torch._foreach_mul_(gradients, d.to(dtype))
        lerp_(chunk.exp_avg, gradients, 1 - self._beta1, self.found_inf)
        lerp_(chunk.exp_avg_sq, torch._foreach_mul(gradients, gradients), 1 - self._beta2, self.found_inf)

        growth = d / self._d0
        weight = growth if self._safeguards_warmup else growth * rate
        torch._foreach_mul_(gradients, (weight / (1 - self._beta3)).to(dtype))
        lerp_(chunk.s, gradients, 1 - self._beta3, self.found_inf)  # beta3 * s + weight * gradient
        length = torch.stack(torch._foreach_norm(chunk.s, 1)).sum(dtype=torch.float64)
        return torch.stack([growth * d * rate * progress, length])

    def _estimate(self, progress: torch.Tensor, denominator: torch.Tensor) -> torch.Tensor:
        """Returns whether any gradient so far was not zero. Until one is, nothing moves."""
        shared: Any = self.state
        numerator = shared["d_numerator"] * self._beta3 + progress
        estimate = self._d_coef * numerator / denominator
        d = torch.where(shared["d"] == self._d0, shared["d"].maximum(estimate), shared["d"])
        d_max = shared["d_max"].maximum(estimate)
        new = {"d": d_max.minimum(d * self._growth_rate), "d_max": d_max, "d_numerator": numerator}
        for key, value in (new | {"k": shared["k"] + 1}).items():
            shared[key] = self.unless_skipped(torch.where(denominator > 0, value, shared[key]), shared[key])
        return denominator > 0

    def _move_weights(self, chunk: _Chunk, old_d: torch.Tensor, d: torch.Tensor, rate: torch.Tensor) -> None:
        dtype = chunk.weights[0].dtype
        updates = torch._foreach_sqrt(chunk.exp_avg_sq)
        torch._foreach_add_(updates, [(d * chunk.group["eps"]).to(dtype)] * len(updates))
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, chunk.exp_avg)
        if not self._beta1:  # the authors then scale the gradient by the new estimate; `exp_avg` holds the old one
            torch._foreach_mul_(updates, (d / old_d).to(dtype))
        decay = chunk.group["weight_decay"] if self._decouple else 0.0
        descend_(chunk.weights, updates, old_d * rate, self.found_inf, decay)

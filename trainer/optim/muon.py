"""Muon for hidden matrices, and AdamW for the rest. The orthogonalisation is that of `torch.optim.Muon`.

It needs whole matrices. They are taken as many at a time as there are shards, and each rank gathers and orthogonalises
a different one, so no rank holds more than one and none repeats another's work.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import _muon as torch_muon

from trainer.optim.shards import ShardedOptimizer, descend_, is_stack, lerp_, matrix_shape, zeros_like
from trainer.optim.updater import Group, step_group
from trainer.sharding.shards import local

_COEFFICIENTS = (torch_muon.DEFAULT_A, torch_muon.DEFAULT_B, torch_muon.DEFAULT_C)
HIDDEN = "hidden"
"""The key of a parameter group that says whether Muon steps it."""


class Muon(ShardedOptimizer):
    """`betas` and `eps` are AdamW's. Without a `weight_decay`, each of the two has torch's default."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float | None = None,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        adamw = torch.optim.AdamW([torch.empty(0)], lr, betas, eps, fused=True).defaults
        super().__init__(params, adamw | {"weight_decay": weight_decay, HIDDEN: False})
        for group in self.param_groups:
            if group["weight_decay"] is None:
                group["weight_decay"] = 0.1 if group[HIDDEN] else adamw["weight_decay"]
        self._momentum, self._nesterov, self._ns_steps, self._rate_rule = momentum, nesterov, ns_steps, adjust_lr_fn

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not group[HIDDEN]:
                step_group(self, group, group["lr"])
        matrices = []
        for group, parameter in self.with_gradients():
            if group[HIDDEN] and is_stack(parameter):
                self._step_stack(group, parameter)
            elif group[HIDDEN]:
                matrices.append((group, parameter))
        matrices.sort(key=lambda pair: pair[1].numel())  # so that the ranks of one round have equal work
        for start in range(0, len(matrices), self.shards.count):
            self._step_round(matrices[start : start + self.shards.count])

    def _step_stack(self, group: Group, parameter: torch.Tensor) -> None:
        """A shard holds whole matrices."""
        for weight, direction in zip(local(parameter), self._direction(parameter), strict=True):
            self._apply(group, weight, self._orthogonalise(direction.to(self.shards.device)), weight.shape)

    def _step_round(self, matrices: list[tuple[Group, torch.Tensor]]) -> None:
        """Rank n orthogonalises the n-th matrix. The last round may leave some ranks without one."""
        shards, parameters = self.shards, [parameter for _, parameter in matrices]
        pieces = [self._direction(parameter) for parameter in parameters]
        pieces += [pieces[0].new_empty(0)] * (shards.count - len(pieces))
        own_sizes = [piece.numel() for piece in pieces]
        if shards.index < len(parameters):
            mine = parameters[shards.index]
            height, width = matrix_shape(mine)
            sizes = [len(shards.rows(mine, index)) * width for index in range(shards.count)]
            whole = self._orthogonalise(shards.all_to_all(pieces, sizes).view(height, width))
        else:
            whole = shards.all_to_all(pieces, sizes := [0] * shards.count)
        updates = shards.all_to_all(list(whole.flatten().split(sizes)), own_sizes).split(own_sizes)
        for (group, parameter), update in zip(matrices, updates, strict=False):
            self._apply(group, local(parameter), update, matrix_shape(parameter))

    def _direction(self, parameter: torch.Tensor) -> torch.Tensor:
        """Moves the momentum on. The result is in bf16, in which torch orthogonalises."""
        state, gradient = self.state[parameter], local(parameter.grad)
        if not state:
            state["momentum_buffer"] = zeros_like(parameter)
        momentum = local(state["momentum_buffer"])
        lerp_([momentum], [gradient], 1 - self._momentum, self.found_inf)
        direction = gradient.lerp_(momentum, self._momentum) if self._nesterov else momentum
        return direction.to(torch.bfloat16, copy=True)

    def _orthogonalise(self, matrix: torch.Tensor) -> torch.Tensor:
        return torch_muon._zeropower_via_newtonschulz(matrix, _COEFFICIENTS, self._ns_steps, torch_muon.EPS)

    def _apply(self, group: Group, weight: torch.Tensor, update: torch.Tensor, shape: torch.Size) -> None:
        ratio = torch_muon._adjust_lr(1.0, self._rate_rule, shape)  # it scales the update, and not the decay
        update = update.to(weight.device).reshape(weight.shape)
        descend_([weight], [update], group["lr"] * ratio, self.found_inf, group["weight_decay"] / ratio)

"""Adafactor on shards. It follows transformers' with `relative_step=False`, the form that fine-tuning uses.

The libraries' classes average over whole tensors, and factor a convolution by its last two dimensions, which saves
almost nothing on a 3x3 kernel. Here every tensor is factored as one matrix, and all ranks hold both factors.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from trainer.optim.shards import ShardedOptimizer, descend_, lerp_, matrix_shape, zeros_like
from trainer.optim.updater import Group
from trainer.sharding.shards import local

_LEAST_PARAMETER_SCALE = 1e-3


class Adafactor(ShardedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        eps: float = 1e-30,
        weight_decay: float = 0.0,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        scale_parameter: bool = False,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "clip_threshold": clip_threshold}
        super().__init__(params, defaults | {"decay_rate": decay_rate})
        self._scale_parameter = scale_parameter

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Two all-reduces: of the gradients' row and column sums, and of the updates' sizes."""
        if not (active := self.with_gradients()):
            return
        sums = self._sums_of_squares([p for _, p in active if p.ndim > 1])
        numbers = self.count_step([p for _, p in active])
        updates = [
            self._precondition(group, p, sums.get(p), number ** group["decay_rate"])
            for (group, p), number in zip(active, numbers, strict=True)
        ]
        update_sizes = self._root_mean_squares(updates, [p for _, p in active])
        weight_sizes = None
        if self._scale_parameter:
            weight_sizes = self._root_mean_squares([local(p) for _, p in active], [p for _, p in active])
        for at, (group, parameter) in enumerate(active):
            weight, lr = local(parameter), group["lr"]
            if weight_sizes is not None:
                lr = lr * weight_sizes[at].clamp(min=_LEAST_PARAMETER_SCALE)
            clipping = (update_sizes[at] / group["clip_threshold"]).clamp(min=1.0)
            update = updates[at].view(weight.shape).div_(clipping)
            descend_([weight], [update], lr, self.found_inf, group["weight_decay"])

    def _gradient_matrix(self, parameter: torch.Tensor) -> tuple[torch.Tensor, slice]:
        """This rank's rows of it, and which those are."""
        columns = matrix_shape(parameter)[1]
        own, per_row = self.shards.rows(parameter), math.prod(parameter.shape[1:]) // columns
        rows = slice(own.start * per_row, own.stop * per_row)
        return local(parameter.grad).reshape(len(own) * per_row, columns), rows

    def _sums_of_squares(self, parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        """For each whole gradient, the sums of its rows followed by those of its columns."""
        if not parameters:
            return {}
        sizes = [sum(matrix_shape(parameter)) for parameter in parameters]
        sums = local(parameters[0]).new_zeros(sum(sizes), dtype=torch.float32)
        for parameter, own_sums in zip(parameters, sums.split(sizes), strict=True):
            gradient, rows = self._gradient_matrix(parameter)
            squares = gradient.float().square()
            by_row, by_column = own_sums.split(list(matrix_shape(parameter)))
            by_row[rows].copy_(squares.sum(1))
            by_column.copy_(squares.sum(0))
        return dict(zip(parameters, self.shards.sum(sums).split(sizes), strict=True))

    def _precondition(
        self, group: Group, parameter: torch.Tensor, sums: torch.Tensor | None, share: torch.Tensor
    ) -> torch.Tensor:
        """Moves the second moment on, and divides the gradient by its root."""
        state = self.state[parameter]
        if sums is None:
            if "exp_avg_sq" not in state:
                state["exp_avg_sq"] = zeros_like(parameter)
            gradient, average = local(parameter.grad), local(state["exp_avg_sq"])
            lerp_([average], [gradient.square() + group["eps"]], share, self.found_inf)
            return gradient.mul_(average.rsqrt())
        height, width = matrix_shape(parameter)
        means = {"exp_avg_sq_row": sums[:height] / width, "exp_avg_sq_col": sums[height:] / height}
        for entry, mean in means.items():
            mean += group["eps"]
            state[entry] = state[entry].float() if entry in state else torch.zeros_like(mean)
        lerp_([state[entry] for entry in means], list(means.values()), share, self.found_inf)
        gradient, rows = self._gradient_matrix(parameter)
        by_row, by_column = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
        return gradient.mul_((by_row[rows] / by_row.mean()).rsqrt()[:, None]).mul_(by_column.rsqrt())

    def _root_mean_squares(self, shards: list[torch.Tensor], parameters: list[torch.Tensor]) -> torch.Tensor:
        norms = [torch.linalg.vector_norm(shard, dtype=torch.float32) for shard in shards]
        torch._foreach_div_(norms, [math.sqrt(parameter.numel()) for parameter in parameters])
        return self.shards.sum(torch.stack(norms).square()).sqrt()

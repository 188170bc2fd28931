"""BatchNorm over the rows of all ranks. torch's SyncBatchNorm needs a GPU, and cannot leave padding out."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.sharding.whole_batch import sum_over_ranks
from trainer.torch_internals import BatchNorm


def is_batch_norm(module: nn.Module | None) -> bool:
    return isinstance(module, BatchNorm)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_batch_norm, model.modules()))


class GlobalBatchNorm(TorchFunctionMode):
    """Replaces `F.batch_norm` inside a module's call, so that subclasses with their own `forward` are covered."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self._rank, self._ranks = rank, ranks
        self.is_padding = False
        """This rank has no real row in this micro-step."""

    def attach(self, module: nn.Module) -> None:
        is_torchs_own = type(module).forward is nn.SyncBatchNorm.forward
        forward: Callable[..., Any] = functools.partial(BatchNorm.forward, module) if is_torchs_own else module.forward  # type: ignore[arg-type]

        @torch.compiler.disable
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        module.forward = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalise if func is nn.functional.batch_norm else func)(*args, **(kwargs or {}))

    def _normalise(
        self,
        values: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        weight, bias = (None if each is None else each.float() for each in (weight, bias))
        count = values.numel() // values.shape[1]
        # torch-xla's kernel leaves Bessel's correction out of the running variance.
        if not training or (self._ranks == 1 and count > 1 and values.device.type != "xla"):
            return nn.functional.batch_norm(values, running_mean, running_var, weight, bias, training, momentum, eps)
        exact = values.float()
        variance, mean = torch.var_mean(exact, [0, *range(2, values.ndim)], correction=0)
        total, mean, variance = self._of_all_ranks(count, mean, variance)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(torch.where(total > 1, variance * total / (total - 1), running_var), momentum)
        scale = (variance + eps).rsqrt() * (1.0 if weight is None else weight)
        shift = (0.0 if bias is None else bias) - mean * scale
        by_channel = (-1, *[1] * (values.ndim - 2))
        return torch.addcmul(shift.view(by_channel), exact, scale.view(by_channel)).to(values.dtype)

    def _of_all_ranks(self, count: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From each rank's own mean and variance, since a sum of squares would lose digits."""
        own = torch.stack([torch.full_like(mean, 0 if self.is_padding else count), mean, variance])
        table = nn.functional.pad(own[None], (0, 0, 0, 0, self._rank, self._ranks - 1 - self._rank))
        counts, means, variances = (sum_over_ranks(table) if self._ranks > 1 else table).unbind(1)
        if self.is_padding:  # it takes part in the backward pass's all-reduce, and adds nothing to it
            means, variances = (each.detach() + 0 * each for each in (means, variances))
        total = counts.detach().sum(0)
        shares = counts.detach() / total
        mean = (shares * means).sum(0)
        return total, mean, (shares * (variances + (means - mean).square())).sum(0)

"""What is computed over the rows of all ranks: `models.gather`, `models.total` and BatchNorm.

With one micro-step, a collective is enough. Under accumulation the loss is computed several times, as in gradient
caching (Gao et al. 2021): to collect the values, to find the loss's gradient with respect to them, and to train.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.distributed.collectives import sum_over_ranks
from trainer.distributed.parallel_dims import BatchLayout
from trainer.errors import RunError
from trainer.sharding.stand_in import NEED_NO_VALUES
from trainer.torch_internals import BatchNorm, DisableTorchFunctionSubclass, tree_leaves


def placed_among(rows: torch.Tensor, first: int, total: int) -> torch.Tensor:
    """Zeros for the rows of the others, in a dtype that can be summed: the sum over the ranks joins them."""
    exact = rows.to(torch.promote_types(rows.dtype, torch.float32)) if rows.is_floating_point() else rows.long()
    return torch.nn.functional.pad(exact, [0, 0] * (rows.ndim - 1) + [first, total - first - len(rows)])


@dataclass
class _Call:
    """One place in the loss that gathers or sums."""

    is_differentiable: bool
    value: Tensor | None = None
    """As of the last round. None until there has been one."""
    gradient: Tensor | None = None
    """Of the whole batch's loss, with respect to `value`."""
    collected: Tensor | float = 0
    collected_gradient: Tensor | float = 0


class _Placeholder(Tensor):
    """What the first pass is given for a value. It tells when the loss computes with it."""

    on_use: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in () if func in NEED_NO_VALUES else tree_leaves((args, kwargs)):
            if isinstance(each, _Placeholder):
                each.on_use()
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@dataclass
class WholeBatch:
    """For one phase of one step."""

    layout: BatchLayout
    micro_step: int = 0
    calls: list[_Call] = field(default_factory=list)
    was_called: bool = False
    placeholder: float = math.nan
    """Stands for a value that has not been collected yet."""
    _rounds: int = 1
    """A call that comes after the use of another's value may depend on it, and needs a further round."""
    _has_used_a_value: bool = False
    _is_collecting: bool = True
    _next_call: int = 0
    _leaves: list[tuple[_Call, Tensor]] = field(default_factory=list)
    _surrogates: list[Tensor] = field(default_factory=list)

    def gather(self, rows: Tensor) -> Tensor:
        span = self.layout.span(self.micro_step)
        if len(rows) < len(span) or len(rows) > self.layout.rows:
            raise RunError(f"models.gather takes one row for each sample, not shape {list(rows.shape)}.")
        return self._sum(placed_among(rows[: len(span)], span.start, self.layout.samples), rows.dtype)

    def total(self, values: Tensor) -> Tensor:
        return self._sum(values.detach().float(), torch.float32)

    def _over_ranks(self, values: Tensor) -> Tensor:
        return sum_over_ranks(values, self.layout.group) if self.layout.ranks > 1 else values

    def _sum(self, own: Tensor, dtype: torch.dtype) -> Tensor:
        self.was_called = True
        if self.layout.micro_steps == 1:
            return self._over_ranks(own).to(dtype)
        if is_new := self._next_call == len(self.calls):
            if self.micro_step or not self._is_collecting:
                raise RunError("The loss must call models.gather and models.total alike for every micro-batch.")
            self.calls.append(_Call(own.requires_grad))
            self._rounds, self._has_used_a_value = self._rounds + self._has_used_a_value, False
        call, self._next_call = self.calls[self._next_call], self._next_call + 1
        if self._is_collecting:
            call.collected = call.collected + own.detach()
        if call.gradient is not None:  # its gradient with respect to `own` is the true loss's
            self._surrogates.append((own * call.gradient).sum())
        if call.value is None:
            fits = own.is_floating_point() or not math.isnan(self.placeholder)
            filled = (torch.full_like(own, self.placeholder if fits else 0) + 0 * own).to(dtype)
            return self._watched(filled) if is_new else filled
        leaf = call.value.detach().requires_grad_(call.is_differentiable)
        self._leaves += [(call, leaf)] * call.is_differentiable
        return leaf.to(dtype)

    def _watched(self, filled: Tensor) -> Tensor:
        watched = filled.as_subclass(_Placeholder)
        watched.on_use = lambda: setattr(self, "_has_used_a_value", True)
        return watched

    def begin_pass(self, micro_step: int) -> None:
        self.micro_step, self._next_call, self._leaves, self._surrogates = micro_step, 0, [], []

    def with_surrogates(self, loss: Tensor) -> Tensor:
        """A loss whose gradient also has what the other micro-batches' losses owe to this one's rows."""
        return sum(self._surrogates, loss)

    def collect_values(self, run_all: Callable[[], object]) -> None:
        for _ in range(self._rounds):
            for call in self.calls:
                call.collected = 0
            run_all()
            for call in self.calls:
                call.value = self._over_ranks(torch.as_tensor(call.collected))
        self._is_collecting = False

    def add_gradients(self, loss: Tensor, scale: Tensor | float) -> None:
        """Of one micro-batch's loss, with respect to the gathered values."""
        leaves = [leaf for _, leaf in self._leaves]
        gradients = torch.autograd.grad(self.with_surrogates(loss) * scale, leaves, materialize_grads=True)
        for (call, _), gradient in zip(self._leaves, gradients, strict=True):
            call.collected_gradient = call.collected_gradient + gradient / scale

    def collect_gradients(self, run_all: Callable[[], None]) -> None:
        differentiable = [call for call in self.calls if call.is_differentiable]
        for _ in range(self._rounds if differentiable else 0):
            run_all()
            for call in differentiable:
                call.gradient, call.collected_gradient = self._over_ranks(torch.as_tensor(call.collected_gradient)), 0


def is_batch_norm(module: nn.Module | None) -> bool:
    return isinstance(module, BatchNorm)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_batch_norm, model.modules()))


class GlobalBatchNorm(TorchFunctionMode):
    """Replaces `F.batch_norm` inside a module's call, so that subclasses with their own `forward` are covered."""

    def __init__(self, rank: int, ranks: int, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._rank, self._ranks, self._group = rank, ranks, group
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
        counts, means, variances = (sum_over_ranks(table, self._group) if self._ranks > 1 else table).unbind(1)
        if self.is_padding:  # it takes part in the backward pass's all-reduce, and adds nothing to it
            means, variances = (each.detach() + 0 * each for each in (means, variances))
        total = counts.detach().sum(0)
        shares = counts.detach() / total
        mean = (shares * means).sum(0)
        return total, mean, (shares * (variances + (means - mean).square())).sum(0)

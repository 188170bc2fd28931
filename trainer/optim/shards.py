"""What the presets that work on shards have in common. A model's parameters are all plain, or all sharded by rows."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.optim.updater import Group, SkipsOnDevice, parameters_of
from trainer.sharding.shards import local, sharded_like

Rate = float | Tensor
_DTYPE = attrgetter("dtype")
_PLAIN_SGD = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
_LONGEST_KERNEL = 32


def descend_(
    weights: Sequence[Tensor], updates: Sequence[Tensor], rate: Rate, found_inf: Tensor | None, decay: float = 0.0
) -> None:
    """weights -= rate * (updates + decay * weights)"""
    _sgd(weights, updates, rate, found_inf=found_inf, weight_decay=decay, maximize=False)


def lerp_(averages: Sequence[Tensor], values: Sequence[Tensor], share: Rate, found_inf: Tensor | None) -> None:
    """averages += share * (values - averages)"""
    _sgd(averages, values, share, found_inf=found_inf, weight_decay=1.0, maximize=True)


def _sgd(targets: Sequence[Tensor], operands: Sequence[Tensor], rate: Rate, **options: Any) -> None:
    """torch's fused SGD step: one kernel for a whole list, which writes nothing if `found_inf` is 1."""
    options |= _PLAIN_SGD | {"lr": rate.float() if isinstance(rate, Tensor) else rate}
    if targets and _suit_the_kernel(targets, operands):
        torch._fused_sgd_(list(targets), list(operands), [], **options)
        return
    for target, operand in zip(targets, operands, strict=True):
        wide = target.to(torch.promote_types(target.dtype, torch.float32))
        torch._fused_sgd_([wide], [torch.empty_like(wide).copy_(operand)], [], **options)
        if wide is not target:
            target.copy_(wide)


def _suit_the_kernel(targets: Sequence[Tensor], operands: Sequence[Tensor]) -> bool:
    """It takes one dtype, and pairs elements by address. In bf16, the CPU's leaves most of them unchanged."""
    if set(map(_DTYPE, [*targets, *operands])) != {targets[0].dtype}:
        return False
    if targets[0].is_cpu and targets[0].dtype == torch.bfloat16:
        return False
    return list(map(Tensor.stride, targets)) == list(map(Tensor.stride, operands))


def zeros_like(parameter: torch.Tensor) -> torch.Tensor:
    return sharded_like(parameter, torch.zeros_like(local(parameter)))


def is_stack(parameter: torch.Tensor) -> bool:
    """Whether it is a stack of matrices, as fused experts are, and not the filters of a 1-D convolution."""
    return parameter.ndim == 3 and parameter.shape[-1] > _LONGEST_KERNEL


def matrix_shape(parameter: torch.Tensor) -> torch.Size:
    """A convolution has one row for each filter, and a stack the rows of all its matrices."""
    columns = parameter.shape[-1] if is_stack(parameter) else math.prod(parameter.shape[1:])
    return torch.Size([parameter.numel() // columns, columns])


class Shards:
    """The ranks that hold one copy of a model between them. Under HSDP, each copy steps by itself."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.count, self.index, self.group, self.device = 1, 0, None, parameter.device
        if isinstance(parameter, DTensor):
            mesh, axis = parameter.device_mesh, parameter.device_mesh.ndim - 1
            self.count, self.index, self.group = mesh.size(axis), mesh.get_local_rank(axis), mesh.get_group(axis)
            self.device = torch.device(mesh.device_type)  # offloaded shards are elsewhere

    def rows(self, parameter: torch.Tensor, index: int | None = None) -> range:
        """Those of one rank, by default this one. As in `torch.chunk`, the last ranks may hold fewer, or none."""
        size = math.ceil(len(parameter) / self.count)
        start = min(size * (self.index if index is None else index), len(parameter))
        return range(start, min(start + size, len(parameter)))

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return values
        dist.all_reduce(total := values.to(self.device), group=self.group)
        return total.to(values.device)

    def all_to_all(self, pieces: list[torch.Tensor], incoming_sizes: list[int]) -> torch.Tensor:
        """Sends one piece to each rank. Returns the pieces that arrive, flat and in the order of the ranks."""
        outgoing = torch.cat([piece.flatten() for piece in pieces]).to(self.device)
        if self.count == 1:
            return outgoing
        incoming = outgoing.new_empty(sum(incoming_sizes))
        dist.all_to_all_single(incoming, outgoing, incoming_sizes, [piece.numel() for piece in pieces], self.group)
        return incoming


class ShardedOptimizer(SkipsOnDevice, torch.optim.Optimizer):
    """Its groups hold settings and no state. A step may overwrite the gradients."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.shards = Shards(parameters_of(self)[0])

    def with_gradients(self) -> list[tuple[Group, torch.Tensor]]:
        """The same on all ranks: one that holds no rows of a parameter has an empty gradient for it."""
        return [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]

    def count_step(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """Returns the number of this step for each parameter. The counts stay on the device, where a step may skip."""
        device, states = local(parameters[0]).device, [self.state[parameter] for parameter in parameters]
        done = torch.stack([torch.as_tensor(s.get("step", 0), dtype=torch.float32, device=device) for s in states])
        counts = torch.ops.aten.unbind_copy(self.unless_skipped(done + 1, done))
        for state, count in zip(states, counts, strict=True):
            state["step"] = count
        return done + 1

"""Steps Adam, AdamW and SGD on lists of plain local shards, which are built once.

`optimizer.step()` walks its parameters in Python at every step, and on DTensors each operator then works out the
sharding of every tensor in its lists. The optimizer still owns the settings and the state, which checkpoints use.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from trainer.sharding.buckets import are_present

_GRADIENT, _LOCAL = attrgetter("grad"), attrgetter("_local_tensor")
_ADAM_OPTIONS = ("amsgrad", "capturable", "decoupled_weight_decay", "eps", "maximize", "weight_decay")
_SGD_OPTIONS = ("dampening", "maximize", "momentum", "nesterov", "weight_decay")


def local_shards(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Of tensors that are all sharded, or all plain."""
    return list(map(_LOCAL, tensors) if tensors and isinstance(tensors[0], DTensor) else tensors)


def gradients_of(parameters: Sequence[torch.Tensor]) -> tuple[tuple[bool, ...], list[torch.Tensor]]:
    """Which parameters have a gradient, and this rank's shards of those gradients."""
    gradients = list(map(_GRADIENT, parameters))
    present = are_present(gradients)
    return present, local_shards(list(compress(gradients, present)))


def state_entries(optimizer: torch.optim.Optimizer) -> list[str]:
    """What Adam, AdamW or SGD keeps for each parameter in the parameter's shape."""
    [group] = optimizer.param_groups
    if isinstance(optimizer, torch.optim.SGD):
        return ["momentum_buffer"] * bool(group["momentum"])
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def steps_locally(optimizer: torch.optim.Optimizer) -> bool:
    """Dampened SGD does not start from a momentum of zero, and is left to make its own state."""
    is_element_wise = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    return is_element_wise and not optimizer.param_groups[0].get("dampening")


def is_fused(optimizer: torch.optim.Optimizer) -> bool:
    """A fused step takes its learning rate as a tensor, and is skipped by the tensor `optimizer.found_inf`."""
    if not steps_locally(optimizer):
        return False
    [group] = optimizer.param_groups
    if isinstance(optimizer, torch.optim.SGD) and group["fused"] is None:
        return group["params"][0].dtype == torch.float32  # in bf16, torch's CPU kernel leaves most elements unchanged
    return bool(group["fused"])


class LocalStep:
    """For one optimizer, whose state must be restored before the first call."""

    def __init__(self) -> None:
        self._lists: dict[tuple[bool, ...], dict[str, list[Any]]] = {}

    @torch.no_grad()
    def __call__(self, optimizer: torch.optim.Optimizer, lr: Any) -> None:
        [group], fused = optimizer.param_groups, is_fused(optimizer)
        present, gradients = gradients_of(group["params"])
        if not gradients:
            return
        if present not in self._lists:
            if len(self._lists) > 1:  # a mixture of experts uses other parameters at every step
                self._lists.clear()
            self._lists[present] = _local_lists(optimizer, list(compress(group["params"], present)))
        lists = self._lists[present]
        options: dict[str, Any] = {"lr": lr, "fused": fused or None, "foreach": False if fused else group["foreach"]}
        options["found_inf"] = getattr(optimizer, "found_inf", None) if fused else None
        if isinstance(optimizer, torch.optim.SGD):
            momenta = lists.get("momentum_buffer", [None] * len(gradients))
            sgd(lists["weights"], gradients, momenta, **options, **{name: group[name] for name in _SGD_OPTIONS})
        else:
            options |= {name: group[name] for name in _ADAM_OPTIONS}
            options["beta1"], options["beta2"] = group["betas"]
            moments = lists["exp_avg"], lists["exp_avg_sq"], lists.get("max_exp_avg_sq", [])
            adam(lists["weights"], gradients, *moments, lists["step"], **options)


def _local_lists(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> dict[str, list[Any]]:
    """Also starts the state of those parameters that have none."""
    [group], entries, weights = optimizer.param_groups, state_entries(optimizer), local_shards(parameters)
    counted = [] if isinstance(optimizer, torch.optim.SGD) else ["step"]
    step_device = weights[0].device if group["fused"] or group.get("capturable") else "cpu"
    for parameter, weight in zip(parameters, weights, strict=True):
        if entries and not optimizer.state.get(parameter):
            state = {entry: torch.zeros((), device=step_device) for entry in counted}
            state |= {entry: _sharded_like(parameter, torch.zeros_like(weight)) for entry in entries}
            optimizer.state[parameter] = state
    lists = {entry: local_shards([optimizer.state[p][entry] for p in parameters]) for entry in (*counted, *entries)}
    return lists | {"weights": weights}


def _sharded_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """As FSDP wraps its gradients. `DTensor.from_local` would move offloaded state to the device."""
    return DTensor(shard, parameter._spec, requires_grad=False) if isinstance(parameter, DTensor) else shard

"""The one implementation of clipping and stepping, for the command line's loop and for a user's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import compress
from operator import itemgetter, not_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from trainer.optim.rounding import stochastic_rounding
from trainer.seeding import derive_seed, same_draws_on_all_ranks
from trainer.sharding.engine import Engine
from trainer.sharding.shards import gradients_of, local, local_shards, sharded_like

Group = dict[str, Any]
LR_RATIO = "lr_ratio"
"""The key of a parameter group that holds its learning rate, as a multiple of its model's."""

_ELEMENT_WISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_ADAM_OPTIONS = ("amsgrad", "capturable", "decoupled_weight_decay", "eps", "maximize", "weight_decay")
_SGD_OPTIONS = ("dampening", "maximize", "momentum", "nesterov", "weight_decay")
Gradients = Mapping[str, list[Tensor]]
"""This rank's shards of them, by model."""


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_entries(optimizer: torch.optim.Optimizer, group: Group | None = None) -> list[str]:
    """What Adam, AdamW or SGD keeps for each parameter in the parameter's shape. The default group is the first."""
    group = group or optimizer.param_groups[0]
    if isinstance(optimizer, torch.optim.SGD):
        return ["momentum_buffer"] * bool(group["momentum"])
    return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def steps_locally(optimizer: torch.optim.Optimizer) -> bool:
    """Hooks need `step` to be called. Dampened SGD does not start from a momentum of zero, and makes its own state."""
    is_replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if type(optimizer) not in _ELEMENT_WISE or is_replaced:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    return type(optimizer) is not torch.optim.SGD or not any(group["dampening"] for group in optimizer.param_groups)


class SkipsOnDevice:
    """Like a fused step, it takes its learning rate as a tensor, and is skipped by the tensor `found_inf`."""

    found_inf: torch.Tensor | None = None

    def unless_skipped(self, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        return new if self.found_inf is None else torch.where(self.found_inf > 0, old, new)


@contextmanager
def told_of_inf(optimizer: Any, found_inf: torch.Tensor | None) -> Iterator[None]:
    """As torch's `GradScaler` tells an optimizer."""
    if found_inf is None:
        yield
        return
    optimizer.found_inf = found_inf
    try:
        yield
    finally:
        del optimizer.found_inf


def _is_fused_group(optimizer: torch.optim.Optimizer, group: Group) -> bool:
    return isinstance(optimizer, torch.optim.SGD) if group["fused"] is None else bool(group["fused"])


def stock_step(optimizer: torch.optim.Optimizer, lr: float | torch.Tensor | None) -> None:
    """`optimizer.step()`, with each group at its own multiple of `lr`."""
    if lr is None:
        optimizer.step()
        return
    rates = {}
    for at, group in enumerate(optimizer.param_groups):
        if isinstance(group.get("lr"), torch.Tensor):  # compiled and captured steps keep reading the same tensor
            group["lr"].fill_(lr * group.get(LR_RATIO, 1.0))
        elif group.get("lr") is not None:
            group["lr"] = rates[at] = lr * group.get(LR_RATIO, 1.0)
    optimizer.step()
    for at, rate in rates.items():
        group = optimizer.param_groups[at]
        if group["lr"] is not rate and lr:  # the optimizer adapts its own rate, and the schedule scales that one
            group[LR_RATIO] = float(group["lr"] / lr)


def local_step(optimizer: torch.optim.Optimizer, lr: Any) -> None:
    """As `stock_step`, on the local shards. The optimizer still owns the settings and the state, which checkpoints use.

    `optimizer.step()` walks its parameters in Python at every step, and on DTensors each operator then works out the
    sharding of every tensor in its lists.
    """
    vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it comes before the first step
    for group in optimizer.param_groups:
        ratio = group.get(LR_RATIO, 1.0)
        step_group(optimizer, group, group["lr"] if lr is None else lr if ratio == 1 else lr * ratio)


@torch.no_grad()
def step_group(optimizer: torch.optim.Optimizer, group: Group, lr: Any) -> None:
    present, gradients = gradients_of(group["params"])
    if not gradients:
        return
    parameters, fused = list(compress(group["params"], present)), _is_fused_group(optimizer, group)
    weights, state = local_shards(parameters), _local_state(optimizer, group, parameters)
    options: dict[str, Any] = {"lr": lr, "fused": fused or None, "foreach": False if fused else group["foreach"]}
    options["found_inf"] = getattr(optimizer, "found_inf", None) if fused else None
    if isinstance(optimizer, torch.optim.SGD):
        momenta = state.get("momentum_buffer", [None] * len(gradients))
        sgd(weights, gradients, momenta, **options, **{name: group[name] for name in _SGD_OPTIONS})
    else:
        options |= {name: group[name] for name in _ADAM_OPTIONS}
        options["beta1"], options["beta2"] = group["betas"]
        moments = state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq", [])
        adam(weights, gradients, *moments, state["step"], **options)


def _local_state(optimizer: torch.optim.Optimizer, group: Group, parameters: list[Any]) -> dict[str, list[Any]]:
    """By entry. Also starts the state of those parameters that have none."""
    entries = state_entries(optimizer, group)
    states = list(map(optimizer.state.__getitem__, parameters)) if entries else []
    counted = [] if isinstance(optimizer, torch.optim.SGD) else ["step"]
    for parameter, state in compress(zip(parameters, states, strict=False), map(not_, states)):
        weight = local(parameter)
        counter_device = weight.device if group["fused"] or group.get("capturable") else "cpu"
        state |= {entry: torch.zeros((), device=counter_device) for entry in counted}
        state |= {entry: sharded_like(parameter, torch.zeros_like(weight)) for entry in entries}
    return {entry: local_shards(list(map(itemgetter(entry), states))) for entry in (*counted, *entries)}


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
        squares = [self.squared_norm(model, shards) for model, shards in gradients.items()]
        totals = torch.stack([*squares, *also_summed])
        if also_summed or any(self._engine.plans[model].shards > 1 for model in gradients):
            self._world.dims.total(totals)
        else:  # every rank has all of them
            totals *= self._world.dims.copies(1)
        return totals[: len(squares)].sqrt(), totals[len(squares) :]

    def squared_norm(self, model: str, shards: list[Tensor]) -> Tensor:
        """This rank's part of it."""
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
        if steps_locally(optimizer):
            return all(_is_fused_group(optimizer, group) for group in optimizer.param_groups)
        return isinstance(optimizer, SkipsOnDevice)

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

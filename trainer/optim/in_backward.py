"""`train.step_in_backward`: weights are updated as their gradients arrive, so a model never holds all of those."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.distributed.world import World
from trainer.errors import InputError, RunError, some_of
from trainer.optim.updater import Updater
from trainer.sharding.composite import Composite
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import ModelPlan

_STEPS_A_PASS = 32  # so 1/32 of the gradients are held. Each step costs the host a walk over all parameters.
_ADVICE = "Set train.step_in_backward=false."


def check_plans(plans: Mapping[str, ModelPlan], root: Composite, world: World) -> None:
    """What `config/optimizer_rules.py` cannot know."""
    if world.dims.device_count > 1:
        raise InputError("train.step_in_backward needs devices=1. On more, fsdp.strategy=full shards the gradients.")
    for name, plan in plans.items():
        if plan.dtypes.compute == "fp16":
            raise InputError(
                f"train.step_in_backward cannot undo a step that overflows fp16, in which {name} computes."
            )
        if plan.offload and name in root.trained:
            raise InputError(f"train.step_in_backward needs models.{name}.offload=false: the host would take the step.")
        if written := [own for own in plan.written if root[name].get_parameter(own).requires_grad]:
            raise InputError(f"A forward pass writes to {some_of(written)}, which {name} also trains. {_ADVICE}")


class BackwardSteps:
    """For one device, and optimizers that treat each parameter by itself.

    From the first loss or gradient that is not finite, the rest of the pass changes nothing.
    """

    def __init__(self, engine: Fsdp2Engine, updater: Updater, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        self._engine, self._updater, self._optimizers = engine, updater, optimizers
        self._rates: Mapping[str, float | Tensor] = {}
        """Of the models that the running phase updates."""
        self._arrived: dict[str, list[nn.Parameter]] = {name: [] for name in optimizers}
        self._elements: Counter[str] = Counter()
        self._most_elements: dict[str, int] = {}
        self._stepped: set[nn.Parameter] = set()
        self._found_inf = torch.zeros((), device=engine.world.device)
        self._before_step: Callable[[], None] = lambda: None
        self.squared_norms: dict[str, Tensor] = {}
        """Of the last phase's gradients, for each model that had any."""
        for name, optimizer in optimizers.items():
            if not updater.skips_on_device(optimizer, [name]):
                raise InputError(f"train.step_in_backward needs a fused step, which {name}'s optimizer.args rule out.")
            self._most_elements[name] = sum(map(Tensor.numel, engine.trained_parameters(name))) // _STEPS_A_PASS
            engine.hand_over_gradients(name, functools.partial(self._take, name))
        engine.before_backward = self._note_loss

    @contextmanager
    def during(self, rates: Mapping[str, float | Tensor], before_step: Callable[[], None]) -> Iterator[None]:
        """Around the passes of a phase that updates the models in `rates`."""
        self._rates, self._before_step, self.squared_norms = rates, before_step, {}
        yield
        for name in rates:
            parameters = self._engine.trained_parameters(name)
            self._arrived[name] = [parameter for parameter in parameters if parameter.grad is not None]
            self._step(name)
        self._rates, self._stepped = {}, set()

    def _note_loss(self, loss: Tensor) -> None:
        self._found_inf = (~loss.detach().isfinite()).float()

    def _take(self, name: str, parameters: Sequence[nn.Parameter]) -> None:
        if name not in self._rates:  # gradients only pass through it
            return
        if not self._stepped.isdisjoint(parameters):
            raise RunError(f"A weight of {name} gets two gradients, as under reentrant checkpointing. {_ADVICE}")
        self._stepped.update(parameters)
        self._arrived[name] += parameters
        self._elements[name] += sum(map(Tensor.numel, parameters))
        if self._elements[name] >= self._most_elements[name]:
            self._step(name)

    @torch.no_grad()
    def _step(self, name: str) -> None:
        """An optimizer leaves the parameters alone that have no gradient now."""
        parameters, self._arrived[name], self._elements[name] = self._arrived[name], [], 0
        if not parameters:
            return
        self._before_step()
        square = self._updater.squared_norm(name, [p.grad for p in parameters if p.grad is not None])
        self.squared_norms[name] = square + self.squared_norms.get(name, 0.0)
        self._found_inf = torch.maximum(self._found_inf, (~square.isfinite()).float())
        self._updater.step(self._optimizers[name], self._rates[name], self._found_inf)
        for parameter in parameters:
            parameter.grad = None

"""Steps a user's optimizers, each of which may span several models, and keeps the fp16 loss scale."""

import inspect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from trainer.errors import InputError, RunError
from trainer.optim import probe
from trainer.optim.schedules import LossScale
from trainer.optim.updater import Gradients, Updater, parameters_of, steps_locally
from trainer.seeding import derive_seed
from trainer.settings import PrecisionConfig
from trainer.sharding.engine import Engine
from trainer.sharding.shards import gradients_of

USE_BACKWARD = "Call sharded.backward(loss) in place of loss.backward()."
_ByModel = dict[str, list[Tensor]]


class Updates:
    def __init__(self, engine: Engine, *, scales_loss: bool) -> None:
        self._engine, self._world, self._updater = engine, engine.world, Updater(engine)
        self.steps = 0
        trained = engine.root.trained
        self._model_of: dict[Tensor, str] = {p: model for model in trained for p in engine.trained_parameters(model)}
        self._frozen_names: dict[Tensor, str] = {
            p: name for name, p in engine.root.named_parameters() if not p.requires_grad
        }
        self._backward_passes = 0
        self._accumulates_since = dict.fromkeys(trained, 0)
        """By model, the last backward pass that found it without gradients."""
        self._probed: WeakSet[Optimizer] = WeakSet()
        self._scaling = self._new_scale(PrecisionConfig.initial_scale, 0) if scales_loss else None
        self._overflowed: Tensor | None = None
        """Of the steps since the last backward pass."""
        self._stepped: set[Tensor] = set()
        self._with_leftovers: Collection[str] = ()
        self._dropped: set[Tensor] = set()

    def _new_scale(self, scale: float, clean_steps: int) -> LossScale:
        return LossScale(scale, clean_steps, PrecisionConfig.growth_interval, self._world.device)

    def state_dict(self) -> dict[str, Any]:
        self._update_scale()
        scale = [float(self._scaling.scale), int(self._scaling.clean_steps)] if self._scaling else None
        return {"steps": self.steps, "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self._overflowed = state["steps"], None
        if self._scaling and state["loss_scale"]:
            self._scaling = self._new_scale(*state["loss_scale"])

    def models_of(self, optimizer: Optimizer) -> list[str]:
        return list(self._by_model([optimizer]))

    def _by_model(self, optimizers: Sequence[Optimizer]) -> _ByModel:
        """Their trained parameters."""
        if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
            raise InputError("sharded.step takes an optimizer, or a list of them.")
        by_model: _ByModel = {}
        for parameter in (parameter for optimizer in optimizers for parameter in parameters_of(optimizer)):
            if parameter in self._model_of:
                by_model.setdefault(self._model_of[parameter], []).append(parameter)
            elif parameter not in self._frozen_names:
                raise InputError(
                    f"The optimizer has a parameter of shape {list(parameter.shape)} that is in no sharded model. Make "
                    "the optimizer after trainer.shard, which replaces the parameters, and give trainer.shard every "
                    "module that it trains."
                )
            elif parameter.requires_grad:
                raise InputError(
                    f"{self._frozen_names[parameter]} was frozen when it was sharded, so it cannot train. Let it "
                    "require gradients for trainer.shard, and freeze it afterwards for as long as you need."
                )
        return by_model

    @contextmanager
    def adding_gradients(self) -> Iterator[Tensor | float]:
        """Around a backward pass, whose loss scale it gives. Outside, the gradients are not scaled."""
        self._drop_leftovers()
        self._update_scale()
        self._backward_passes += 1
        for model in self._accumulates_since:
            if not self._engine.has_gradients(model):
                self._accumulates_since[model] = self._backward_passes
        if self._scaling is None:
            yield 1.0
            return
        self._updater.scale(self._all_gradients(), self._scaling.scale)
        yield self._scaling.scale
        self._updater.scale(self._all_gradients(), self._scaling.scale.reciprocal())

    def _all_gradients(self) -> Gradients:
        return {model: self._engine.local_gradients(model) for model in self._engine.root.trained}

    def _update_scale(self) -> None:
        """Once for all the optimizers that step after a backward pass."""
        if self._scaling and self._overflowed is not None:
            self._scaling.update(self._overflowed)
        self._overflowed = None

    def _drop_leftovers(self) -> None:
        for model in self._with_leftovers:
            for parameter in self._engine.trained_parameters(model):
                if parameter.grad is not None:
                    parameter.grad = None
                    self._dropped.add(parameter)
        self._with_leftovers, self._stepped = (), set()

    def _refuse_lost_gradients(self, own: set[Tensor]) -> None:
        """Dropping them is right for a GAN. If a loss feeds both sides, the loop may have meant to accumulate."""
        if self._dropped.isdisjoint(own):
            return
        if any(p.grad is not None or p in self._stepped for p in self._model_of.keys() - own - self._dropped):
            model = min(self._model_of[parameter] for parameter in own & self._dropped)
            raise RunError(
                f"A step of another optimizer has left gradients in {model}, and it is not clear whether they count. "
                "To drop them, call zero_grad() on this optimizer before the backward pass. To accumulate them, give "
                "that other step keep_other_gradients=True."
            )
        self._dropped -= own

    def step(self, optimizers: Sequence[Optimizer], limit: float | None, *, keeps_others: bool) -> Tensor | None:
        """What the same backward passes have left in other models is dropped before the next one."""
        by_model = self._by_model(optimizers)
        own = {parameter for parameters in by_model.values() for parameter in parameters}
        self._refuse_lost_gradients(own)
        gradients = {model: gradients_of(parameters)[1] for model, parameters in by_model.items()}
        if any(gradients.values()) and not self._backward_passes:
            raise RunError(USE_BACKWARD)
        norm = self._updater.norms(gradients)[0].norm() if gradients and (limit or self._scaling) else None
        if norm is not None:
            self._updater.clip(gradients, norm, limit)
        self._engine.runtime.shared_seed = derive_seed("step", self.steps)
        for optimizer in optimizers:
            self._step(optimizer, ~norm.isfinite() if self._scaling and norm is not None else None)
        for parameter in own:
            parameter.grad = None
        self.steps += 1
        self._stepped |= own
        keeps_others |= len(own) == len(self._model_of)  # there are none
        since = min((self._accumulates_since[model] for model in by_model), default=math.inf)
        self._with_leftovers = [
            m for m, start in self._accumulates_since.items() if start >= since and not keeps_others
        ]
        return norm

    def _step(self, optimizer: Optimizer, overflowed: Tensor | None) -> None:
        found_inf = None
        if overflowed is not None:
            self._overflowed = overflowed if self._overflowed is None else self._overflowed | overflowed
            if self._updater.skips_on_device(optimizer, self.models_of(optimizer)):
                found_inf = overflowed.float()
            elif overflowed:
                return
        is_stock_step = not steps_locally(optimizer)
        if is_stock_step and optimizer not in self._probed:
            self._probe(optimizer)
        # Its parameters and its state may be partly sharded and partly plain.
        with implicit_replication() if is_stock_step else nullcontext():
            self._updater.step(optimizer, found_inf=found_inf)

    def _probe(self, optimizer: Optimizer) -> None:
        """Refuses one that would fail on shards, or silently give another result."""
        self._probed.add(optimizer)
        sharded = [model for model in self.models_of(optimizer) if self._engine.plans[model].wrapped]
        kind = type(optimizer)
        arguments = inspect.signature(kind).parameters
        options = {name: value for name, value in getattr(optimizer, "defaults", {}).items() if name in arguments}
        if not sharded:
            return

        def build(parameters: list[Any]) -> Optimizer:
            twin: Any = kind(parameters, **options)
            getattr(twin, "train", lambda: None)()
            return twin

        try:
            build([torch.nn.Parameter(torch.zeros(2, 2))])
        except (TypeError, ValueError, AttributeError):  # a wrapper, which takes other arguments
            return
        dimensions = {2, *(parameter.ndim for parameter in parameters_of(optimizer))}  # Muon takes only matrices
        fault = probe.find_fault(
            build, probe.Rows(self._world), self._world.device, resumes=False, dimensions=dimensions
        )
        if fault := next(filter(None, self._world.gather(fault)), None):
            raise InputError(f"{kind.__name__} {fault}. Keep it with models.{sharded[0]}.strategy=replicate.")

"""Optimizers of a user's own."""

import collections

import numpy as np
import torch


def with_groups(parameters, lr):
    """Stock AdamW: vectors at rate 0, convolutions at a tenth, an empty group, and the rest at the full rate."""
    groups = [
        {"params": [], "lr": 1.0},
        {"params": [p for p in parameters if p.ndim == 1], "lr": 0.0},
        {"params": [p for p in parameters if p.ndim == 4], "lr": lr / 10},
        {"params": [p for p in parameters if p.ndim in (2, 3)]},
    ]
    return torch.optim.AdamW(groups, lr, fused=True)


class WithGroups(torch.optim.RMSprop):
    """Vectors are at rate 0, and the other rate is a tensor."""

    def __init__(self, parameters, lr, weight_decay=0):
        vectors, others = [p for p in parameters if p.ndim == 1], [p for p in parameters if p.ndim > 1]
        groups = [{"params": vectors, "lr": 0.0}, {"params": others, "lr": torch.tensor(lr / 10)}]
        super().__init__(groups, lr, weight_decay=weight_decay)


def with_hook(parameters, lr):
    def halve(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= 2

    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_pre_hook(halve)
    return optimizer


def wrapped(parameters, lr):
    from schedulefree import ScheduleFreeWrapper

    return ScheduleFreeWrapper(torch.optim.SGD(parameters, lr))


class Hoarder(torch.optim.Optimizer):
    """Keeps every kind of state in every place, and needs all of it for a step."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0, "trace": None, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", torch.zeros(1, dtype=torch.long)) + 1
        for group in self.param_groups:
            group["count"] += 1
            group["trace"] = torch.ones(2) if group["trace"] is None else group["trace"] * 0.9
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                if not state:
                    state |= {"recent": collections.deque(maxlen=2), "by beta": {0.5: [torch.zeros_like(parameter)]}}
                    state |= {"bits": torch.ones((), dtype=torch.long), "a.b": np.ones(1), "mode": "x", 3: (1, 2)}
                state["recent"].append(parameter.grad.clone())
                state["by beta"][0.5][0].lerp_(parameter.grad, 0.5)
                state["bits"] <<= 1
                state["a.b"] *= 1.1
                state["mode"] += "x"
                size = float(group["trace"][0] * state["a.b"][0] * state["bits"] / self.state["calls"])
                size *= state[3][1] / len(state["mode"]) / group["count"]
                parameter.sub_(sum(state["recent"], state["by beta"][0.5][0]), alpha=size * group["lr"])


class Packed(torch.optim.SGD):
    """Has a `state_dict` of its own, and lowers its own rate."""

    factor = 1.0

    def step(self):
        super().step()
        self.factor *= 0.9
        self.param_groups[0]["lr"] *= self.factor

    def state_dict(self):
        return super().state_dict() | {"factor": self.factor}

    def load_state_dict(self, state_dict):
        self.factor = state_dict["factor"]
        super().load_state_dict(state_dict)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


class NeedsClosure(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None
        closure()


class LayerWise(torch.optim.SGD):
    """Right on DTensors, whose norms are global. Its state does not have the shape of the parameters."""

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[parameter]
            state["size"] = parameter.grad.square().sum().sqrt() + state.get("size", 0)
            parameter.sub_(parameter.grad / state["size"], alpha=self.param_groups[0]["lr"])


class LocalMomentum(torch.optim.SGD):
    """Right on shards, but keeps its state as plain tensors, which differ between ranks."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            weight, gradient = (t.to_local() if hasattr(t, "to_local") else t for t in (parameter, parameter.grad))
            self.state[parameter]["sum"] = gradient + self.state[parameter].get("sum", 0)
            weight.sub_(self.state[parameter]["sum"], alpha=self.param_groups[0]["lr"])


def not_an_optimizer(parameters, lr):
    return parameters

"""Constructors that do more with their parameters than register them."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations


def stack(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(3, 5)), nn.Tanh(), wrap(nn.Linear(5, 2)))


def spectral():
    return stack(parametrizations.spectral_norm)


def hooked_spectral():
    return stack(nn.utils.spectral_norm)


def weight_normed():
    return stack(parametrizations.weight_norm)


def hooked_weight_normed():
    return stack(nn.utils.weight_norm)


def called_once():
    model = nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(2))
    model(torch.zeros(1, 3))
    return model


def from_file(file):
    model = stack()
    model.load_state_dict(torch.load(file))
    return model


class Tagged(nn.Parameter):
    pass


class Mixed(nn.Module):
    """Nothing here needs values, so it builds on the meta device."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.second = copy.deepcopy(self.first)
        self.third = nn.Linear(3, 3)
        self.third.load_state_dict(self.first.state_dict())
        self.recurrent = nn.GRU(3, 3, batch_first=True)
        self.tagged = Tagged(torch.randn(3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.left = self.right = nn.Parameter(torch.randn(3))
        self.order = nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
        self.optional = nn.ModuleList([None])
        self.never_read = [self.first.weight]

    def forward(self, points):
        hidden = self.third(self.second(self.first(points + self.left)))
        return self.recurrent(hidden[:, None])[0][:, 0, self.order] * self.scale + self.tagged * self.right


class Derived(nn.Linear):
    """On the meta device this constructor succeeds, and leaves tensors that have no values."""

    def __init__(self):
        super().__init__(3, 3)
        self.first_bias = self.bias.detach().clone()
        self.register_buffer("first_norms", self.weight.detach().norm(dim=1), persistent=False)
        self.noise = torch.randn(3)

    def forward(self, points):
        return super().forward(points) / self.first_norms - self.first_bias + self.noise


class Viewing(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.transposed = self.weight.T

    def forward(self, points):
        return points @ self.transposed


class Intercepting(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return nn.Parameter.__torch_function__(function, types, args, kwargs or {})


def intercepting():
    return nn.ParameterList([Intercepting(torch.ones(3))])


def complex_valued():
    return nn.Linear(3, 3, dtype=torch.cfloat)


def hooked():
    layer = nn.Linear(3, 3)
    layer.weight.register_hook(torch.tril)
    return layer


def lazy():
    return nn.LazyLinear(3)

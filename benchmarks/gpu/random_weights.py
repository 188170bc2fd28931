"""Base weights that are drawn on the device, the same for every contender, and the families that load them."""

import functools
import math
from typing import Any

import torch

from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.flux import Flux
from trainer.families.sdxl import Sdxl
from trainer.families.stable_diffusion import StableDiffusion
from trainer.models.pretrained import LoadableSpec
from trainer.models.spec import ModelSpec
from trainer.models.weights import Weights
from trainer.seeding import derive_seed

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_VECTOR_DEVIATION = 0.02


def random_weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Matrices have the variance of torch's own start. None is zero: a GPU multiplies zeros at a higher clock."""
    generator = torch.Generator(DEVICE).manual_seed(derive_seed(0, name))
    weight = torch.empty(shape, device=DEVICE)
    if len(shape) > 1:
        return weight.normal_(0, (3 * math.prod(shape[1:])) ** -0.5, generator=generator)
    is_gain = name.endswith("weight")  # of a normalisation
    return weight.normal_(float(is_gain), _VECTOR_DEVIATION, generator=generator)


class RandomWeights(Weights):
    stem = "random"

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self._spec.build_empty().named_parameters()}

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return random_weight(name, self.shapes[name])[rows or slice(None)]

    def fingerprint(self) -> str:
        return self.stem


class _WithRandomWeights(DiffusersFolder):
    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        spec = super().base_spec(name, arguments)
        spec.weights = RandomWeights(spec)
        return spec


class RandomStableDiffusion(_WithRandomWeights, StableDiffusion):
    pass


class RandomSdxl(_WithRandomWeights, Sdxl):
    pass


class RandomFlux(_WithRandomWeights, Flux):
    pass

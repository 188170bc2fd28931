"""One optimizer for each trained model: a named preset, or any class that is shown to work on shards."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from trainer.backends.world import World
from trainer.config.schema import OptimizerConfig
from trainer.config.targets import find_class
from trainer.errors import InputError
from trainer.sharding.engine import Engine
from trainer.sharding.meshes import Meshes

PRESETS: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}
OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
# Uneven shards, a size that 8-bit optimizers quantise, a convolution, and a vector too short for every rank.
_PROBE_SHAPES = ((131, 130), (258, 128), (6, 4, 3, 3), (1,))
_PROBE_STEPS = 3


def optimizer_builder(model: str, config: OptimizerConfig, lr: float, engine: Engine) -> OptimizerFactory:
    named = {"betas": config.betas and tuple(config.betas), "eps": config.eps, "momentum": config.momentum}
    options: dict[str, Any] = {
        k: v for k, v in (named | {"weight_decay": config.weight_decay}).items() if v is not None
    }
    options |= config.args
    if "lr" in options:
        raise InputError(f"Set the learning rate in models.{model}.lr, not in optimizer.args.")
    if config._target_:
        kind: Any = find_class("optimizer._target_", config._target_, torch.optim.Optimizer)
    else:
        kind = PRESETS[str(config.name)]
        if not options.keys() & {"fused", "foreach"}:
            options |= engine.preset_options(str(config.name))

    def build(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return kind(list(parameters), lr=lr, **options)

    return build


def optimizer_factory(model: str, config: OptimizerConfig, lr: float, engine: Engine) -> OptimizerFactory:
    """Refuses an optimizer that would fail or differ, before any weights load."""
    build = optimizer_builder(model, config, lr, engine)
    label = f"The optimizer of {model}, {config._target_ or config.name},"
    try:
        build([nn.Parameter(torch.zeros(2, 2))])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} rejects its options: {error}") from None
    if config._target_:
        _probe(label, build, engine.world)
    return build


def _probe(label: str, build: OptimizerFactory, world: World) -> None:
    """Steps a few sharded tensors and their whole copies. Anything that looks across rows may crash or differ."""
    mesh = Meshes(world).with_shards(world.size)
    generator = torch.Generator().manual_seed(0)

    def random_tensors() -> list[torch.Tensor]:
        return [torch.randn(shape, generator=generator).to(world.device) for shape in _PROBE_SHAPES]

    def shard(tensor: torch.Tensor) -> DTensor:
        return distribute_tensor(tensor.clone(), mesh, [Shard(0)], src_data_rank=None)

    # Weights near zero, so that rounding does not swallow the updates of a small learning rate.
    start = [tensor * 1e-3 for tensor in random_tensors()]
    whole = [nn.Parameter(tensor) for tensor in copy.deepcopy(start)]
    sharded = [nn.Parameter(shard(tensor)) for tensor in start]
    advice = f"Use one of the presets: {', '.join(PRESETS)}."
    try:
        optimizers = build(whole), build(sharded)
        for _ in range(_PROBE_STEPS):
            for plain, split, gradient in zip(whole, sharded, random_tensors(), strict=True):
                plain.grad, split.grad = gradient, shard(gradient)
            for optimizer in optimizers:
                optimizer.step()
        results = [cast(DTensor, split).full_tensor() for split in sharded]
    except Exception as error:
        reason = str(error).strip().split("\n")[0]
        raise InputError(f"{label} fails on sharded parameters ({type(error).__name__}: {reason}). {advice}") from None
    for before, plain, result in zip(start, whole, results, strict=True):
        if not (result - plain).norm() <= 1e-3 * (plain - before).norm():
            raise InputError(f"{label} gives another result on sharded parameters than on whole ones. {advice}")

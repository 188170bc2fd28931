"""Wrap policies. They turn a model into a plan of units, which is plain data that any engine can apply."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import nn

from trainer.config.schema import ModelConfig
from trainer.errors import InputError, suggest
from trainer.models.spec import Traits
from trainer.sharding.precision import TORCH_DTYPES, Dtypes

# These read their children's weights without calling the children, so a child's unit would never be gathered.
# So do the layers of an adapter, which have a `base_layer`.
_READ_THEIR_CHILDREN = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_SMALL_SHARE = 128  # a block is never small if it is over one part in so many of its model


@dataclass(frozen=True)
class Unit:
    """A module whose parameters, less those of units inside it, are gathered and reduced together."""

    path: str
    parameters: int


@dataclass(frozen=True)
class ModelPlan:
    name: str
    mode: str
    policy: str
    strategy: str
    dtypes: Dtypes
    units: tuple[Unit, ...]
    """Inner units before outer ones. The last, with an empty path, is the rest of the model."""
    traits: Traits
    shards: int
    """How many devices share one copy of the model."""
    offload: bool
    recomputed: tuple[str, ...]
    """Paths of the blocks under activation checkpointing."""
    compiled: tuple[str, ...]

    @property
    def trained(self) -> bool:
        return self.mode != "frozen"

    @property
    def reshards_after_forward(self) -> bool:
        return self.strategy in ("full", "hybrid")

    @property
    def parameters(self) -> int:
        return sum(unit.parameters for unit in self.units)

    def storage_dtype(self, parameter: nn.Parameter) -> torch.dtype:
        """The base of an adapter is frozen, so it needs no master weights."""
        is_base = self.mode == "lora" and not parameter.requires_grad
        return TORCH_DTYPES[self.dtypes.compute if is_base else self.dtypes.storage]


def shard_count(strategy: str, devices: int, group_size: int) -> int:
    if strategy == "hybrid" and devices % group_size:
        raise InputError(f"fsdp.group_size={group_size} must divide the number of devices, {devices}.")
    return {"replicate": 1, "hybrid": group_size}.get(strategy, devices)


def plan_model(
    name: str, model: nn.Module, config: ModelConfig, traits: Traits, dtypes: Dtypes, shards: int, small_params: int = 0
) -> ModelPlan:
    policy = config.wrap.policy
    needs_blocks = policy == "layer" or config.activation_checkpointing or config.compile
    blocks = _block_paths(name, model, config.wrap.classes, traits) if needs_blocks else []
    if not blocks and (config.activation_checkpointing or config.compile):
        raise InputError(
            f"{name} has no repeated blocks to recompute or compile. Name some in models.{name}.wrap.classes."
        )
    # A block that is too small to be worth a collective joins its neighbours, in a module around them.
    least = min(small_params, _size(model) // _SMALL_SHARE)
    small = [path.split(".") for path in blocks if _size(model.get_submodule(path)) < least]
    around_small_blocks = {".".join(parts[:depth]) for parts in small for depth in range(len(parts))}
    rules: dict[str, Callable[[str, int], bool]] = {
        "layer": lambda path, size: size >= least and (path in blocks or path in around_small_blocks),
        "size": lambda path, size: size >= config.wrap.min_params,
        "whole": lambda path, size: False,
    }
    outermost = tuple(path for path in blocks if not any(_is_inside(path, other) for other in blocks))
    for method in traits.methods:
        if not callable(getattr(model, method, None)):
            raise InputError(f"models.{name}.methods: {type(model).__name__} has no method '{method}'.")
    return ModelPlan(
        *(
            name,
            config.mode,
            policy,
            config.strategy,
            dtypes,
            _cut(model, rules[policy]),
            traits,
            shards,
            config.offload,
        ),
        recomputed=outermost if config.activation_checkpointing else (),
        compiled=outermost if config.compile else (),
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _cut(model: nn.Module, is_unit: Callable[[str, int], bool]) -> tuple[Unit, ...]:
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    units: list[Unit] = []
    taken: set[nn.Parameter] = set()

    def visit(path: str, module: nn.Module) -> None:
        if not isinstance(module, _READ_THEIR_CHILDREN) and not hasattr(module, "base_layer"):
            for child_name, child in module.named_children():
                visit(f"{path}.{child_name}" if path else child_name, child)
        own = [parameter for parameter in module.parameters() if parameter not in taken]
        size = sum(parameter.numel() for parameter in own)
        # Tied weights rise to the innermost unit that holds all their uses.
        self_contained = all(_is_inside(name, path) for parameter in own for name in names[parameter])
        if not path or (size and self_contained and _can_be_called(module) and is_unit(path, size)):
            units.append(Unit(path, size))
            taken.update(own)

    visit("", model)
    return tuple(units)


def _block_paths(name: str, model: nn.Module, asked: Collection[str] | None, traits: Traits) -> list[str]:
    modules = {path: module for path, module in model.named_modules() if path and _can_be_called(module)}
    with_parameters = {type(m).__name__: m for m in modules.values() if next(m.parameters(), None) is not None}
    for wanted in asked or ():
        if wanted not in with_parameters:
            blocks = [kind for kind, module in with_parameters.items() if list(module.children())]
            raise InputError(
                f"models.{name}.wrap.classes: {name} has no block of class '{wanted}'. "
                f"{suggest(wanted, blocks or with_parameters)}"
            )
    classes = asked or with_parameters.keys() & traits.block_classes or _repeated_classes(model)
    return [path for path, module in modules.items() if type(module).__name__ in classes]


def _repeated_classes(module: nn.Module) -> set[str]:
    """The classes in the outermost module lists: the layers of most architectures."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return {type(child).__name__ for child in module if next(child.parameters(), None) is not None}
    return {kind for child in module.children() for kind in _repeated_classes(child)}

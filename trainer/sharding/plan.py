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
_SMALL_SHARE = 128  # only blocks under 1/128 of their model count as small
Rule = Callable[[str, int], bool]
"""Whether the module at a path is a unit, given the number of its parameters that no unit inside it has."""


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
    """Paths of the compiled blocks. The empty path, for a model with no blocks, is the whole model."""
    blocks: tuple[str, ...] = ()
    """Paths of the blocks that could be recomputed."""
    casting: tuple[str, ...] = ()
    """Paths of the modules that cast their first input to the compute dtype, whether or not they are units."""
    channels_last: bool = False
    wrapped: bool = True
    """False if the parameters are plain tensors, which no unit gathers."""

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
    name: str,
    model: nn.Module,
    config: ModelConfig,
    traits: Traits,
    dtypes: Dtypes,
    shards: int,
    small_params: int = 0,
    unit_limit: int = 0,
) -> ModelPlan:
    policy = config.wrap.policy
    needs_blocks = policy == "layer" or config.activation_checkpointing or config.compile
    blocks = _block_paths(name, model, config.wrap.classes if needs_blocks else None, traits)
    if not blocks and config.activation_checkpointing:
        raise InputError(f"{name} has no repeated blocks to recompute. Name some in models.{name}.wrap.classes.")
    for method in traits.methods:
        if not callable(getattr(model, method, None)):
            raise InputError(f"models.{name}.methods: {type(model).__name__} has no method '{method}'.")
    rules: dict[str, Rule] = {
        "layer": _by_layer(model, blocks, small_params),
        "size": lambda path, size: size >= config.wrap.min_params,
        "whole": lambda path, size: False,
    }
    units = unmerged = _cut(model, rules[policy])
    if policy == "layer" and not config.wrap.classes and unit_limit:
        units = _cut(model, _by_stage(model, traits.stage_classes, unit_limit, rules[policy]))
    outermost = _outermost(blocks)
    return ModelPlan(
        *(name, config.mode, policy, config.strategy, dtypes, units, traits, shards, config.offload),
        recomputed=outermost if config.activation_checkpointing else (),
        compiled=(outermost or ("",)) if config.compile else (),
        blocks=outermost,
        casting=tuple(dict.fromkeys(unit.path for unit in (*unmerged, *units) if unit.path)),
    )


def _by_layer(model: nn.Module, blocks: Collection[str], small_params: int) -> Rule:
    # A block that is too small to be worth a collective joins its neighbours, in a module around them.
    least = min(small_params, _size(model) // _SMALL_SHARE)
    small = [path.split(".") for path in blocks if _size(model.get_submodule(path)) < least]
    around_small_blocks = {".".join(parts[:depth]) for parts in small for depth in range(len(parts))}
    return lambda path, size: size >= least and (path in blocks or path in around_small_blocks)


def _by_stage(model: nn.Module, classes: Collection[str], limit: int, elsewhere: Rule) -> Rule:
    """Each unit costs the host three collectives and their hooks, so a stage within the limit is one unit."""
    stages = _outermost([p for p, m in model.named_modules() if type(m).__name__ in classes and _size(m) <= limit])
    return lambda path, size: path in stages or (not any(_is_inside(path, s) for s in stages) and elsewhere(path, size))


def _outermost(paths: Collection[str]) -> tuple[str, ...]:
    return tuple(path for path in paths if not any(_is_inside(path, other) for other in paths))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.") if outer else bool(path)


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

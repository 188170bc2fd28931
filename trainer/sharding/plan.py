"""Wrap policies. They turn a model into a plan of units, which is plain data that any engine can apply."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from trainer.errors import InputError
from trainer.settings import ModelSharding
from trainer.sharding.modules import (
    ADAPTER_NAME,
    Traits,
    base_name,
    block_paths,
    can_be_called,
    expert_lists,
    has_layer_drop,
    is_inside,
    matches,
    outermost,
    paths_by_parameter,
)
from trainer.sharding.precision import TORCH_DTYPES, Dtypes, fp32_patterns, uncast_parameters
from trainer.sharding.quantization import PACKED, quantizable_layers
from trainer.sharding.state_rules import LOCAL, gathered_modules, state_rules

# These read their children's weights without calling the children, so a child's unit would have to stay gathered.
# So do the layers of an adapter, which have a `base_layer`.
_READ_THEIR_CHILDREN = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_SMALL_SHARE = 128  # only blocks under 1/128 of their model count as small
REST = ""
"""The path that stands for what a model has outside its units, or its blocks."""
Rule = Callable[[str, int], bool]
"""Whether the module at a path is a unit, given the number of its parameters that no unit inside it has."""


@dataclass(frozen=True)
class Unit:
    """A module whose parameters, less those of units inside it, are gathered and reduced together."""

    path: str
    parameters: int


@dataclass(frozen=True)
class Cut:
    """A tensor whose tokens are split among ranks, or gathered from them."""

    path: str
    place: str | int
    """The name of an argument of that module, or the index of an output."""
    dim: int
    ndim: int | None
    """If given, a tensor with another number of dimensions is left whole."""


@dataclass(frozen=True)
class ContextPlan:
    splits: tuple[Cut, ...]
    gathers: tuple[Cut, ...]
    streams: tuple[str, ...]
    """The arguments whose tokens attend to each other, in the order that a block returns them. The last is gathered."""
    blocks: tuple[str, ...]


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
    """FSDP keeps its shards, their gradients and their optimizer state on the host."""
    recomputed: tuple[str, ...]
    """Paths of the blocks under activation checkpointing."""
    compiled: tuple[str, ...]
    """Paths of the compiled blocks. The empty path, for a model with no blocks, is the whole model."""
    blocks: tuple[str, ...] = ()
    """Paths of the blocks that could be recomputed."""
    streamed: tuple[str, ...] = ()
    """Paths of the blocks whose frozen weights come from the host for each call, from the next that would stay."""
    casting: tuple[str, ...] = ()
    """Paths of the modules that cast their first input to the compute dtype, whether or not they are units."""
    channels_last: bool = False
    wrapped: bool = True
    """False if the parameters are plain tensors, which no unit gathers."""
    device_type: str = "cpu"
    autocast: bool = False
    uncast: tuple[str, ...] = ()
    """Names of the parameters that compute in the dtype that they are stored in: fp32, or an integer type."""
    fp32_modules: tuple[str, ...] = ()
    """Paths of the modules inside which autocast is off."""
    quantize: str | None = None
    quantized: tuple[str, ...] = ()
    """Paths of the layers that it applies to."""
    unused_parameters: bool = False
    """A rank may give a parameter no gradient while another does."""
    skips_modules: bool = False
    """The ranks may even call different units."""
    base_holder: str | None = None
    """Of the copies that share one set of frozen weights, the one that loads them. It may be this model."""
    ema_of: str | None = None
    state: Mapping[str, str] = field(default_factory=dict)
    """The entries that a pass changes, each with the rule that combines it."""
    written: tuple[str, ...] = ()
    """The parameters among them."""
    gathered: tuple[str, ...] = ()
    """Paths of the modules that are called on the rows of all ranks."""
    scalars: tuple[str, ...] = ()
    """Names of the parameters that have no dimension, and get one to be sharded."""
    context: ContextPlan | None = None
    """Under context parallelism, if the model has one."""

    @property
    def trained(self) -> bool:
        return self.mode != "frozen"

    @property
    def borrows_base(self) -> bool:
        return self.base_holder not in (None, self.name)

    @property
    def reshards_after_forward(self) -> bool:
        return self.strategy in ("full", "hybrid")

    @property
    def parameters(self) -> int:
        return sum(unit.parameters for unit in self.units)

    def storage_dtype(self, parameter: nn.Parameter, name: str = "") -> torch.dtype:
        """The base of an adapter is frozen, so it needs no master weights."""
        if not parameter.is_floating_point():
            return parameter.dtype
        if name in self.uncast:
            return torch.float32
        is_base = self.mode == "lora" and not parameter.requires_grad
        return TORCH_DTYPES[self.dtypes.compute if is_base else self.dtypes.storage]


def shard_count(strategy: str, devices: int, group_size: int) -> int:
    if strategy == "hybrid" and devices % group_size:
        raise InputError(f"fsdp.group_size={group_size} must divide the number of devices, {devices}.")
    return {"replicate": 1, "hybrid": group_size}.get(strategy, devices)


def plan_model(
    name: str,
    model: nn.Module,
    config: ModelSharding,
    traits: Traits,
    dtypes: Dtypes,
    shards: int,
    small_params: int = 0,
    unit_limit: int = 0,
    found_state: Collection[str] = (),
) -> ModelPlan:
    policy = config.wrap.policy
    needs_blocks = policy == "layer" or config.recomputes or config.compile
    blocks = block_paths(name, model, config.wrap.classes if needs_blocks else None, traits)
    for method in traits.methods:
        if not callable(getattr(model, method, None)):
            raise InputError(f"models.{name}.methods: {type(model).__name__} has no method '{method}'.")
    rules: dict[str, Rule] = {
        "layer": _by_layer(model, blocks, small_params),
        "size": lambda path, size: size >= config.wrap.min_params,
        "whole": lambda path, size: False,
    }
    experts, has_own_rule = expert_lists(model), rules[policy]

    def is_unit(path: str, size: int) -> bool:  # ranks call different experts, and so could not gather them together
        return has_own_rule(path, size) and not any(is_inside(path, container) for container in experts)

    units = unmerged = _cut(model, is_unit)
    if policy == "layer" and not config.wrap.classes and unit_limit:
        units = _cut(model, _by_stage(model, traits.stage_classes, unit_limit, is_unit))
    outer_blocks = outermost(blocks)
    if config.recomputes and (config.recomputed_blocks or 0) > len(outer_blocks):
        raise InputError(f"models.{name}.recomputed_blocks={config.recomputed_blocks}, but it has {len(outer_blocks)}.")
    gathered = gathered_modules(name, model, config.state)
    state = state_rules(name, model, config.state, found_state, gathered, trained=config.mode != "frozen")
    written = {own: parameter for own, parameter in model.named_parameters() if own in state}
    autocast = dtypes.compute != "fp32" and (bool(written) or not traits.block_classes)
    patterns = fp32_patterns(model, dtypes.compute) if autocast else []
    kept = [p for p, m in model.named_modules() if can_be_called(m) and any(matches(each, p) for each in patterns)]
    uncast = tuple(uncast_parameters(model, dtypes.compute, autocast=autocast))
    are_trained = config.mode != "frozen" and any(model.get_parameter(own).requires_grad for own in uncast)
    if are_trained and dtypes.storage != "fp32":  # a unit's trained parameters have one dtype
        uncast, kept = tuple(uncast_parameters(model, "fp32", autocast=False)), []
    # Half precision would round a small write away, such as that of a moving average.
    uncast += tuple(own for own, each in written.items() if dtypes.storage == "fp32" or not each.requires_grad)
    quantized = _quantized_layers(name, model, config.quantize, uncast) if config.quantize else ()
    chosen = config.find_unused_parameters
    skips_modules = config.trained and has_layer_drop(model) if chosen is None else chosen
    return ModelPlan(
        *(name, config.mode, policy, config.sharding, dtypes, units, traits, shards, bool(config.offload)),
        recomputed=outer_blocks[: config.recomputed_blocks] if config.recomputes else (),
        compiled=(outer_blocks or ("",)) if config.compile else (),
        blocks=outer_blocks,
        casting=tuple(dict.fromkeys(unit.path for unit in (*unmerged, *units) if unit.path and not autocast)),
        autocast=autocast,
        uncast=(*uncast, *(f"{path}.{PACKED}".lstrip(".") for path in quantized)),
        quantize=config.quantize,
        quantized=quantized,
        fp32_modules=outermost(kept),
        unused_parameters=config.trained and (skips_modules or (chosen is None and bool(experts))),
        skips_modules=skips_modules,
        ema_of=config.ema_of,
        state=dict.fromkeys(state, LOCAL) if config.ema_of else state,  # each update gives it its source's
        written=tuple(written),
        scalars=tuple(own for own, parameter in model.named_parameters(remove_duplicate=False) if not parameter.ndim),
        gathered=gathered,
    )


def stream_frozen_blocks(plan: ModelPlan, resident: int | None, *, trains: bool) -> ModelPlan:
    """Takes the place of FSDP's offload where the weights are whole, never change, and compute as they are stored."""
    is_constant = plan.mode != "train" or not trains
    is_cast = plan.mode != "lora" and plan.dtypes.storage != plan.dtypes.compute
    if not plan.offload or plan.shards > 1 or not is_constant or is_cast:
        return plan
    if (resident or 0) > len(plan.blocks):
        raise InputError(f"models.{plan.name}.resident_blocks={resident}, but it has {len(plan.blocks)}.")
    # By their numbers' bits in reverse, any first few are spread evenly. Each then hides a copy behind its arithmetic.
    numbers = sorted(range(len(plan.blocks)), key=lambda number: f"{number:032b}"[::-1])
    blocks = tuple(plan.blocks[number] for number in numbers)
    return replace(plan, offload=False, streamed=blocks[resident:] if resident else (REST, *blocks))


def _quantized_layers(name: str, model: nn.Module, kind: str, uncast: Collection[str]) -> tuple[str, ...]:
    if layers := tuple(path for path in quantizable_layers(model, kind) if f"{path}.weight" not in uncast):
        return layers
    raise InputError(f"models.{name}.quantize: {name} has no frozen nn.Linear layer to quantise. Leave it unset.")


def _by_layer(model: nn.Module, blocks: Collection[str], small_params: int) -> Rule:
    # A block that is too small to be worth a collective joins its neighbours, in a module around them.
    least = min(small_params, _size(model) // _SMALL_SHARE)
    small = [path.split(".") for path in blocks if _size(model.get_submodule(path)) < least]
    around_small_blocks = {".".join(parts[:depth]) for parts in small for depth in range(len(parts))}
    return lambda path, size: size >= least and (path in blocks or path in around_small_blocks)


def _by_stage(model: nn.Module, classes: Collection[str], limit: int, elsewhere: Rule) -> Rule:
    """Each unit costs the host three collectives and their hooks, so a stage within the limit is one unit."""
    stages = outermost([p for p, m in model.named_modules() if type(m).__name__ in classes and _size(m) <= limit])
    return lambda path, size: path in stages or (not any(is_inside(path, s) for s in stages) and elsewhere(path, size))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _cut(model: nn.Module, is_unit: Callable[[str, int], bool]) -> tuple[Unit, ...]:
    names = paths_by_parameter(model)
    units: list[Unit] = []
    taken: set[nn.Parameter] = set()

    def visit(path: str, module: nn.Module) -> None:
        if not isinstance(module, _READ_THEIR_CHILDREN) and not hasattr(module, "base_layer"):
            for child_name, child in module.named_children():
                visit(f"{path}.{child_name}" if path else child_name, child)
        own = [parameter for parameter in module.parameters() if parameter not in taken]
        size = sum(parameter.numel() for parameter in own)
        # Tied weights rise to the innermost unit that holds all their uses.
        self_contained = all(is_inside(name, path) for parameter in own for name in names[parameter])
        if not path or (size and self_contained and can_be_called(module) and is_unit(path, size)):
            units.append(Unit(path, size))
            taken.update(own)

    visit("", model)
    return tuple(units)


def share_bases(plans: Mapping[str, ModelPlan], origins: Mapping[str, str]) -> dict[str, ModelPlan]:
    """`origins` has, for each model that keeps its base weights as they are, the model whose files they come from."""
    groups = defaultdict(list)
    for name, origin in origins.items():
        plan = plans[name]
        groups[origin, plan.dtypes.compute, plan.quantize, plan.shards, plan.offload, plan.streamed].append(name)
    holders = {name: group[0] for group in groups.values() if len(group) > 1 for name in group}
    return {name: replace(plan, base_holder=holders.get(name)) for name, plan in plans.items()}


def shared_parameters(model: nn.Module, holder: nn.Module) -> dict[nn.Parameter, nn.Parameter]:
    """For each frozen parameter of `model`, the same one in `holder`. Their adapters may be on other layers."""
    held = _frozen_base(holder)
    pairs = {own: held[name] for name, own in _frozen_base(model).items() if name in held}
    return {own: other for own, other in pairs.items() if (own.shape, own.dtype) == (other.shape, other.dtype)}


def _frozen_base(model: nn.Module) -> dict[str, nn.Parameter]:
    frozen = {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {base_name(name): parameter for name, parameter in frozen.items() if not ADAPTER_NAME.fullmatch(name)}

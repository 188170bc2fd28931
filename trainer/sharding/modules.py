"""What the core needs to know of a module: the names of its tensors, its blocks, and where its values come from."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import nn

from trainer.errors import InputError, suggest
from trainer.torch_internals import Dropout, tree_leaves

EXTRA_STATE = "_extra_state"

ADAPTER_NAME = re.compile(r"(.*)\.(lora_[AB]|lora_magnitude_vector|lokr_w\w+|hada_w\w+)(?:\.default)?(?:\.weight)?")
"""The layer, and the name in its adapter, of a parameter that PEFT adds."""
_MODULE_INTERNALS = {*vars(nn.Module()), "_flat_weights"}  # a recurrent layer keeps that list up to date itself
_RANDOM_RATES = ("dropout", "drop_prob", "drop_path", "layerdrop")
_DECLARATIONS = ("_no_split_modules", "_repeated_blocks")


def matches(pattern: str, path: str) -> bool:
    """A shell-style pattern of a whole path, or of its last components: `to_q`, `*.attn1`, `layers.[0-3]`."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")


def covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches this module or parameter, or a module around it."""
    return matches(pattern, path) or matches(f"{pattern}.*", path)


def base_name(path: str) -> str:
    """What a parameter or buffer is called in the model without adapters. An adapter stands for its layer's weight."""
    adapter = ADAPTER_NAME.fullmatch(path)
    return f"{adapter[1]}.weight" if adapter else path.replace(".base_layer.", ".")


def paths_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    paths: dict[nn.Parameter, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(path)
    return paths


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    saved = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def unset_buffers(model: nn.Module) -> list[str]:
    """Those that are None, and that `state_dict` holds once a pass has set them."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is None and name not in module._non_persistent_buffers_set
        if not type(module).__module__.startswith("torch.")  # a norm that keeps no statistics
    ]


def canonical_names(model: nn.Module) -> dict[str, str]:
    """Maps every state-dict name to the first name of its tensor; the two differ only for tied weights."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def home_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a tensor, and what it is called there."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for name, buffer in dict(model.named_buffers(remove_duplicate=False)).items():
        setattr(*home_of(model, name), buffer.to(device))


def replace_parameters(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Tied weights stay tied."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter in replacements:
            setattr(*home_of(model, name), replacements[parameter])


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that are neither torch's, nor parameters or buffers."""
    # The older weight norm and spectral norm, and pruning, compute their attribute anew before each call.
    hooks = module._forward_pre_hooks.values()
    left_out = _MODULE_INTERNALS | {getattr(hook, key, None) for hook in hooks for key in ("name", "_tensor_name")}
    return {name: value for name, value in vars(module).items() if name not in left_out}


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class Traits:
    """How a model may be cut into units and called."""

    block_classes: tuple[str, ...] = ()
    """The default for `wrap.classes`, and the blocks that activation checkpointing recomputes."""
    methods: tuple[str, ...] = ()
    """Entry points other than `forward`."""
    exact_inputs: tuple[str, ...] = ()
    """Keyword inputs that must not be rounded to the compute dtype."""
    overflows_in_fp16: bool = False
    lora_targets: tuple[str, ...] = ()
    """The default for `lora.targets`; every linear layer if empty."""
    stage_classes: tuple[str, ...] = ()
    """Modules around several blocks, or the model itself, which may be one unit if they are small enough.

    Each must be called as a whole, and return everything of it that a loss may read.
    """
    constant_buffers: tuple[str, ...] = ()
    """Buffers that training never changes. The checkpoint of a LoRA leaves them to the base's files."""


def is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.") if outer else bool(path)


def outermost(paths: Collection[str]) -> tuple[str, ...]:
    return tuple(path for path in paths if not any(is_inside(path, other) for other in paths))


def can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def block_paths(name: str, model: nn.Module, asked: Collection[str] | None, traits: Traits) -> list[str]:
    modules = {path: module for path, module in model.named_modules() if path and can_be_called(module)}
    with_parameters = {type(m).__name__: m for m in modules.values() if next(m.parameters(), None) is not None}
    for wanted in asked or ():
        if wanted not in with_parameters:
            blocks = [kind for kind, module in with_parameters.items() if list(module.children())]
            raise InputError(
                f"models.{name}.wrap.classes: {name} has no block of class '{wanted}'. "
                f"{suggest(wanted, blocks or with_parameters)}"
            )

    def of_classes(classes: Collection[str]) -> list[str]:
        return [path for path, module in modules.items() if type(module).__name__ in classes]

    if classes := asked or with_parameters.keys() & traits.block_classes:
        return of_classes(classes)
    # What the model's library declares is never cut, but may not cover all of the model.
    declared = outermost(of_classes(with_parameters.keys() & _declared_classes(model)))
    others = [
        path
        for path in of_classes(_repeated_classes(model))
        if not any(is_inside(path, block) or is_inside(block, path) for block in declared)
    ]
    return [path for path in modules if path in declared or path in others]


def _declared_classes(model: nn.Module) -> set[str]:
    """A model that is made of others, such as a vision-language model, may leave it to them."""
    return {
        kind
        for module in model.modules()
        for declaration in _DECLARATIONS
        for kind in getattr(module, declaration, None) or ()
        if kind != type(module).__name__
    }


def _repeated_classes(module: nn.Module) -> set[str]:
    """The classes in the outermost module lists: the layers of most architectures."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return {type(child).__name__ for child in module.children() if next(child.parameters(), None) is not None}
    return {kind for child in module.children() for kind in _repeated_classes(child)}


def expert_lists(model: nn.Module) -> list[str]:
    """Paths of the containers whose children a router calls only for the tokens that it sends them."""
    return [
        path
        for path, module in model.named_modules()
        if "expert" in path.rpartition(".")[2].lower() and isinstance(module, nn.ModuleList | nn.ModuleDict)
    ]


def has_dropout(model: nn.Module) -> bool:
    def rates(module: nn.Module) -> list[float]:
        if isinstance(module, Dropout):
            return [module.p]
        return [rate for name, rate in vars(module).items() if name.endswith(_RANDOM_RATES) and type(rate) is float]

    return any(rate > 0 for module in model.modules() for rate in rates(module))


def has_layer_drop(model: nn.Module) -> bool:
    holders = (holder for module in model.modules() for holder in (module, getattr(module, "config", None)))
    return any(getattr(holder, "layerdrop", 0) for holder in holders)


class WeightSource(Protocol):
    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        """By the model's own name of the parameter."""

    def load_buffers(self, model: nn.Module) -> None: ...

    def release(self) -> None:
        """Nothing more is read."""

"""The names of a module's parameters and buffers, and patterns of them."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn

EXTRA_STATE = "_extra_state"

ADAPTER_NAME = re.compile(r"(.*)\.(lora_[AB])(?:\.default)?\.weight")
"""The layer and the side of a parameter that PEFT adds."""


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


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for name, buffer in dict(model.named_buffers(remove_duplicate=False)).items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, buffer.to(device))


def replace_parameters(model: nn.Module, replacements: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """Tied weights stay tied."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter in replacements:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, replacements[parameter])

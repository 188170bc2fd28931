"""`models.<name>.parts`: modules of a model that have their own mode, learning rate or weight decay."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from trainer.config.schema import PartConfig
from trainer.errors import InputError, suggest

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


def is_in(part: PartConfig, *paths: str) -> bool:
    return any(covers(pattern, name) for pattern in part.match for path in paths for name in {path, base_name(path)})


def part_of(parts: Mapping[str, PartConfig], *paths: str) -> PartConfig:
    """The settings of one module or parameter, which has several paths if it is tied. A later part wins."""
    merged = PartConfig()
    for part in parts.values():
        if is_in(part, *paths):
            vars(merged).update({key: value for key, value in vars(part).items() if value is not None})
    return merged


def paths_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    paths: dict[nn.Parameter, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(path)
    return paths


def check_patterns(key: str, patterns: Iterable[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if not any(covers(pattern, path) for path in paths):
            names = {name for path in paths for name in path.split(".") if not name.isdigit()}
            raise InputError(f"{key}: '{pattern}' matches no module with parameters. {suggest(pattern, names)}")


def apply_parts(name: str, model: nn.Module, parts: Mapping[str, PartConfig]) -> None:
    """Freezes the frozen parts. Adapters and the trained parts beside them are set up when the model is built."""
    if not parts:
        return
    paths = paths_by_parameter(model)
    own_names = [path for own in paths.values() for path in own]
    base_names = [base_name(path) for path in own_names]
    for label, part in parts.items():
        # The two sides of an adapter may differ in their rates, but not in their mode.
        check_patterns(f"models.{name}.parts.{label}.match", part.match, base_names + ([] if part.mode else own_names))
    for parameter, own in paths.items():
        if part_of(parts, *map(base_name, own)).mode == "frozen":
            parameter.requires_grad_(False)
    trained = [own for parameter, own in paths.items() if parameter.requires_grad]
    if not trained:
        raise InputError(
            f"models.{name}.parts leave nothing of {name} to train. A later part overrides an earlier one."
        )
    for label, part in parts.items():
        if (part.lr or part.weight_decay is not None) and not any(is_in(part, *own) for own in trained):
            raise InputError(
                f"models.{name}.parts.{label} has its own lr or weight_decay, but nothing in it is trained. "
                f"Set models.{name}.parts.{label}.mode=train, or lora."
            )

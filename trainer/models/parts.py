"""`models.<name>.parts`: modules of a model that have their own mode, learning rate or weight decay."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from trainer.config.schema import PartConfig
from trainer.errors import InputError, suggest


def matches(pattern: str, path: str) -> bool:
    """A shell-style pattern of a whole path, or of its last components: `to_q`, `*.attn1`, `layers.[0-3]`."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")


def covers(pattern: str, path: str) -> bool:
    """Whether the pattern matches this module or parameter, or a module around it."""
    return matches(pattern, path) or matches(f"{pattern}.*", path)


def part_of(parts: Mapping[str, PartConfig], *paths: str) -> PartConfig:
    """The settings of one module or parameter, which has several paths if it is tied. A later part wins."""
    merged = PartConfig()
    for part in parts.values():
        if any(covers(pattern, path) for pattern in part.match for path in paths):
            vars(merged).update({key: value for key, value in vars(part).items() if value is not None})
    return merged


def paths_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    paths: dict[nn.Parameter, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(path)
    return paths


def check_patterns(key: str, patterns: Iterable[str], paths: list[str]) -> None:
    for pattern in patterns:
        if not any(covers(pattern, path) for path in paths):
            names = {name for path in paths for name in path.split(".") if not name.isdigit()}
            raise InputError(f"{key}: '{pattern}' matches no module with parameters. {suggest(pattern, names)}")


def apply_parts(name: str, model: nn.Module, parts: Mapping[str, PartConfig]) -> None:
    """Freezes the frozen parts. Adapters and the trained parts beside them are set up when the model is built."""
    paths = paths_by_parameter(model)
    every_path = [path.replace(".base_layer.", ".") for own in paths.values() for path in own]
    for label, part in parts.items():
        check_patterns(f"models.{name}.parts.{label}.match", part.match, every_path)
    for parameter, own in paths.items() if parts else ():
        if part_of(parts, *own).mode == "frozen":
            parameter.requires_grad_(False)
    if parts and not any(parameter.requires_grad for parameter in paths):
        raise InputError(
            f"models.{name}.parts leave nothing of {name} to train. A later part overrides an earlier one."
        )

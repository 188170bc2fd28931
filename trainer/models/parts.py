"""`models.<name>.parts`: modules of a model that have their own mode, learning rate or weight decay."""

from collections.abc import Collection, Iterable, Mapping

from torch import nn

from trainer.errors import InputError, suggest
from trainer.models.settings import PartConfig
from trainer.sharding.modules import base_name, covers, paths_by_parameter


def is_in(part: PartConfig, *paths: str) -> bool:
    return any(covers(pattern, name) for pattern in part.match for path in paths for name in {path, base_name(path)})


def part_of(parts: Mapping[str, PartConfig], *paths: str) -> PartConfig:
    """The settings of one module or parameter, which has several paths if it is tied. A later part wins."""
    merged = PartConfig()
    for part in parts.values():
        if is_in(part, *paths):
            vars(merged).update({key: value for key, value in vars(part).items() if value is not None})
    return merged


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

"""Finds the classes that `_target_` keys name."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.schema import WIDTH_OF, ModelConfig
from trainer.config.values import checked
from trainer.errors import InputError, suggest

T = TypeVar("T")


def allow_imports(folders: Iterable[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]


def find(key: str, target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        is_in_script = target.startswith("__main__.")
        advice = ". Only the script itself can import from __main__: move it to a module." * is_in_script
        raise InputError(f"{key}={target} cannot be imported: {error}{advice}") from None


def find_class(key: str, target: str, base: type[T]) -> type[T]:
    found = find(key, target)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}={target} is not a subclass of {base.__name__}.")
    return found


def _as_text(value: Any) -> Any:
    """The config is resolved. Resolving it again would let a checkpoint read the environment, or call any resolver."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def check_model_arguments(models: Mapping[str, ModelConfig]) -> None:
    """Of this package's own networks, whose annotations hold their limits."""
    for name, model in models.items():
        if not (model._target_ or "").startswith("trainer."):
            continue
        kinds = inspect.get_annotations(find(f"models.{name}._target_", str(model._target_)))
        for argument, value in model.args.items():
            if argument in kinds and not str(value).startswith(WIDTH_OF):
                model.args[argument] = checked(f"models.{name}.args.{argument}", value, kinds[argument])


def instantiate(key: str, section: dict[str, Any], base: type[T]) -> T:
    """Builds the dataclass that a section names, holding the section to the class's fields, types and limits."""
    kind: Any = find_class(f"{key}._target_", section.get("_target_", ""), base)
    if not is_dataclass(kind):
        raise InputError(
            f"{key}._target_={section['_target_']} must be a dataclass, whose fields are the {key}.* keys."
        )
    options = {name: _as_text(value) for name, value in section.items() if name != "_target_"}
    valid = [field.name for field in fields(kind)]
    for name in options.keys() - valid:
        raise InputError(f"Unknown key '{key}.{name}'. {suggest(name, valid)}")
    try:
        built: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), checked(key, options, kind)))
    except OmegaConfBaseException as error:
        raise InputError(f"{key}.{error.full_key}: {str(error).splitlines()[0]}") from None
    return built

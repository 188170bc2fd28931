"""Builds the dataclass that a section's `_target_` names."""

import re
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import InputError, suggest
from trainer.fields import checked
from trainer.redaction import map_text
from trainer.targets import find_class

T = TypeVar("T")


def _escaped(text: str) -> str:
    """The config is resolved. Resolving it again would let a checkpoint read the environment, or call any resolver."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def instantiate(key: str, section: dict[str, Any], base: type[T]) -> T:
    """Builds the dataclass that a section names, holding the section to the class's fields, types and limits."""
    kind: Any = find_class(f"{key}._target_", section.get("_target_", ""), base)
    if not is_dataclass(kind):
        raise InputError(
            f"{key}._target_={section['_target_']} must be a dataclass, whose fields are the {key}.* keys."
        )
    options = {name: map_text(value, _escaped) for name, value in section.items() if name != "_target_"}
    valid = [field.name for field in fields(kind)]
    for name in options.keys() - valid:
        raise InputError(f"Unknown key '{key}.{name}'. {suggest(name, valid) if valid else 'The class has no fields.'}")
    try:
        built: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), checked(key, options, kind)))
    except OmegaConfBaseException as error:
        raise InputError(f"{key}.{error.full_key}: {str(error).splitlines()[0]}") from None
    return built

"""Finds the package's own diffusion families. It imports them all, so a run that goes well does not ask."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def is_built_in(family: type) -> bool:
    """Such a family, and not a subclass or a base of one."""
    return "stock_class" in vars(family) and family.__module__.startswith(f"{__package__}.")


def built_in_families() -> dict[str, Any]:
    """By the value of `pipeline=`, which is the name of the family's file unless its class has `choices`."""
    families: dict[str, Any] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for family in vars(module).values():
            if isinstance(family, type) and family.__module__ == module.__name__ and is_built_in(family):
                families |= dict.fromkeys(vars(family).get("choices", [file.name]), family)
    return dict(sorted(families.items()))


def choices_that(holds: Callable[[Any], bool]) -> str:
    """For a message: `sd15, sd21 and sdxl`."""
    *others, last = (name for name, family in built_in_families().items() if holds(family))
    return f"{', '.join(others)} and {last}" if others else last

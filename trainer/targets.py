"""Finds the classes that `_target_` keys name."""

import pkgutil
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from trainer.errors import InputError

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

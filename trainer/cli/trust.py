"""What a saved config may choose without the user's leave: built-in jobs and families, and stock model classes."""

import importlib
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from torch import nn

from trainer.config.schema import Config
from trainer.errors import TRUST_CODE, InputError
from trainer.families.base import Pipeline
from trainer.fields import flatten
from trainer.storage.urls import is_plain_place
from trainer.tasks.base import Task

_NETWORKS = "trainer.tasks.networks"
_OUR_HOMES = ("trainer.tasks.", "trainer.families.", "trainer.models.")
_MODEL_HOMES = (*_OUR_HOMES, "torch.nn.", "diffusers.models.", "transformers.models.")
_FRONT_DOORS = ("trainer", "diffusers", "transformers")
_CODE_OPTIONS = ("trust_remote_code", "auto_map", "custom_pipeline", "allow_all_kernels", "use_kernels", "_target_")


def refuse_chosen_code(config: Config, place: object, given: Collection[str]) -> None:
    """The optimizer does not count: only training builds one, and from the user's own config."""
    for name in config.models:
        if "/" in name or name.startswith("."):  # an export has a folder of that name
            raise InputError(f"{place} has a model named '{name}', which no run can have.")
    if choices := [*_foreign_targets(config), *_code_options(config, given)]:
        listed = "".join(f"\n  {choice}" for choice in choices)
        raise InputError(
            f"The config in {place} chooses code to run:{listed}\n"
            f"If the run is your own, or you trust its author, add {TRUST_CODE}."
        )


def _foreign_targets(config: Config) -> Iterator[str]:
    if not _is_subclass(_defined(target := config.task.get("_target_"), _OUR_HOMES), Task):
        yield f"task._target_={target}"
    if not _is_subclass(_defined(config.pipeline._target_, _OUR_HOMES), Pipeline):
        yield f"pipeline._target_={config.pipeline._target_}"
    for name, model in config.models.items():
        if model._target_ and not _is_stock_model(_defined(model._target_, _MODEL_HOMES)):
            yield f"models.{name}._target_={model._target_}"


def _defined(target: object, homes: tuple[str, ...]) -> Any:
    """One name in one module, and no chain of attributes. What that module has only imported does not count."""
    module, _, name = str(target).replace(":", ".").rpartition(".")
    if not (module in _FRONT_DOORS or f"{module}.".startswith(homes)):
        return None
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None
    return found if f"{getattr(found, '__module__', '')}.".startswith(homes) else None


def _is_subclass(found: Any, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def _is_stock_model(found: Any) -> bool:
    module = getattr(found, "__module__", None)
    is_auto_class = module == "transformers.models.auto.modeling_auto" and isinstance(found, type)
    return module == _NETWORKS or is_auto_class or _is_subclass(found, nn.Module)


def _code_options(config: Config, given: Collection[str]) -> Iterator[str]:
    """A library takes these as leave to fetch code, or as the name of a hub repository with kernels."""
    for key, value in flatten(asdict(config)).items():
        parts = key.split(".")
        options = parts[3:] if parts[0] == "models" and parts[2:3] == ["args"] else []
        options = parts[2:] if parts[:2] == ["pipeline", "processor_args"] else options
        names_kernel = any("_implementation" in option for option in options) and "/" in str(value)
        allows_code = any(option in _CODE_OPTIONS for option in options)
        names_reader = key.endswith("path") and not is_plain_place(str(value))
        if value and key not in given and (names_kernel or allows_code or names_reader):
            yield f"{key}={value}"

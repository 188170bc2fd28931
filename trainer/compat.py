"""Keeps the import paths and names of earlier releases working. New code has no use for any of them."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_IN_TRAINING = ("assembly", "caching", "flops", "generating", "loop", "sampling", "step", "validation")
MOVED_MODULES = {
    **{name: f"training.{name}" for name in _IN_TRAINING},
    **{name: f"cli.{name}" for name in ("api", "checks", "rank", "sweep")},
    **{f"commands.{name}": f"cli.{name}" for name in ("export", "plan", "sample", "saved_run", "train")},
    **{f"pipelines.{name}": f"models.{name}" for name in ("controlnet", "hub", "lora", "new_modules", "single_file")},
    "checkpoint.export": "export.writer",
    "checkpoint.model_card": "export.model_card",
    "checkpoint.resume": "training.resume",
    "commands": "cli",
    "composite": "models.composite",
    "pipelines.components": "models.pretrained",
    "pipelines.published": "planning.published",
    "run_data": "training.data",
    "run_folder": "reporting.run_folder",
}


class _MovedModules(MetaPathFinder, Loader):
    """An old path gives the very module of the new one, so classes keep one identity."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "trainer" and rest in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        moved = MOVED_MODULES[module.__name__.removeprefix("trainer.")]
        sys.modules[module.__name__] = importlib.import_module(f"trainer.{moved}")


def keep_moved_modules() -> None:
    sys.meta_path.insert(0, _MovedModules())


def link_renamed(kind: type, renamed: dict[str, str]) -> None:
    """Whichever of an old and a new name a class defines, it gets under the other one too."""
    for old, new in renamed.items():
        if old in vars(kind) or new in vars(kind):
            defined = vars(kind)[old if old in vars(kind) else new]
            setattr(kind, old, defined)
            setattr(kind, new, defined)


def with_old_keywords(function: Function, renamed: dict[str, str]) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not keywords:  # it is called for each of a million records
            return function(*arguments)
        return function(*arguments, **{renamed.get(name, name): value for name, value in keywords.items()})

    call.renamed_keywords = renamed  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


def adapt_decode(kind: type) -> None:
    """A stored image's `decode` took only the bytes. One that still does decodes at full size."""
    decode = vars(kind).get("decode")
    if decode and len(inspect.signature(decode).parameters) == 2:
        kind.decode = lambda self, data, needed=None: decode(self, data)  # type: ignore[attr-defined]


def host_total(engine: Any, values: Sequence[Any]) -> float:
    """`Engine.host_total`: the sum of every rank's scalars, which are on the host."""
    return sum(engine.world.gather(sum(map(float, values))))

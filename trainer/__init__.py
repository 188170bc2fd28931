"""Train several models at once under FSDP. The names below are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.compat import keep_moved_modules

if TYPE_CHECKING:
    from trainer.cli.api import train
    from trainer.data.example import Example
    from trainer.data.loader import COUNT, Batch
    from trainer.errors import InputError, RunError
    from trainer.models.composite import Composite
    from trainer.seeding import Draws
    from trainer.tasks.base import Captioned, Phase, SampleRequest, Task

__version__ = "0.1.0"
__all__ = [
    "COUNT",
    "Batch",
    "Captioned",
    "Composite",
    "Draws",
    "Example",
    "InputError",
    "Phase",
    "RunError",
    "SampleRequest",
    "Task",
    "train",
]
_HOMES = ("errors", "cli.api", "seeding", "models.composite", "data.loader", "data.example", "tasks.base")

keep_moved_modules()


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line can refuse a typo before torch loads."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"trainer.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'trainer' has no attribute '{name}'")

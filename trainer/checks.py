"""Checks that spare the user the start of the ranks. The ranks repeat them, since torchrun skips the launcher."""

from trainer.config.schema import Config
from trainer.config.targets import instantiate
from trainer.data.dataset import check_path
from trainer.tasks.base import Task


def check_before_launch(config: Config, *, training: bool) -> None:
    instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    if training:
        check_path(str(config.data.path))

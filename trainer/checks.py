"""Checks that spare the user the start of the ranks. The ranks repeat them, since torchrun skips the launcher."""

from trainer.config.schema import Config
from trainer.config.targets import instantiate
from trainer.data.image_dataset import configured_sources
from trainer.data.sources.detect import check_path
from trainer.tasks.base import Task


def check_before_launch(config: Config, *, training: bool) -> None:
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    if training and task.reads_pictures:
        for source in configured_sources(config.data):
            check_path(source.key, source.path)

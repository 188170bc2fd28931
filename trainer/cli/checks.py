"""Checks that spare the user the start of the ranks. The ranks repeat them, since torchrun skips the launcher."""

import sys
from collections.abc import Iterable

from trainer.config.checks import why_unused
from trainer.config.schema import Config
from trainer.config.targets import instantiate
from trainer.data.image_dataset import configured_sources
from trainer.data.sources.detect import check_path
from trainer.tasks.base import Task


def check_before_launch(config: Config, *, training: bool) -> None:
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    if training and task.reads_images:
        for source in configured_sources(config.data):
            check_path(source.key, source.path)


def warn_of_unused(config: Config, given: Iterable[str]) -> None:
    """Typed keys that other keys switch off. They are no errors, so that a sweep may vary those others."""
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    task.config = config
    for key in given:
        if task.generates_images and key in ("sample.steps", "sample.guidance"):
            continue
        if reason := why_unused(config, key) or task.why_unused(key):
            print(f"warning: {key} has no effect: {reason}.", file=sys.stderr)

"""Checks that spare the user the start of the ranks. The ranks repeat them, since torchrun skips the launcher."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from trainer.config.checks import why_unused
from trainer.config.schema import Config
from trainer.config.targets import instantiate
from trainer.data.image_dataset import configured_sources
from trainer.data.sources.detect import check_path
from trainer.distributed.devices import resolve_backend
from trainer.fields import AUTO
from trainer.models.settings import check_model_arguments
from trainer.tasks.base import Task


def check_before_launch(config: Config, *, training: bool) -> None:
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    check_model_arguments(config.models)
    if training and task.reads_images:
        for source in configured_sources(config.data):
            check_path(source.key, source.path)


def warn_of_unused(config: Config, given: Iterable[str]) -> None:
    """Typed keys that other keys switch off. They are no errors, so that a sweep may vary those others."""
    task = instantiate("task", config.task, Task)  # type: ignore[type-abstract]
    if config.backend.name == AUTO:
        config = replace(config, backend=replace(config.backend, name=resolve_backend(config.backend)))
    task.config = config
    for key in given:
        if task.generates_images and key in ("sample.steps", "sample.guidance"):
            continue
        if reason := why_unused(config, key) or task.why_unused(key):
            print(f"warning: {key} has no effect: {reason}.", file=sys.stderr)
    if config.data.cache == AUTO and not task.is_built_in:  # its default is null until the ranks start
        advice = "it never caches for a task of your own. Set data.cache=true if the task allows that"
        print(f"warning: data.cache=auto has no effect: {advice}.", file=sys.stderr)

"""A command that needs ranks, and its checks. The launcher reads this file, so torch is imported late."""

import sys
from dataclasses import dataclass, field, replace

from trainer.config.schema import Config
from trainer.config.unused import unused_keys
from trainer.data.settings import configured_sources
from trainer.errors import no_effect
from trainer.models.settings import check_model_arguments


@dataclass
class Job:
    config: Config
    command: str = "train"
    paths: dict[str, str] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
    """The keys that the user typed."""
    in_sweep: bool = False
    is_checked: bool = False

    def check(self) -> None:
        """Says all that can be said before a model is downloaded. The launcher or rank 0 calls it."""
        from trainer.config.checks import instantiate
        from trainer.distributed.devices import resolve_backend
        from trainer.tasks.base import Task

        if self.is_checked:
            return
        self.is_checked = True
        task = instantiate("task", self.config.task, Task)  # type: ignore[type-abstract]
        task.config = config = self.config
        if config.backend.name == "auto":
            task.config = replace(config, backend=replace(config.backend, name=resolve_backend(config.backend)))
        if self.command == "train":
            for key, reason in unused_keys(task, self.given):
                print(f"warning: {no_effect(key, reason)}", file=sys.stderr)
        check_model_arguments(config.models)
        if self.command == "train" and task.reads_images:
            from trainer.data.sources.detect import check_path

            for source in configured_sources(config.data):
                check_path(source.key, source.path)

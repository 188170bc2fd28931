"""A command that needs ranks, and its checks. The launcher reads this file, so torch is imported late."""

import logging
import logging.handlers
import os
import sys
from dataclasses import dataclass, field, replace

from trainer.config.schema import Config
from trainer.config.unused import unused_keys
from trainer.data.settings import configured_sources
from trainer.errors import no_effect
from trainer.models.settings import check_model_arguments
from trainer.redaction import redact_standard_streams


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
        from trainer.config.checks import build_callbacks, instantiate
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
            build_callbacks(config)
        check_model_arguments(config.models)
        if self.command == "train" and task.reads_images:
            from trainer.data.sources.locate import check_path

            for source in configured_sources(config.data):
                check_path(source.key, source.path)


def quieten_before_imports() -> None:
    """These are read once, when a library loads."""
    redact_standard_streams()  # before any handler takes hold of one
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive the fork of a loader worker
    for library in ("TRANSFORMERS", "DIFFUSERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")  # until `capture_library_logs` takes their output
    # diffusers imports torchao wherever that is installed, which makes torch warn on its own handler.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    logging.captureWarnings(True)
    logging.getLogger("trainer").setLevel(logging.INFO)
    # Held back until there is a run folder to write them to.
    logging.getLogger().handlers = [logging.handlers.MemoryHandler(capacity=10_000, flushLevel=logging.CRITICAL + 1)]

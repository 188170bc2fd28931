"""Keeps libraries off the console. What they say goes to `train.log`."""

import logging
import logging.handlers
import os
from pathlib import Path

from trainer.redaction import redact_standard_streams
from trainer.reporting.log_file import LogFile

_LIBRARIES = ("torch", "diffusers", "transformers", "huggingface_hub", "peft", "datasets", "torch_xla")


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


def capture_library_logs() -> None:
    """Each library gives its logger a console handler on import."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.split(".")[0] in _LIBRARIES and name != "torch.__trace":
            logger.handlers, logger.propagate = [], True
            if name in ("transformers", "diffusers"):
                logger.setLevel(min(logger.level, logging.WARNING))


def log_to(file: Path, rank: int) -> None:
    handler = LogFile(file, rank)
    logging.raiseExceptions = False  # a full disk is reported once, by the write that matters
    root = logging.getLogger()
    for held in root.handlers:
        if isinstance(held, logging.handlers.MemoryHandler):
            held.setTarget(handler)
            held.flush()
    root.handlers = [handler]

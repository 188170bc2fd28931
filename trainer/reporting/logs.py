"""Keeps libraries off the console. What they say goes to `train.log`, which stays small however long a run is."""

import contextlib
import itertools
import logging
import logging.handlers
import os
import re
from collections import Counter
from pathlib import Path

from trainer.errors import InputError, printable
from trainer.redaction import redact_standard_streams
from trainer.storage.files import OwnedFolder

_LIBRARIES = ("torch", "diffusers", "transformers", "huggingface_hub", "peft", "datasets", "torch_xla")
_MOST_BYTES = 10_000_000
_FREE_REPEATS, _MOST_COUNTED = 100, 10_000
_NUMBER = re.compile(r"\d+")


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


class LogFile(logging.handlers.WatchedFileHandler):
    """Rank 0 moves a full log aside. The other ranks and the loader's workers notice, and open the new one."""

    def __init__(self, file: Path, rank: int) -> None:
        super().__init__(file, encoding="utf-8", errors="backslashreplace", delay=True)
        self.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(name)s: %(message)s"))
        self.addFilter(lambda record: rank == 0 or record.levelno >= logging.ERROR)  # or they would repeat rank 0
        self._file = Path(self.baseFilename)
        self._rotating_process = os.getpid() if rank == 0 else None
        self._counts: Counter[int] = Counter()
        self._note = ""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)) + self._note  # a log is read with `cat` and `tail`, on a terminal

    def emit(self, record: logging.LogRecord) -> None:
        try:
            count = self._count(record)
            if count > _FREE_REPEATS and str(count).rstrip("0") != "1":
                return
            self._note = f" [{count:,} like this; the next shown is number {10 * count:,}]" * (count >= _FREE_REPEATS)
            with contextlib.suppress(OSError, InputError):
                if os.getpid() == self._rotating_process and self._file.stat().st_size >= _MOST_BYTES:
                    self._rotate()
            super().emit(record)
        except Exception:  # logging never stops a run
            self.handleError(record)

    def _count(self, record: logging.LogRecord) -> int:
        """How often a warning has come, whatever numbers were in it. A traceback is always written."""
        if record.levelno < logging.WARNING or record.exc_info:
            return 1
        if len(self._counts) >= _MOST_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MOST_COUNTED // 2)))
        kind = hash((record.name, record.levelno, _NUMBER.sub("", record.getMessage())))
        self._counts[kind] += 1
        return self._counts[kind]

    def _rotate(self) -> None:
        """To `train.log.1`, or past it if that is not ours."""
        owned = OwnedFolder(self._file.parent)
        names = (self._file.with_name(f"{self._file.name}.{number}") for number in itertools.count(1))
        earlier = next(filter(owned.is_free, names))
        owned.record(earlier, self._file)
        self._file.replace(earlier)

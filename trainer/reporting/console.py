"""What a person sees: the plan and the progress. What libraries say goes to `train.log` instead."""

import contextlib
import itertools
import logging
import logging.handlers
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from trainer.errors import InputError, printable
from trainer.storage.files import OwnedFolder

log = logging.getLogger(__name__)
_LEAST_SECONDS_BETWEEN_LINES, _MOST_SECONDS_BETWEEN_LINES = 10.0, 600.0
_WIDTH_WITHOUT_TERMINAL = 200
_LIBRARIES = ("torch", "diffusers", "transformers", "huggingface_hub", "peft", "datasets", "torch_xla")
_MOST_METRICS_SHOWN = 4
_MOST_BYTES = 10_000_000
_FREE_REPEATS, _MOST_COUNTED = 100, 10_000
_NUMBER = re.compile(r"\d+")


class Pace:
    """Spaces recurring lines by a hundredth of the time so far, within limits, so that weeks of them stay short."""

    def __init__(self) -> None:
        self._started = self._next = time.monotonic()

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        pause = max(_LEAST_SECONDS_BETWEEN_LINES, (now - self._started) / 100)
        self._next = now + min(pause, _MOST_SECONDS_BETWEEN_LINES)
        return True


class Console:
    """Only rank 0's is enabled. Markup is off, so that brackets in prompts and paths stay text."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._rich = RichConsole(quiet=not enabled, markup=False, emoji=False, highlight=False)
        if not self._rich.is_terminal:
            self._rich.width = _WIDTH_WITHOUT_TERMINAL

    def say(self, message: str, style: str | None = None) -> None:
        log.info("%s", message)
        self._rich.print(self._showable(message), style=style, soft_wrap=True)

    def _showable(self, text: str) -> str:
        """The locale may have no code for a caption's letters."""
        return printable(text).encode(self._rich.encoding, "backslashreplace").decode(self._rich.encoding)

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", "yellow")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for title in header:
            table.add_column(Text(self._showable(title)), overflow="fold")
        for row in rows:
            log.info("%s", ", ".join(f"{title} {cell}" for title, cell in zip(header, row, strict=True)))
            table.add_row(*(Text(self._showable(str(cell))) for cell in row))
        self._rich.print(table)

    @contextmanager
    def progress(self, label: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
        """Yields a function that takes the count so far and a few words of detail."""
        columns = (
            TextColumn(label),
            MofNCompleteColumn(),
            BarColumn(15),
            TextColumn("{task.description}", markup=False),
        )
        live = self._rich.is_terminal and not self._rich.is_dumb_terminal and not self._rich.quiet
        started, pace = time.monotonic(), Pace()
        bar = Progress(*columns, console=self._rich, refresh_per_second=2, redirect_stderr=False)
        row = bar.add_task("", total=total, completed=done)

        def update(count: int, detail: str) -> None:
            now = time.monotonic()
            left = timedelta(seconds=round((now - started) / max(1, count - done) * (total - count)))
            text = self._showable(f"{detail}  {left} left".strip())
            bar.update(row, completed=count, description=text)
            if pace.is_due() or count == total:
                (log.info if live else self.say)(f"{label} {count}/{total}  {text}")

        if live:
            bar.start()
            self._rich.show_cursor()  # a rank that fails exits at once, and could not bring it back
        try:
            yield update
        finally:
            if live:
                bar.stop()


def count(number: float) -> str:
    for limit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= limit:
            return f"{number / limit:.1f}{suffix}"
    return str(number)


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:.1f} MB"


def step_detail(metrics: Mapping[str, float]) -> str:
    speed, memory = metrics["samples_per_second"], metrics["peak_memory_bytes"] / 1e9
    own = [f"{key.partition('/')[2]} {value:.4g}  " for key, value in metrics.items() if key.startswith("metric/")]
    return f"loss {metrics['loss']:.4f}  {''.join(own[:_MOST_METRICS_SHOWN])}{speed:.3g} samples/s  {memory:.1f} GB"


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

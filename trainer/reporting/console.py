"""What a person sees: the plan, a progress bar (plain lines without a terminal) and messages."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from trainer.errors import printable

log = logging.getLogger(__name__)
_LEAST_SECONDS_BETWEEN_LINES, _MOST_SECONDS_BETWEEN_LINES = 10.0, 600.0
_WIDTH_WITHOUT_TERMINAL = 200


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
    return f"loss {metrics['loss']:.4f}  {speed:.3g} samples/s  {memory:.1f} GB"

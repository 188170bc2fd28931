"""A contender's process, as the benchmark sees it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trainer.distributed.signals import exit_with_parent

Work = Callable[[Connection], None]
"""Warms up, sends `{}`, waits for a message, takes its timed steps, and sends what it measured."""


class Process:
    """Imports its libraries at once, but starts its work only at the first `proceed`."""

    def __init__(self, work: Work, start_method: str, logs: Path) -> None:
        context: Any = multiprocessing.get_context(start_method)
        with tempfile.NamedTemporaryFile(dir=logs, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
        self._line, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, far_end, self._log, os.getpid()))
        self._process.start()
        self._far_end = far_end  # kept open, so that the line to a dead process is silent instead of broken

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._process.exitcode

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def proceed(self) -> None:
        self._line.send(None)

    def answer(self) -> dict[str, Any] | None:
        return self._line.recv() if self._line.poll() else None

    def end(self) -> None:
        if not self._line.closed:
            self._process.kill()  # one that is still importing leads no group yet
            end_group(self._process.pid)
            self._process.join()
            self._line.close()


def end_group(leader: int) -> None:
    """Loader workers, compilers and test ranks are in the group of the process that started them."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _serve(work: Work, line: Connection, log: Path, parent: int) -> None:
    os.setsid()
    exit_with_parent(parent)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # it will not exit in a way that flushes
    line.recv()
    work(line)

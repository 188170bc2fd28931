"""How a rank learns that it should stop. Imports nothing heavy, so that it is in place before torch loads."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainer.errors import EXIT_FAILURE, EXIT_UNFINISHED

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequest:
    """While training, a stop signal is noted for the next step. At any other time there is nothing to save."""

    def __init__(self) -> None:
        self.requested = False
        self._deferring = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if not self._deferring:
            os._exit(EXIT_UNFINISHED)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False


def exit_with_parent(parent: int) -> None:
    """A launcher that is killed cannot end its children, so each watches for that itself."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(EXIT_FAILURE)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()

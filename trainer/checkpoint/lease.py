"""One job at a time in `checkpoint.dir`, where there may be no locks.

The lease with the highest number holds the folder, and its job renews it. A job that was wrongly taken for dead finds a
higher number before it commits or deletes anything, and stops.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import write_file
from trainer.errors import InputError, RunError
from trainer.storage.folders import Folder

LEASES = ".leases"
RENEW_SECONDS, SILENCE_SECONDS = 4.0, 20.0
_CLOCK_SKEW_SECONDS = 60.0

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, location: Folder) -> None:
        """Takes it, or raises InputError if a live job has it."""
        self._location, self._folder = location, location / LEASES
        self._holder = {"host": socket.gethostname(), "process": os.getpid(), "token": uuid.uuid4().hex}
        self._holder["process_table"] = _process_table()
        self._number = self._take()
        self.is_lost = False
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._renewing.start()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.list().sizes if name.isdecimal())

    def _read(self, number: int) -> dict[str, Any]:
        """Empty while it is being written."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._folder.read(str(number))))
        return {}

    def _content(self, *, released: bool = False) -> bytes:
        return json.dumps(self._holder | {"renewed": time.time(), "released": released}).encode()

    def _take(self) -> int:
        earlier = self._numbers()
        if earlier and self._is_alive(earlier[-1]):
            raise self._in_use(earlier[-1])
        number = max(earlier, default=0) + 1
        try:
            write_file(self._folder, str(number), self._content())
        except FileExistsError:
            raise self._in_use(number) from None
        if (highest := max(self._numbers(), default=number)) > number:
            raise self._in_use(highest)
        self._folder.delete(map(str, earlier))
        return number

    def _is_alive(self, number: int) -> bool:
        """Watches for a renewal, unless its job is known to have ended."""
        first = self._read(number)
        seconds = min(SILENCE_SECONDS, first.get("renewed", time.time()) + _CLOCK_SKEW_SECONDS - time.time())
        deadline, now = time.monotonic() + seconds, first
        while not (now.get("released") or _has_died_here(now)):
            if now != first:
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
            now = self._read(number)
        return False

    def _in_use(self, number: int) -> InputError:
        return InputError(
            f"Another run is using {self._location}{self._whose(number)}. Stop it, or set another checkpoint.dir."
        )

    def _whose(self, number: int) -> str:
        holder = self._read(number)
        return f" (process {holder.get('process')} on {holder.get('host')})" if holder else ""

    def check(self) -> None:
        """Asks the store, and raises if another job has taken over."""
        highest = max(self._numbers(), default=self._number)
        if self.is_lost or highest > self._number:
            self.is_lost = True
            raise RunError(
                f"Another run{self._whose(highest)} has taken over {self._location}, since this one was silent for "
                f"{SILENCE_SECONDS:g} s. This one stops, and saves nothing more."
            )

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            try:
                self._folder.overwrite(str(self._number), self._content())
                self.check()
            except RunError:
                return
            except OSError as error:
                log.warning("The lease of %s is not renewed: %s", self._location, error)

    def release(self) -> None:
        """The file stays, so that the numbers only ever rise."""
        self._ended.set()
        self._renewing.join()
        with contextlib.suppress(OSError):  # the next job then waits for it to run out
            self._folder.overwrite(str(self._number), self._content(released=True))


def _process_table() -> str:
    """Containers and machines may share a host name, and still not see each other's processes."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _has_died_here(holder: dict[str, Any]) -> bool:
    if holder.get("process_table") != _process_table():
        return False
    try:
        os.kill(holder["process"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False

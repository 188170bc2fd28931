"""Remembers, between runs, what was costly to learn about the files of a source."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.data.settings import DataConfig
from trainer.storage.files import digest, write_atomically

_VERSION = 2
"""Raised whenever a check becomes stricter or an index changes, so that older verdicts are not trusted."""


class Memo:
    """Only ever a short cut: if its file is garbled or cannot be written, the work is done again."""

    def __init__(self, source: str, config: DataConfig) -> None:
        self._file = config.cache_root / "index" / f"{digest(f'{_VERSION} {Path(source).absolute()}')}.json"
        self._known: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(self._file.read_bytes()))

    def get(self, stamp: str, compute: Callable[[], Any]) -> Any:
        key = digest(stamp)
        self._used[key] = self._known[key] if key in self._known else compute()
        return self._used[key]

    def save(self) -> None:
        """Forgets the files that have gone or changed."""
        if self._used.keys() != self._known.keys():
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._file, json.dumps(self._used, separators=(",", ":")))

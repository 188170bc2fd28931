"""A tar, Parquet or Arrow file, on a disk or at a URL, that is read by byte ranges."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from trainer.errors import InputError
from trainer.storage.files import file_stamp
from trainer.storage.object_stores import open_url, store_errors
from trainer.storage.urls import is_url

T = TypeVar("T")
Range = tuple[int, int]
"""Start and stop."""
_LARGEST_REQUEST = 32 << 20
_PAUSES = (0.5, 2.0, 8.0)
_HUB_COMMIT = re.compile(r"(?<=^hf://)(datasets/[^@]+)@[0-9a-f]{40}(?=/)")
_VERSION_FIELDS = ("etag", "generation", "blob_id", "last-modified", "last_modified", "lastmodified", "mtime")


def version_in(info: Mapping[str, Any]) -> str:
    """Each kind of store has its own word for it."""
    fields = {key.lower(): value for key, value in info.items()}
    return f"{info['size']} {next((fields[key] for key in _VERSION_FIELDS if fields.get(key)), '')}"


@dataclass(frozen=True, slots=True)
class Shard:
    path: str
    size: int
    version: str

    @classmethod
    def on_disk(cls, file: object) -> "Shard":
        status = os.stat(str(file))  # noqa: PTH116
        return cls(str(file), status.st_size, f"{status.st_size} {status.st_mtime_ns}")

    def __str__(self) -> str:
        return self.path

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def name(self) -> str:
        """Less a hub commit, since most commits change few shards."""
        return _HUB_COMMIT.sub(r"\1", self.path)

    def stamp(self) -> str:
        """Changes whenever the bytes may have."""
        return f"{self.name} {self.version}" if self.is_remote else file_stamp(self.path)

    def read(self, start: int, stop: int) -> bytes:
        if not self.is_remote:
            with open(self.path, "rb") as opened:  # noqa: PTH123
                opened.seek(start)
                return opened.read(stop - start)
        return b"".join(data[max(0, start - at) : stop - at] for at, data in self.download([(start, stop)]))

    def download(self, ranges: Iterable[Range]) -> Iterator[tuple[int, bytes]]:
        """Offsets and bytes that cover the ranges. Trust them only once this ends, since it then checks the version."""
        for start, stop in ranges:
            for at in range(start, stop, _LARGEST_REQUEST):
                data = self._range(at, min(at + _LARGEST_REQUEST, stop))
                if len(data) == self.size:  # a plain web server ignores the range
                    yield 0, data
                    return self.require_unchanged()
                yield at, data
        return self.require_unchanged()

    def _range(self, start: int, stop: int) -> bytes:
        def request(store: Any, path: str) -> bytes:
            # The others read through a file object, which would ask for the size, and read ahead.
            exactly = {} if store.async_impl else {"cache_type": "none", "size": self.size}
            data = store.cat_file(path, start=start, end=stop, **exactly)
            if len(data) not in (stop - start, self.size):
                raise OSError(f"asked for {stop - start} bytes, and got {len(data)}")
            return data

        return self._ask(request, if_failed=self.require_unchanged)

    def require_unchanged(self) -> None:
        if self.name != self.path:  # a commit never changes
            return
        if self.is_remote:
            now = self._ask(lambda store, path: version_in(store.info(path)))
        else:
            with store_errors(f"Cannot read {self}", InputError):
                now = Shard.on_disk(self.path).version
        if now != self.version:
            raise InputError(f"{self} has changed since the run started. Run again to index it anew.")

    def _ask(self, request: Callable[[Any, str], T], if_failed: Callable[[], None] = lambda: None) -> T:
        """Never raises OSError, which would pass for a bad image, and be skipped on one rank and not on another."""
        store, path = open_url("data.path", self.path)
        for pause in _PAUSES:  # fsspec's HTTP client has no retries of its own
            try:
                return request(store, path)
            except Exception:
                if_failed()
                time.sleep(pause)
        with store_errors(f"Cannot read {self}"):
            return request(store, path)

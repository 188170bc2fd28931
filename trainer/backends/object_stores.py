"""Opens the file system behind an fsspec URL, and turns its failures into messages."""

from collections.abc import Iterator
from contextlib import contextmanager

import fsspec

from trainer.errors import InputError, RunError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def open_url(key: str, url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system, and the path in it. Call it again in a forked process: a connection does not survive a fork."""
    scheme = url.partition(":")[0]
    try:
        # Other nodes and jobs write there too, so a remembered listing would be stale.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        advice = f"Install this package's `{_EXTRAS[scheme]}` extra." if scheme in _EXTRAS else f"{error}."
        raise InputError(f"{key}: {scheme}:// needs a library that is not installed. {advice}") from None
    except ValueError as error:
        raise InputError(f"{key}: cannot open {url}: {error}.") from None


@contextmanager
def store_errors(action: str, kind: type[RunError] = RunError) -> Iterator[None]:
    """For a block of only calls to a store: each library raises classes of its own once its retries are spent."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise kind(f"{action}: {cause_of(error)}.") from None


def cause_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}".rstrip(". ")

"""Settings that may be an fsspec URL instead of a path."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from trainer.credentials import unsigned_urls
from trainer.errors import InputError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::|://)")
_QUERY = re.compile(r"://[^?\s]*\?\S*=")
_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|https?|hf|az|abfss?):/(?!/)", re.IGNORECASE)  # as `pathlib` leaves a URL
_STORE = re.compile(r"(s3a?|gs|gcs|https?|hf|az|abfss?|file)://", re.IGNORECASE)
_URL_KEYS = ("output_dir", "checkpoint.dir", "checkpoint.init_from", "validation.path", "data.*path")


def is_url(text: str | None) -> bool:
    return bool(text and _SCHEME.match(text))


def is_plain_place(text: str) -> bool:
    """A path or a store. Some of fsspec's other schemes, and its chains of them, run templates or read pickles."""
    return not is_url(text) or bool(_STORE.match(text) and "::" not in text)


def local_path(text: str) -> Path | None:
    """None for a URL of anything but this machine's files."""
    text = text.removeprefix("file://")
    return None if is_url(text) else Path(text).expanduser()


def one_spelling(url: str) -> str:
    """With no doubled or final slash, which stores treat in different ways."""
    scheme, colon, rest = url.partition(":")
    return scheme.lower() + colon + re.sub(r"(?<=[^:/])/{2,}", "/", rest).rstrip("/")


def holds_secret(text: str) -> bool:
    return is_url(text) and (bool(_QUERY.search(text)) or unsigned_urls(text) != text)


def check_url(name: str, url: str) -> None:
    if (mistyped := _ONE_SLASH.match(url)) and not Path(url).exists():
        raise InputError(f"{name} would be a folder on this disk. A URL starts with two slashes: {mistyped[0]}/")
    if holds_secret(url):
        raise InputError(
            f"{name} holds a password or a signature, which every use of that URL would carry along. Give "
            "credentials to the store's library instead, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def check_url_setting(key: str, value: object) -> None:
    if isinstance(value, str) and any(fnmatchcase(key, pattern) for pattern in _URL_KEYS):
        check_url(key, value.strip("'\""))


def refuse_remote_output(output_dir: str) -> None:
    if "://" in output_dir and is_url(output_dir):
        raise InputError(
            f"output_dir must be a folder on a disk. To keep the run in a store, set checkpoint.dir={output_dir}"
        )

"""fsspec URLs: how a setting spells them, and the file system behind them."""

import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.errors import InputError, RunError
from trainer.redaction import unsigned_urls

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::|://)")
_QUERY = re.compile(r"://[^?\s]*\?\S*=")
_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|https?|hf|az|abfss?):/(?!/)", re.IGNORECASE)  # as `pathlib` leaves a URL
_STORE = re.compile(r"(s3a?|gs|gcs|https?|hf|az|abfss?|file)://", re.IGNORECASE)
_URL_KEYS = ("output_dir", "checkpoint.dir", "checkpoint.init_from", "validation.path", "data.*path")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_S3_RETRIES = {"mode": "standard", "max_attempts": 20}  # minutes; botocore's default gives up in seconds
_GCS_SILENCE_SECONDS = 60  # gcsfs would wait for ever
_PROBE_SECONDS = 30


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


def check_url(name: str, url: str) -> None:
    if (mistyped := _ONE_SLASH.match(url)) and not Path(url).exists():
        raise InputError(f"{name} would be a folder on this disk. A URL starts with two slashes: {mistyped[0]}/")
    if is_url(url) and (_QUERY.search(url) or unsigned_urls(url) != url):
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


def open_url(key: str, url: str, *, patient: bool = True) -> tuple[Any, str]:
    """The file system, and the path in it. Call it again in a forked process: a connection does not survive a fork."""
    import fsspec  # which a run on disks never needs

    scheme = url.partition(":")[0]
    options: dict[str, Any] = {"use_listings_cache": False}  # other nodes and jobs write there too
    if patient and _EXTRAS.get(scheme) == "s3" and "AWS_MAX_ATTEMPTS" not in os.environ:
        options["config_kwargs"] = {"retries": _S3_RETRIES} | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    try:
        if _EXTRAS.get(scheme) == "gcs":
            options |= _gcs_options(fsspec.config.conf)
        return fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        advice = f"Install this package's `{_EXTRAS[scheme]}` extra." if scheme in _EXTRAS else f"{error}."
        raise InputError(f"{key}: {scheme}:// needs a library that is not installed. {advice}") from None
    except ValueError as error:
        raise InputError(f"{key}: cannot open {url}: {error}.") from None


def _gcs_options(configured: dict[str, Any]) -> dict[str, Any]:
    from aiohttp import ClientTimeout

    # gcsfs reads this as it is imported. Its gRPC client, for zonal buckets, crashes in a forked loader worker.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if any("requests_timeout" in configured.get(name, {}) for name in ("gs", "gcs")):
        return {}
    return {"requests_timeout": ClientTimeout(sock_connect=_GCS_SILENCE_SECONDS, sock_read=_GCS_SILENCE_SECONDS)}


def probe(key: str, url: str, *, write: bool = False) -> None:
    """Lists the folder, or writes to it, with few retries: a wrong address, bucket or key is an error in seconds."""
    action = f"{key}: cannot {'write to' if write else 'read'} {url}"
    errors: list[RunError] = []

    def attempt() -> None:
        try:
            with store_errors(action, InputError):
                system, path = open_url(key, url, patient=False)
                if write:
                    file = f"{path.rstrip('/')}/.probe-{uuid.uuid4().hex}"
                    with system.open(file, "wb") as opened:
                        opened.write(b"probe")
                    open_url(key, url)[0].rm_file(file)
                else:
                    system.ls(path)
        except RunError as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, name="probe", daemon=True)  # a pool's thread would hold up the exit
    thread.start()
    thread.join(_PROBE_SECONDS)
    if thread.is_alive():
        raise InputError(f"{action}: the store has not answered in {_PROBE_SECONDS} s.")
    if errors:
        raise errors[0]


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
    text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    return text.rstrip(". ")

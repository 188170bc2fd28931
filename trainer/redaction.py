"""The values that this job must not write down, and what stands for them.

They are kept in the environment, so that ranks, loader workers and a sweep's jobs know them without a file.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TextIO
from urllib.parse import quote, unquote

from trainer.credentials import HIDDEN, REFERENCE, is_credential_at, mask_urls, unsigned_urls

VARIABLE = "TRAINER_SECRETS"
SEAL = "hidden"
"""The OmegaConf resolver that gives a sealed value back."""
ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:([^{},]+)\}")
# A shorter value would be found in any text. A config hides it all the same, by its key.
_SHORTEST_CREDENTIAL, _SHORTEST_OTHER = 6, 8
_READ_BY_LIBRARIES = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class _Secret(NamedTuple):
    value: str
    shown: str
    is_credential: bool


def reference_to(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _known() -> tuple[_Secret, ...]:
    return _parsed(os.environ.get(VARIABLE) or "[]")


@functools.lru_cache(1)
def _parsed(listed: str) -> tuple[_Secret, ...]:
    return tuple(_Secret(*entry) for entry in json.loads(listed))


def remember(value: str, variable: str | None = None, *, is_credential: bool) -> None:
    is_long = len(value) >= (_SHORTEST_CREDENTIAL if is_credential or not variable else _SHORTEST_OTHER)
    secret = _Secret(value, reference_to(variable) if variable else HIDDEN, is_credential)
    if is_long and not REFERENCE.search(value) and secret not in _known():
        os.environ[VARIABLE] = json.dumps([*_known(), secret])


def replace_all(text: str, replacements: Mapping[str, str]) -> str:
    """In one pass and the longest first, so that no replacement is replaced again."""
    if not (found := [old for old in replacements if old and old in text]):
        return text
    pattern = "|".join([ENVIRONMENT_REFERENCE.pattern, *map(re.escape, sorted(found, key=len, reverse=True))])
    return re.sub(pattern, lambda match: replacements.get(match[0], match[0]), text)


def map_text(value: Any, change: Callable[[str], Any], *, keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {map_text(k, change) if keys else k: map_text(item, change, keys=keys) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value


def map_leaves(key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(f"{key}.{name}", item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(key, item, change) for item in value]
    return change(key, value)


@functools.lru_cache(1)
def _spellings(secrets: tuple[_Secret, ...]) -> dict[str, str]:
    """As a traceback, a JSON file or a request would have them. A variable's name says more than `HIDDEN`."""
    spellings: dict[str, str] = {}
    for value, shown, _ in sorted(secrets, key=lambda secret: secret.shown != HIDDEN):
        escaped = repr(value)[1:-1], json.dumps(value)[1:-1], quote(os.fsencode(value), ""), unquote(value)
        spellings |= dict.fromkeys([value, *escaped], shown)
    return spellings


def redact(text: str) -> str:
    """For whatever is shown or logged."""
    return mask_urls(replace_all(text, _spellings(_known())))


def mask_credentials(text: str) -> str:
    return replace_all(text, {secret.value: HIDDEN for secret in _known() if secret.is_credential})


def without_credentials(key: str, value: Any, is_credential: Callable[[str, Any], bool] = is_credential_at) -> Any:
    """All of a value that can decide a result."""
    masked = map_leaves(key, value, lambda leaf, item: HIDDEN if is_credential(leaf, item) else item)
    return map_text(masked, lambda text: mask_credentials(unsigned_urls(text)))


def seal(text: str, mark: str = SEAL, *, only_typed: bool = False) -> str:
    """For a file that only this job's own processes read. `only_typed` leaves what came from the environment."""
    secrets = [(at, secret) for at, secret in enumerate(_known()) if secret.shown == HIDDEN or not only_typed]
    return replace_all(text, {secret.value: f"${{{mark}:{at}}}" for at, secret in secrets})


def sealed_value(at: int) -> str:
    return _known()[at].value


def unseal(text: str, mark: str = SEAL) -> str:
    return re.sub(rf"\$\{{{mark}:(\d+)\}}", lambda match: sealed_value(int(match[1])), text)


def with_references(data: Any) -> Any:
    """For a file that a later job reads, such as the index of data whose place came from the environment."""
    references = {secret.value: secret.shown for secret in _known() if secret.shown != HIDDEN}
    return map_text(data, lambda text: replace_all(text, references), keys=True) if references else data


def with_values(data: Any) -> Any:
    """Raises KeyError for a variable that this job's config has not read."""

    def value(match: re.Match[str]) -> str:
        if not any(secret.shown == match[0] for secret in _known()):
            raise KeyError(match[1])
        return os.environ[match[1]]

    return map_text(data, lambda text: ENVIRONMENT_REFERENCE.sub(value, text), keys=True)


class _Redacting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)  # click tries bytes, to tell the kind
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def redact_standard_streams() -> None:
    """For what libraries print, and for the traceback of an error that nothing catches."""
    for name in _READ_BY_LIBRARIES:
        remember(os.environ.get(name, "").strip(), name, is_credential=False)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and not isinstance(stream, _Redacting):
            setattr(sys, name, _Redacting(stream))

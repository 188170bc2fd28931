"""Recognises credentials and values from the environment, and keeps them out of all that is shown or written.

They are kept in the environment, so that ranks, loader workers and a sweep's jobs know them without a file.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO
from urllib.parse import quote, unquote

HIDDEN = "***"
REFERENCE = re.compile(r"\$\{[^{}]*\}")

_SECRET_NAME = re.compile(
    r"(.*_)?(password|passwd|passphrase|pwd|secret|credentials?|auth|authorization|bearer|cookie|connection_string"
    r"|(api|access|secret|private|account|subscription)_?key(_id)?)"
)
_SECRET_VARIABLE = re.compile(r"(.*_)?(secret|password|token|key|pat|sas|sig|signature|auth)(_.*)?")
_WORD_OF_A_VOCABULARY = re.compile(
    r"(.*_)?(pad|bos|eos|unk|sep|cls|mask|start|end|stop|image|video|special|new|init|initializer|placeholder|trigger"
    r"|instance|class)_token|token_init"
)
_TOKEN = re.compile(r"(?![a-z]{,11}$)[^\s<>\[\]]{6,}")
_KEY = re.compile(r"(?=.*\d)[\w+/=-]{16,}")
_NUMBER = re.compile(r"[-+]?(\d{1,8}|\d*\.\d+)(e[-+]?\d+)?|true|false|null|none", re.IGNORECASE)
_ISSUED = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-)(?=[\w-]*[A-Z0-9])[\w-]{20,}|(?<=Bearer )[\w.+/=-]{16,}"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=(?=([^\s;&,'\"]+))")

_PART = r"(?:\$\{[^{}]*\}|(?!\$\{|://|['\"][,}\]])[^%s\s])"
_USER = re.compile(
    rf"(?<![\w+.-])(?P<scheme>[A-Za-z][\w+.-]*)://(?P<user>{_PART % '/:@?#'}*)"
    rf"(?P<password>:(?!\d+[/?])(?:{_PART % '@'}*))?(?P<rest>(?:@{_PART % '/@?#,'}*)*)@"
)
# Here a user without a password is a part of the address: a container, a login or a repository.
_ADDRESSED_BY_USER = ("abfs", "abfss", "az", "wasb", "wasbs", "hf", "oci", "sftp", "ssh", "hdfs")
_QUERY = re.compile(r"(://(?:(?!://)[^\s?#'\"])*)([?#](?:\$\{[^{}]*\}|[^\s'\",)}\]])*)")
_PARAMETER = re.compile(r"(?<=[?&#])([^=&#]+)=([^&#]*)")
_PLAIN_PARAMETERS = ("download", "dl", "raw", "format", "version", "v", "revision", "rev", "ref", "split")
_SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|secret|password|credential|accessid|keyid|key-pair-id|api_?key)|key|auth"
    r"|hmac|jwt|code|expires|policy|sig|s[eptvrsi]|spr|srt|sip|sdd|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
VARIABLE = "TRAINER_SECRETS"
SEAL = "hidden"
"""The OmegaConf resolver that gives a sealed value back."""
ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:([^{},]+)\}")
# A shorter value would be found in any text. A config hides it all the same, by its key.
_SHORTEST_CREDENTIAL, _SHORTEST_OTHER = 6, 8
_READ_BY_LIBRARIES = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower().rstrip("_0123456789")


def is_number(text: str) -> bool:
    """Or a switch. A long row of digits may be an account."""
    return bool(_NUMBER.fullmatch(text))


def names_credentials(name: str) -> bool:
    """Whatever stands under such a key is secret, also in a list or a mapping."""
    return bool(_SECRET_NAME.fullmatch(_snake_case(name)))


def is_credential(name: str, value: object) -> bool:
    """`token` and `key` also name words of a vocabulary and entries of a mapping, so there the value has a say."""
    text, name = str(value), _snake_case(name)
    if value is None or isinstance(value, bool) or text.lower() in ("", "true", "false"):
        return False
    if names_credentials(name):
        return True
    if name.endswith("token") and not _WORD_OF_A_VOCABULARY.fullmatch(name):
        return bool(_TOKEN.fullmatch(text)) and not is_number(text)
    return name.endswith(("key", "signature")) and bool(_KEY.fullmatch(text))


def is_credential_at(key: str, value: object, may_name_one: Callable[[list[str]], bool] = bool) -> bool:
    """Of a dotted key. `may_name_one` is asked about the key's parts, up to the one that looks like a credential."""
    parts = key.split(".")
    for depth, name in enumerate(parts, 1):
        applies = depth == len(parts) or (names_credentials(name) and not is_number(str(value)))
        if applies and is_credential(name, value) and may_name_one(parts[:depth]):
            return True
    return False


def is_credential_variable(name: str, value: str) -> bool:
    is_place = "://" in value or value.startswith(("/", "~", "."))
    if is_place or is_number(value) or _WORD_OF_A_VOCABULARY.fullmatch(_snake_case(name)):
        return False
    return bool(_SECRET_VARIABLE.fullmatch(_snake_case(name))) or is_credential(name, value)


def _user_part(match: re.Match[str]) -> str:
    is_address = match["scheme"].lower() in _ADDRESSED_BY_USER and not match["password"]
    return "" if is_address else match["user"] + (match["password"] or "") + match["rest"]


def _masked(part: str) -> str:
    """The references in it stay, as do the colons between them."""
    return re.sub(rf"({REFERENCE.pattern}|:)|(?:(?!\$\{{)[^:])+", lambda piece: piece[1] or HIDDEN, part)


def mask_urls(text: str) -> str:
    """Any parameter that is not known to be plain may be a signature."""

    def user(match: re.Match[str]) -> str:
        part = _user_part(match)
        return f"{match['scheme']}://{_masked(part)}@" if part else match[0]

    def parameter(match: re.Match[str]) -> str:
        return match[0] if match[1] in _PLAIN_PARAMETERS else f"{match[1]}={_masked(match[2])}"

    if "://" not in text:
        return text
    return _QUERY.sub(lambda url: url[1] + _PARAMETER.sub(parameter, url[2]), _USER.sub(user, text))


def unsigned_urls(text: str) -> str:
    """What stays the same when a URL gets another password or a fresh signature."""

    def query(url: re.Match[str]) -> str:
        parameters = url[2][1:].split("&")
        kept = [each for each in parameters if not _SIGNING_PARAMETER.fullmatch(each.partition("=")[0])]
        return url[0] if kept == parameters else url[1] + url[2][0] * bool(kept) + "&".join(kept)

    return _QUERY.sub(query, _USER.sub(lambda match: f"{match['scheme']}://" if _user_part(match) else match[0], text))


def credentials_in(text: str) -> Iterator[str]:
    """Inside a longer text: in a URL, in a connection string, or with the prefix of a well-known issuer."""
    yield from _ISSUED.findall(text)
    for match in _USER.finditer(text):
        user, _, password = REFERENCE.sub("", _user_part(match)).partition(":")
        yield password if match["password"] else user
    for url in _QUERY.finditer(text):
        parameters = _PARAMETER.findall(url[2])
        yield from (value for name, value in parameters if _SIGNING_PARAMETER.fullmatch(name) and len(value) >= 8)
    yield from (value for name, value in _ASSIGNMENT.findall(text) if is_credential(name, value))


def unplain_parts(text: str) -> Iterator[str]:
    """All that `mask_urls` hides."""
    yield from (_user_part(match) for match in _USER.finditer(text))
    for url in _QUERY.finditer(text):
        yield from (value for name, value in _PARAMETER.findall(url[2]) if name not in _PLAIN_PARAMETERS)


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

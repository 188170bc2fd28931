"""Tells a credential from any other text. A credential decides no result, so it is neither stored nor compared."""

import re
from collections.abc import Callable, Iterator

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

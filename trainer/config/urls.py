"""Settings that may be an fsspec URL instead of a path."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::|://)")
# A password, or the query of a signed URL. `user@host` alone names an Azure container or a hub revision.
_SECRET = re.compile(r"://[^/:@\s]*:(?!\d+/)[^@\s]*@|://[^?\s]*\?\S*=")


def is_url(text: str | None) -> bool:
    return bool(text and _SCHEME.match(text))


def holds_secret(text: str) -> bool:
    return is_url(text) and bool(_SECRET.search(text))

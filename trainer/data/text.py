"""Text files and captions. A code page is never guessed: charset-normalizer only offers readings for the message."""

import codecs
import contextlib
import math
import re
from collections.abc import Iterable
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from trainer.data.index_files import watch
from trainer.data.settings import DataConfig
from trainer.errors import InputError, some_of
from trainer.storage.files import read_regular

_MOST_BYTES_A_CHARACTER = 4
_UNICODE = ("ascii", "utf_8", "utf_16", "utf_32", "utf_32_le", "utf_32_be")
_UNMARKED_UTF16 = ("utf_16_le", "utf_16_be")
# What Notepad and Excel save. Among all the code pages that exist, nearly every caption would be ambiguous.
_MULTI_BYTE = ("cp932", "cp949", "cp950", "gb18030", "euc_jp")
_SINGLE_BYTE = ("cp874", *(f"cp{page}" for page in range(1250, 1257)))
_CONTROL = re.compile(b"[\0-\6]")
_MOST_CHAOS = 0.1
_CLEAR_LEAD = 0.05


def clean_captions(texts: Iterable[str], where: object, config: DataConfig) -> tuple[str, ...]:
    captions = []
    for text in texts:
        if not (caption := " ".join(text.replace("\ufeff", "").split())):
            continue
        if len(caption) > config.max_caption_length:
            raise _too_long(where, config)
        if not caption.isascii() and caption.encode(errors="ignore").decode() != caption:
            raise InputError(f"{where}: the caption holds half of a surrogate pair, which is not a character.")
        captions.append(caption)
    return tuple(captions)


def check_caption_size(size: int, where: object, config: DataConfig) -> None:
    """Refuses a huge file without reading it."""
    if size > _MOST_BYTES_A_CHARACTER * (config.max_caption_length + 1):
        raise _too_long(where, config)


def captions_of_file(data: bytes, name: object, config: DataConfig) -> tuple[str, ...]:
    text = decode_text(data, name, config.encoding)
    return clean_captions(text.splitlines() if config.caption_per_line else [text], name, config)


def read_bytes(file: Path) -> bytes:
    watch(file)
    try:
        return read_regular(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _too_long(where: object, config: DataConfig) -> InputError:
    return InputError(f"{where}: the caption is longer than data.max_caption_length={config.max_caption_length}.")


def decode_text(data: bytes, name: object, encoding: str | None) -> str:
    """Unicode, or else `encoding`."""
    if not data.startswith(codecs.BOM_UTF8) and not _CONTROL.search(data):  # most text, far sooner
        with contextlib.suppress(UnicodeError):
            return data.decode()
    readings: list[CharsetMatch] = []
    # Given all at once, the library stops at the first family that fits, and takes 'über' for Chinese.
    for family in (_UNICODE, _UNMARKED_UTF16, _MULTI_BYTE, _SINGLE_BYTE):
        # No threshold: emoji and booru tags look like noise, and must not rule UTF-8 out.
        found = from_bytes(data, cp_isolation=list(family), threshold=math.inf, preemptive_behaviour=False)
        readings += [reading for reading in found if _is_text(str(reading))]
        if certain := next(filter(_is_unicode, readings), None):
            return str(certain)
    is_marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if encoding and not is_marked:
        with contextlib.suppress(UnicodeError):
            if _is_text(text := data.decode(encoding)):
                return text
    rivals = [] if is_marked else _likeliest(sorted(readings))
    line = re.split("[\0\ufffd]", data.decode(errors="replace"))[0].count("\n") + 1
    if is_marked or (0 in data and not rivals):
        raise InputError(f"{name}, line {line}: this is not text, or it is damaged.")
    could_be = f" It could be {some_of(_quote(rivals), 6)}." if rivals else ""
    raise InputError(
        f"{name}, line {line}: this is not UTF-8{f' or {encoding}' if encoding else ''}.{could_be} Save it as UTF-8, "
        "or name its code page, such as data.encoding=cp1252 for Western Windows."
    )


def _is_text(text: str) -> bool:
    """Half of UTF-16's bytes, in Latin, Greek, Cyrillic, Hebrew or Arabic, are these control characters."""
    return not text or ("\0" not in text and 2 * len(re.findall("[\1-\6]", text)) < len(text))


def _is_unicode(reading: CharsetMatch) -> bool:
    """Any even number of bytes reads as UTF-16, in either order. Only Latin letters show that it is meant."""
    if reading.encoding in _UNMARKED_UTF16:
        text = str(reading)
        return len(text.encode("latin-1", "ignore")) / len(text) > (1 / 3 if " " in text else 1 / 2)
    return reading.encoding in _UNICODE


def _likeliest(ranked: list[CharsetMatch]) -> list[CharsetMatch]:
    ranked = [reading for reading in ranked if reading.encoding not in _UNMARKED_UTF16 or " " in str(reading)]
    return [
        reading
        for reading in ranked
        if ranked[0].chaos < _MOST_CHAOS
        and reading.chaos < ranked[0].chaos + _CLEAR_LEAD
        and reading.coherence > ranked[0].coherence - _CLEAR_LEAD
    ]


def _quote(readings: list[CharsetMatch]) -> list[str]:
    """Each encoding, with a word by which the user can tell whether it is the right one."""
    choices = zip(*(re.split('[ \t\r\n,;"]', str(reading)) for reading in readings), strict=False)
    words = max(choices, key=lambda choice: (len(set(choice)), not choice[0].isascii()))
    names = ["cp1252" if "cp1252" in reading.could_be_from_charset else reading.encoding for reading in readings]
    return [f"{name} ('{word[:40]}')" for name, word in zip(names, words, strict=True)]

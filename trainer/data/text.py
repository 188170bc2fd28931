"""Text files and captions. An encoding is never guessed."""

import codecs
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import webencodings

from trainer.data.index_files import watch
from trainer.data.settings import DataConfig
from trainer.errors import InputError
from trainer.storage.files import read_regular

_MOST_BYTES_A_CHARACTER = 4
# UTF-16 with no byte-order mark is often valid UTF-8. It then has zeros, or half of it is these control characters.
_NOT_TEXT = re.compile("\0|[\1-\6].[\1-\6]")


class BadText(InputError):
    """In a caption file, it is the fault of one row."""


def clean_captions(texts: Iterable[str], where: object, config: DataConfig) -> tuple[str, ...]:
    captions = []
    for text in texts:
        if not (caption := " ".join(text.replace("\ufeff", "").split())):
            continue
        if len(caption) > config.max_caption_length:
            raise _too_long(where, config)
        if not caption.isascii() and caption.encode(errors="ignore").decode() != caption:
            raise BadText(f"{where}: the caption holds half of a surrogate pair, which is not a character.")
        captions.append(caption)
    return tuple(captions)


def largest_caption_file(config: DataConfig) -> int:
    return _MOST_BYTES_A_CHARACTER * (config.max_caption_length + 1)


def captions_of_file(data: bytes, name: object, config: DataConfig) -> tuple[str, ...]:
    """One byte more than `largest_caption_file` is enough of it."""
    if len(data) > largest_caption_file(config):
        raise _too_long(name, config)
    text = decode_text(data, name, config.encoding)
    return clean_captions(text.splitlines() if config.caption_per_line else [text], name, config)


def read_text(file: Path, config: DataConfig) -> str:
    watch(file)
    try:
        return decode_text(read_regular(file), file, config.encoding)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def lines_of(text: str) -> list[str]:
    """Not `splitlines`, which also splits at characters that pasted text holds and editors show within a line."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _too_long(where: object, config: DataConfig) -> BadText:
    return BadText(f"{where}: the caption is longer than data.max_caption_length={config.max_caption_length}.")


@functools.cache
def _codec(name: str) -> webencodings.Encoding:
    """By Python's names, which are more than the web's."""
    return webencodings.Encoding(name, codecs.lookup(name))


def decode_text(data: bytes, name: object, encoding: str | None) -> str:
    """As its byte-order mark says, and otherwise in `encoding`."""
    try:
        text = webencodings.decode(data, _codec(encoding or "UTF-8"), "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
    else:
        odd = _NOT_TEXT.search(text if "\0" in text else text[:4096])
        if not odd:
            return text.lstrip("\ufeff")
        line = text.count("\n", 0, odd.start()) + 1
    raise BadText(
        f"{name}, line {line}: this is not text in {encoding or 'UTF-8'}, or as its byte-order mark says. Save it as "
        "UTF-8. If all the files are in one other encoding, name that, such as data.encoding=cp1252 for Western "
        "Windows, or utf-16-le for UTF-16 with no byte-order mark."
    )

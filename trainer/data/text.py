"""Text files and captions. An encoding is never guessed."""

import codecs
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from trainer.data.index_files import watch
from trainer.data.settings import DataConfig
from trainer.errors import InputError
from trainer.storage.files import read_regular

_MOST_BYTES_A_CHARACTER = 4
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",  # before UTF-16, whose mark is the start of one of these
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
    (codecs.BOM_UTF8,): "UTF-8-sig",
}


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


def read_text(file: Path, config: DataConfig) -> str:
    watch(file)
    try:
        return decode_text(read_regular(file), file, config.encoding).lstrip("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _too_long(where: object, config: DataConfig) -> InputError:
    return InputError(f"{where}: the caption is longer than data.max_caption_length={config.max_caption_length}.")


def decode_text(data: bytes, name: object, encoding: str | None) -> str:
    """As its byte-order mark says. With none, as UTF-8 or else in `encoding`, since one folder may hold both."""
    marked = [codec for marks, codec in _BYTE_ORDER_MARKS.items() if data.startswith(marks)]
    tried = marked[:1] or ["UTF-8", *filter(None, [encoding])]
    for codec in tried:
        with contextlib.suppress(UnicodeError):
            if _is_text(text := data.decode(codec)):
                return text
    line = re.split("[\0\ufffd]", data.decode(tried[0], "replace"))[0].count("\n") + 1
    if marked:
        raise InputError(
            f"{name}, line {line}: this is not text, or it is damaged. Its byte-order mark overrules data.encoding."
        )
    raise InputError(
        f"{name}, line {line}: this is not text in {' or '.join(tried)}. Save it as UTF-8, or name its encoding, such "
        "as data.encoding=cp1252 for Western Windows, or utf-16-le for UTF-16 with no byte-order mark."
    )


def _is_text(text: str) -> bool:
    """Half of UTF-16's bytes, in Latin, Greek, Cyrillic, Hebrew or Arabic, are these control characters."""
    return not text or ("\0" not in text and 2 * len(re.findall("[\1-\6]", text)) < len(text))

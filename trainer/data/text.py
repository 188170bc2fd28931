"""Text as editors and spreadsheets save it."""

import codecs
from collections.abc import Iterable
from pathlib import Path

from trainer.config.schema import DataConfig
from trainer.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_MOST_BYTES_A_CHARACTER = 4


def decode_text(data: bytes, name: object, fallback: str | None) -> str:
    """A code page cannot be told from the bytes, so it is used only if `data.encoding` names it."""
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if not marked and 4 * data.count(0) > len(data):  # UTF-16 without a mark, where a Latin letter has a zero byte
        marked = "utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"
    line = 1
    for encoding in [marked] if marked else filter(None, ["utf-8", fallback]):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data[: error.start].count(b"\n") + 1
            continue
        if "\0" not in text:
            return text
        line = text[: text.index("\0")].count("\n") + 1
    if marked or 0 in data:
        raise InputError(f"{name}, line {line}: this is not text, or it is damaged.")
    raise InputError(
        f"{name}, line {line}: this is not UTF-8{f' or {fallback}' if fallback else ''}. Save it as UTF-8, or name "
        "its code page, such as data.encoding=cp1252 for Western Windows."
    )


def clean_captions(texts: Iterable[str], where: object, config: DataConfig) -> tuple[str, ...]:
    captions = tuple(caption for text in texts if (caption := " ".join(text.replace("\ufeff", "").split())))
    for caption in captions:
        if len(caption) > config.max_caption_length:
            raise _too_long(where, config)
        if not caption.isascii() and caption.encode(errors="ignore").decode() != caption:
            raise InputError(f"{where}: the caption holds half of a surrogate pair, which is not a character.")
    return captions


def check_caption_size(size: int, where: object, config: DataConfig) -> None:
    """Refuses a huge file without reading it."""
    if size > _MOST_BYTES_A_CHARACTER * (config.max_caption_length + 1):
        raise _too_long(where, config)


def captions_of_file(data: bytes, name: object, config: DataConfig) -> tuple[str, ...]:
    text = decode_text(data, name, config.encoding)
    return clean_captions(text.splitlines() if config.caption_per_line else [text], name, config)


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _too_long(where: object, config: DataConfig) -> InputError:
    return InputError(f"{where}: the caption is longer than data.max_caption_length={config.max_caption_length}.")

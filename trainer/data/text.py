"""Captions, from a file or a cell."""

from collections.abc import Iterable
from pathlib import Path

from trainer.data.decoding import decode_text
from trainer.data.settings import DataConfig
from trainer.data.storage import watch
from trainer.errors import InputError
from trainer.storage.files import read_regular

_MOST_BYTES_A_CHARACTER = 4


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

"""A text file with a prompt on each line, for a task that reads no pixels."""

import re
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from trainer.data.decoding import decode_text
from trainer.data.records import Facts, Listing, Record, StoredImage
from trainer.data.settings import DataConfig
from trainer.data.text import clean_captions, read_bytes
from trainer.errors import InputError


@dataclass(frozen=True, slots=True)
class Blank(StoredImage):
    """Gives a prompt the size of the images to make for it."""

    prompt: str
    side: int

    def read(self) -> bytes:
        return self.stamp().encode()

    def stamp(self) -> str:
        return repr(self)

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        return Image.new("RGB", (self.side, self.side))


def is_prompt_file(path: str) -> bool:
    return path.lower().endswith(".txt") and Path(path).expanduser().is_file()


def record_of(prompt: str, where: str, config: DataConfig) -> Record:
    blank = Blank(prompt, side := config.trained_resolutions[0])
    return Record(where, (blank,), (prompt,), 1, (Facts.of(blank.read(), (side, side)),))


def list_prompts(file: Path, config: DataConfig) -> Listing:
    listing = Listing("prompts")
    text = decode_text(read_bytes(file), file, config.encoding)
    # Not `splitlines`, which also splits at characters that pasted text holds and editors show within a line.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if captions := clean_captions([line], where := f"{file}, line {number}", config):
            listing.records.append(record_of(captions[0], where, config))
    if not listing.records:
        raise InputError(f"{file} has no prompts.")
    return listing

"""One row of an index as Python objects: images that are not read yet, with their captions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data import clips, images
from trainer.data.shards import read_file
from trainer.errors import InputError
from trainer.storage.files import digest

GO_ON = "Go on with data.skip_unreadable=true, or mend it and add checkpoint.allow_changes=true."


class BadRow(Exception):
    """What is wrong with a row, and so is wrong on every rank. Whoever catches it names the row."""


class ImageInfo(NamedTuple):
    """The size is the upright one."""

    digest: str
    width: int
    height: int
    is_clip: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


class StoredImage(ABC):
    @abstractmethod
    def read(self) -> bytes:
        """The encoded image."""

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        """With `needed`, it may come back scaled down to that size."""
        return images.decode(data, needed)

    def decode_window(self, data: bytes, window: clips.Window, size: tuple[int, int]) -> Iterator[np.ndarray]:
        """If it is a clip."""
        return clips.read_window(data, window, size)


@dataclass(frozen=True)
class ImageFile(StoredImage):
    file: str

    def read(self) -> bytes:
        return read_file(self.file)


@dataclass(frozen=True)
class ImageBytes(StoredImage):
    data: bytes

    def read(self) -> bytes:
        return self.data


class GeneratedImage(StoredImage):
    """A square that `decode` draws. Its `repr` stands for its bytes, so fingerprints hold its class's name."""

    side: int

    def read(self) -> bytes:
        return repr(self).encode()

    def facts(self) -> dict[str, object]:
        return {"digest": bytes.fromhex(digest(self.read())), "width": self.side, "height": self.side}


@dataclass(frozen=True)
class Blank(GeneratedImage):
    """Gives a prompt the size of the images to make for it."""

    prompt: str
    side: int

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        return Image.new("RGB", (self.side, self.side))

    def decode_window(self, data: bytes, window: clips.Window, size: tuple[int, int]) -> Iterator[np.ndarray]:
        return iter([np.zeros((3, *size[::-1]), np.uint8)] * window.frames)


@dataclass(frozen=True)
class Mask:
    """How much each part of an image counts in the loss."""

    stored: StoredImage
    is_alpha: bool
    digest: str
    is_clip: bool = False


@dataclass(frozen=True)
class Record:
    name: str
    """How messages name it."""
    images: tuple[StoredImage, ...]
    """The image, then its conditioning image or the rejected one of its pair, if it has one."""
    info: tuple[ImageInfo, ...]
    captions: tuple[str, ...] = ()
    repeats: int = 1
    source: int = 0
    mask: Mask | None = None
    whole: clips.Window | None = None
    """Of a row with clips: all that a window may cover."""

    def decoded(self, which: int = 0, needed: tuple[int, int] | None = None) -> Image.Image:
        with reading(self.images[which], self.info[which].digest, f"the image {self.name}") as data:
            return self.images[which].decode(data, needed)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def reading(stored: StoredImage, indexed_digest: str, what: str) -> Iterator[bytes]:
    """For a block that decodes the bytes. They must be those that were indexed."""
    advice = ""
    try:
        data = stored.read()
        if digest(data) != indexed_digest:
            raise ValueError("it has changed since the run started")
        advice = f" {GO_ON}"
        yield data
    except images.ERRORS as error:
        raise InputError(f"Cannot read {what}: {reason(error)}.{advice}") from None

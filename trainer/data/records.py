"""What a source lists: images that are not read yet, with their captions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from trainer.data import images
from trainer.errors import InputError
from trainer.storage.files import digest, file_stamp, read_regular

if TYPE_CHECKING:
    from trainer.data.rows import Rows

COLUMN_OPTIONS = {"image_column", "caption_column", "conditioning_column", "rejected_column", "mask_column"}
FORM_OPTIONS = {*COLUMN_OPTIONS, "split", "subset", "folder_repeats", "caption_per_line"}
"""The `data.*` keys that only some kinds of source have."""


class ImageInfo(NamedTuple):
    """Of an image that has been decoded once. The size is the upright one."""

    digest: str
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


class StoredImage(ABC):
    __slots__ = ()

    @abstractmethod
    def read(self) -> bytes:
        """The encoded image."""

    @abstractmethod
    def stamp(self) -> str:
        """Changes whenever the bytes may have, and costs no read."""

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        """With `needed`, it may come back scaled down to that size."""
        return images.decode(data, needed)

    def fetch(self) -> None:  # noqa: B027
        """Says that it is about to be read, and so are those that are stored with it."""


@dataclass(frozen=True, slots=True)
class ImageFile(StoredImage):
    file: str

    def read(self) -> bytes:
        return read_regular(self.file)

    def stamp(self) -> str:
        return file_stamp(self.file)


@dataclass(frozen=True, slots=True)
class ImageBytes(StoredImage):
    data: bytes

    def read(self) -> bytes:
        return self.data

    def stamp(self) -> str:
        return digest(self.data)


class GeneratedImage(StoredImage):
    """A square that `decode` draws. Its `repr` stands for its bytes, so fingerprints hold its class's name."""

    __slots__ = ()
    side: int

    def read(self) -> bytes:
        return self.stamp().encode()

    def stamp(self) -> str:
        return repr(self)

    def info(self) -> ImageInfo:
        return ImageInfo(digest(self.read()), self.side, self.side)


@dataclass(frozen=True, slots=True)
class Blank(GeneratedImage):
    """Gives a prompt the size of the images to make for it."""

    prompt: str
    side: int

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        return Image.new("RGB", (self.side, self.side))

    def record(self, name: str) -> "Record":
        return Record(name, (self,), (self.prompt,), info=(self.info(),))


@dataclass(frozen=True, slots=True)
class Mask:
    """How much each part of an image counts in the loss."""

    stored: StoredImage
    is_alpha: bool = False
    digest: str = ""
    """Known once it has been checked."""


@dataclass(slots=True)
class Record:
    name: str
    """How messages name it."""
    images: tuple[StoredImage, ...]
    """The image, then its conditioning image or the rejected one of its pair, if it has one."""
    captions: tuple[str, ...]
    repeats: int = 1
    info: tuple[ImageInfo, ...] = ()
    source: int = 0
    mask: Mask | None = None
    block: int = 0
    """The part of its source, such as a tar shard, that it is read with."""
    caption_files: tuple[str, ...] = ()
    """Of a large folder, until they are read."""

    def decoded(self, which: int = 0, needed: tuple[int, int] | None = None) -> Image.Image:
        with reading(self.images[which], self.info[which].digest, f"the image {self.name}") as data:
            return self.images[which].decode(data, needed)


@dataclass
class Listing:
    kind: str
    records: list[Record] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Rows whose image is not there."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """What is there and is not data, under the words that say why."""
    warnings: list[str] = field(default_factory=list)
    options: set[str] = field(default_factory=set)
    """Which of `FORM_OPTIONS` this kind of source has read."""
    root: str = ""
    """The folder that its files are in."""
    is_checked_late: bool = False
    """Whether it has been found too large to check at the start."""
    rows: "Rows | None" = None
    """In the place of `records`, if it is."""
    blocks: "Rows | None" = None
    """Rows, or none of them, that know how its shards are read."""

    def holding(self, rows: "Rows", *, is_checked_late: bool) -> "Listing":
        if is_checked_late and len(rows):
            self.rows, self.is_checked_late = rows, True
        else:
            self.records, self.blocks = rows.records(), rows.emptied()
        return self

    def reading(self, **options: bool) -> "Listing":
        self.options |= {option for option, is_read in options.items() if is_read}
        return self


def by_file_name(name: str) -> str:
    """One order for every format. Some keep only the last part of a path, so that part decides first."""
    return f"{name.rpartition('/')[2]}\0{name}"


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def reading(stored: StoredImage, checked_digest: str, what: str) -> Iterator[bytes]:
    """For a block that decodes the bytes. They must be those that were checked."""
    advice = ""
    try:
        data = stored.read()
        if digest(data) != checked_digest:
            raise ValueError("it has changed since the run started")
        advice = " Mend it, or go on with data.skip_unreadable=true."  # of large data, only the header was checked
        yield data
    except images.ERRORS as error:
        raise InputError(f"Cannot read {what}: {reason(error)}.{advice}") from None

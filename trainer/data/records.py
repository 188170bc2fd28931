"""What a source lists: images that are not read yet, with their captions."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from PIL import Image

from trainer.data import images
from trainer.storage.files import digest, file_stamp, read_regular

if TYPE_CHECKING:
    from trainer.data.rows import Rows

COLUMN_OPTIONS = {"image_column", "caption_column", "conditioning_column", "rejected_column", "mask_column"}
FORM_OPTIONS = {*COLUMN_OPTIONS, "split", "subset", "folder_repeats", "caption_per_line"}
"""The `data.*` keys that only some kinds of source have."""


@dataclass(frozen=True, slots=True)
class Facts:
    """Of an image that has been decoded once. The size is the upright one."""

    digest: str
    width: int
    height: int

    @classmethod
    def of(cls, data: bytes, size: tuple[int, int]) -> "Facts":
        return cls(digest(data), *size)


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
    facts: tuple[Facts, ...] = ()
    source: int = 0
    mask: Mask | None = None
    block: int = 0
    """The part of its source, such as a tar shard, that it is read with."""
    caption_files: tuple[str, ...] = ()
    """Of a large folder, until they are read."""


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
    is_late: bool = False
    """Whether it has been found too large to check at the start."""
    rows: "Rows | None" = None
    """In the place of `records`, if it is."""
    blocks: "Rows | None" = None
    """Rows, or none of them, that know how its shards are read."""

    def holding(self, rows: "Rows", *, is_late: bool) -> "Listing":
        if is_late and len(rows):
            self.rows, self.is_late = rows, True
        else:
            self.records, self.blocks = rows.records(), rows.emptied()
        return self

    def reading(self, **options: bool) -> "Listing":
        self.options |= {option for option, is_read in options.items() if is_read}
        return self


def by_file_name(name: str) -> str:
    """One order for every format. Some keep only the last part of a path, so that part decides first."""
    return f"{name.rpartition('/')[2]}\0{name}"

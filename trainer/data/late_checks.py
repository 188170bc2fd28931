"""A source that is too large to check at the start: its records are made, and checked, as they are read."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.data import images
from trainer.data.buckets import Size
from trainer.data.dataset import ProgressBar, spread
from trainer.data.inspection import check_mask, image_fault, in_threads, learn
from trainer.data.memo import Memo
from trainer.data.records import ImageInfo, Mask, Record, StoredImage, reason
from trainer.data.rows import Rows
from trainer.data.sources.folder import read_caption_files
from trainer.errors import InputError, printable
from trainer.storage.files import digest

log = logging.getLogger(__name__)
_SAMPLED_FILES = 256


class BadRecord(Exception):
    """Its name, and what is wrong with it."""


@dataclass(frozen=True, slots=True)
class _Read(StoredImage):
    """Keeps the bytes that were checked, since a second read of a shard may be a second download."""

    stored: StoredImage
    data: bytes

    def read(self) -> bytes:
        return self.data

    def stamp(self) -> str:
        return self.stored.stamp()


class _InfoIfAsked(Sequence[ImageInfo]):
    def __init__(self, source: "LateSource", row: int) -> None:
        self._source, self._row, self._info = source, row, tuple[ImageInfo, ...]()

    def __len__(self) -> int:
        return len(self[:])

    def __getitem__(self, at: Any) -> Any:
        try:
            self._info = self._info or self._source.checked(self._row).info
        except BadRecord as fault:
            raise InputError(f"Cannot read {fault}.") from None
        return self._info[at]


@dataclass
class LateSource(Sequence[Record]):
    rows: Rows
    wanted: int
    """The number of images that a record keeps."""
    needs_captions: bool
    default_caption: str | None
    requires_masks: bool
    number: int = 0
    _known: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        """Reads no image until its info are asked for. A caption file that cannot be read gives no caption."""
        record = self._listed(row)
        with contextlib.suppress(BadRecord):
            self._read_captions(record)
        record.info = record.info or _InfoIfAsked(self, row)  # type: ignore[assignment]
        return record

    def _listed(self, row: int) -> Record:
        record = self.rows[row]
        record.images, record.source = record.images[: self.wanted], self.number
        return record

    def _read_captions(self, record: Record) -> None:
        config = self.rows.config
        try:
            record.captions = read_caption_files(record.name, record.caption_files, config) or record.captions
        except (OSError, InputError) as error:
            raise BadRecord(f"{record.name} (its caption file: {reason(error).rstrip('.')})") from None
        if self.needs_captions and not record.captions:
            if self.default_caption is None:
                raise BadRecord(f"{record.name} (its caption is empty, and data.default_caption is not set)")
            record.captions = (self.default_caption,)

    def checked(self, row: int) -> Record:
        """With its info. Raises `BadRecord` for what is wrong with the data, and so is wrong on every rank."""
        record, config = self._listed(row), self.rows.config
        self._read_captions(record)
        if self._known is not None and self._known[row, 0]["width"]:
            record.info = tuple(
                ImageInfo(f["digest"].decode(), int(f["width"]), int(f["height"])) for f in self._known[row]
            )
        elif not record.info:
            self._check_images(record)
        if config.mask == "alpha":
            record.mask = Mask(record.images[0], is_alpha=True)
        if config.has_masks and (fault := check_mask(record, config, None, required=self.requires_masks)):
            raise BadRecord(f"the mask of {fault}")
        return record

    def _check_images(self, record: Record) -> None:
        config, read, info = self.rows.config, [], []
        # Only a whole decoding finds a cut image. Where that is fatal, the loader's own decoding will do.
        measure = images.measure if config.skip_unreadable else images.upright_size
        for index, stored in enumerate(record.images):
            shard = getattr(getattr(stored, "block", stored), "shard", None)
            if shard and not shard.is_remote:
                shard.require_unchanged()
            try:
                data = stored.read()
                info.append(ImageInfo(digest(data), *measure(data, config.max_megapixels)))
            except images.ERRORS as error:
                raise BadRecord(image_fault(record, index, error, config)) from None
            read.append(_Read(stored, data) if shard else stored)
        record.images, record.info = tuple(read), tuple(info)

    def fetch(self, row: int) -> None:
        if self.rows.layout.form == "tar" and self.rows.cache and self._known is None:
            self.rows[row].images[0].fetch()

    def learn_all(self, progress_bar: ProgressBar) -> None:
        """A cache's keys are the images' digests, and edits are batched by their sizes. Both are remembered."""
        config, layout = self.rows.config, self.rows.layout
        if layout.form == "prompts":
            return
        memo = Memo(f"{layout.root} {layout.shards[:1]} facts", config)
        known = np.zeros((len(self), self.wanted), [("digest", "S32"), ("width", "i4"), ("height", "i4")])

        def learn_row(row: int) -> None:
            with contextlib.suppress(*images.ERRORS):  # it is named when it is read
                known[row] = [learn(stored, config, memo) for stored in self._listed(row).images]

        in_threads(learn_row, range(len(self)), progress_bar)
        memo.save()
        self._known = known

    def sizes(self, row: int) -> list[Size]:
        """Of each image of a row, after `learn_all`. One that cannot be read is a square."""
        assert self._known is not None
        return [(max(1, int(info["width"])), max(1, int(info["height"]))) for info in self._known[row]]

    def fingerprint(self) -> str:
        """Of the index. It says nothing of what is in loose files, so an even spread of those is read too."""
        sampled = spread(len(self), _SAMPLED_FILES) if self.rows.layout.form == "files" else []
        default = self.default_caption if self.needs_captions and not self.rows.has_caption().all() else None
        parts = [part for row in sampled for part in self._parts(row)]
        if self.rows.config.buckets:  # the sizes then decide the order
            parts += [digest(self.rows.numbers(side, 1).tobytes()) for side in ("width", "height")]
        return digest(f"{self.rows.layout.content} {default!a} {parts}")

    def _parts(self, row: int) -> Iterator[str]:
        record = self[row]
        yield ascii(record.captions)
        for stored in (*record.images, *([record.mask.stored] if record.mask else [])):
            with contextlib.suppress(*images.ERRORS):
                yield digest(stored.read())


_reported: set[tuple[int, str]] = set()


def report_skipped(fault: BadRecord) -> None:
    """From whichever rank or worker has met it, and so at the level that every rank logs."""
    if (key := (os.getpid(), str(fault))) not in _reported:
        _reported.add(key)
        log.error(message := printable(f"Cannot read {fault}. Another sample takes its place."))
        print(f"warning: {message}", file=sys.stderr, flush=True)

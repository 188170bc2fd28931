"""A source that is too large to check at the start: its records are made, and checked, as they are read."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.data import images
from trainer.data.buckets import Size
from trainer.data.dataset import spread
from trainer.data.inspection import MOST_THREADS, ProgressBar, reason
from trainer.data.masks import check_mask
from trainer.data.memo import Memo
from trainer.data.records import Facts, Mask, Record, StoredImage
from trainer.data.rows import Rows
from trainer.data.sources.folder import read_caption_files
from trainer.distributed.devices import usable_cores
from trainer.errors import InputError, printable
from trainer.storage.files import digest

log = logging.getLogger(__name__)
_SAMPLED_FILES = 256
_CHUNK = 256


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


class _FactsIfAsked(Sequence[Facts]):
    def __init__(self, source: "LateSource", row: int) -> None:
        self._source, self._row, self._facts = source, row, tuple[Facts, ...]()

    def __len__(self) -> int:
        return len(self[:])

    def __getitem__(self, at: Any) -> Any:
        try:
            self._facts = self._facts or self._source.checked(self._row).facts
        except BadRecord as fault:
            raise InputError(f"Cannot read {fault}.") from None
        return self._facts[at]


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
        """Reads no image until its facts are asked for. A caption file that cannot be read gives no caption."""
        record = self._listed(row)
        with contextlib.suppress(BadRecord):
            self._read_captions(record)
        record.facts = record.facts or _FactsIfAsked(self, row)  # type: ignore[assignment]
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
        """With its facts. Raises `BadRecord` for what is wrong with the data, and so is wrong on every rank."""
        record, config = self._listed(row), self.rows.config
        self._read_captions(record)
        if self._known is not None and self._known[row, 0]["width"]:
            record.facts = tuple(
                Facts(f["digest"].decode(), int(f["width"]), int(f["height"])) for f in self._known[row]
            )
        elif not record.facts:
            self._check_images(record)
        if config.mask == "alpha":
            record.mask = Mask(record.images[0], is_alpha=True)
        if config.has_masks and (fault := check_mask(record, config, None, required=self.requires_masks)):
            raise BadRecord(f"the mask of {fault}")
        return record

    def _check_images(self, record: Record) -> None:
        config, read, facts = self.rows.config, [], []
        # Only a whole decoding finds a cut image. Where that is fatal, the loader's own decoding will do.
        measure = images.measure if config.skip_unreadable else images.upright_size
        for index, stored in enumerate(record.images):
            shard = getattr(getattr(stored, "block", stored), "shard", None)
            if shard and not shard.is_remote:
                shard.require_unchanged()
            try:
                facts.append(Facts.of(data := stored.read(), measure(data, config.max_megapixels)))
            except images.ERRORS as error:
                second = "its rejected image: " if config.pairs else "its conditioning image: "
                raise BadRecord(f"{record.name} ({second if index else ''}{reason(error)})") from None
            read.append(_Read(stored, data) if shard else stored)
        record.images, record.facts = tuple(read), tuple(facts)

    def fetch(self, row: int) -> None:
        if self.rows.layout.form == "tar" and self.rows.cache and self._known is None:
            self.rows[row].images[0].fetch()

    def learn_all(self, progress_bar: ProgressBar) -> None:
        """A cache's keys are the images' digests, and edits are batched by their sizes. Both are remembered."""
        config, layout = self.rows.config, self.rows.layout
        memo = Memo(f"{layout.root} {layout.shards[:1]} facts", config)
        known = np.zeros((len(self), self.wanted), [("digest", "S32"), ("width", "i4"), ("height", "i4")])

        def learn(stored: StoredImage) -> tuple[str, int, int]:
            return digest(data := stored.read()), *images.measure(data, config.max_megapixels)

        def learn_chunk(start: int) -> None:
            for row in range(start, min(start + _CHUNK, len(self))):
                stamped = (
                    (each, f"{each.stamp()} {config.max_megapixels} {images.DECODERS}")
                    for each in self._listed(row).images
                )
                with contextlib.suppress(*images.ERRORS):  # it is named when it is read
                    known[row] = [tuple(memo.get(stamp, lambda each=each: learn(each))) for each, stamp in stamped]  # type: ignore[misc]

        if self.rows.layout.form == "prompts":
            return
        with (
            progress_bar("checking images", 0, len(self)) as update,
            ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as pool,
        ):
            for number, _ in enumerate(pool.map(learn_chunk, range(0, len(self), _CHUNK)), 1):
                update(min(number * _CHUNK, len(self)), "")
        memo.save()
        self._known = known

    def sizes(self, row: int) -> list[Size]:
        """Of each image of a row, after `learn_all`. One that cannot be read is a square."""
        assert self._known is not None
        return [(max(1, int(facts["width"])), max(1, int(facts["height"]))) for facts in self._known[row]]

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

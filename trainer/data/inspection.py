"""The checks of images and masks, before training or as they are read. What is wrong is counted and named."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from trainer.data import images
from trainer.data.cache import Memo
from trainer.data.dataset import ProgressBar, no_progress_bar, spread
from trainer.data.example import Size
from trainer.data.records import (
    GeneratedImage,
    ImageBytes,
    ImageFile,
    ImageInfo,
    Listing,
    Mask,
    Record,
    StoredImage,
    reason,
)
from trainer.data.rows import Rows
from trainer.data.settings import DataConfig
from trainer.data.sources.folder import read_caption_files
from trainer.distributed.devices import usable_cores
from trainer.errors import InputError, printable, some_of
from trainer.storage.files import digest

T = TypeVar("T")
R = TypeVar("R")
_LARGEST_CHUNK = 256
_MOST_THREADS = 16
_NEARLY_BLACK = 8  # of 255. A map of labels has the levels 0 and 1
_WHERE_MASKS_ARE = (
    "A mask is a file such as a-masklabel.png, a_mask.png or masks/a.png for a.jpg, the file of the same name in "
    "data.mask_path, or a cell of data.mask_column."
)
log = logging.getLogger(__name__)
_SAMPLED_FILES = 256


def _in_threads(check: Callable[[T], R], items: Sequence[T], progress_bar: ProgressBar = no_progress_bar) -> list[R]:
    """`map`, by chunks: a future for each item would take longer than a check that the memo answers."""
    threads = min(usable_cores(), _MOST_THREADS)
    size = min(_LARGEST_CHUNK, 1 + len(items) // (4 * threads))
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    bar = progress_bar if len(items) > _LARGEST_CHUNK else no_progress_bar
    results: list[R] = []
    with bar("checking images", 0, len(items)) as update, ThreadPoolExecutor(threads) as pool:
        for found in pool.map(lambda chunk: list(map(check, chunk)), chunks):
            results += found
            update(len(results), "")
    return results


def _learn(stored: StoredImage, config: DataConfig, memo: Memo) -> ImageInfo:
    """Decodes the image, unless the memo knows it."""

    def measure() -> ImageInfo:
        data = stored.read()
        return ImageInfo(digest(data), *images.measure(data, config.max_megapixels))

    return ImageInfo(*memo.get(f"{stored.stamp()} {config.max_megapixels} {images.DECODERS}", measure))


def _image_fault(record: Record, index: int, error: Exception, config: DataConfig) -> str:
    second = "its rejected image: " if config.pairs else "its conditioning image: "
    return f"{record.name} ({second if index else ''}{reason(error)})"


def inspect(listing: Listing, config: DataConfig, memo: Memo, progress_bar: ProgressBar) -> None:
    """Gives each record its `info`. Refuses what cannot be read, or drops it if the user has asked for that."""

    def examine(record: Record) -> str | None:
        info = []
        for index, stored in enumerate(record.images):
            try:
                info.append(_learn(stored, config, memo))
            except images.ERRORS as error:
                return _image_fault(record, index, error, config)
        record.info = tuple(info)
        return None

    faults = _in_threads(examine, [record for record in listing.records if not record.info], progress_bar)
    memo.save()
    report_unreadable([*listing.missing, *filter(None, faults)], listing, config)
    listing.records = [record for record in listing.records if record.info]


def report_unreadable(faults: Sequence[str], listing: Listing, config: DataConfig) -> None:
    summary = f"{len(faults)} image(s) cannot be read: {some_of(faults)}"
    if faults and not config.skip_unreadable:
        raise InputError(f"{summary}. Mend them, or leave them out with data.skip_unreadable=true.")
    listing.warnings += [f"{summary}. They are left out"] if faults else []


def check_mask_path(first: Record, config: DataConfig) -> None:
    if config.mask_path and not isinstance(first.images[0], ImageFile):
        raise InputError(
            "data.mask_path pairs two folders, and this data is not a folder of images. Shards hold their own masks: "
            "set data.mask=files instead."
        )


def inspect_masks(listing: Listing, config: DataConfig, memo: Memo, *, required: bool) -> None:
    """Follows the check of the images. A record that is left with no mask counts whole."""
    check_mask_path(listing.records[0], config)
    for record in listing.records if config.mask == "alpha" else ():
        record.mask = None if isinstance(record.images[0], GeneratedImage) else Mask(record.images[0], is_alpha=True)
    dark: set[str] = set()
    verdicts = _in_threads(
        lambda record: _check_mask(record, config, memo, required=required, dark=dark), listing.records
    )
    memo.save()
    if faults := list(filter(None, verdicts)):
        summary = f"{len(faults)} image(s) have no usable mask: {some_of(faults)}"
        if not config.skip_unreadable or len(faults) == len(verdicts):
            advice = " To leave such images out, add data.skip_unreadable=true." * (len(faults) < len(verdicts))
            raise InputError(f"{summary}. {_WHERE_MASKS_ARE}{advice}")
        listing.warnings.append(f"{summary}. They are left out")
        listing.records = [record for record, fault in zip(listing.records, verdicts, strict=True) if not fault]
    if required and (opaque := [record.name for record in listing.records if not record.mask]):
        if len(opaque) == len(listing.records):
            raise InputError(f"data.mask=alpha, but no image has an alpha channel: {some_of(opaque)}.")
        listing.warnings.append(f"{len(opaque)} image(s) have no alpha channel, and count whole: {some_of(opaque)}")
    if dark:
        listing.warnings.append(
            f"{len(dark)} image(s) teach nothing, since their mask is black or nearly so: {some_of(sorted(dark))}"
        )


def _check_mask(
    record: Record, config: DataConfig, memo: Memo | None, *, required: bool, dark: set[str] | None = None
) -> str | None:
    """Gives the mask its digest, or returns the record's name and the fault."""
    if not (mask := record.mask):
        return f"{record.name} (missing)" if required and config.has_mask_files else None
    try:
        stamp = f"mask {mask.is_alpha} {mask.stored.stamp()} {config.max_megapixels} {images.DECODERS}"
        found = memo.get(stamp, lambda: _measure_mask(mask, config)) if memo else _measure_mask(mask, config)
    except images.ERRORS as error:
        return f"{record.name} ({reason(error)})"
    if found is None:
        record.mask = None
        return None
    info, image = ImageInfo(*found[:3]), record.info[0]
    if not _has_same_shape(info, image):
        return f"{record.name} ({image.width}x{image.height}, and its mask is {info.width}x{info.height})"
    if dark is not None and found[3] < _NEARLY_BLACK:
        dark.add(record.name)
    record.mask = replace(mask, digest=info.digest)
    return None


def _measure_mask(mask: Mask, config: DataConfig) -> tuple[str, int, int, int] | None:
    """Its digest, its size and its brightest level. None for an image with no alpha channel."""
    data = mask.stored.read()
    images.measure(data, config.max_megapixels)
    levels = images.decode_mask(data, of_alpha=mask.is_alpha)
    return None if levels is None else (digest(data), *levels.size, int(np.asarray(levels).max()))


def _has_same_shape(mask: ImageInfo, image: ImageInfo) -> bool:
    """A mask may be scaled, and the smaller of the two then has a side that is rounded."""
    small, large = sorted((mask, image), key=lambda info: info.width * info.height)
    scale = max(small.width, small.height) / max(large.width, large.height)
    return abs(small.width - large.width * scale) < 1 and abs(small.height - large.height * scale) < 1


class BadRecord(Exception):
    """Its name, and what is wrong with it."""


@dataclass
class LateSource(Sequence[Record]):
    """Too large to check at the start: its records are made, and checked, as they are read."""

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
        """Reads no image, so it has no `info`. A caption file that cannot be read gives no caption."""
        record = self._listed(row)
        with contextlib.suppress(BadRecord):
            self._read_captions(record)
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
        """With its `info`. Raises `BadRecord` for what is wrong with the data, and so is wrong on every rank."""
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
        if config.has_masks and (fault := _check_mask(record, config, None, required=self.requires_masks)):
            raise BadRecord(f"the mask of {fault}")
        return record

    def _check_images(self, record: Record) -> None:
        config, read, info = self.rows.config, [], []
        # Only a whole decoding finds a cut image. Where that is fatal, the loader's own decoding will do.
        measure = images.measure if config.skip_unreadable else images.upright_size
        for index, stored in enumerate(record.images):
            shard = getattr(stored, "shard", None)
            if shard and not shard.is_remote:
                shard.require_unchanged()
            try:
                data = stored.read()
                info.append(ImageInfo(digest(data), *measure(data, config.max_megapixels)))
            except images.ERRORS as error:
                raise BadRecord(_image_fault(record, index, error, config)) from None
            read.append(ImageBytes(data) if shard else stored)  # a second read of a shard may be a second download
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
                known[row] = [_learn(stored, config, memo) for stored in self._listed(row).images]

        _in_threads(learn_row, range(len(self)), progress_bar)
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

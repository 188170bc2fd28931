"""The check before training: every image and mask is decoded once, and what is wrong is counted and named."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from trainer.data import images
from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.data.memo import Memo
from trainer.data.records import GeneratedImage, ImageFile, ImageInfo, Listing, Mask, Record, StoredImage, reason
from trainer.data.settings import DataConfig
from trainer.distributed.devices import usable_cores
from trainer.errors import InputError, some_of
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


def in_threads(check: Callable[[T], R], items: Sequence[T], progress_bar: ProgressBar = no_progress_bar) -> list[R]:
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


def learn(stored: StoredImage, config: DataConfig, memo: Memo) -> ImageInfo:
    """Decodes the image, unless the memo knows it."""

    def measure() -> ImageInfo:
        data = stored.read()
        return ImageInfo(digest(data), *images.measure(data, config.max_megapixels))

    return ImageInfo(*memo.get(f"{stored.stamp()} {config.max_megapixels} {images.DECODERS}", measure))


def image_fault(record: Record, index: int, error: Exception, config: DataConfig) -> str:
    second = "its rejected image: " if config.pairs else "its conditioning image: "
    return f"{record.name} ({second if index else ''}{reason(error)})"


def inspect(listing: Listing, config: DataConfig, memo: Memo, progress_bar: ProgressBar) -> None:
    """Gives each record its `info`. Refuses what cannot be read, or drops it if the user has asked for that."""

    def examine(record: Record) -> str | None:
        info = []
        for index, stored in enumerate(record.images):
            try:
                info.append(learn(stored, config, memo))
            except images.ERRORS as error:
                return image_fault(record, index, error, config)
        record.info = tuple(info)
        return None

    faults = in_threads(examine, [record for record in listing.records if not record.info], progress_bar)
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
    verdicts = in_threads(
        lambda record: check_mask(record, config, memo, required=required, dark=dark), listing.records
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


def check_mask(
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

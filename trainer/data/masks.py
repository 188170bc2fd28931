"""The check of masks before training: each is decoded once, and those that are missing or do not fit are named."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from trainer.data import images
from trainer.data.inspection import MOST_THREADS, reason
from trainer.data.memo import Memo
from trainer.data.records import Facts, ImageFile, Listing, Mask, Record
from trainer.data.settings import DataConfig
from trainer.data.sources.generated import Drawing
from trainer.distributed.devices import usable_cores
from trainer.errors import InputError, some_of
from trainer.storage.files import digest

_NEARLY_BLACK = 8  # of 255. A map of labels has the levels 0 and 1
_WHERE = (
    "A mask is a file such as a-masklabel.png, a_mask.png or masks/a.png for a.jpg, the file of the same name in "
    "data.mask_path, or a cell of data.mask_column."
)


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
        record.mask = None if isinstance(record.images[0], Drawing) else Mask(record.images[0], is_alpha=True)
    dark: set[str] = set()

    def examine(record: Record) -> str | None:
        return check_mask(record, config, memo, required=required, dark=dark)

    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as pool:
        verdicts = list(pool.map(examine, listing.records))
    memo.save()
    if faults := list(filter(None, verdicts)):
        summary = f"{len(faults)} image(s) have no usable mask: {some_of(faults)}"
        if not config.skip_unreadable or len(faults) == len(verdicts):
            advice = " To leave such images out, add data.skip_unreadable=true." * (len(faults) < len(verdicts))
            raise InputError(f"{summary}. {_WHERE}{advice}")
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
        found = memo.get(stamp, lambda: _measure(mask, config)) if memo else _measure(mask, config)
    except images.ERRORS as error:
        return f"{record.name} ({reason(error)})"
    if found is None:
        record.mask = None
        return None
    facts, image = Facts(*found[:3]), record.facts[0]
    if not _has_same_shape(facts, image):
        return f"{record.name} ({image.width}x{image.height}, and its mask is {facts.width}x{facts.height})"
    if dark is not None and found[3] < _NEARLY_BLACK:
        dark.add(record.name)
    record.mask = replace(mask, digest=facts.digest)
    return None


def _measure(mask: Mask, config: DataConfig) -> tuple[str, int, int, int] | None:
    """Its digest, its size and its brightest level. None for an image with no alpha channel."""
    data = mask.stored.read()
    images.measure(data, config.max_megapixels)
    levels = images.decode_mask(data, of_alpha=mask.is_alpha)
    return None if levels is None else (digest(data), *levels.size, int(np.asarray(levels).max()))


def _has_same_shape(mask: Facts, image: Facts) -> bool:
    """A mask may be scaled, and the smaller of the two then has a side that is rounded."""
    small, large = sorted((mask, image), key=lambda facts: facts.width * facts.height)
    scale = max(small.width, small.height) / max(large.width, large.height)
    return abs(small.width - large.width * scale) < 1 and abs(small.height - large.height * scale) < 1

"""Opens one source of images: lists it, checks it for what the task needs, and says what it has found."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainer.data.cache import Memo
from trainer.data.dataset import ProgressBar
from trainer.data.indexing import TruncatedNames, open_listing
from trainer.data.inspection import LateSource, check_mask_path, inspect, inspect_masks, report_unreadable
from trainer.data.records import Listing, Record
from trainer.data.rows import Rows
from trainer.data.settings import DataConfig, Source
from trainer.data.sources import generated
from trainer.data.sources.tree import Reserved
from trainer.errors import InputError, some_of


@dataclass(frozen=True)
class Needs:
    """What a task needs of its images."""

    captions: bool = True
    conditioning: bool = False
    size_multiple: int = 1
    masks: bool = False
    """Whether it can use them."""
    pixels: bool = True
    """If not, a file of prompts will do."""
    edits: bool = False
    """Conditioning images are the sources of edits, which keep their own proportions."""


@dataclass
class Opened:
    records: Sequence[Record]
    blocks: Rows | None
    """Knows how its shards are read."""
    options: set[str]
    summary: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Opener:
    """`config` is this source's own, and `rejected_path` is the run's."""

    def __init__(self, source: Source, config: DataConfig, needs: Needs, rejected_path: str | None) -> None:
        self._source, self._needs, self._rejected_path = source, needs, rejected_path
        self._config = replace(config, check="start") if source.limit else config
        self._wanted = 2 if needs.conditioning or config.pairs else 1
        self._default_caption = config.default_caption if source.caption is None else source.caption
        # Images that a task adds, such as class images, may have been generated.
        self._requires_masks = source.key.startswith("data.")

    def open(self, number: int, reserved: Reserved, progress_bar: ProgressBar) -> Opened:
        source, config = self._source, self._config
        if self._needs.pixels and generated.is_prompt_file(source.path):
            raise InputError(f"{source.key}: {source.path} holds only text, and this experiment trains on images.")
        seeks_captions = self._needs.captions and source.caption is None
        listing = open_listing(source.key, source.path, config, reserved, progress_bar, seeks_captions=seeks_captions)
        records: Sequence[Record]
        if listing.rows:
            records, note = self._late(listing, listing.rows, number, progress_bar), ", checked as they are read"
        else:
            records = self._checked(listing, number, progress_bar)
            note = f", {sum(bool(record.mask) for record in records)} with a mask" if config.has_masks else ""
        unit = "pair" if config.pairs else "prompt" if listing.kind == "prompts" else "image"
        summary = [f"{len(records)} {unit}(s) in {source.path} ({listing.kind}){note}", *_left_out(listing)]
        warnings = [f"{warning}." for warning in listing.warnings]
        return Opened(records, listing.rows or listing.blocks, listing.options, summary, warnings)

    def _checked(self, listing: Listing, number: int, progress_bar: ProgressBar) -> list[Record]:
        source, config, wanted = self._source, self._config, self._wanted
        listing.records = listing.records[: source.limit]
        for record in listing.records:
            record.images, record.info, record.source = record.images[:wanted], record.info[:wanted], number
        self._require_second_images([record.name for record in listing.records if len(record.images) < wanted])
        bare = [record for record in listing.records if not record.captions]
        self._judge_captions([record.name for record in bare], len(listing.records), listing.warnings)
        for record in bare if self._needs.captions else ():
            record.captions = (self._default_caption or "",)
        inspect(listing, config, Memo(source.path, config), progress_bar)
        if config.pairs:
            _leave_out_twins(listing)
        if not listing.records:
            message = f"{source.key}: there are no readable images in {source.path}."
            raise InputError("\n".join([message, *_left_out(listing)]))
        if config.has_masks:
            inspect_masks(listing, config, Memo(f"{source.path} masks", config), required=self._requires_masks)
        return listing.records

    def _late(self, listing: Listing, rows: Rows, number: int, progress_bar: ProgressBar) -> LateSource:
        """Checks what the index can tell."""
        config = self._config
        if self._wanted > 1:
            self._require_second_images(_names(rows, ~rows.has("second")))
        self._judge_captions(_names(rows, ~rows.has_caption()), len(rows), listing.warnings)
        report_unreadable(listing.missing, listing, config)
        check_mask_path(rows[0], config)
        bare = _names(rows, ~rows.has("mask")) if config.has_mask_files and self._requires_masks else []
        if bare and (not config.skip_unreadable or len(bare) == len(rows)):
            raise InputError(f"{len(bare)} image(s) have no mask: {some_of(bare)}.")
        late = LateSource(rows, self._wanted, self._needs.captions, self._default_caption, self._requires_masks, number)
        if self._needs.edits or (config.cache is True and self._needs.pixels):
            late.learn_all(progress_bar)
        return late

    def _require_second_images(self, lacking: Sequence[str]) -> None:
        source, config = self._source, self._config
        if lacking and self._rejected_path and not config.rejected_path:
            raise InputError(
                f"{source.key}: {source.path} has no rejected images, and data.rejected_path pairs with the first "
                "source only. Give it a table of pairs or, to validate, use validation.fraction."
            )
        if lacking and config.pairs:
            raise InputError(
                f"{len(lacking)} image(s) have no rejected image: {some_of(lacking)}. Give data.path the chosen images "
                "and data.rejected_path a folder of images with the same names, or use the columns chosen and "
                "rejected, or jpg_0, jpg_1 and label_0."
            )
        if lacking:
            raise InputError(
                f"{len(lacking)} image(s) have no conditioning image: {some_of(lacking)}. Add a conditioning_image "
                "column to the metadata, or set data.conditioning_path to a folder of images with the same names."
            )

    def _judge_captions(self, bare: Sequence[str], count: int, warnings: list[str]) -> None:
        found = f"{len(bare)} of {count} image(s) have no caption"
        if not self._needs.captions:
            if 0 < len(bare) < count:  # side files under a name that is not known would otherwise pass without a word
                warnings.append(
                    f"{len(bare)} image(s) have no caption, unlike the rest, and are trained on too: {some_of(bare)}"
                )
        elif bare and self._default_caption is None:
            advice = "".join(f"\n{warning}." for warning in warnings)
            raise InputError(f"{found}: {some_of(bare)}. Give each one, or set data.default_caption.{advice}")
        elif bare and self._source.caption is None:
            warnings.append(f"{found}, and take data.default_caption: {some_of(bare)}")


def _leave_out_twins(listing: Listing) -> None:
    """A pair of one image twice has no gradient."""

    def is_twin(record: Record) -> bool:
        return record.info[0].digest == record.info[1].digest

    listing.left_out["pair(s) of one image twice"] += [record.name for record in listing.records if is_twin(record)]
    listing.records = [record for record in listing.records if not is_twin(record)]


def _names(rows: Rows, marked: np.ndarray) -> TruncatedNames:
    places = np.flatnonzero(marked)
    return TruncatedNames(len(places), [rows[at].name for at in places[: TruncatedNames.KEPT].tolist()])


def _left_out(listing: Listing) -> list[str]:
    parts = [f"{len(names)} {reason} ({some_of(names, 3)})" for reason, names in listing.left_out.items() if names]
    return [f"Left out: {'; '.join(parts)}"] if parts else []

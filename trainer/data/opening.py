"""Opens one source of images: lists it, checks it for what the task needs, and says what it has found.

A large one is listed once, into an Arrow file that later starts and other ranks map.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data import images, index_files
from trainer.data.cache import Memo
from trainer.data.dataset import ProgressBar
from trainer.data.index_files import in_processes, spread_over_cores
from trainer.data.inspection import LateSource, check_mask_path, inspect, inspect_masks, report_unreadable
from trainer.data.records import Listing, Record
from trainer.data.rows import Layout, Rows, rows_of_files, texts_of
from trainer.data.settings import DataConfig, Source
from trainer.data.sources import detect
from trainer.data.sources.tree import Reserved
from trainer.errors import InputError, some_of
from trainer.storage.files import digest, locked
from trainer.storage.urls import is_url

_NOT_IN_INDEX = (
    *("path", "weight", "sources", "default_caption", "skip_unreadable", "max_megapixels", "resolution", "resolutions"),
    *("bucket_step", "max_aspect_ratio", "crop", "flip", "shuffle_tags", "keep_tags", "caption_chunks"),
    *("reduced_decoding", "workers", "cache", "cache_dir", "shard_cache_megabytes"),
)
"""Any other `data.*` key gets an index of its own."""
_FILES_A_JOB = 4096
_QUIET_SECONDS = 3.0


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


class TruncatedNames(list[str]):
    """The first few of many names, which is all that a message shows. Its length is that of them all."""

    KEPT = 5

    def __init__(self, count: int, names: Sequence[str]) -> None:
        super().__init__(names)
        self._count = count

    def __len__(self) -> int:
        return self._count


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
        if self._needs.pixels and detect.is_prompt_file(source.path):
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


def open_listing(
    key: str, path: str, config: DataConfig, reserved: Reserved, progress_bar: ProgressBar, *, seeks_captions: bool
) -> Listing:
    """It has `rows` if its images are to be checked as they are read, and `records` if not."""
    if path.startswith(detect.PREFIX):
        return detect.index_source(key, path, config, reserved, [], seeks_captions=seeks_captions)
    file = _index_file(path, config, reserved, seeks_captions)

    def build() -> Listing | None:
        shards = detect.named_shards(key, path, config)
        named = digest(str([(shard.path, shard.stamp()) for shard in shards]))  # a hub's old commit may be gone
        with locked(file.with_suffix(".lock"), required=False):  # another job may be building the same index
            found = index_files.load(file)
            if found and found[1]["shards"] == named and index_files.are_unchanged(found[1]["stamps"]):
                return None
            stamps = index_files.start_watching()
            listing = detect.index_source(key, path, config, reserved, shards, seeks_captions=seeks_captions)
            if not (rows := _large_rows(listing, config)):
                return listing
            # What is downloaded as a whole has no stamps, and is listed at each start.
            _save(file, rows, listing, {"shards": named if shards or stamps else "", "stamps": stamps})
        return None

    with _showing_progress(progress_bar) as show:
        [listing] = in_processes([build], show)
    return listing or _mapped(file, config)


def _index_file(path: str, config: DataConfig, reserved: Reserved, seeks_captions: bool) -> Path:
    options = {name: value for name, value in asdict(config).items() if name not in _NOT_IN_INDEX}
    options |= {"check": config.check or "auto", "shuffle": config.shuffle or "blocks"}
    places = [path, *filter(None, [config.paired_path, config.mask_path])]
    places = [place if is_url(place) else str(Path(place).expanduser().absolute()) for place in places]
    homes = [Path(os.path.realpath(place if os.path.isdir(place) else os.path.dirname(place))) for place in places]  # noqa: PTH112, PTH120
    inside = sorted((str(folder), key) for folder, key in reserved.items() if any(map(folder.is_relative_to, homes)))
    name = digest(f"{index_files.VERSION} {places} {options} {seeks_captions} {inside * (not is_url(path))}")
    return index_files.cache_folder(config, "index") / f"{name}.arrow"


@contextlib.contextmanager
def _showing_progress(progress_bar: ProgressBar) -> Iterator[Callable[[], None]]:
    started = time.monotonic()
    updates: list[Callable[[int, str], None]] = []
    index_files.progress.start(0)
    with contextlib.ExitStack() as stack:

        def show() -> None:
            if not updates and time.monotonic() > started + _QUIET_SECONDS:
                updates.append(stack.enter_context(progress_bar("indexing the data", 0, 100)))
            for update in updates:
                update(min(index_files.progress.percent, 99), "")

        yield show
        for update in updates:
            update(100, "")


def _large_rows(listing: Listing, config: DataConfig) -> Rows | None:
    rows = listing.rows
    if rows is None and listing.records and (listing.is_checked_late or config.is_checked_late(len(listing.records))):
        rows = rows_of_files(listing.records, listing.root, config)
    if rows and config.buckets and "image_file" in rows.table.column_names:
        rows.table = _with_sizes(rows)
    return rows


def _with_sizes(rows: Rows) -> pa.Table:
    """Of the images that are files of their own, from their headers."""
    table, sizes = rows.table, np.stack([rows.numbers("width", 0), rows.numbers("height", 0)])
    unknown = np.flatnonzero(table["image_file"].is_valid().to_numpy() & (sizes.min(axis=0) == 0))

    def measure(places: np.ndarray) -> np.ndarray:
        root, files = rows.layout.root, texts_of(table["image_file"].take(places))
        index_files.progress.add()
        return np.array([images.size_of_file(file if file[0] == "/" else f"{root}/{file}") for file in files])

    jobs = [unknown[at : at + _FILES_A_JOB] for at in range(0, len(unknown), _FILES_A_JOB)]
    index_files.progress.start(len(jobs))
    for places, found in zip(jobs, spread_over_cores(measure, jobs), strict=True):
        sizes[:, places] = found.T
    table = table.drop_columns([name for name in ("width", "height") if name in table.column_names])
    return table.append_column("width", pa.array(sizes[0])).append_column("height", pa.array(sizes[1]))


def _save(file: Path, rows: Rows, listing: Listing, notes: index_files.Notes) -> None:
    def few(names: Sequence[str]) -> tuple[int, Sequence[str]]:
        return len(names), names[: TruncatedNames.KEPT]

    rows.table = rows.table.combine_chunks()
    rows.layout.content = rows.content_digest()
    notes |= {"layout": vars(rows.layout), "kind": listing.kind, "options": sorted(listing.options)}
    notes |= {"missing": few(listing.missing), "warnings": listing.warnings}
    notes |= {"left_out": {reason: few(names) for reason, names in listing.left_out.items() if names}}
    index_files.save(file, rows.table, notes)


def _mapped(file: Path, config: DataConfig) -> Listing:
    table, notes = index_files.load_saved(file)
    listing = Listing(notes["kind"], warnings=notes["warnings"], options=set(notes["options"]), is_checked_late=True)
    listing.missing = TruncatedNames(*notes["missing"])
    left_out: dict[str, Any] = {reason: TruncatedNames(*names) for reason, names in notes["left_out"].items()}
    listing.left_out |= left_out
    listing.rows = Rows(table, Layout(**notes["layout"]), config, file)
    return listing

"""Lists a source. A large one is listed once, into an Arrow file that later starts and other ranks map."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data import images, index_files
from trainer.data.dataset import ProgressBar
from trainer.data.index_files import in_processes, spread_over_cores
from trainer.data.records import Listing
from trainer.data.rows import Layout, Rows, rows_of_files, texts_of
from trainer.data.settings import DataConfig
from trainer.data.sources import detect, generated
from trainer.data.sources.tree import Reserved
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


class TruncatedNames(list[str]):
    """The first few of many names, which is all that a message shows. Its length is that of them all."""

    KEPT = 5

    def __init__(self, count: int, names: Sequence[str]) -> None:
        super().__init__(names)
        self._count = count

    def __len__(self) -> int:
        return self._count


def open_listing(
    key: str, path: str, config: DataConfig, reserved: Reserved, progress_bar: ProgressBar, *, seeks_captions: bool
) -> Listing:
    """It has `rows` if its images are to be checked as they are read, and `records` if not."""
    if path.startswith(generated.PREFIX):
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

"""Opens one source of any form and size. It is listed and checked once, into an Arrow file that every rank maps."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from trainer.data import images, index_files, videos
from trainer.data.checks import Checker
from trainer.data.columns import content_digests, packed
from trainer.data.dataset import ProgressBar
from trainer.data.listing import Request
from trainer.data.processes import in_processes, progress
from trainer.data.rows import Rows
from trainer.data.shards import Shard
from trainer.data.sources import chat_rows, detect, locate
from trainer.storage.files import digest, locked
from trainer.storage.urls import is_url

_NOT_IN_INDEX = (
    *("path", "weight", "sources", "resolution", "resolutions", "bucket_step", "max_aspect_ratio", "crop", "flip"),
    *("shuffle_tags", "keep_tags", "caption_chunks", "reduced_decoding", "workers", "cache_dir", "cache_megabytes"),
    *("shard_cache_megabytes", "random_masks"),
)
"""Any other `data.*` key gets an index of its own."""
_QUIET_SECONDS = 3.0


def open_index(request: Request, progress_bar: ProgressBar) -> Rows:
    if request.source.path.startswith(locate.GENERATED):
        return Rows(*_build(request, []), request.config)
    file = _index_file(request)

    def keep_current() -> None:
        shards = locate.named_shards(request)
        named = digest(str([(shard.path, shard.stamp()) for shard in shards]))  # a hub's old commit may be gone
        with locked(file.with_suffix(".lock"), required=False):  # another job may be building the same index
            found = index_files.load(file)
            if found and found[1]["shards"] == named and index_files.are_unchanged(found[1]["stamps"]):
                return
            stamps = index_files.start_watching()
            table, notes = _build(request, shards)
            is_downloaded = not shards and locate.is_hub_id(request.source.path)  # so it is listed at each start
            index_files.save(file, table, notes | {"shards": "" if is_downloaded else named, "stamps": stamps})

    with _showing_progress(progress_bar) as show:
        in_processes([keep_current], show)
    return Rows.mapped(file, request.config)


def _build(request: Request, shards: list[Shard]) -> index_files.Scan:
    if request.needs.unit != "image":
        listing = chat_rows.list_rows(request, shards)
    else:
        listing = detect.list_source(request, shards)
        Checker(listing, request).check()
    digests = content_digests(listing.table)
    sizes = listing.layout.block_sizes
    if request.config.is_shuffled_by_blocks(sum(sizes)):  # they then decide the order
        digests["shards"] = digest(str(sizes).encode() + listing.table["block"].to_numpy().tobytes())
    notes: index_files.Notes = {"layout": vars(listing.layout), "digests": digests, "options": sorted(listing.options)}
    notes |= {"is_late": listing.is_late, "released": listing.released_digest, "summary": listing.summary}
    return packed(listing.table), notes | {"warnings": [f"{warning}." for warning in listing.warnings]}


def _index_file(request: Request) -> Path:
    config, source = request.config, request.source
    options = {name: value for name, value in asdict(config).items() if name not in _NOT_IN_INDEX}
    options |= {"cache": config.cache is True, "side": not request.needs.pixels and config.trained_resolutions[0]}
    options |= {"PyAV": config.frames and videos.decoder_version()}
    places = [source.path, *filter(None, [config.paired_path, config.mask_path])]
    places = [place if is_url(place) else str(Path(place).expanduser().absolute()) for place in places]
    homes = [Path(os.path.realpath(place if os.path.isdir(place) else os.path.dirname(place))) for place in places]  # noqa: PTH112, PTH120
    inside = sorted((str(at), key) for at, key in request.reserved.items() if any(map(at.is_relative_to, homes)))
    asked = replace(source, weight=None, warnings=()), request.needs, [] if is_url(source.path) else inside
    name = digest(f"{index_files.VERSION} {images.DECODERS} {places} {options} {asked}")
    return index_files.cache_folder(config, "index") / f"{name}.arrow"


@contextlib.contextmanager
def _showing_progress(progress_bar: ProgressBar) -> Iterator[Callable[[], None]]:
    started = time.monotonic()
    updates: list[Callable[[int, str], None]] = []
    progress[0] = 0
    with contextlib.ExitStack() as stack:

        def show() -> None:
            if not updates and time.monotonic() > started + _QUIET_SECONDS:
                updates.append(stack.enter_context(progress_bar("indexing the data", 0, 100)))
            for update in updates:
                update(min(100 * progress[0] // max(1, progress[1]), 99), "")

        yield show
        for update in updates:
            update(100, "")

"""The fingerprints that `data.version=1` compares, so that a run which an earlier release stopped resumes."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from trainer.data.columns import is_valid
from trainer.data.dataset import spread
from trainer.data.listing import Listing
from trainer.data.records import Record
from trainer.data.settings import DataConfig
from trainer.storage.files import digest

_SAMPLED_FILES = 256


def content_lines(records: Iterable[Record]) -> list[str]:
    """Of a source that was checked at the start."""
    records = list(records)
    rows = (f"{[info.digest for info in r.info]} {r.captions!a} {r.repeats} {r.source}" for r in records)
    return [*rows, *(f"mask {index} {r.mask.digest}" for index, r in enumerate(records) if r.mask)]


def large_source_digest(listed: pa.Table, listing: Listing, default_caption: str | None, config: DataConfig) -> str:
    """`listed` is the listing's table before it was checked."""
    table, form = listing.table, listing.layout.form
    running = xxhash.xxh3_128(f"{listing.released_digest} {len(listed)}".encode())
    place = {"tar": "image.offset", "files": "image.file"}.get(form, "image.index")
    for name in ("block", "captions", place, "repeats"):
        if name in listed.column_names:
            values = listed[name].combine_chunks()
            _feed(running, pc.if_else(is_valid(listed, "image.file"), None, values) if "index" in name else values)
    parts = []
    for row in table.take(spread(len(table), _SAMPLED_FILES)).to_pylist() if form == "files" else ():
        roles = "image", "second", *["mask"] * config.has_mask_files
        digests = [row.get(f"{role}.digest") for role in roles]
        parts += [ascii(tuple(row["captions"])), *(each.hex() for each in digests if each and any(each))]
    for side in ("width", "height") if config.buckets else ():
        sizes = table[side if side in table.column_names else f"image.{side}"].fill_null(0).to_numpy()
        parts.append(digest((np.ones_like(sizes) if form == "prompts" else sizes).tobytes()))
    has_caption = is_valid(listed, "caption_files") | (pc.list_value_length(listed["captions"]).to_numpy() > 0)
    return digest(f"{running.hexdigest()} {None if has_caption.all() else default_caption!a} {parts}")


def _feed(running: xxhash.xxh3_128, values: pa.Array) -> None:
    if pa.types.is_large_list(values.type):
        running.update(pc.list_value_length(values).to_numpy())
        values = values.flatten()
    if pa.types.is_integer(values.type):
        running.update(values.fill_null(-1).to_numpy())
    elif len(values):
        offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1]
        running.update(np.diff(offsets).tobytes())
        running.update(memoryview(values.buffers()[2] or b"")[offsets[0] : offsets[-1]])

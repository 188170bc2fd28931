"""Records as the rows of an Arrow table, which become Python objects one at a time."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from trainer.data import index_files
from trainer.data.records import Blank, ImageFile, Mask, Record, StoredImage
from trainer.data.settings import DataConfig
from trainer.data.shard_images import ArrowCell, Member, ParquetCell
from trainer.data.shards import Shard, ShardCache
from trainer.data.text import clean_captions
from trainer.errors import InputError

ROLES = ("image", "second", "mask")
CAPTIONS = pa.large_list(pa.large_string())
_MOST_REPEATS = 2**31 - 1


@dataclass
class Layout:
    """What the rows refer to. It holds only plain values, since it is saved as JSON."""

    form: str
    """`files`, `prompts`, `tar`, `parquet` or `arrow`."""
    root: str = ""
    """What relative files start from, and how messages name a table."""
    shards: list[Sequence[Any]] = field(default_factory=list)
    """The fields of each `Shard`."""
    blocks: list[Sequence[int]] = field(default_factory=list)
    """Each one's shard, bytes and first row. In Parquet, also its first row group and the one after its last."""
    columns: list[str] = field(default_factory=list)
    """Those of a table that hold images."""
    content: str = ""
    """A digest of what the shards say about their images."""

    def row_name(self, row: int) -> str:
        """Of a table's row, by its place among all rows. Parquet rows are counted within their file."""
        if self.form != "parquet":
            return f"{self.root}, row {row + 1}"
        shard = self.blocks[bisect_right(self.blocks, row, key=itemgetter(2)) - 1][0]
        first = self.blocks[bisect_left(self.blocks, shard, key=itemgetter(0))][2]
        return f"{self.shards[shard][0]}, row {row - first + 1}"


class Rows:
    """The columns, most of which may be absent or null:

    - `captions`, and `caption_files`, which are read late and win over them; `repeats`; `name`; `width`, `height`;
    - `block`, and for each of `ROLES` either `_file`, or `_at` and `_part`: an offset and a size in a tar file, a
      row of the block and one of `Layout.columns` in a table.
    """

    def __init__(self, table: pa.Table, layout: Layout, config: DataConfig, file: Path | None = None) -> None:
        self.table, self.layout, self.config, self._file = table, layout, config, file

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank maps the same file."""
        if not self._file:
            return Rows, (self.table, self.layout, self.config)
        return _map_again, (self._file, self.layout.content, self.config)

    def __len__(self) -> int:
        return len(self.table)

    def numbers(self, column: str, default: int) -> np.ndarray:
        """Takes no memory of its own."""
        if column not in self.table.column_names:
            return np.broadcast_to(np.int32(default), len(self))
        return self.table[column].to_numpy()

    def has(self, role: str) -> np.ndarray:
        found = np.zeros(len(self), bool)
        for column in {f"{role}_file", f"{role}_at"} & set(self.table.column_names):
            found |= self.table[column].is_valid().to_numpy()
        return found

    def has_caption(self) -> np.ndarray:
        found = pc.list_value_length(self.table["captions"]).to_numpy() > 0
        if "caption_files" in self.table.column_names:
            found |= self.table["caption_files"].is_valid().to_numpy()
        return found

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.array([block[1] for block in self.layout.blocks], np.int64)

    @cached_property
    def is_swept(self) -> bool:
        """Whether its shuffle is over blocks."""
        return self.config.is_shuffled_by_blocks(int(self.block_sizes.sum()))

    @cached_property
    def is_remote(self) -> bool:
        return bool(self.layout.shards) and self.shard(0).is_remote

    @cached_property
    def working_bytes(self) -> int:
        """What a cache must hold for no block to be fetched twice."""
        total = int(self.block_sizes.sum())
        return min(total, int(self.config.shuffle_bytes + 2 * self.block_sizes.max())) if self.is_swept else total

    @cached_property
    def cache(self) -> ShardCache | None:
        """If the bounded one is too small, tar files are read by range, and local Parquet is decoded for good."""
        fits = self.working_bytes <= self.config.shard_cache_bytes
        if self.layout.form == "parquet" and not (fits or self.is_remote):
            return ShardCache(index_files.cache_folder(self.config, "datasets/decoded"))
        if self.layout.form == "parquet" or (fits and self.is_remote):
            return ShardCache(index_files.cache_folder(self.config, "shards"), self.config.shard_cache_bytes)
        return None

    def shard(self, number: int) -> Shard:
        return Shard(*self.layout.shards[number])

    def __getitem__(self, at: int) -> Record:
        return self._record(self.table.slice(at, 1).to_pylist()[0])

    def emptied(self) -> "Rows":
        return Rows(pa.table({}), self.layout, self.config)

    def records(self) -> list[Record]:
        return list(map(self._record, self.table.to_pylist()))

    def _record(self, row: dict[str, Any]) -> Record:
        layout, name = self.layout, _text(row.get("name"))
        if layout.form == "prompts":
            return Blank(row["captions"][0], self.config.trained_resolutions[0]).record(name)
        image, second, mask = (self._stored(row, role) for role in ROLES)
        assert image
        if layout.form == "tar":
            name = f"{layout.shards[row['block']][0]}/{name}"
        elif layout.form != "files":
            name = layout.row_name(row["row"])
        elif not name and isinstance(image, ImageFile):
            name = image.file
        files = [self._path(file) for file in (row.get("caption_files") or b"").split(b"\0") if file]
        captions = clean_captions(row["captions"], name, self.config)
        images = (image, second) if second else (image,)
        record = Record(name, images, captions, row.get("repeats", 1), mask=Mask(mask) if mask else None)
        record.block, record.caption_files = row.get("block", 0), tuple(files)
        return record

    def _path(self, file: bytes) -> str:
        return os.path.join(self.layout.root, _text(file))  # noqa: PTH118

    def _stored(self, row: dict[str, Any], role: str) -> StoredImage | None:
        if file := row.get(f"{role}_file"):
            return ImageFile(self._path(file))
        if (at := row.get(f"{role}_at")) is None:
            return None
        part, layout = row[f"{role}_part"], self.layout
        number, size, _, *groups = layout.blocks[row["block"]]
        if layout.form == "tar":
            return Member(self.shard(number), at, part, self.cache)
        if layout.form == "arrow":
            return ArrowCell(self.shard(number), layout.columns[part], at)
        assert self.cache
        columns = tuple(layout.columns)
        return ParquetCell(self.shard(number), range(*groups), columns, size, self.cache, self.footers, part, at)

    @cached_property
    def footers(self) -> Path:
        return index_files.cache_folder(self.config, "index/shards")

    def content_digest(self) -> str:
        """Of all but where the data is, and of nothing that only some settings read."""
        running = xxhash.xxh3_128(f"{self.layout.content} {len(self)}".encode())
        for name in sorted({"captions", "repeats", "block", "image_at", "image_file"} & set(self.table.column_names)):
            if name != "image_file" or self.layout.form == "files":
                _feed(running, self.table[name].combine_chunks())
        return running.hexdigest()


def _map_again(file: Path, content: str, config: DataConfig) -> Rows:
    table, notes = index_files.load_saved(file)
    if notes["layout"]["content"] != content:
        raise InputError(f"The data changed as the run started, and another job has replaced {file}. Run again.")
    return Rows(table, Layout(**notes["layout"]), config, file)


def _feed(running: Any, values: pa.Array) -> None:
    """The values, and not how Arrow happens to hold them."""
    if pa.types.is_large_list(values.type):
        running.update(pc.list_value_length(values).to_numpy())
        values = values.flatten()
    if pa.types.is_integer(values.type):
        running.update(values.fill_null(-1).to_numpy())
    elif len(values):
        offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset : values.offset + len(values) + 1]
        running.update(np.diff(offsets))
        running.update(memoryview(values.buffers()[2] or b"")[offsets[0] : offsets[-1]])


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="surrogatepass")


def names_array(names: Sequence[str | None]) -> pa.Array:
    """As bytes, since the name of a file need not be UTF-8. They sort as the text does."""
    try:
        return pa.array(names, pa.large_binary())
    except UnicodeError:
        return pa.array([name and name.encode(errors="surrogatepass") for name in names], pa.large_binary())


def texts_of(names: Any) -> list[str]:
    return list(map(_text, names.to_pylist()))


def folders_of(names: pa.ChunkedArray) -> pa.DictionaryArray:
    """Each name up to its last slash."""
    if not pc.any(pc.match_substring(names, "/")).as_py():
        return pa.DictionaryArray.from_arrays(np.zeros(len(names), np.int32), names_array([""]))
    return pc.replace_substring_regex(names, "[^/]+$", "").combine_chunks().dictionary_encode()


def order_by_file_name(names: pa.ChunkedArray) -> pa.Array:
    """As `records.by_file_name` sorts."""
    if not pc.any(pc.match_substring(names, "/")).as_py():
        return pc.sort_indices(names)
    keys = pa.table({"last": pc.replace_substring_regex(names, "(?s)^.*/", ""), "whole": names})
    return pc.sort_indices(keys, [("last", "ascending"), ("whole", "ascending")])


def rows_of_files(records: Sequence[Record], root: str, config: DataConfig) -> Rows:
    """For prompts, and for images that are files of their own."""
    prefix, columns = f"{root}/", {"captions": pa.array([record.captions for record in records], CAPTIONS)}
    if isinstance(records[0].images[0], Blank):
        columns["name"] = names_array([record.name for record in records])
        return Rows(pa.table(columns), Layout("prompts"), config)
    roles: dict[str, list[Any]] = {
        "image": [record.images[0] for record in records],
        "second": [record.images[1] if len(record.images) > 1 else None for record in records],
        "mask": [record.mask and record.mask.stored for record in records],
    }
    for role, stored in roles.items():
        if any(stored):
            columns[f"{role}_file"] = names_array([each and each.file.removeprefix(prefix) for each in stored])
    optional = {
        "name": [None if r.name == image.file else r.name for r, image in zip(records, roles["image"], strict=True)],
        "caption_files": ["\0".join(record.caption_files) or None for record in records],
    }
    columns |= {name: names_array(values) for name, values in optional.items() if any(values)}
    if max(repeats := [record.repeats for record in records]) > 1:
        columns["repeats"] = pa.array([min(count, _MOST_REPEATS) for count in repeats], pa.int32())
    return Rows(pa.table(columns), Layout("files", root), config)

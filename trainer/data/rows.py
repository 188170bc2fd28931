"""An index as a run reads it: an Arrow table, whose rows become Python objects one at a time."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data import clips, images, index_files, peers
from trainer.data.blocks import ArrowBlock, Cell, ParquetBlock, TarBlock
from trainer.data.example import Size, nearest_buckets
from trainer.data.listing import Layout
from trainer.data.order import Blocks
from trainer.data.records import BadRow, Blank, ImageBytes, ImageFile, ImageInfo, Record, StoredImage, reading, reason
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.errors import InputError

_ROWS_AT_ONCE = 1 << 16


class Rows:
    def __init__(self, table: pa.Table, notes: index_files.Notes, config: DataConfig, file: Path | None = None) -> None:
        """`notes` are what `index.open_index` has found. `config` is this source's own."""
        self.table, self.notes, self.config, self._file = table, notes, config, file
        self.layout, self.columns = Layout(**notes["layout"]), table.flatten()
        self.is_late: bool = notes["is_late"]
        self._buckets: dict[tuple[Size, ...], np.ndarray] = {}

    @classmethod
    def mapped(cls, file: Path, config: DataConfig, digests: object = None) -> "Rows":
        found = index_files.load(file)
        if not found or digests not in (None, found[1]["digests"]):
            raise InputError(f"Another job has removed or replaced the index {file} as this one started. Run again.")
        return cls(*found, config, file)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank maps the same file."""
        if self._file:
            return Rows.mapped, (self._file, self.config, self.notes["digests"])
        return Rows, (self.table, self.notes, self.config)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, at: int) -> dict[str, Any]:
        return self.table.slice(at, 1).to_pylist()[0]

    def numbers(self, column: str, default: int) -> np.ndarray:
        if column not in self.columns.column_names:
            return np.broadcast_to(np.int32(default), len(self))
        return self.columns[column].fill_null(default).to_numpy()

    def size_of(self, role: str, at: int) -> Size:
        width, height = (max(1, self.columns[f"{role}.{side}"][at].as_py() or 1) for side in ("width", "height"))
        return width, height

    def buckets(self, sizes: tuple[Size, ...]) -> np.ndarray:
        """Each row's place in `sizes`."""
        if sizes not in self._buckets:
            role = "" if "width" in self.columns.column_names else "image."  # the former only under `data.version=1`
            batches = self.columns.select([f"{role}width", f"{role}height"]).to_batches(_ROWS_AT_ONCE)
            sides = ([side.fill_null(1).to_numpy() for side in batch.columns] for batch in batches)
            self._buckets[sizes] = np.concatenate([nearest_buckets(width, height, sizes) for width, height in sides])
        return self._buckets[sizes]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.array(self.layout.block_sizes, np.int64)

    @cached_property
    def blocks(self) -> Blocks | None:
        """If it is shuffled by them."""
        is_swept = self.config.is_shuffled_by_blocks(int(self.block_sizes.sum()))
        return Blocks(self.block_sizes, self.config.shuffle_bytes) if is_swept else None

    @cached_property
    def is_remote(self) -> bool:
        return bool(self.layout.shards) and Shard(*self.layout.shards[0]).is_remote

    @cached_property
    def working_bytes(self) -> int:
        """What a cache must hold for no block to be fetched twice."""
        total = int(self.block_sizes.sum())
        is_in_turn = self.blocks or (self.config.shuffle == "none" and (np.diff(self.numbers("block", 0)) >= 0).all())
        return min(total, int(self.config.shuffle_bytes + 2 * self.block_sizes.max())) if is_in_turn else total

    @cached_property
    def fits_cache(self) -> bool:
        """If not, remote tar files are read by range, and local Parquet is decoded for good."""
        return self.working_bytes <= self.config.shard_cache_bytes

    def fetch(self, at: int) -> None:
        """Downloads the tar file of a row, since its other rows are about to be read too."""
        if self.layout.form == "tar" and self.is_remote and self.fits_cache and self.config.cache is not True:
            number = self.table["block"][at].as_py()
            peers.on_owner(number, TarBlock(Shard(*self.layout.shards[number])).fetch, self.config)

    def stored(self, cell: Mapping[str, Any], row: Mapping[str, Any]) -> StoredImage:
        """The image in a cell of a media column."""
        layout = self.layout
        if cell.get("file"):
            return ImageFile(layout.path_of(cell["file"]))
        if cell.get("data") is not None:
            return ImageBytes(cell["data"])
        if layout.form == "prompts":
            return Blank(row["captions"][0], cell["width"])
        if layout.form == "generated":
            return layout.drawings[cell["index"]]
        number, size, *groups = layout.blocks[row["block"]]
        shard = Shard(*layout.shards[number])
        if layout.form == "tar":
            return Cell(TarBlock(shard), (cell["offset"], cell["offset"] + cell["size"]), number, self.config)
        column, is_bounded = layout.columns[cell["column"]], self.fits_cache or self.is_remote
        if layout.form == "arrow":
            return Cell(ArrowBlock(shard, column), cell["index"], number, self.config)
        block = ParquetBlock(shard, size // len(layout.columns), range(*groups), column, is_bounded)
        return Cell(block, cell["index"], number, self.config)

    def record(self, name: str, cells: list[Mapping[str, Any]], row: Mapping[str, Any]) -> Record:
        """Reads no image. Until it is `checked`, a size may be unknown, and is then 1 by 1."""
        info = tuple(
            ImageInfo(cell["digest"].hex(), cell.get("width") or 1, cell.get("height") or 1, bool(cell.get("seconds")))
            for cell in cells
        )
        return Record(name, tuple(self.stored(cell, row) for cell in cells), info)

    def checked(self, record: Record) -> Record:
        """Makes up for what the index has not looked at. Raises `BadRow`."""
        config = self.config
        if not self.is_late or config.cache is True or self.layout.form == "prompts":
            return record
        # Only a whole decoding finds a cut image. Where that is fatal, the loader's own decoding will do.
        measure = images.measure if config.skip_unreadable else images.upright_size
        read: list[StoredImage] = []
        infos = []
        for stored, info in zip(record.images, record.info, strict=True):
            with reading(stored, info.digest, f"the image {record.name}") as data:
                try:
                    if info.is_clip and config.skip_unreadable:  # the index has measured it
                        clips.measure(data, config.max_megapixels, decodes=True)
                    infos.append(
                        info if info.is_clip else ImageInfo(info.digest, *measure(data, config.max_megapixels))
                    )
                except images.ERRORS as error:
                    raise BadRow(f"{record.name} ({'its second image: ' * bool(read)}{reason(error)})") from None
            read.append(ImageBytes(data) if isinstance(stored, Cell) else stored)  # a second read may be a download
        return replace(record, images=tuple(read), info=tuple(infos))

"""Images inside shards: a member of a tar file, and a cell of a Parquet or Arrow table."""

import contextlib
import functools
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.data.records import StoredImage
from trainer.data.shards import Range, Shard, ShardCache
from trainer.storage.files import digest, write_atomically

_ROWS_AT_ONCE = 256
_LARGEST_GAP = 8 << 10
"""Between two ranges of a file that are fetched as one."""
_PLACE = struct.Struct("<qq")


@dataclass(frozen=True, slots=True)
class Member(StoredImage):
    shard: Shard
    offset: int
    size: int
    cache: ShardCache | None = None

    def read(self) -> bytes:
        if not (entry := self.cache and self.cache.open(self.shard.stamp())):
            return self.shard.read(self.offset, self.offset + self.size)
        with entry:
            return os.pread(entry.fileno(), self.size, self.offset)

    def stamp(self) -> str:
        return f"{self.shard.stamp()} {self.offset}"

    def fetch(self) -> None:
        if self.cache:
            cached_copy(self.shard, self.cache).close()


def cached_copy(shard: Shard, cache: ShardCache) -> BinaryIO:
    def content() -> Iterator[bytes]:
        return (data for _, data in shard.download([(0, shard.size)]))

    return cache.fetch(shard.stamp(), shard.size, content)


@dataclass(frozen=True, slots=True)
class ArrowCell(StoredImage):
    shard: Shard
    column: str
    row: int

    def read(self) -> bytes:
        value = mapped_table(self.shard).column(self.column)[self.row].as_py()
        return (value["bytes"] if isinstance(value, dict) else value) or b""

    def stamp(self) -> str:
        return f"{self.shard.stamp()} {self.column} {self.row}"


@functools.cache
def mapped_table(shard: Shard) -> pa.Table:
    with pa.memory_map(shard.path) as mapped:
        return pa.ipc.open_stream(mapped).read_all()


@dataclass(frozen=True, slots=True)
class ParquetCell(StoredImage):
    """Parquet cannot give one row, so the images of its whole block of row groups are decoded into the cache."""

    shard: Shard
    groups: range
    columns: tuple[str, ...]
    block_size: int
    cache: ShardCache
    footers: Path
    column: int
    row: int

    def stamp(self) -> str:
        return f"{self._block_stamp()} {self.column} {self.row}"

    def _block_stamp(self) -> str:
        return f"{self.shard.stamp()} {self.groups} {self.columns}"

    def read(self) -> bytes:
        with self.cache.fetch(self._block_stamp(), self.block_size, self._decoded) as entry:
            number, end = self.row * len(self.columns) + self.column, os.fstat(entry.fileno()).st_size
            start, length = _PLACE.unpack(os.pread(entry.fileno(), _PLACE.size, end - (number + 1) * _PLACE.size))
            return os.pread(entry.fileno(), length, start)

    def _decoded(self) -> Iterator[bytes]:
        """The images, and then the start and length of each, the first one's last."""
        places, written = [], 0
        for cells in image_cells(self.shard, self.groups, self.columns, self.footers):
            places.append(batch := np.zeros((len(cells[0]), len(cells), 2), "<i8"))
            for column, values in enumerate(cells):
                offsets = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1]
                batch[:, column, 0], batch[:, column, 1] = written + offsets[:-1] - offsets[0], np.diff(offsets)
                written += offsets[-1] - offsets[0]
                yield bytes(memoryview(values.buffers()[2] or b"")[offsets[0] : offsets[-1]])
        yield np.concatenate(places).reshape(-1, 2)[::-1].tobytes()


def decoded_size(image_bytes: int, cells: int) -> int:
    return image_bytes + cells * _PLACE.size


def image_bytes(column: Any) -> Any:
    """Null where a cell holds none."""
    if pa.types.is_struct(column.type):
        column = pc.struct_field(column, "bytes")
    return column.cast(pa.large_binary()) if is_binary(column.type) else pa.nulls(len(column), pa.large_binary())


def is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def image_cells(shard: Shard, groups: range, columns: Sequence[str], footers: Path) -> Iterator[list[pa.Array]]:
    """A few rows at a time. A damaged file raises ValueError, as a damaged image does."""
    try:
        file = open_parquet(shard, groups, columns, footers)
        for batch in file.iter_batches(_ROWS_AT_ONCE, groups, columns, use_threads=False):
            yield [image_bytes(batch[column]) for column in columns]
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{shard} is damaged or gone: {error}") from None


def open_parquet(shard: Shard, groups: range, columns: Sequence[str], footers: Path) -> pq.ParquetFile:
    """Of a remote file, it downloads just these parts. A column may be a leaf, such as `image.path`."""
    metadata, source = footer(shard, footers), shard.path
    if shard.is_remote:
        copy = mmap.mmap(-1, shard.size, mmap.MAP_PRIVATE)  # pages that are never written take no memory
        for at, data in shard.download(_ranges(metadata, groups, columns)):
            copy[at : at + len(data)] = data
        source = pa.BufferReader(copy)
    return pq.ParquetFile(source, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


def leaves(metadata: pq.FileMetaData, columns: Sequence[str]) -> list[int]:
    paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    return [at for at, path in enumerate(paths) if any(f"{path}.".startswith(f"{name}.") for name in columns)]


def _ranges(metadata: pq.FileMetaData, groups: range, columns: Sequence[str]) -> list[Range]:
    ranges: list[Range] = []
    wanted = leaves(metadata, columns)
    for chunk in (metadata.row_group(group).column(at) for group in groups for at in wanted):
        start = min(filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0)
        stop = start + chunk.total_compressed_size
        if ranges and 0 <= start - ranges[-1][1] <= min(_LARGEST_GAP, chunk.total_compressed_size):
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges


@functools.lru_cache(maxsize=256)
def footer(shard: Shard, folder: Path) -> pq.FileMetaData:
    """A remote file's is kept in `folder`, since every loader worker needs it."""
    return pq.read_metadata(pa.BufferReader(footer_bytes(shard, folder)))


def footer_bytes(shard: Shard, folder: Path) -> bytes:
    file = folder / f"{digest(shard.stamp())}.footer"
    if shard.is_remote and file.exists():
        return file.read_bytes()
    end = shard.read(max(0, shard.size - 8), shard.size)
    if end[4:] != b"PAR1" or (length := int.from_bytes(end[:4], "little")) > shard.size - 12:
        raise ValueError("it is not a whole Parquet file")
    content = b"PAR1" + shard.read(shard.size - 8 - length, shard.size)
    if shard.is_remote:
        with contextlib.suppress(OSError):
            write_atomically(file, content)
    return content

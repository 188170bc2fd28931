"""Images inside shards. A block is what is fetched as a whole: a tar file, or one column of some rows of a table."""

import functools
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.data import peers
from trainer.data.index_files import cache_folder
from trainer.data.records import StoredImage
from trainer.data.settings import DataConfig
from trainer.data.shards import Range, Shard, ShardCache
from trainer.errors import InputError
from trainer.storage.urls import store_errors

_BYTES_AT_ONCE = 32 << 20
_LARGEST_GAP = 8 << 10
"""Between two ranges of a file that are fetched as one."""


def shard_cache(config: DataConfig) -> ShardCache:
    return ShardCache(cache_folder(config, "shards"), config.shard_cache_bytes)


@dataclass(frozen=True)
class Cell(StoredImage):
    block: "TarBlock | ParquetBlock | ArrowBlock"
    place: Any
    shard_number: int
    config: DataConfig

    def read(self) -> bytes:
        job = functools.partial(self.block.read, self.place)
        return peers.on_owner(self.shard_number, job, self.config) if self.block.shard.is_remote else job(self.config)


@dataclass(frozen=True)
class TarBlock:
    shard: Shard

    def read(self, place: Range, config: DataConfig) -> bytes:
        entry = shard_cache(config).open(self.shard.stamp()) if self.shard.is_remote else None
        if not entry:
            return self.shard.read(*place)
        with entry:
            return os.pread(entry.fileno(), place[1] - place[0], place[0])

    def fetch(self, config: DataConfig) -> None:
        self.open(config).close()

    def open(self, config: DataConfig) -> IO[bytes]:
        """The whole file, on this node's disk."""
        shard, cache = self.shard, shard_cache(config)
        if not shard.is_remote:
            return open(shard.path, "rb")  # noqa: PTH123
        content = (data for _, data in shard.download([(0, shard.size)]))
        if shard.size <= cache.limit:
            return cache.fetch(shard.stamp(), shard.size, content)
        with store_errors(f"Cannot write to the cache {cache.folder}"):
            copy = tempfile.TemporaryFile(dir=cache.folder)  # noqa: SIM115 (the caller closes it)
            copy.writelines(content)
            copy.flush()
        return copy


@dataclass(frozen=True)
class ParquetBlock:
    """Parquet cannot give one row, so all of the block's images are decoded into the cache."""

    shard: Shard
    size: int
    groups: range
    column: str
    is_bounded: bool = True

    def read(self, index: int, config: DataConfig) -> bytes:
        with self.open(config) as entry:
            mapped = pa.py_buffer(mmap.mmap(entry.fileno(), 0, access=mmap.ACCESS_READ))
        return pa.ipc.open_stream(mapped).read_all()[0][index].as_py() or b""

    def open(self, config: DataConfig, file: pq.ParquetFile | None = None) -> IO[bytes]:
        """`file` has the block at hand."""
        cache = shard_cache(config) if self.is_bounded else ShardCache(cache_folder(config, "datasets/decoded"))
        return cache.fetch(f"{self.shard.stamp()} {self.groups} {self.column} cells", self.size, self._stream(file))

    def _stream(self, file: pq.ParquetFile | None) -> Iterator[Any]:
        schema = pa.schema({"image": pa.large_binary()})
        yield schema.serialize()
        with store_errors(f"{self.shard} is damaged or gone", InputError):
            file = file or open_parquet(self.shard, self.groups, [self.column])
            for batch in batches_of(file, self.groups, [self.column]):
                yield pa.record_batch([image_part(batch[0], "bytes")], schema).serialize()


@dataclass(frozen=True)
class ArrowBlock:
    shard: Shard
    column: str

    def read(self, index: int, config: DataConfig) -> bytes:
        return _mapped_images(self)[index].as_py() or b""


@functools.cache
def _mapped_images(block: ArrowBlock) -> pa.ChunkedArray:
    return image_part(mapped_table(block.shard)[block.column], "bytes")


def mapped_table(shard: Shard) -> pa.Table:
    with pa.memory_map(shard.path) as mapped:
        return pa.ipc.open_stream(mapped).read_all()


def is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def image_part(column: Any, part: str) -> Any:
    """The `bytes` or the `path` of each image of a column, whose rows may hold lists. Null where it has none."""
    if is_list(column.type):
        column = pc.list_flatten(column)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_struct(column.type) and part in column.type.names:
        column = pc.struct_field(column, part)
    has_part = is_binary(column.type) if part == "bytes" else is_text(column.type)
    return column.cast(pa.large_binary()) if has_part else pa.nulls(len(column), pa.large_binary())


def batches_of(file: pq.ParquetFile, groups: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """One row group may be larger than the memory."""
    first = file.metadata.row_group(groups[0])
    rows = max(1, _BYTES_AT_ONCE * first.num_rows // max(1, first.total_byte_size))
    return file.iter_batches(rows, groups, columns, use_threads=False)


def open_parquet(shard: Shard, groups: range, columns: Sequence[str]) -> pq.ParquetFile:
    """Of a remote file, it downloads just these parts."""
    metadata, source = footer(shard)[0], shard.path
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
def footer(shard: Shard) -> tuple[pq.FileMetaData, bytes]:
    """Read here, since pyarrow would download more than the footer."""
    end = shard.read(max(0, shard.size - 8), shard.size)
    length = int.from_bytes(end[:4], "little")
    if end[4:] != b"PAR1" or length > shard.size - 12:
        raise ValueError("it is not a whole Parquet file")
    content = b"PAR1" + shard.read(shard.size - 8 - length, shard.size)
    return pq.read_metadata(pa.BufferReader(content)), content

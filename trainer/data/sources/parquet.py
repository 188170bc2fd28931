"""Reads all but the images from Parquet and Arrow files: the captions, the paths, and what decides a row's fate."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.data import images, index_files, shard_images
from trainer.data.rows import Layout
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.data.sources import splits
from trainer.data.sources.tables import HAS_LABEL, Columns, choose_columns
from trainer.errors import InputError
from trainer.storage.files import digest

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 10_000
"""Row groups are joined into blocks of up to this much."""
_FOOTERS_AT_ONCE = 16
_BYTES_OF_NO_IMAGE = 32


class Tables:
    """`rows` has `caption`, `held_N` and `path_N` for each image column, and perhaps `split`, `status` and labels."""

    def __init__(self, shards: Sequence[Shard], name: object, config: DataConfig, form: str) -> None:
        self._name, self._config, self._footers = name, config, index_files.cache_folder(config, "index/shards")
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE if shards[0].is_remote else 1) as pool:
            schemas, blocks, digests = zip(*pool.map(self._outline, shards, [form] * len(shards)), strict=True)
        self.columns, self.classes = self._columns(schemas[0]), _class_names(schemas[0])
        for shard, schema in zip(shards, schemas, strict=True):
            if (other := self._columns(schema)) != self.columns:
                found, wanted = ([name for name in astuple(each) if name] for each in (other, self.columns))
                raise InputError(f"{shard} has the columns {found}, unlike {shards[0]}, which has {wanted}.")
        self.layout = Layout(form, str(name), list(map(astuple, shards)), [], self.columns.images, digest(str(digests)))
        count = 0
        for number, own in enumerate(blocks):
            for size, rows, *groups in own:
                self.layout.blocks.append((number, size, count, *groups))
                count += rows
        self.bytes = sum(block[1] for block in self.layout.blocks)
        self.is_checked_late = config.is_checked_late(count, self.bytes)
        self._needs_sizes = self.is_checked_late and config.buckets
        self._blocks = dict(zip(shards, blocks, strict=True))
        scan = self._scan_parquet if form == "parquet" else self._scan_arrow
        scans = index_files.scan_all(shards, scan, (self.columns, self.is_checked_late, self._needs_sizes), config)
        with _reading(name):
            self.rows = pa.concat_tables([table for table, _ in scans], promote_options="permissive")

    def _columns(self, schema: pa.Schema) -> Columns:
        columns = choose_columns(schema.names, self._name, self._config)
        for name in columns.images:
            kind = schema.field(name).type
            is_pair = pa.types.is_struct(kind) and {"bytes", "path"} <= {field.name for field in kind}
            if not (is_pair or shard_images.is_binary(kind) or is_text(kind)):
                raise InputError(
                    f"{self._name}: {name} holds {kind}, not images or their paths. Set data.image_column."
                )
        return columns

    def _outline(self, shard: Shard, form: str) -> tuple[pa.Schema, list[list[int]], str]:
        """Its schema; the bytes, rows and row groups of its blocks; and a digest that stands for its images."""
        with _reading(shard):
            if form == "arrow":
                table = shard_images.mapped_table(shard)
                return table.schema, [[0, len(table)]], str(shard.size)
            metadata = shard_images.footer(shard, self._footers)
            schema = metadata.schema.to_arrow_schema()
            content = digest(shard_images.footer_bytes(shard, self._footers))
        names = self._columns(schema).images
        leaves = shard_images.leaves(metadata, [name for name in names if not is_text(schema.field(name).type)])
        blocks: list[list[int]] = []
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            size = sum(group.column(at).total_uncompressed_size for at in leaves)
            size = shard_images.decoded_size(size, group.num_rows * len(names)) if leaves else 0
            if not blocks or blocks[-1][0] + size > _BLOCK_BYTES or blocks[-1][1] + group.num_rows > _BLOCK_ROWS:
                blocks.append([0, 0, number, number])
            blocks[-1] = [blocks[-1][0] + size, blocks[-1][1] + group.num_rows, blocks[-1][2], number + 1]
        return schema.with_metadata(metadata.metadata), blocks, content

    def _others(self, schema: pa.Schema) -> dict[str, str]:
        """The columns that are copied, by their new names."""
        columns = self.columns
        named = {"caption": columns.caption, "split": splits.column_of(schema.names), "status": "status"}
        named |= {"label": columns.label, HAS_LABEL: HAS_LABEL} if columns.label else {}
        sides = [name for name in schema.names if name.lower() in ("width", "height")]
        if self._needs_sizes and len(sides) == 2 and all(_is_number(schema.field(name).type) for name in sides):
            named |= {name.lower(): name for name in sides}
        return {new: old for new, old in named.items() if old and old in schema.names}

    def _scan_arrow(self, shard: Shard) -> index_files.Scan:
        table = shard_images.mapped_table(shard)
        rows = {new: table[old] for new, old in self._others(table.schema).items()}
        for at, name in enumerate(self.columns.images):
            rows[f"held_{at}"] = shard_images.image_bytes(table[name]).is_valid()
            rows[f"path_{at}"] = _paths(table[name])
        if self._needs_sizes and "width" not in rows:
            rows |= _sizes(map(shard_images.image_bytes, table[self.columns.image].chunks))
        return pa.table(rows), {}

    def _scan_parquet(self, shard: Shard) -> index_files.Scan:
        metadata, names = shard_images.footer(shard, self._footers), self.columns.images
        schema, groups = metadata.schema.to_arrow_schema(), range(metadata.num_row_groups)
        others, kinds = self._others(schema), {name: schema.field(name).type for name in names}
        paths = [
            f"{n}.path" if pa.types.is_struct(kind) else n
            for n, kind in kinds.items()
            if not shard_images.is_binary(kind)
        ]
        wanted = list(dict.fromkeys([*others.values(), *paths]))
        with _reading(shard):
            table = shard_images.open_parquet(shard, groups, wanted, self._footers).read(wanted, use_threads=False)
            rows = {new: table[old] for new, old in others.items()}
            for at, name in enumerate(names):
                is_bytes = shard_images.is_binary(kinds[name])
                rows[f"path_{at}"] = pa.nulls(metadata.num_rows, pa.large_string()) if is_bytes else _paths(table[name])
                rows[f"held_{at}"] = pa.array(self._held(shard, metadata, name, kinds[name]))
            if self._needs_sizes and "width" not in rows:
                rows |= _sizes(self._cells(shard, names[0]))
        return pa.table(rows), {}

    def _cells(self, shard: Shard, name: str) -> Iterator[pa.Array]:
        for _, _, *groups in self._blocks[shard]:
            yield from (cells[0] for cells in shard_images.image_cells(shard, range(*groups), [name], self._footers))

    def _held(self, shard: Shard, metadata: pq.FileMetaData, name: str, kind: pa.DataType) -> np.ndarray:
        """Whether each cell holds an image. The footer usually says; if not, large data is taken on trust."""
        if is_text(kind):
            return np.zeros(metadata.num_rows, bool)
        [leaf] = shard_images.leaves(metadata, [f"{name}.bytes" if pa.types.is_struct(kind) else name])
        held = [np.zeros(0, bool)]
        for number in range(metadata.num_row_groups):
            count, chunk = metadata.row_group(number).num_rows, metadata.row_group(number).column(leaf)
            nulls = chunk.statistics.null_count if chunk.is_stats_set else None
            is_trusted = self.is_checked_late and chunk.total_compressed_size > count * _BYTES_OF_NO_IMAGE
            if nulls in (0, count) or is_trusted:
                held.append(np.full(count, nulls != count))
            else:
                cells = shard_images.image_cells(shard, range(number, number + 1), [name], self._footers)
                held += [values.is_valid().to_numpy(zero_copy_only=False) for [values] in cells]
        return np.concatenate(held)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the data set {what}: {' '.join(str(error).split())[:400]}") from None


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _paths(column: pa.ChunkedArray) -> Any:
    if shard_images.is_binary(column.type):
        return pa.nulls(len(column), pa.large_string())
    return (pc.struct_field(column, "path") if pa.types.is_struct(column.type) else column).cast(pa.large_string())


def _sizes(cells: Iterator[pa.Array]) -> dict[str, np.ndarray]:
    """0 where a cell holds no image."""
    sizes = [images.size_of(data) if data else (0, 0) for values in cells for data in values.to_pylist()]
    return dict(zip(("width", "height"), np.array(sizes, np.int32).reshape(-1, 2).T.copy(), strict=True))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of the columns that `datasets` wrote as a ClassLabel."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return {}

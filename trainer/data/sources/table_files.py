"""Parquet files, and the Arrow files of `datasets`: their blocks, and one pass over their rows and images."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data import blocks, index_files
from trainer.data.columns import concatenated
from trainer.data.examination import Examiner
from trainer.data.index_files import Notes, Scan
from trainer.data.listing import Layout
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.errors import InputError, suggest
from trainer.storage.files import digest, replacing

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 10_000
"""Row groups are joined into blocks of up to this much."""
_BYTES_A_CELL = 16
_FOOTERS_AT_ONCE = 16
Read = Callable[[pa.RecordBatch, list[dict[str, pa.Array]], int], Scan]
"""Takes some rows, the media fields and `path` of each image column, and the number of the first row in its file."""


@dataclass(frozen=True)
class Pass:
    """What is read of each shard."""

    columns: Sequence[str] | None
    """Beside the images. None is all."""
    examiners: Sequence[Examiner]
    read: Read


class TableFiles:
    def __init__(
        self, shards: Sequence[Shard], form: str, name: str, images_of: Callable[[pa.Schema], list[str]]
    ) -> None:
        """`images_of` names the columns that hold images."""
        self.shards, self.layout = shards, Layout(form, name, list(map(astuple, shards)))
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE if shards[0].is_remote else 1) as pool:
            outlines = list(pool.map(functools.partial(_outline, form, images_of), shards))
        self.schemas, self._blocks, counts, footers = zip(*outlines, strict=True)
        self.layout.columns = images_of(self.schemas[0])
        for shard, schema in zip(shards, self.schemas, strict=True):
            if (own := images_of(schema)) != self.layout.columns:
                raise InputError(f"{shard} has images in {own}, and {shards[0]} in {self.layout.columns}.")
        self.layout.blocks = [(number, *block) for number, own in enumerate(self._blocks) for block in own]
        self.rows, self.bytes = sum(counts), sum(block[1] for block in self.layout.blocks)
        self.footer_digest = digest(str(footers))
        if not self.rows:
            raise InputError(f"{shards[0] if len(shards) == 1 else name} has no rows.")

    def scan(self, work: Pass, config: DataConfig) -> tuple[pa.Table, list[list[Notes]]]:
        """The rows that `work.read` gives, each with its `block`, and its notes, by shard."""
        form, images = self.layout.form, self.layout.columns
        pairs = zip(self.shards, self._blocks, strict=True)
        jobs = [functools.partial(_scan, form, shard, own, images, work) for shard, own in pairs]
        scans = index_files.scan_shards(self.shards, jobs, (form, images, work), config)
        counts = [count for _, notes in scans for count in notes["counts"]]
        with _reading(self.layout.root):
            table = concatenated(part for part, _ in scans if part.num_columns)
        table = table.append_column("block", pa.array(np.repeat(np.arange(len(counts), dtype=np.int32), counts)))
        return table, [notes["notes"] for _, notes in scans]


def _outline(
    form: str, images_of: Callable[[pa.Schema], list[str]], shard: Shard
) -> tuple[pa.Schema, list[list[int]], int, str]:
    """Its schema; the bytes and row groups of each block; its number of rows; and a digest of its footer."""
    with _reading(shard):
        if form == "arrow":
            table = blocks.mapped_table(shard)
            return table.schema, [[0, 0, 0]], len(table), str(shard.size)
        metadata, content = blocks.footer(shard)
        schema = metadata.schema.to_arrow_schema().with_metadata(metadata.metadata)
    names = images_of(schema)
    leaves = blocks.leaves(metadata, [name for name in names if not blocks.is_text(schema.field(name).type)])
    found: list[list[int]] = []
    rows = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(at).total_uncompressed_size for at in leaves)
        size += group.num_rows * len(names) * _BYTES_A_CELL * bool(leaves)
        if not found or found[-1][0] + size > _BLOCK_BYTES or rows + group.num_rows > _BLOCK_ROWS:
            found.append([0, number, number])
            rows = 0
        found[-1] = [found[-1][0] + size, found[-1][1], number + 1]
        rows += group.num_rows
    return schema, found, metadata.num_rows, digest(content)


def _scan(form: str, shard: Shard, own: list[list[int]], images: list[str], work: Pass, config: DataConfig) -> Scan:
    parts, notes, counts, first_row = [], [], [], 0
    with _reading(shard):
        for size, *span in own:
            counts.append(0)
            firsts = [0] * len(images)
            for batch in _batches(form, shard, size, range(*span), images, work, config):
                media = [_media(batch[name], at, firsts[at], work.examiners[at]) for at, name in enumerate(images)]
                part, note = work.read(batch, media, first_row)
                parts.append(part)
                notes += [note] * bool(note)
                counts[-1] += len(part)
                firsts = [first + len(fields["index"]) for first, fields in zip(firsts, media, strict=True)]
                first_row += len(batch)
        return concatenated(parts) if parts else pa.table({}), {"notes": notes, "counts": counts}


def _batches(
    form: str, shard: Shard, size: int, groups: range, images: list[str], work: Pass, config: DataConfig
) -> Iterator[pa.RecordBatch]:
    if form == "arrow":
        yield from blocks.mapped_table(shard).to_batches()
        return
    names = blocks.footer(shard)[0].schema.to_arrow_schema().names
    columns = [name for name in names if work.columns is None or name in (*work.columns, *images)]
    file = blocks.open_parquet(shard, groups, columns)
    yield from blocks.batches_of(file, groups, columns)
    for name in images if shard.is_remote and size else ():  # the first epoch then downloads nothing
        blocks.ParquetBlock(shard, size // len(images), groups, name).open(config, file).close()


def _media(cells: pa.Array, column: int, first: int, examiner: Examiner) -> dict[str, pa.Array]:
    contents = blocks.image_part(cells, "bytes")
    return {
        "column": pa.array(np.full(len(contents), column, np.int8)),
        "index": pa.array(np.arange(first, first + len(contents), dtype=np.int32)),
        "path": blocks.image_part(cells, "path"),
        **examiner.of_array(contents),
    }


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the data set {what}: {' '.join(str(error).split())[:400]}") from None


@contextlib.contextmanager
def datasets_library(what: object) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(f"Reading {what} needs the datasets library: pip install datasets") from None
    datasets.disable_progress_bars()
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # Arrow, the HTTP client and `datasets` each have their own
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(f"Cannot read the data set {what}: {reason}") from None


def saved_shards(folder: Path, config: DataConfig) -> tuple[list[Shard], bool]:
    """Of the data set that `save_to_disk` wrote, and whether that has splits."""
    for file in (file for pattern in ("*.arrow", "*.json") for file in folder.rglob(pattern)):
        index_files.watch(file)
        if not file.is_file():
            raise InputError(f"{file} is not a regular file.")
    with datasets_library(folder) as datasets:
        saved = datasets.load_from_disk(str(folder))
    if not isinstance(saved, dict):
        return _shards_of(saved, config), False
    if config.split not in saved:
        raise InputError(f"data.split: {folder} has no split '{config.split}'. {suggest(config.split, saved)}")
    return _shards_of(saved[config.split], config), True


def downloaded_shards(name: str, config: DataConfig) -> list[Shard]:
    """Downloads all of a hub's data set."""
    with datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        return _shards_of(datasets.load_dataset(name, config.subset, split=config.split), config)


def _shards_of(dataset: Any, config: DataConfig) -> list[Shard]:
    shards = [Shard.on_disk(file["filename"]) for file in dataset.cache_files]
    if shards and sum(len(blocks.mapped_table(shard)) for shard in shards) == len(dataset.data):
        return shards
    # It is in memory, or a slice such as train[:100].
    file = index_files.cache_folder(config, "datasets") / f"{dataset._fingerprint}.arrow"
    if not file.exists():
        with replacing(file) as temporary, pa.ipc.new_stream(str(temporary), dataset.data.schema) as writer:
            writer.write_table(dataset.data.table)
    return [Shard.on_disk(file)]

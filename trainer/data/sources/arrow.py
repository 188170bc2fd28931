"""Tables that hold captioned images. Nothing here loops over plain rows."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from trainer.data import index_files
from trainer.data.blocks import is_binary, is_text
from trainer.data.columns import CAPTIONS, by_file_name, fields_of, folders_of, in_role, names_array, texts_of
from trainer.data.listing import COLUMN_OPTIONS, Listing, Request
from trainer.data.shards import Shard
from trainer.data.sources import splits, table_files
from trainer.data.sources.table_files import Pass, TableFiles
from trainer.data.sources.tables import HAS_LABEL, Columns, choose_columns, chosen_first, unread_clip_column
from trainer.data.sources.tree import Tree
from trainer.errors import InputError

Finder = Callable[[str, str], str | None]
"""Takes a path in a row and the row's place, and returns the file."""
_NOT_BLANK = r"[^\s\pZ\x0b\x1c-\x1f\x85\x{feff}]"


def _inside(folder: Path, request: Request) -> Finder:
    """The folder is listed only if a row names a file."""
    tree = cache(lambda: Tree(folder, request.reserved, with_clips=bool(request.config.frames)))
    return lambda written, where: tree().find(written, "", where, follow_links=request.config.follow_links)


def _refuse_path(written: str, where: str) -> None:
    raise InputError(f"{where} names the file {written}. Remote Parquet must hold the images themselves.")


def list_parquet(shards: Sequence[Shard], root: str, request: Request, *, is_one_split: bool) -> Listing:
    find = _refuse_path if shards[0].is_remote else _inside(Path(root), request)
    return _Lister(shards, "parquet", root, request).list(f"{len(shards)} Parquet file(s)", find, is_one_split)


def list_saved(folder: Path, request: Request) -> Listing:
    shards, has_splits = table_files.saved_shards(folder, request.config)
    return _Lister(shards, "arrow", str(folder), request).list("Arrow data set", _inside(folder, request), has_splits)


def list_hub(name: str, request: Request) -> Listing:
    shards = table_files.downloaded_shards(name, request.config)
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    homes = Path(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}").resolve(), Path(HF_DATASETS_CACHE).resolve()

    def find(written: str, where: str) -> str | None:
        if not any(map(Path(os.path.realpath(written)).is_relative_to, homes)):
            raise InputError(f"{where}: '{written}' is not one of the data set's downloaded files.")
        return str(Path(written).absolute()) if Path(written).is_file() else None

    return _Lister(shards, "arrow", name, request).list("hub data set", find, True).reading(subset=True)


@dataclass(frozen=True)
class _Copy:
    """Of a shard, all that decides the fate of its rows. The image columns are numbered, since pairs may be swapped."""

    names: dict[str, str]

    def __call__(self, batch: pa.RecordBatch, media: list[dict[str, pa.Array]], first_row: int) -> index_files.Scan:
        columns = {new: _plain(batch[old]) for new, old in self.names.items() if old in batch.schema.names}
        columns["row"] = pa.array(np.arange(first_row, first_row + len(batch), dtype=np.int32))
        for number, fields in enumerate(media):
            columns |= in_role(number, fields)
        return pa.table(columns), {}


class _Lister:
    def __init__(self, shards: Sequence[Shard], form: str, root: str, request: Request) -> None:
        self._request, self._config = request, request.config
        self._name = str(shards[0]) if len(shards) == 1 and form == "parquet" else root
        self._files = files = TableFiles(shards, form, root, lambda schema: self._columns_of(schema).images)
        self._columns = self._columns_of(files.schemas[0])
        for shard, schema in zip(shards, files.schemas, strict=True):
            if (other := self._columns_of(schema)) != self._columns:
                found, wanted = ([name for name in astuple(each) if name] for each in (other, self._columns))
                raise InputError(f"{shard} has the columns {found}, unlike {shards[0]}, which has {wanted}.")

    def _columns_of(self, schema: pa.Schema) -> Columns:
        columns = choose_columns(schema.names, self._name, self._config)
        for name in columns.images:
            kind = schema.field(name).type
            is_pair = pa.types.is_struct(kind) and {"bytes", "path"} <= set(kind.names)
            if not (is_pair or is_binary(kind) or is_text(kind)):
                raise InputError(
                    f"{self._name}: {name} holds {kind}, not images or their paths. Set data.image_column."
                )
        return columns

    def list(self, kind: str, find: Finder, is_one_split: bool) -> Listing:
        files, config, columns = self._files, self._config, self._columns
        is_late = config.is_checked_late(files.rows, files.bytes)
        roles = ["image", *["second"] * bool(columns.conditioning or columns.rejected), *["mask"] * bool(columns.mask)]
        copy = _Copy(self._copied(files.schemas[0], is_late))
        examiners = [self._request.examiner(role, is_late=is_late) for role in roles]
        table, _ = files.scan(Pass(list(copy.names.values()), examiners, copy), config)
        self._listing = listing = Listing(kind, files.layout, table, is_late, options={*COLUMN_OPTIONS})
        listing.warnings += unread_clip_column(files.schemas[0].names, columns, self._name, config)
        self._table, self._paths, self._kept = table, table["0.path"].fill_null(b""), np.ones(len(table), bool)
        if "status" in table.column_names:  # img2dataset keeps a row for each failed download
            failed = _each(table["status"], lambda cells: [str(cell).startswith("failed_to_") for cell in cells])
            self._leave_out(failed, "failed download(s)")
        if not is_one_split:
            self._leave_out(~self._in_split(), f"row(s) {splits.reason(config.split)}")
        is_swapped = self._judge_pairs()
        candidates = self._kept.copy()
        media = [self._media(number, candidates, find, is_late) for number in range(len(roles))]
        sizes = {side: table[side] for side in ("width", "height") if side in table.column_names}
        if is_swapped.any() and config.version == 1 and is_late and config.buckets:  # that run went by the first
            sizes = sizes or {side: table[f"0.{side}"] for side in ("width", "height")}
        if is_swapped.any():
            media[:2] = [_either(is_swapped, media[1], media[0]), _either(is_swapped, media[0], media[1])]
        rows = {"row": table["row"], "block": table["block"], "captions": self._captions()}
        for role, fields in zip(roles, media, strict=True):
            rows |= in_role(role, fields)
        for side, values in sizes.items():
            rows[side] = np.nan_to_num(values.to_numpy()).clip(0, 2**31 - 1).astype(np.int32)
        table, paths = pa.table(rows), self._paths
        if not self._kept.all():
            table, paths = table.filter(pa.array(self._kept)), paths.filter(pa.array(self._kept))
        if not config.is_shuffled_by_blocks(files.bytes) and pc.min(pc.binary_length(paths)).as_py():
            table = by_file_name(table, paths)
        listing.table, listing.released_digest = table, files.footer_digest
        return listing.reading(split=is_one_split)

    def _copied(self, schema: pa.Schema, is_late: bool) -> dict[str, str]:
        """The columns beside the images, by their new names."""
        columns, config = self._columns, self._config
        named = {"caption": columns.caption, "split": splits.column_of(schema.names), "status": "status"}
        named |= {"label": columns.label, HAS_LABEL: HAS_LABEL} if columns.label else {}
        sides = [each for each in schema if each.name.lower() in ("width", "height")]
        has_sizes = len(sides) == 2 and all(pa.types.is_integer(s.type) or pa.types.is_floating(s.type) for s in sides)
        if config.version == 1 and is_late and config.buckets and has_sizes:  # they chose that run's buckets
            named |= {side.name.lower(): side.name for side in sides}
        return {new: old for new, old in named.items() if old}

    def _leave_out(self, marked: np.ndarray, reason: str) -> None:
        places = np.flatnonzero(marked & self._kept)
        paths, rows = texts_of(self._paths.take(places)), self._table["row"].take(places).to_pylist()
        self._listing.left_out[reason] += [path or f"row {row + 1}" for path, row in zip(paths, rows, strict=True)]
        self._kept &= ~marked

    def _in_split(self) -> np.ndarray:
        split, table = self._config.split, self._table
        cells = table["split"] if "split" in table.column_names else pa.nulls(0)
        if is_text(cells.type) and splits.of_rows(cells.unique().to_pylist(), split, self._name):
            self._listing.reading(split=True)
            return _each(cells, lambda unique: splits.of_rows(unique, split, self._name))
        folders = folders_of(self._paths)
        relative = ["" if folder.startswith("/") else folder for folder in texts_of(folders.dictionary)]
        found = splits.SplitFolders(relative, split, self._name)
        self._listing.reading(split=bool(found))
        return np.array([not found.excludes(folder) for folder in relative], bool)[folders.indices.to_numpy()]

    def _judge_pairs(self) -> np.ndarray:
        """Whether the second image of each row is the chosen one."""
        is_swapped, label = np.zeros(len(self._table), bool), self._columns.label
        if label:
            names = [name for name in ("label", HAS_LABEL, "row", "block") if name in self._table.column_names]
            rows = self._table.select(names).rename_columns([label, *names[1:]]).to_pylist()
            for at in np.flatnonzero(self._kept).tolist():
                order = chosen_first(rows[at], label, self._files.layout.name_of(rows[at]), self._listing)
                self._kept[at], is_swapped[at] = bool(order), bool(order and order.step == -1)
        return is_swapped

    def _media(self, number: int, candidates: np.ndarray, find: Finder, is_late: bool) -> dict[str, Any]:
        """A cell that holds no image may name a file."""
        fields = fields_of(number, self._table)
        paths, is_held = fields.pop("path"), fields["digest"].is_valid().to_numpy()
        if self._config.version == 1 and is_late:  # that run took an empty cell among full ones for a damaged image
            blocks = self._table["block"].to_numpy()
            is_held = np.isin(blocks, blocks[is_held])
            fields["digest"] = pc.if_else(is_held, fields["digest"].fill_null(xxh3_128_digest(b"")), None)
        places = np.flatnonzero(candidates & ~is_held)
        if not len(places):
            return fields
        files: list[str | None] = [None] * len(is_held)
        rows = self._table.select(["row", "block"]).take(places).to_pylist()
        for at, row, path in zip(places.tolist(), rows, texts_of(paths.take(places)), strict=True):
            where = self._files.layout.name_of(row)
            files[at] = find(path, where) if path else None
            if not files[at]:
                reason = f"{path} is not there" if path else f"no {self._columns.images[number]}"
                self._listing.missing.append(f"{where} ({reason})")
                self._kept[at] = False
        return fields | {"file": names_array(files)}

    def _captions(self) -> pa.ChunkedArray:
        columns, count = self._columns, len(self._table)
        texts = self._table["caption"] if columns.caption else pa.chunked_array([pa.nulls(count, pa.large_string())])
        if classes := _class_names(self._files.schemas[0]).get(str(columns.caption)):
            is_class = pc.and_(pc.greater_equal(texts, 0), pc.less(texts, len(classes)))
            texts = pa.array(classes, pa.large_string()).take(pc.if_else(is_class, texts, None))
        if is_text(texts.type):
            return pa.chunked_array(map(_as_lists, texts.chunks), CAPTIONS)
        cells, rows = texts.to_pylist(), self._table.select(["row", "block"]).to_pylist()
        self._listing.warnings += columns.warnings(cells, self._name)
        found = [
            columns.captions({str(columns.caption): cell}, self._files.layout.name_of(row), self._config)
            if kept
            else ()
            for cell, row, kept in zip(cells, rows, self._kept, strict=True)
        ]
        return pa.chunked_array([found], CAPTIONS)


def _as_lists(texts: pa.Array) -> pa.Array:
    has_text = pc.match_substring_regex(texts, _NOT_BLANK).fill_null(False)
    offsets = np.concatenate([[0], np.cumsum(has_text.to_numpy(zero_copy_only=False))])
    return pa.LargeListArray.from_arrays(offsets, texts if offsets[-1] == len(texts) else texts.filter(has_text))


def _plain(column: pa.Array) -> pa.Array:
    """Not as pandas writes categories."""
    column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    return column.cast(pa.large_string()) if is_text(column.type) else column


def _each(cells: pa.ChunkedArray, judge: Callable[[list[Any]], Any]) -> np.ndarray:
    """A verdict for each row, from one for each distinct text. Other types of cell have none."""
    if not is_text(cells.type):
        return np.zeros(len(cells), bool)
    encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.array(judge(encoded.dictionary.to_pylist()), bool)[encoded.indices.to_numpy()]


def _either(condition: np.ndarray, yes: dict[str, Any], no: dict[str, Any]) -> dict[str, Any]:
    return {key: pc.if_else(condition, yes.get(key), no.get(key)) for key in yes | no}


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of the columns that `datasets` wrote as a ClassLabel."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return {}

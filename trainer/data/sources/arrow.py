"""Tables that hold images: Parquet files, and the Arrow files of `datasets`. Nothing here loops over plain rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data import index_files
from trainer.data.records import COLUMN_OPTIONS, Listing
from trainer.data.rows import CAPTIONS, Rows, folders_of, names_array, order_by_file_name, texts_of
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.data.sources import splits
from trainer.data.sources.parquet import Tables, is_text
from trainer.data.sources.tables import HAS_LABEL, chosen_first
from trainer.data.sources.tree import Tree
from trainer.errors import InputError, suggest
from trainer.storage.files import replacing

Finder = Callable[[str, str], str | None]
"""Takes a path in a row and the row's place, and returns the file."""
_NOT_BLANK = r"[^\s\pZ\x0b\x1c-\x1f\x85\x{feff}]"


@contextmanager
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


def _inside(tree: Callable[[], Tree], config: DataConfig) -> Finder:
    """The folder is listed only if a row names a file."""
    listed = cache(tree)

    def find(written: str, where: str) -> str | None:
        name = listed().find(written, "", where, follow_links=config.follow_links)
        return name and f"{listed().root}/{name}"

    return find


def _refuse_path(written: str, where: str) -> None:
    raise InputError(f"{where} names the file {written}. Remote Parquet must hold the images themselves.")


def index_parquet(
    shards: Sequence[Shard], root: str, config: DataConfig, tree: Tree | None = None, *, is_one_split: bool = False
) -> Listing:
    home = Path(shards[0].path).parent
    find = _refuse_path if shards[0].is_remote else _inside(lambda: tree or Tree(home), config)
    name = shards[0] if len(shards) == 1 else root
    tables = Tables(shards, name, config, "parquet")
    return _Lister(tables, f"{len(shards)} Parquet file(s)", config).list(find, is_one_split=is_one_split)


def load_saved(folder: Path, split: str) -> tuple[Any, bool]:
    """The data set that `save_to_disk` wrote, and whether that has splits."""
    with datasets_library(folder) as datasets:
        saved = datasets.load_from_disk(str(folder))
    if not isinstance(saved, dict):
        return saved, False
    if split not in saved:
        raise InputError(f"data.split: {folder} has no split '{split}'. {suggest(split, saved)}")
    return saved[split], True


def list_saved(tree: Tree, config: DataConfig) -> Listing:
    if irregular := [name for name in tree.files if not (tree.root / name).is_file()]:
        raise InputError(f"{tree.root / irregular[0]} is not a regular file.")
    for name in tree.with_suffix(".arrow", ".json"):
        index_files.watch(tree.root / name)
    table, has_splits = load_saved(tree.root, config.split)
    lister = _Lister(_tables_of(table, tree.root, config), "Arrow data set", config)
    return lister.list(_inside(lambda: tree, config), is_one_split=has_splits)


def list_hub(name: str, config: DataConfig) -> Listing:
    """Downloads all of it."""
    with datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        from huggingface_hub.constants import HF_HUB_CACHE

        table = datasets.load_dataset(name, config.subset, split=config.split)
        homes = Path(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}"), datasets.config.HF_DATASETS_CACHE

    def find(written: str, where: str) -> str | None:
        if not any(Path(os.path.realpath(written)).is_relative_to(Path(home).resolve()) for home in homes):
            raise InputError(f"{where}: '{written}' is not one of the data set's downloaded files.")
        return written if Path(written).is_file() else None

    lister = _Lister(_tables_of(table, name, config), "hub data set", config)
    return lister.list(find, is_one_split=True).reading(subset=True)


def _tables_of(dataset: Any, name: object, config: DataConfig) -> Tables:
    shards = [Shard.on_disk(file["filename"]) for file in dataset.cache_files]
    tables = Tables(shards, name, config, "arrow") if shards else None
    if not tables or len(tables.rows) != len(dataset.data):  # in memory, or a slice such as train[:100]
        file = index_files.cache_folder(config, "datasets") / f"{dataset._fingerprint}.arrow"
        if not file.exists():
            with replacing(file) as temporary, pa.ipc.new_stream(str(temporary), dataset.data.schema) as writer:
                writer.write_table(dataset.data.table)
        tables = Tables([Shard.on_disk(file)], name, config, "arrow")
    tables.classes = {key: kind.names for key, kind in dataset.features.items() if hasattr(kind, "names")}
    return tables


class _Lister:
    def __init__(self, tables: Tables, kind: str, config: DataConfig) -> None:
        self._tables, self._table, self._config, self._name = tables, tables.rows, config, tables.layout.root
        self._listing = Listing(kind, options={*COLUMN_OPTIONS})
        self._paths = self._table["path_0"].fill_null("").cast(pa.large_binary())
        self._where = tables.layout.row_name
        self._kept = np.ones(len(self._table), bool)

    def list(self, find: Finder, *, is_one_split: bool) -> Listing:
        tables, table, config = self._tables, self._table, self._config
        if "status" in table.column_names:  # img2dataset keeps a row for each failed download
            failed = _each(table["status"], lambda cells: [str(cell).startswith("failed_to_") for cell in cells])
            self._leave_out(failed, "failed download(s)")
        if not is_one_split:
            self._leave_out(~self._in_split(), f"row(s) {splits.reason(config.split)}")
        self._listing.reading(split=is_one_split)
        is_swapped = self._judge_pairs()
        firsts = np.array([block[2] for block in tables.layout.blocks], np.int64)
        blocks = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=len(table)))
        columns: dict[str, Any] = {"row": np.arange(len(table)), "block": blocks}
        places = (columns["row"] - firsts[blocks]).astype(np.int32)
        roles = ["image", *["second"] * bool(tables.columns.conditioning or tables.columns.rejected), "mask"]
        candidates = self._kept.copy()
        cells = [self._cells(at, places, candidates, find) for at in range(len(tables.columns.images))]
        if is_swapped.any():
            cells[:2] = [_either(is_swapped, cells[1], cells[0]), _either(is_swapped, cells[0], cells[1])]
        for role, own in zip(roles, cells, strict=False):
            columns |= {f"{role}_{key}": values for key, values in own.items()}
        columns["captions"] = self._captions()
        for side in {"width", "height"} & set(table.column_names):
            columns[side] = np.nan_to_num(table[side].to_numpy()).clip(0, 2**31 - 1).astype(np.int32)
        rows, paths = pa.table(columns), self._paths
        if not self._kept.all():
            rows, paths = rows.filter(pa.array(self._kept)), paths.filter(pa.array(self._kept))
        if not config.is_shuffled_by_blocks(tables.bytes) and pc.min(pc.binary_length(paths)).as_py():
            order = order_by_file_name(paths)
            rows = rows if (np.diff(order.to_numpy().view(np.int64)) > 0).all() else rows.take(order)
        return self._listing.holding(Rows(rows, tables.layout, config), is_checked_late=tables.is_checked_late)

    def _leave_out(self, marked: np.ndarray, reason: str) -> None:
        rows = np.flatnonzero(marked & self._kept)
        paths = texts_of(self._paths.take(rows))
        name = self._where if len(self._tables.layout.shards) > 1 else lambda row: f"row {row + 1}"
        self._listing.left_out[reason] += [path or name(row) for path, row in zip(paths, rows.tolist(), strict=True)]
        self._kept &= ~marked

    def _in_split(self) -> np.ndarray:
        split, table = self._config.split, self._table
        cells = _plain(table["split"]) if "split" in table.column_names else pa.nulls(0)
        if is_text(cells.type) and splits.of_rows(cells.unique().to_pylist(), split, self._name):
            self._listing.reading(split=True)
            return _each(table["split"], lambda unique: splits.of_rows(unique, split, self._name))
        folders = folders_of(self._paths)
        relative = ["" if folder.startswith("/") else folder for folder in texts_of(folders.dictionary)]
        found = splits.SplitFolders(relative, split, self._name)
        self._listing.reading(split=bool(found))
        return np.array([not found.excludes(folder) for folder in relative], bool)[folders.indices.to_numpy()]

    def _judge_pairs(self) -> np.ndarray:
        """Whether the second image of each row is the chosen one."""
        is_swapped, label = np.zeros(len(self._table), bool), self._tables.columns.label
        if label:
            judged = self._table.select([name for name in ("label", HAS_LABEL) if name in self._table.column_names])
            labels = judged.rename_columns([label, *judged.column_names[1:]]).to_pylist()
            for row in np.flatnonzero(self._kept).tolist():
                order = chosen_first(labels[row], label, self._where(row), self._listing)
                self._kept[row], is_swapped[row] = bool(order), bool(order and order.step == -1)
        return is_swapped

    def _cells(self, column: int, places: np.ndarray, candidates: np.ndarray, find: Finder) -> dict[str, pa.Array]:
        held = self._table[f"held_{column}"].to_numpy()
        cells = {"at": pa.array(places, mask=~held), "part": pa.array(np.full(len(held), column, np.int8))}
        if not len(rows := np.flatnonzero(candidates & ~held)):
            return cells
        files: list[str | None] = [None] * len(held)
        for row, path in zip(rows.tolist(), self._table[f"path_{column}"].take(rows).to_pylist(), strict=True):
            files[row] = file = path and find(path, self._where(row))
            if not file:
                reason = f"{path} is not there" if path else f"no {self._tables.columns.images[column]}"
                self._listing.missing.append(f"{self._where(row)} ({reason})")
                self._kept[row] = False
        return cells | {"file": names_array(files)}

    def _captions(self) -> pa.Array:
        """Plain texts are cleaned as they are read."""
        columns, config, count = self._tables.columns, self._config, len(self._table)
        texts = _plain(self._table["caption"]) if columns.caption else pa.nulls(count, pa.large_string())
        if classes := self._tables.classes.get(str(columns.caption)):
            is_class = pc.and_(pc.greater_equal(texts, 0), pc.less(texts, len(classes)))
            texts = pa.array(classes).take(pc.if_else(is_class, texts, None))

        def captions_of(row: int, cell: Any) -> tuple[str, ...]:
            return columns.captions({str(columns.caption): cell}, self._where(row), config) if self._kept[row] else ()

        if not is_text(texts.type):
            cells = texts.to_pylist()
            self._listing.warnings += columns.warnings(cells, self._name)
            return pa.array(list(map(captions_of, range(count), cells)), CAPTIONS)
        texts = texts.cast(pa.large_string())
        for row in np.flatnonzero(pc.binary_length(texts).fill_null(0).to_numpy() > config.max_caption_length):
            captions_of(int(row), texts[row].as_py())
        has_text = pc.match_substring_regex(texts, _NOT_BLANK).fill_null(False)
        offsets = np.concatenate([[0], np.cumsum(has_text.to_numpy(zero_copy_only=False))])
        return pa.LargeListArray.from_arrays(offsets, texts if offsets[-1] == count else texts.filter(has_text))


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """In one piece, and not as pandas writes categories."""
    column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    return (column.cast(pa.large_string()) if is_text(column.type) else column).combine_chunks()


def _each(column: pa.ChunkedArray, judge: Callable[[list[Any]], Any]) -> np.ndarray:
    """A verdict for each row, from one for each distinct text. Other types of cell have none."""
    if not is_text((cells := _plain(column)).type):
        return np.zeros(len(cells), bool)
    encoded = cells.dictionary_encode(null_encoding="encode")
    return np.array(judge(encoded.dictionary.to_pylist()), bool)[encoded.indices.to_numpy()]


def _either(condition: np.ndarray, yes: dict[str, pa.Array], no: dict[str, pa.Array]) -> dict[str, pa.Array]:
    return {key: pc.if_else(condition, yes.get(key), no.get(key)) for key in yes | no}

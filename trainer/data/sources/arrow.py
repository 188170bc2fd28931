"""Parquet files and hub data sets, through `datasets`, which keeps them as memory-mapped Arrow tables."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.records import COLUMN_OPTIONS, ImageFile, Listing, StoredImage, by_file_name
from trainer.data.sources import pairs, splits
from trainer.data.sources.columns import choose_columns
from trainer.data.sources.tree import Tree
from trainer.errors import InputError, suggest
from trainer.files import file_stamp

Finder = Callable[[str, str], str | None]
"""Takes a path in a row and the row's place, and returns the file."""


@dataclass(frozen=True, slots=True)
class Cell(StoredImage):
    table: Any
    table_stamp: str
    column: str
    row: int

    def read(self) -> bytes:
        value = self.table.column(self.column)[self.row].as_py()
        return value["bytes"] if isinstance(value, dict) else value

    def stamp(self) -> str:
        return f"{self.table_stamp} {self.column} {self.row}"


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


def _inside(tree: Tree, config: DataConfig) -> Finder:
    def find(written: str, where: str) -> str | None:
        name = tree.find(written, "", where, follow_links=config.follow_links)
        return name and f"{tree.root}/{name}"

    return find


def list_parquet(files: Sequence[Path], tree: Tree, config: DataConfig, *, is_one_split: bool = False) -> Listing:
    name = files[0] if len(files) == 1 else tree.root
    with datasets_library(name) as datasets:
        table = datasets.Dataset.from_parquet(list(map(str, files)), cache_dir=str(config.cache_root / "datasets"))
    return _list(table, name, f"{len(files)} Parquet file(s)", _inside(tree, config), config, is_one_split=is_one_split)


def list_saved(tree: Tree, config: DataConfig) -> Listing:
    """A folder that `save_to_disk` wrote."""
    if irregular := [name for name in tree.files if not (tree.root / name).is_file()]:
        raise InputError(f"{tree.root / irregular[0]} is not a regular file.")
    with datasets_library(tree.root) as datasets:
        table = datasets.load_from_disk(str(tree.root))
    if has_splits := isinstance(table, dict):
        if config.split not in table:
            raise InputError(f"data.split: {tree.root} has no split '{config.split}'. {suggest(config.split, table)}")
        table = table[config.split]
    return _list(table, tree.root, "Arrow data set", _inside(tree, config), config, is_one_split=has_splits)


def list_hub(name: str, config: DataConfig) -> Listing:
    with datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        from huggingface_hub.constants import HF_HUB_CACHE

        table = datasets.load_dataset(name, config.subset, split=config.split)
        homes = Path(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}"), datasets.config.HF_DATASETS_CACHE

    def find(written: str, where: str) -> str | None:
        if not any(Path(os.path.realpath(written)).is_relative_to(Path(home).resolve()) for home in homes):
            raise InputError(f"{where}: '{written}' is not one of the data set's downloaded files.")
        return written if Path(written).is_file() else None

    return _list(table, name, "hub data set", find, config, is_one_split=True).reading(subset=True)


def _list(dataset: Any, name: object, kind: str, find: Finder, config: DataConfig, *, is_one_split: bool) -> Listing:
    columns = choose_columns(dataset.column_names, name, config)
    stamp = " ".join(file_stamp(file["filename"]) for file in dataset.cache_files) or str(name)
    table, listing, named = dataset.data, Listing(kind, options={*COLUMN_OPTIONS}), []
    texts = table.column(columns.caption).to_pylist() if columns.caption else [None] * len(table)
    if columns.caption and (classes := getattr(dataset.features[columns.caption], "names", None)):
        texts = [classes[index] if index is not None and index >= 0 else None for index in texts]
    cells = {column: _describe(table.column(column), f"{name}: {column}") for column in columns.images}
    listing.warnings += columns.warnings(texts, name)
    paths = [path for _, path in cells[columns.image]]
    others = {} if is_one_split else _rows_of_other_splits(table, paths, name, config, listing)
    left_out = others | _failed_downloads(table)
    listing.reading(split=is_one_split)
    judged = [column for column in (columns.label, pairs.HAS_LABEL) if columns.label and column in table.column_names]
    labels = table.select(judged).to_pylist() if judged else [{}] * len(table)
    for row, text in enumerate(texts):
        where = f"{name}, row {row + 1}"
        if row in left_out:
            listing.left_out[left_out[row]].append(paths[row] or f"row {row + 1}")
            continue
        if not (order := pairs.chosen_first(labels[row], columns.label, where, listing)):
            continue
        images: list[StoredImage] = []
        for column in columns.images:
            has_bytes, path = cells[column][row]
            if has_bytes:
                images.append(Cell(table, stamp, column, row))
            elif file := path and find(path, where):
                images.append(ImageFile(file))
            else:
                listing.missing.append(f"{where} ({f'{path} is not there' if path else f'no {column}'})")
        if len(images) == len(columns.images):
            captions = columns.captions({str(columns.caption): text}, where, config)
            named.append((cells[columns.image][row][1] or "", columns.record(where, images[order], captions)))
    if all(path for path, _ in named):
        named.sort(key=lambda pair: by_file_name(pair[0]))
    listing.records = [record for _, record in named]
    return listing


def _rows_of_other_splits(
    table: Any, paths: list[str | None], name: object, config: DataConfig, listing: Listing
) -> dict[int, str]:
    column = splits.column_of(table.column_names)
    chosen = splits.of_rows(table.column(column).to_pylist(), config.split, name) if column else None
    listing.reading(split=bool(chosen))
    if not chosen:
        relative = ["" if not path or os.path.isabs(path) else path for path in paths]  # noqa: PTH117
        folders = splits.SplitFolders(relative, config.split, name)
        chosen = [not folders.excludes(path) for path in relative]
        listing.reading(split=bool(folders))
    return {row: f"row(s) {splits.reason(config.split)}" for row, is_read in enumerate(chosen) if not is_read}


def _failed_downloads(table: Any) -> dict[int, str]:
    """img2dataset keeps a row for each."""
    statuses = table.column("status").to_pylist() if "status" in table.column_names else []
    return {row: "failed download(s)" for row, status in enumerate(statuses) if str(status).startswith("failed_to_")}


def _describe(column: Any, where: str) -> list[tuple[bool, str | None]]:
    """Whether each cell holds the image itself, and the path that it holds. Reads no image."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(column.type) and {"bytes", "path"} <= {field.name for field in column.type}:
        held, paths = pc.struct_field(column, "bytes").is_valid(), pc.struct_field(column, "path")
        return list(zip(held.to_pylist(), paths.to_pylist(), strict=True))
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return [(held, None) for held in column.is_valid().to_pylist()]
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return [(False, path) for path in column.to_pylist()]
    raise InputError(f"{where} holds {column.type}, not images or their paths. Set data.image_column.")

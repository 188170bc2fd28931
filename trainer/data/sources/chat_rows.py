"""Where conversations come from: JSON files, the tables of `datasets`, and generated shapes."""

import base64
import contextlib
import functools
import glob
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.data import shapes
from trainer.data.records import ImageBytes, ImageFile, Record, StoredImage
from trainer.data.settings import DataConfig
from trainer.data.sources import arrow, detect, splits, tables
from trainer.data.sources.detect import check_path
from trainer.data.sources.messages import IMAGE_COLUMNS, JSON, BadRow, parse_row
from trainer.data.sources.tree import Tree
from trainer.errors import InputError, some_of
from trainer.storage.files import file_stamp
from trainer.storage.urls import is_url

_SHAPE_SIDE = 64


@dataclass
class ChatRows:
    kind: str
    rows: list[tuple[str, Any]]
    """Each after the words that locate it in a message."""
    config: DataConfig
    folder: Path | None = None
    """It holds the images that rows name."""
    file_name: str = ""
    options: tuple[str, ...] = ()
    """Which of `data.split` and `data.subset` chose these rows."""
    warnings: list[str] = field(default_factory=list)
    ignored: Collection[str] = ()
    """The names of fields that are not to be read."""

    def image(self, cell: Any, where: str) -> Record:
        if isinstance(cell, detect.Drawing):
            return Record(where, (cell,), (), info=(cell.info(),))
        cell = _unwrapped(cell)
        if isinstance(cell, StoredImage):
            return Record(where, (cell,), ())
        if not (isinstance(cell, str) and self.folder):
            raise BadRow(f"an image must be {'a path' if self.folder else 'in the table'}, not {str(cell)[:60]!r}")
        tree, home = self._image_folder
        try:
            name = tree.find(cell, home, "its image", follow_links=self.config.follow_links)
        except InputError as error:
            raise BadRow(str(error)) from None
        if not name:
            raise BadRow(f"its image {cell[:200]} is not there")
        return Record(f"{where}: {cell}", (ImageFile(f"{tree.root}/{name}"),), ())

    @functools.cached_property
    def _image_folder(self) -> tuple[Tree, str]:
        """LLaVA's paths start at a folder that the file does not name."""
        assert self.folder
        tree, written = Tree(self.folder), []
        for _, row in self.rows:
            with contextlib.suppress(BadRow):
                cells = parse_row(row, self.ignored).images
                written += [path for cell in cells if isinstance(path := _unwrapped(cell), str)]
        return tree, tables.image_folder(tree, self.file_name, written)


def _unwrapped(cell: Any) -> Any:
    """A path or an image, from a `file:` or `data:` URL, or from the `bytes` and `path` that `datasets` writes."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell
    if isinstance(cell, str) and cell.startswith("data:"):
        try:
            cell = base64.b64decode(cell.partition(";base64,")[2])
        except ValueError:
            raise BadRow("its image's data: URL is not base64") from None
    if isinstance(cell, bytes):
        return ImageBytes(cell)
    return cell.removeprefix("file://") if isinstance(cell, str) else cell


def read_chat_rows(key: str, path: str, config: DataConfig) -> ChatRows:
    source = _generated(path, config) if path.startswith(detect.PREFIX) else _from_files(key, path, config)
    if key == "data.path":
        source.warnings += config.warnings_of_unread({"split", "subset"}.difference(source.options))
    return source


def _from_files(key: str, path: str, config: DataConfig) -> ChatRows:
    if is_url(path):
        raise InputError(f"{key}: conversations are read from a disk or by a hub id, and not from {path}.")
    check_path(key, path)
    local = Path(path).expanduser().absolute()
    if (local / "dataset_dict.json").is_file() or (local / "state.json").is_file():
        table, has_splits = arrow.load_saved(local, config.split)
        rows = list(_table_rows(table, str(local)))
        return ChatRows("Arrow data set", rows, config, local, options=("split",) * has_splits)
    if not (files := _files_at(local)) and not local.exists():
        with arrow.datasets_library(f"{path}, which is not a file here, from the Hugging Face Hub") as datasets:
            table = datasets.load_dataset(path, config.subset, split=config.split)
        return ChatRows("hub data set", list(_table_rows(table, path)), config, options=("split", "subset"))
    kinds = {file.suffix.lower() for file in files}
    if kinds == {".parquet"}:
        return _parquet(local, files, config)
    if len(files) == 1 and kinds <= {".json", ".jsonl"}:
        return ChatRows("JSON", tables.read_json_rows(files[0], config, JSON), config, files[0].parent, files[0].name)
    found = f" It has {some_of([file.name for file in files], 3)}." if len(files) > 1 else ""
    raise InputError(f"{key}: {path} must be one .json or .jsonl file of conversations, or Parquet files.{found}")


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        parquet = [*path.glob("*.parquet"), *path.glob("*/*.parquet")]
        return sorted(parquet or [*path.glob("[!.]*.json"), *path.glob("[!.]*.jsonl")])
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 (it is absolute)


def _parquet(path: Path, files: list[Path], config: DataConfig) -> ChatRows:
    folder = path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    names = [str(file.relative_to(folder)) for file in files]
    chosen = splits.of_shards(names, config.split, folder, named_by_user=folder != path)
    with arrow.datasets_library(path) as datasets:
        cache = str(config.cache_root / "datasets")
        table = datasets.Dataset.from_parquet([str(folder / name) for name in chosen], cache_dir=cache)
    rows, options = list(_table_rows(table, str(path))), ("split",) * (len(chosen) < len(names))
    return ChatRows(f"{len(chosen)} Parquet file(s)", rows, config, folder, options=options)


def _generated(path: str, config: DataConfig) -> ChatRows:
    rows = [
        (
            f"{path}/{index}",
            {"messages": messages, "images": [detect.Drawing(shape, _SHAPE_SIDE) for shape in shown]},
        )
        for index, (messages, shown) in enumerate(shapes.chats(path.removeprefix(detect.PREFIX)))
    ]
    return ChatRows("generated", rows, config)


@dataclass(frozen=True, slots=True)
class _ListedCell(StoredImage):
    """One image of a cell that may hold a list."""

    table: Any
    table_stamp: str
    column: str
    row: int
    index: int

    def read(self) -> bytes:
        value = _as_list(self.table.column(self.column)[self.row].as_py())[self.index]
        return value["bytes"] if isinstance(value, dict) else value

    def stamp(self) -> str:
        return f"{self.table_stamp} {self.column} {self.row} {self.index}"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others, such as the arguments of every other tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _table_rows(dataset: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The images stay in the memory-mapped table."""
    stamp = " ".join(file_stamp(file["filename"]) for file in dataset.cache_files) or name
    columns, table = [column for column in IMAGE_COLUMNS if column in dataset.column_names], dataset.data
    structs = [name for name, kind in dataset.features.items() if name not in columns and "Json" not in repr(kind)]
    for at, row in enumerate(dataset.remove_columns(columns)):
        row |= {column: _without_nulls(row[column]) for column in structs}
        for column in columns:
            row[column] = []
            for index, value in enumerate(_as_list(table.column(column)[at].as_py())):
                held = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
                row[column].append(_ListedCell(table, stamp, column, at, index) if isinstance(held, bytes) else held)
        yield f"{name}, row {at + 1}", row

"""The images that the rows of a metadata file name."""

import posixpath
from collections.abc import Iterator

from trainer.data.records import COLUMN_OPTIONS, ImageFile, Listing, Record
from trainer.data.settings import DataConfig
from trainer.data.sources import annotations, pairs, splits, tables
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import Tree
from trainer.errors import InputError


class ListedImages:
    def __init__(self, tree: Tree, name: str, config: DataConfig, listing: Listing) -> None:
        self._tree, self._file, self._config, self._listing = tree, tree.root / name, config, listing
        self._table = table = tables.read_table(self._file, config)
        self.folder = posixpath.dirname(name)
        """What the rows' paths are relative to."""
        if table.is_annotation:
            written = [self._written(row, table.columns.image, where) for where, row in table.rows]
            self.folder = annotations.image_folder(tree, name, written)
        self.used: set[str] = set()
        """The files that rows name, in any split."""

    def records(self, tree_splits: SplitFolders | None) -> Iterator[tuple[str, Record]]:
        columns, rows, listing = self._table.columns, self._table.rows, self._listing
        listing.options |= COLUMN_OPTIONS
        if columns.caption is None and rows:
            listing.warnings.append(
                f"{self._file} has no caption column. Set data.caption_column to one of: {', '.join(rows[0][1])}"
            )
        paths = [self._tree.locate(self._written(row, columns.image, at), self.folder) for at, row in rows]
        root, is_plain = f"{self._tree.root}/", len(columns.images) == 1
        for (where, row), path, is_read in zip(rows, paths, self._in_split(paths, tree_splits), strict=True):
            if not is_read:
                self.used.update(self._tree.spelled_like(path))
                listing.left_out[f"row(s) {splits.reason(self._config.split)}"].append(path)
            elif is_plain and self._tree.spelled_exactly(row.get(columns.image) or "", self.folder):  # nearly all rows
                self.used.add(path)
                yield path, Record(file := root + path, (ImageFile(file),), columns.captions(row, where, self._config))
            elif self._table.is_annotation and not row.get(columns.image):
                listing.left_out["conversation(s) with no image"].append(where)
            elif not (order := pairs.chosen_first(row, columns.label, where, listing)):
                for column in columns.images:
                    named = self._tree.locate(self._written(row, column, where), self.folder)
                    self.used.update(self._tree.spelled_like(named))
            elif len(found := self._find(row, where)) == len(columns.images):
                files = tuple(ImageFile(root + name) for name in found)
                name = where if columns.rejected else files[0].file  # an image may be in several pairs
                yield found[0], columns.record(name, files[order], columns.captions(row, where, self._config))
        listing.warnings += columns.warnings((row.get(str(columns.caption)) for _, row in rows), self._file)

    def _in_split(self, paths: list[str], tree_splits: SplitFolders | None) -> list[bool]:
        """A `split` column knows better than the folders: COCO's usual splits cut across them."""
        rows, split = self._table.rows, self._config.split
        column = splits.column_of({name for _, row in rows for name in row})
        if column and (chosen := splits.of_rows([row.get(column) for _, row in rows], split, self._file)):
            self._listing.reading(split=True)
            return chosen
        # The rows may show a split whose images were never downloaded, and the folders one that has no rows.
        seen = [*paths, *self._tree.images] if tree_splits else paths
        folders = SplitFolders(seen, split, self._file)
        self._listing.reading(split=bool(folders))
        return [not folders.excludes(path) for path in paths] if folders else [True] * len(paths)

    def _find(self, row: tables.Row, where: str) -> list[str]:
        found = []
        for column in self._table.columns.images:
            written = self._written(row, column, where)
            if name := written and self._tree.find(written, self.folder, where, follow_links=self._config.follow_links):
                found.append(name)
            else:
                self._listing.missing.append(f"{where} ({f'{written} is not there' if written else f'no {column}'})")
        self.used.update(found)
        return found

    @staticmethod
    def _written(row: tables.Row, column: str, where: str) -> str:
        if not isinstance(written := row.get(column) or "", str):
            raise InputError(f"{where}: {column} must be a path, not {type(written).__name__}.")
        return written

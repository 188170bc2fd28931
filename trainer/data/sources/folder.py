"""Folders of images: with caption files beside them, in kohya's repeat folders, or listed in metadata files."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import pyarrow as pa

from trainer.data.columns import CAPTIONS, names_array
from trainer.data.listing import COLUMN_OPTIONS, Layout, Listing
from trainer.data.settings import DataConfig
from trainer.data.sources import side_files, splits, tables
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tables import chosen_first
from trainer.data.sources.tree import CAPTION_SUFFIXES, Tree, folded, parent_of, stem
from trainer.data.text import clean_captions
from trainer.errors import InputError, some_of

_REPEAT_FOLDER = re.compile(r"(\d+)_(.*)")
_LIKELY_REPEATS = re.compile(r"[1-9]\d{0,2}_.*")  # not a year, a date or a numbered chapter
_REGULARISATION = re.compile(r"(regs?|regulari[sz]ation)([-_ ]?(images?|imgs?|data|dir))?", re.IGNORECASE)
_SHORTEST_NUMBERING = 3
_MOST_REPEATS = 2**31 - 1


@dataclass(slots=True)
class _Row:
    """Its files are relative to the tree, if they are in it."""

    listed_as: str
    image: str
    captions: tuple[str, ...]
    repeats: int = 1
    caption_files: str | None = None
    second: str | None = None
    mask: str | None = None
    name: str | None = None


def metadata_files(tree: Tree, *suffixes: str) -> list[str]:
    found = tree.with_suffix(*suffixes or tables.SUFFIXES)
    return [name for name in found if stem(name.rpartition("/")[2]).lower() == "metadata"]


def list_folder(
    tree: Tree,
    metadata: Sequence[str],
    config: DataConfig,
    folders: SplitFolders | None = None,
    *,
    only_rows: bool = False,
    caption_suffixes: Sequence[str] = CAPTION_SUFFIXES,
) -> Listing:
    """A metadata file lists the images below its own folder. Images elsewhere have caption files."""
    metadata = [name for name in metadata if not (folders and folders.folder_of(name) and folders.excludes(name))]
    homes = [posixpath.dirname(name) for name in metadata]
    if rivals := [name for name in metadata if homes.count(posixpath.dirname(name)) > 1]:
        raise InputError(f"{tree.root} has {' and '.join(rivals)}. Point data.path at the one to use.")
    kind = ", ".join(sorted({posixpath.basename(name) for name in metadata})) or "folder"
    listing = Listing(kind, Layout("files", str(tree.root)))
    files = [_MetadataFile(tree, name, config, listing) for name in metadata]
    rows = [row for table in files for row in table.rows(folders)]
    used = {name for table in files for name in table.used}
    if config.has_mask_files and rows:
        used |= set(side_files.masks_beside([row.listed_as for row in rows], sorted({*tree.images} - used)).values())
    listing.leave_out_clips([name for name in tree.unread_clips if name not in used], tree.root)
    rest = [name for name in tree.images if name not in used]
    if folders is not None:
        rest = folders.keep(rest, listing)
    covered = tuple(posixpath.join(table.folder, "") for table in files)
    if unlisted := [name for name in rest if name.startswith(covered)]:
        listing.warnings.append(
            f"{len(unlisted)} image(s) in {tree.root} are in no row, and are left out: {some_of(unlisted)}"
        )
    loose = [name for name in rest if not name.startswith(covered)]
    if only_rows:
        listing.left_out[f"image(s) that {metadata[0]} does not list"] += loose
    elif loose:
        rows += _list_sidecars(tree, loose, caption_suffixes, config, listing)
    del files, used  # a large table's memory
    rows.sort(key=lambda row: f"{row.listed_as.rpartition('/')[2]}\0{row.listed_as}")  # as `columns.by_file_name` does
    if config.has_mask_files:
        masks = side_files.find_masks(dict.fromkeys(row.image for row in rows), listing, tree, config)
        for row in rows:
            row.mask = row.mask or masks.get(row.image)
    if config.paired_path:
        rows = list(_paired(rows, tree.another(Path(config.paired_path).expanduser()), listing))
    listing.is_late |= config.is_checked_late(len(rows))
    listing.table = _table_of(rows)
    return listing


def _table_of(rows: list[_Row]) -> pa.Table:
    columns = {"captions": pa.array([row.captions for row in rows], CAPTIONS)}
    for field in ("image", "second", "mask", "name", "caption_files"):
        names = list(map(attrgetter(field), rows))
        if field == "image" or any(names):
            columns[field if field in ("name", "caption_files") else f"{field}.file"] = names_array(names)
    if any(row.repeats > 1 for row in rows):
        columns["repeats"] = pa.array([min(row.repeats, _MOST_REPEATS) for row in rows], pa.int32())
    return pa.table(columns)


def _list_sidecars(
    tree: Tree, names: list[str], suffixes: Sequence[str], config: DataConfig, listing: Listing
) -> Iterator[_Row]:
    sidecars = defaultdict(list)
    for name in tree.with_suffix(*suffixes):
        sidecars[folded(name.rpartition(".")[0])].append(name)

    def files_of(name: str) -> list[str]:
        bare = name.rpartition(".")[0]
        found = sidecars.get(folded(name)) or sidecars.get(folded(bare), [])  # a.png.txt, or a.txt
        return found if len(found) < 2 else [file for file in found if stem(file) in (name, bare)] or found

    caption_files = {name: files_of(name) for name in tree.images}
    names = _leave_out_regularisation(names, listing)
    if config.frames:
        names = side_files.leave_out_previews(names, listing)
    if side_files.may_have_any(names):
        names = side_files.leave_out(names, {name for name in names if caption_files[name]}, tree.root, listing)
    repeat_folders = _find_repeat_folders(names, tree.root, config, listing)
    listing.reading(folder_repeats=True, caption_per_line=bool(sidecars))
    listing.is_late = config.is_checked_late(len(names))
    if repeat_folders:
        listing.kind = "repeat folders " + some_of(sorted(repeat_folders))

    @functools.cache
    def of_folder(folder: str) -> tuple[int, tuple[str, ...]]:
        at = next((at for at in _parents(f"{folder}/") if at in repeat_folders), None)
        return (repeat_folders[at][0], clean_captions(repeat_folders[at][1:], at, config)) if at else (1, ())

    for name in names:
        repeats, words = of_folder(parent_of(name))
        if repeats:
            yield _Row(name, name, words, repeats, "\0".join(caption_files[name]) or None)
        else:
            listing.left_out["image(s) with 0 repeats"].append(name)
    used = {file for files in [*caption_files.values(), *map(files_of, tree.unread_clips)] for file in files}
    orphans = [file for files in sidecars.values() for file in files if file not in used]
    if orphans := [file for file in orphans if not re.search(r"(^|/)(readme|licen[cs]e)[^/]*$", file.lower())]:
        listing.warnings.append(f"{len(orphans)} caption file(s) in {tree.root} have no image: {some_of(orphans)}")


def _paired(rows: list[_Row], seconds: Tree, listing: Listing) -> Iterator[_Row]:
    """Gives each image the conditioning or rejected image that has the same path, whatever its suffix."""
    by_stem = {folded(stem(name)): name for name in seconds.images}
    for row in rows:
        if match := by_stem.get(folded(stem(row.image))):
            row.second = f"{seconds.root}/{match}"
            yield row
        else:
            listing.missing.append(f"{listing.layout.root}/{row.image} (no image of that name in {seconds.root})")


class _MetadataFile:
    """The images that its rows name."""

    def __init__(self, tree: Tree, name: str, config: DataConfig, listing: Listing) -> None:
        self._tree, self._file, self._config, self._listing = tree, tree.root / name, config, listing
        self._table = table = tables.read_table(self._file, config)
        self.folder = "" if posixpath.isabs(name) else posixpath.dirname(name)
        """What the rows' paths are relative to."""
        if table.is_annotation:
            written = [self._written(row, table.columns.image, where) for where, row in table.rows]
            self.folder = tables.image_folder(tree, name, written)
        self.used: set[str] = set()
        """The files that rows name, in any split."""

    def rows(self, tree_splits: SplitFolders | None) -> Iterator[_Row]:
        columns, rows, listing = self._table.columns, self._table.rows, self._listing
        listing.options |= COLUMN_OPTIONS
        if columns.caption is None and rows:
            listing.warnings.append(
                f"{self._file} has no caption column. Set data.caption_column to one of: {', '.join(rows[0][1])}"
            )
        listing.warnings += tables.unread_clip_column(rows[0][1] if rows else (), columns, self._file, self._config)
        paths = [self._tree.locate(self._written(row, columns.image, at), self.folder) for at, row in rows]
        is_plain = len(columns.images) == 1
        for (where, row), path, is_read in zip(rows, paths, self._in_split(paths, tree_splits), strict=True):
            if not is_read:
                self.used.update(self._tree.spelled_like(path))
                listing.left_out[f"row(s) {splits.reason(self._config.split)}"].append(path)
            elif is_plain and self._tree.spelled_exactly(row.get(columns.image) or "", self.folder):  # nearly all rows
                self.used.add(path)
                yield _Row(path, path, columns.captions(row, where, self._config))
            elif self._table.is_annotation and not row.get(columns.image):
                listing.left_out["conversation(s) with no image"].append(where)
            elif not (order := chosen_first(row, columns.label, where, listing)):
                for column in columns.images:
                    named = self._tree.locate(self._written(row, column, where), self.folder)
                    self.used.update(self._tree.spelled_like(named))
            elif len(found := self._find(row, where)) == len(columns.images):
                mask = found.pop() if columns.mask else None
                image, second, *_ = [*found[order], None]
                name = where if columns.rejected else None  # an image may be in several pairs
                captions = columns.captions(row, where, self._config)
                yield _Row(found[0], str(image), captions, second=second, mask=mask, name=name)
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


def _parents(name: str) -> Iterator[str]:
    """The outermost first."""
    parts = name.split("/")
    return ("/".join(parts[:end]) for end in range(1, len(parts)))


def _leave_out_regularisation(images: Sequence[str], listing: Listing) -> list[str]:
    """kohya's `reg` shows the class, so a model that took it for the subject would learn the wrong thing."""
    folders = {parent for folder in set(map(parent_of, images)) for parent in _parents(f"{folder}/")}
    has_repeats = any(_LIKELY_REPEATS.fullmatch(posixpath.basename(folder)) for folder in folders)
    found = tuple(
        f"{folder}/"
        for folder in sorted(folders)
        if (match := _REGULARISATION.fullmatch(posixpath.basename(folder)))
        and (has_repeats or match[2] or len(match[1]) > len("regs"))  # `reg` alone may be short for anything
    )
    kept = [name for name in images if not name.startswith(found)]
    if not found or not kept:
        return list(images)
    listing.left_out["folder(s) of regularisation images, which DreamBooth takes as task.class_path"] += found
    return kept


def _find_repeat_folders(
    images: Sequence[str], root: object, config: DataConfig, listing: Listing
) -> dict[str, tuple[int, str]]:
    """kohya's `10_sks dog`, at any depth, is ten repeats, and the caption of images that have none."""
    if config.folder_repeats is False:
        return {}
    children: dict[str, set[str]] = defaultdict(set)
    for folder in set(map(parent_of, images)):
        parts = folder.split("/") if folder else []
        for depth, child in enumerate([*parts, "."]):
            children["/".join(parts[:depth])].add(child)
    found: dict[str, tuple[int, str]] = {}
    unclear: list[str] = []
    for parent, names in sorted(children.items()):
        matches = {
            posixpath.join(parent, name): match
            for name in sorted(names)
            if (match := _REPEAT_FOLDER.fullmatch(name)) and (not parent or _LIKELY_REPEATS.fullmatch(name))
        }
        if not matches or any(folder in found for folder in _parents(f"{parent}/")):
            continue
        is_clear = config.folder_repeats or all(map(_LIKELY_REPEATS.fullmatch, names))
        if not is_clear and not parent:
            raise InputError(f"{root}: {_unclear(list(matches))}. Set data.folder_repeats=true or false.")
        counts = sorted(int(match[1]) for match in matches.values())
        is_numbering = len(counts) >= _SHORTEST_NUMBERING and counts == list(range(1, len(counts) + 1))
        if not is_clear or (parent and is_numbering and not config.folder_repeats):
            unclear += matches
        else:
            found |= {folder: (int(match[1]), match[2]) for folder, match in matches.items()}
    if unclear:
        listing.warnings.append(
            f"{root}: {_unclear(unclear)}, so each image counts once. Set data.folder_repeats=true or false"
        )
    return found


def _unclear(folders: Sequence[str]) -> str:
    return f"it is not clear whether the numbers of {some_of(folders)} are kohya's repeat counts"

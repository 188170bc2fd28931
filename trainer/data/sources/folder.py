"""Folders of images: with caption files beside them, in kohya's repeat folders, or listed in metadata files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from trainer.config.schema import DataConfig
from trainer.data.records import COLUMN_OPTIONS, Listing, PictureFile, Record, by_file_name
from trainer.data.sources import tables
from trainer.data.sources.tree import Tree, folded, stem
from trainer.data.text import captions_of_file, check_caption_size, clean_captions, read_bytes
from trainer.errors import InputError, some_of

CAPTION_SUFFIXES = (".txt", ".caption")
_REPEAT_FOLDER = re.compile(r"(\d+)_(.*)")
_LIKELY_REPEATS = re.compile(r"[1-9]\d{0,2}_.*")  # not a year, a date or a numbered chapter


def metadata_files(tree: Tree) -> list[str]:
    found = [
        name for name in tree.with_suffix(*tables.SUFFIXES) if stem(posixpath.basename(name)).lower() == "metadata"
    ]
    folders = [posixpath.dirname(name) for name in found]
    if rivals := [name for name, folder in zip(found, folders, strict=True) if folders.count(folder) > 1]:
        raise InputError(f"{tree.root} has {' and '.join(rivals)}. Point data.path at the one to use.")
    return found


def list_folder(tree: Tree, metadata: Sequence[str], config: DataConfig) -> Listing:
    """A metadata file lists the images below its own folder. Images elsewhere have caption files."""
    listing = Listing(", ".join(sorted({posixpath.basename(name) for name in metadata})) or "folder")
    named: list[tuple[str, Record]] = []
    used = {name for table in metadata for name in _list_table(tree, table, config, named, listing)}
    covered = tuple(posixpath.join(posixpath.dirname(table), "") for table in metadata)
    if unlisted := [name for name in tree.images if name.startswith(covered) and name not in used]:
        listing.warnings.append(
            f"{len(unlisted)} image(s) in {tree.root} are in no row, and are left out: {some_of(unlisted)}"
        )
    if loose := [name for name in tree.images if not name.startswith(covered) and name not in used]:
        _list_sidecars(tree, loose, config, named, listing)
    listing.records = [record for _, record in sorted(named, key=lambda pair: by_file_name(pair[0]))]
    return listing


def _list_table(
    tree: Tree, table: str, config: DataConfig, named: list[tuple[str, Record]], listing: Listing
) -> set[str]:
    columns, rows = tables.read_table(tree.root / table, config)
    listing.options |= COLUMN_OPTIONS
    used: set[str] = set()
    for where, row in rows:
        found = []
        for column in columns.pictures:
            written = row.get(column) or ""
            if not isinstance(written, str):
                raise InputError(f"{where}: {column} must be a path, not {type(written).__name__}.")
            name = written and tree.find(written, posixpath.dirname(table), where, follow_links=config.follow_links)
            if name:
                found.append(name)
            else:
                listing.missing.append(f"{where} ({f'{written} is not there' if written else f'no {column}'})")
        used.update(found)
        if len(found) == len(columns.pictures):
            files = tuple(PictureFile(f"{tree.root}/{name}") for name in found)
            named.append((found[0], Record(files[0].file, files, columns.captions(row, where, config))))
    if columns.caption is None and rows:
        listing.warnings.append(
            f"{tree.root / table} has no caption column. Set data.caption_column to one of: {', '.join(rows[0][1])}"
        )
    return used


def _list_sidecars(
    tree: Tree, names: list[str], config: DataConfig, named: list[tuple[str, Record]], listing: Listing
) -> None:
    sidecars = defaultdict(list)
    for name in tree.with_suffix(*CAPTION_SUFFIXES):
        sidecars[folded(stem(name))].append(name)
    repeat_folders = _repeat_folders(tree, names, config)
    listing.reading(folder_repeats=True, caption_per_line=bool(sidecars))
    if repeat_folders:
        listing.kind = "repeat folders " + some_of(sorted(repeat_folders))
    used = set()
    for name in names:
        found = sidecars.get(folded(name)) or sidecars.get(folded(stem(name)), [])  # a.png.txt, or a.txt
        found = [file for file in found if stem(file) in (name, stem(name))] or found
        texts = {_read_sidecar(tree, file, config) for file in found} - {()}
        if len(texts) > 1:
            raise InputError(f"{tree.root / name} has two different captions, in {' and '.join(found)}. Remove one.")
        used.update(found)
        repeats, words = repeat_folders.get(name.split("/")[0], (1, ""))
        captions = next(iter(texts), ()) or clean_captions([words], name, config)
        file = f"{tree.root}/{name}"
        if repeats:
            named.append((name, Record(file, (PictureFile(file),), captions, repeats)))
    orphans = [file for files in sidecars.values() for file in files if file not in used]
    if orphans := [file for file in orphans if not re.search(r"(^|/)(readme|licen[cs]e)[^/]*$", file.lower())]:
        listing.warnings.append(f"{len(orphans)} caption file(s) in {tree.root} have no image: {some_of(orphans)}")


def _read_sidecar(tree: Tree, name: str, config: DataConfig) -> tuple[str, ...]:
    file = tree.root / name
    if file.is_file():
        check_caption_size(file.stat().st_size, file, config)
    return captions_of_file(read_bytes(file), file, config)


def _repeat_folders(tree: Tree, names: list[str], config: DataConfig) -> dict[str, tuple[int, str]]:
    """kohya reads `10_sks dog` as ten repeats an epoch, and as the caption of images that have none."""
    tops = sorted({name.split("/")[0] if "/" in name else "." for name in names})
    matches = {top: match for top in tops if (match := _REPEAT_FOLDER.fullmatch(top))}
    if config.folder_repeats is None and matches and not all(_LIKELY_REPEATS.fullmatch(top) for top in tops):
        raise InputError(
            f"{tree.root}: it is not clear whether the numbers of {some_of(list(matches))} are kohya's repeat counts. "
            "Set data.folder_repeats=true or false."
        )
    return {} if config.folder_repeats is False else {top: (int(m[1]), m[2]) for top, m in matches.items()}


def pair_conditioning(listing: Listing, targets: Tree, conditioning: Tree) -> None:
    """Gives each image the conditioning image that has the same path, whatever its suffix."""
    by_stem = {folded(stem(name)): name for name in conditioning.images}
    paired = []
    for record in listing.records:
        if match := by_stem.get(folded(stem(record.name.removeprefix(f"{targets.root}/")))):
            record.pictures = (record.pictures[0], PictureFile(f"{conditioning.root}/{match}"))
            paired.append(record)
        else:
            listing.missing.append(f"{record.name} (no image of that name in {conditioning.root})")
    listing.records = paired

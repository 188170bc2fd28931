"""Folders of images: with caption files beside them, or listed in metadata files."""

import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainer.data.records import ImageFile, Listing, Record, by_file_name
from trainer.data.settings import DataConfig
from trainer.data.sources import kohya, mask_files, side_files, tables
from trainer.data.sources.listed import ListedImages
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, Tree, folded, parent_of, stem
from trainer.data.text import captions_of_file, check_caption_size, clean_captions
from trainer.errors import InputError, some_of
from trainer.storage.files import read_regular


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
) -> Listing:
    """A metadata file lists the images below its own folder. Images elsewhere have caption files."""
    metadata = [name for name in metadata if not (folders and folders.folder_of(name) and folders.excludes(name))]
    homes = [posixpath.dirname(name) for name in metadata]
    if rivals := [name for name in metadata if homes.count(posixpath.dirname(name)) > 1]:
        raise InputError(f"{tree.root} has {' and '.join(rivals)}. Point data.path at the one to use.")
    listing = Listing(", ".join(sorted({posixpath.basename(name) for name in metadata})) or "folder")
    listing.root = str(tree.root)
    listed = [ListedImages(tree, name, config, listing) for name in metadata]
    named = [pair for table in listed for pair in table.records(folders)]
    used = {name for table in listed for name in table.used}
    if config.has_mask_files and named:
        used |= set(mask_files.beside([name for name, _ in named], sorted({*tree.images} - used)).values())
    rest = [name for name in tree.images if name not in used]
    if folders is not None:
        rest = folders.keep(rest, listing)
    covered = tuple(posixpath.join(table.folder, "") for table in listed)
    if unlisted := [name for name in rest if name.startswith(covered)]:
        listing.warnings.append(
            f"{len(unlisted)} image(s) in {tree.root} are in no row, and are left out: {some_of(unlisted)}"
        )
    loose = [name for name in rest if not name.startswith(covered)]
    if only_rows:
        listing.left_out[f"image(s) that {metadata[0]} does not list"] += loose
    elif loose:
        named += _list_sidecars(tree, loose, config, listing)
    listing.records = [record for _, record in sorted(named, key=lambda pair: by_file_name(pair[0]))]
    if config.has_mask_files:
        mask_files.pair_masks(listing, tree, config)
    return listing


def _list_sidecars(tree: Tree, names: list[str], config: DataConfig, listing: Listing) -> Iterator[tuple[str, Record]]:
    sidecars = defaultdict(list)
    for name in tree.with_suffix(*CAPTION_SUFFIXES):
        sidecars[folded(name.rpartition(".")[0])].append(name)

    def files_of(name: str) -> list[str]:
        bare = name.rpartition(".")[0]
        found = sidecars.get(folded(name)) or sidecars.get(folded(bare), [])  # a.png.txt, or a.txt
        return found if len(found) < 2 else [file for file in found if stem(file) in (name, bare)] or found

    caption_files = {name: files_of(name) for name in tree.images}
    names = kohya.leave_out_regularisation(names, listing)
    if side_files.may_have_any(names):
        names = side_files.leave_out(names, {name for name in names if caption_files[name]}, tree.root, listing)
    repeat_folders = kohya.repeat_folders(names, tree.root, config, listing)
    listing.reading(folder_repeats=True, caption_per_line=bool(sidecars))
    listing.is_late = config.is_checked_late(len(names))
    if repeat_folders:
        listing.kind = "repeat folders " + some_of(sorted(repeat_folders))

    @functools.cache
    def of_folder(folder: str) -> tuple[int, tuple[str, ...]]:
        at = next((at for at in kohya.parents(f"{folder}/") if at in repeat_folders), None)
        return (repeat_folders[at][0], clean_captions(repeat_folders[at][1:], at, config)) if at else (1, ())

    root = f"{tree.root}/"
    for name in names:
        file, found = root + name, caption_files[name]
        repeats, words = of_folder(parent_of(name))
        if not repeats:
            listing.left_out["image(s) with 0 repeats"].append(name)
            continue
        record = Record(file, (ImageFile(file),), words, repeats)
        if listing.is_late:
            record.caption_files = tuple(found)
        else:
            try:
                texts = read_caption_files(file, [root + each for each in found], config)
            except OSError as error:
                listing.missing.append(f"{file} (its caption file {' or '.join(found)}: {error.strerror})")
                continue
            record.captions = texts or words
        yield name, record
    used = {file for files in caption_files.values() for file in files}
    orphans = [file for files in sidecars.values() for file in files if file not in used]
    if orphans := [file for file in orphans if not re.search(r"(^|/)(readme|licen[cs]e)[^/]*$", file.lower())]:
        listing.warnings.append(f"{len(orphans)} caption file(s) in {tree.root} have no image: {some_of(orphans)}")


def read_caption_files(image: str, files: Sequence[str], config: DataConfig) -> tuple[str, ...]:
    texts = set()
    for file in files:
        check_caption_size(os.stat(file).st_size, file, config)  # noqa: PTH116
        texts.add(captions_of_file(read_regular(file), file, config))
    if len(texts := texts - {()}) > 1:
        names = " and ".join(map(posixpath.basename, files))
        raise InputError(f"{image} has two different captions, in {names}. Remove one.")
    return next(iter(texts), ())


def pair_conditioning(listing: Listing, targets: Tree, conditioning: Tree) -> None:
    """Gives each image the conditioning or rejected image that has the same path, whatever its suffix."""
    by_stem = {folded(stem(name)): name for name in conditioning.images}
    paired = []
    for record in listing.records:
        if match := by_stem.get(folded(stem(record.name.removeprefix(f"{targets.root}/")))):
            record.images = (record.images[0], ImageFile(f"{conditioning.root}/{match}"))
            paired.append(record)
        else:
            listing.missing.append(f"{record.name} (no image of that name in {conditioning.root})")
    listing.records = paired

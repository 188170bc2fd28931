"""kohya's folders: `10_sks dog` is ten repeats and the caption of images that have none, and `reg` is no subject."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainer.data.records import Listing
from trainer.data.settings import DataConfig
from trainer.data.sources.tree import parent_of
from trainer.errors import InputError, some_of

_REPEAT_FOLDER = re.compile(r"(\d+)_(.*)")
_LIKELY_REPEATS = re.compile(r"[1-9]\d{0,2}_.*")  # not a year, a date or a numbered chapter
_REGULARISATION = re.compile(r"(regs?|regulari[sz]ation)([-_ ]?(images?|imgs?|data|dir))?", re.IGNORECASE)
_SHORTEST_NUMBERING = 3


def parents(name: str) -> Iterator[str]:
    """The outermost first."""
    parts = name.split("/")
    return ("/".join(parts[:end]) for end in range(1, len(parts)))


def leave_out_regularisation(images: Sequence[str], listing: Listing) -> list[str]:
    """They show the class, so a model that took them for the subject would learn the wrong thing."""
    folders = {parent for folder in set(map(parent_of, images)) for parent in parents(f"{folder}/")}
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


def repeat_folders(
    images: Sequence[str], root: object, config: DataConfig, listing: Listing
) -> dict[str, tuple[int, str]]:
    """The repeats and the words of each such folder, at any depth."""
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
        if not matches or any(folder in found for folder in parents(f"{parent}/")):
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

"""Tells which split a file or a row is in, from the names of folders and shards or from a column."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from trainer.data.listing import Listing
from trainer.data.sources.tree import parent_of
from trainer.errors import InputError, some_of, suggest

_TRAIN = "train"
_EVERY_SPLIT = "all"
_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
    "eval": ("eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _SPELLINGS.items() for word in words}
_FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")


def _parse(name: str, wanted: str) -> tuple[str, str] | None:
    """`CatsTrain2017` is the split `train` of `cats`."""
    words = [word.casefold() for word in _WORD.findall(name)]
    words = [word.removesuffix("set") if word.removesuffix("set") in _SPLIT_OF_WORD else word for word in words]
    splits = {word for word in words if word in _SPLIT_OF_WORD}
    subject = " ".join(word for word in words if word not in splits | _FILLERS)
    if name.casefold() == wanted:  # it may be `train2017`, or a name of the user's own
        return wanted, subject if splits else ""
    return (splits.pop(), subject) if len(splits) == 1 else None


def _distinct(spellings: Iterable[str]) -> set[str]:
    return {_SPLIT_OF_WORD.get(spelling, spelling) for spelling in spellings}


def _chosen(found: Collection[str], split: str, where: object) -> set[str | None]:
    """The spellings to read. None stands for what is in no split, which is for training and never for testing."""
    wanted = split.casefold()
    if wanted in found and wanted != _TRAIN:
        return {wanted, None} if _distinct([wanted]) == {_TRAIN} else {wanted}
    if wanted == _EVERY_SPLIT:
        return {*found, None}
    if not (alike := {spelling for spelling in found if _distinct([spelling]) == _distinct([wanted])}):
        raise InputError(f"data.split: {where} has no split '{split}'. {suggest(split, {*found, _EVERY_SPLIT})}")
    return {*alike, None} if _distinct(alike) == {_TRAIN} else {*alike}


def reason(split: str) -> str:
    return f"outside data.split={split}"


class SplitFolders:
    """`train/` is a split where a sibling such as `test/` says so. Beside `car/` and `plane/` it is a class."""

    def __init__(self, files: Iterable[str], split: str, where: object) -> None:
        self._split, wanted = split, split.casefold()
        folders = set(map(parent_of, files))
        parsed = {folder: self._parse_parts(folder, wanted) for folder in folders}
        siblings: dict[tuple[str, str], set[str]] = defaultdict(set)
        for parts in parsed.values():
            for path, spelling, subject in parts:
                siblings[posixpath.dirname(path), subject].add(spelling)
        is_asked_for = _distinct([wanted]) != {_TRAIN}
        subjects = {
            subject
            for (_, subject), found in siblings.items()
            if len(_distinct(found)) > 1 or (is_asked_for and _distinct([wanted]) <= _distinct(found))
        }
        # A folder that holds everything, as in train/train and train/test, divides nothing.
        wrappers = {
            parent for (parent, _), found in siblings.items() if len(_distinct(found)) > 1 and _holds(parent, folders)
        }
        self._split_of: dict[str, tuple[str, str]] = {}
        for folder, parts in parsed.items():
            for path, spelling, subject in parts:
                if subject in subjects and not any(_holds(path, [wrapper]) for wrapper in wrappers):
                    self._split_of.setdefault(folder, (path, spelling))
        found = {spelling for _, spelling in self._split_of.values()}
        # Beside `val/` and `test/`, the training images may be in a folder of any name.
        found |= {_TRAIN} if folders - self._split_of.keys() else set()
        self._chosen = _chosen(found, split, where) if self._split_of else {None}
        self._doubtful = sorted(
            {
                path
                for folder, parts in parsed.items()
                for path, spelling, subject in parts
                if folder not in self._split_of and not subject and _distinct([spelling]) != {_TRAIN}
                if wanted != _EVERY_SPLIT and not _holds(path, folders)
            }
        )
        """Folders that are named like a held-out split, and are read because no sibling makes them one."""

    @staticmethod
    def _parse_parts(folder: str, wanted: str) -> list[tuple[str, str, str]]:
        parts = folder.split("/")
        return [("/".join(parts[: at + 1]), *found) for at, part in enumerate(parts) if (found := _parse(part, wanted))]

    def __bool__(self) -> bool:
        return bool(self._split_of)

    def folder_of(self, file: str) -> str | None:
        """The split's folder that holds it."""
        return self._split_of.get(parent_of(file), (None, None))[0]

    def excludes(self, file: str) -> bool:
        return self._split_of.get(parent_of(file), (None, None))[1] not in self._chosen

    def keep(self, images: Sequence[str], listing: Listing) -> list[str]:
        """Those to read. Notes the others, and any doubt, in the listing."""
        kept = [name for name in images if not self.excludes(name)] if self else list(images)
        listing.left_out[f"image(s) {reason(self._split)}"] += filter(self.excludes, images if self else ())
        listing.reading(split=bool(self))
        if self and (outside := [name for name in kept if not self.folder_of(name)]):
            listing.warnings.append(f"{len(outside)} image(s) are in no split, and are read too: {some_of(outside, 3)}")
        if self._doubtful:
            listing.warnings.append(
                f"{some_of(self._doubtful, 3)} is read like any folder, since there is no train folder beside it"
            )
        return kept


def _holds(parent: str, folders: Iterable[str]) -> bool:
    return all(f"{folder}/".startswith(f"{parent}/") for folder in folders)


def of_shards(names: Sequence[str], split: str, where: object, *, named_by_user: bool = False) -> list[str]:
    """Of `train-00000.parquet` and `test/0.tar`, those to read. A user who names only test shards means them."""
    wanted = split.casefold()

    def split_of(name: str) -> str | None:
        parts = posixpath.splitext(name)[0].split("/")
        if wanted not in _SPLIT_OF_WORD and re.search(rf"(^|[/_.-]){re.escape(wanted)}[/_.-]", name.casefold()):
            return wanted
        return next((found[0] for part in parts if (found := _parse(part, wanted))), None)

    splits = {name: split_of(name) for name in names}
    found = set(filter(None, splits.values()))
    if not found or (named_by_user and not _distinct([wanted]) <= _distinct(found)):
        return list(names)
    chosen = _chosen(found, split, where)
    return [name for name in names if splits[name] in chosen]


def are_named(names: Iterable[str]) -> bool:
    """Whether the name of each of these shards says its split."""
    return all(_parse(posixpath.splitext(name)[0], _TRAIN) for name in names)


def column_of(names: Iterable[str]) -> str | None:
    return next((name for name in names if name.strip().casefold() == "split"), None)


def of_rows(cells: Sequence[object], split: str, where: object) -> list[bool] | None:
    """Whether each row is read, given its cell of a `split` column. None if the cells name no two splits."""
    spellings = [cell.strip().casefold() or None if isinstance(cell, str) else None for cell in cells]
    found = set(filter(None, spellings))
    # Other words, such as the `restval` of Karpathy's COCO splits, are in no split.
    known = found & {*_SPLIT_OF_WORD, split.casefold()}
    if len(_distinct(found)) < 2 or not known:
        return None
    chosen = _chosen(known, split, where)
    return [(spelling if spelling in known else None) in chosen for spelling in spellings]

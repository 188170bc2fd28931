"""Tells from their names which mask belongs to which image."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainer.data.records import ImageFile, Listing, Mask
from trainer.data.settings import DataConfig
from trainer.data.sources.side_files import place_of
from trainer.data.sources.tree import Tree, folded, stem
from trainer.errors import InputError, some_of

_MASK_NAMES = (re.compile(r"(.+)[-_. ](?:masklabel|mask|matte|alpha)"), re.compile(r"mask[-_](.+)"))
_MASK_FOLDER = re.compile(r"(^|/)((train|val|test)[-_ ])?(mask|matte|alpha)s?([-_ ]?(map|image)s?)?(/|$)")


def pair_masks(listing: Listing, tree: Tree, config: DataConfig) -> None:
    """Gives a mask to each record that has one in `data.mask_path`, or else among the other files of the tree."""
    records = defaultdict(list)
    for record in listing.records:
        if isinstance(stored := record.images[0], ImageFile):
            records[stored.file.removeprefix(f"{tree.root}/")].append(record)
    folder = Path(config.mask_path or tree.root).expanduser()
    if not folder.is_dir():
        raise InputError(f"data.mask_path: {config.mask_path} is not a folder.")
    if not folder.samefile(tree.root):
        tree = Tree(folder, tree.reserved)
        found = _in_own_folder(list(records), tree.images)
    else:
        found = beside(list(records), [name for name in tree.images if name not in records])
        count_as_used(found.values(), listing)
    for name, mask in found.items():
        for record in records[name]:
            record.mask = record.mask or Mask(ImageFile(f"{tree.root}/{mask}"))


def count_as_used(masks: Iterable[str], listing: Listing) -> None:
    """They were noted as left out, since they are no images to train on."""
    used = set(masks)
    for names in listing.left_out.values():
        names[:] = [name for name in names if name not in used]


def beside(images: Sequence[str], others: Iterable[str]) -> dict[str, str]:
    """By image: `a-masklabel.png` or `a_mask.png` in its folder, or else `masks/a.png`."""
    in_same_folder, in_mask_folder = defaultdict(list), defaultdict(list)
    for name in others:
        if _MASK_FOLDER.search(folded(posixpath.dirname(name))):
            in_mask_folder[_subject(place_of(name)[0])].append(name)
        elif (subject := _subject(_plain(name))) != _plain(name):
            in_same_folder[subject].append(name)
    places = Counter(place_of(name)[0] for name in images)

    def masks_of(name: str) -> list[str]:
        place = place_of(name)[0]
        near = in_same_folder.get(_plain(name)) or in_same_folder.get(folded(name))
        return near or (in_mask_folder[place] if places[place] == 1 else [])

    return _only_one({name: masks_of(name) for name in images})


def _in_own_folder(images: Sequence[str], masks: Iterable[str]) -> dict[str, str]:
    """By the same path. An image whose file name no other has may also have its mask at the top, as kohya does."""
    by_path = defaultdict(list)
    for name in masks:
        for path in {_plain(name), _subject(_plain(name))}:
            by_path[path].append(name)
    names = Counter(posixpath.basename(_plain(name)) for name in images)

    def masks_of(name: str) -> list[str]:
        own = posixpath.basename(_plain(name))
        return by_path[_plain(name)] or (by_path[own] if names[own] == 1 else [])

    return _only_one({name: masks_of(name) for name in images})


def _only_one(candidates: dict[str, list[str]]) -> dict[str, str]:
    for name, masks in candidates.items():
        if len(masks) > 1:
            raise InputError(f"{name} has several masks: {some_of(masks)}. Keep one.")
    return {name: masks[0] for name, masks in candidates.items() if masks}


def _plain(name: str) -> str:
    return folded(stem(name))


def _subject(path: str) -> str:
    """Less the word that marks a mask."""
    folder, own = posixpath.split(path)
    marked = (match[1] for pattern in _MASK_NAMES if (match := pattern.fullmatch(own)))
    return posixpath.join(folder, next(marked, own))

"""Finds the masks, depth maps and thumbnails that tools keep beside images, and which mask belongs to which image."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trainer.data import videos
from trainer.data.listing import Listing
from trainer.data.settings import DataConfig
from trainer.data.sources.tree import Tree, folded, stem, suffix
from trainer.errors import InputError, some_of

_KINDS = "mask|matte|alpha|depth|depthmap|normal|normalmap|seg|segmentation|canny|openpose|thumb|thumbnail"
_FOLDER_KINDS = "pose|label|annotation|conditioning|control|segmentationclass|segmentationobject"
_IMAGE_KINDS = "image|img|photo|picture|frame|jpegimage|rgb|target|original"
_ONETRAINER = re.compile(r".+-(masklabel|condlabel)\d*")
_NAMES = (re.compile(rf"(.+)[-_. ](?:{_KINDS})(?:[-_]?\d+)?"), re.compile(r"(?:mask|depth|thumb)[-_](.+)"))
_SIDE_FOLDER = re.compile(rf"(?:(?:train|val|test)[-_ ])?(?:{_KINDS}|{_FOLDER_KINDS})s?(?:[-_ ]?(?:map|image)s?)?")
_IMAGE_FOLDER = re.compile(rf"(?:(?:train|val|test)[-_ ])?(?:{_IMAGE_KINDS})s?|\d+_.*")
# `mask/`, `normal/` and `control/` may be classes. These are not, whatever the folder beside them is called.
_SURE_SIDE_FOLDER = re.compile(r"masks|mattes|depths?(?:[-_ ]?maps?)?|thumb(?:nail)?s|segmentation(?:s|class|object)")
_HINTS = f"{_KINDS}|{_FOLDER_KINDS}".split("|")
_REASON = "mask(s) or other side file(s) with no caption"
_MASK_NAMES = (re.compile(r"(.+)[-_. ](?:masklabel|mask|matte|alpha)"), re.compile(r"mask[-_](.+)"))
_MASK_FOLDER = re.compile(r"(^|/)((train|val|test)[-_ ])?(mask|matte|alpha)s?([-_ ]?(map|image)s?)?(/|$)")


def may_have_any(images: Sequence[str]) -> bool:
    """Rules out most data sets, at a fraction of the cost of `leave_out`."""
    names = "\n".join(images).lower()
    return any(hint in names for hint in _HINTS)


def leave_out(images: Sequence[str], captioned: Collection[str], where: object, listing: Listing) -> list[str]:
    """The real images. A name alone proves nothing: a side file has no caption, and its image is there."""
    places = {name: _place_of(name) for name in images}
    stems = {spelling for name in images for spelling in (folded(name), folded(stem(name)))}
    originals = {place for place, is_aside in places.values() if not is_aside}
    captioned_names = {posixpath.basename(places[name][0]) for name in captioned if not places[name][1]}
    beside = _beside_their_images(places)
    kept, doubtful = [], []
    for name, (place, is_aside) in places.items():
        folder, own = posixpath.split(folded(stem(name)))
        subjects = [match[1] for pattern in _NAMES if (match := pattern.fullmatch(own))]
        has_image = any(posixpath.join(folder, subject) in stems for subject in subjects)
        if is_aside:
            has_image = name in beside or any(
                posixpath.join(posixpath.dirname(place), subject) in originals or subject in captioned_names
                for subject in (own, *subjects)
            )
        if _ONETRAINER.fullmatch(own) or (has_image and name not in captioned):
            listing.left_out[_REASON].append(name)
            continue
        kept.append(name)
        if has_image or (is_aside and name not in captioned and originals and "mask" in folder):
            doubtful.append(name)
    if doubtful:
        listing.warnings.append(
            f"{len(doubtful)} image(s) in {where} are named like masks or other side files, and are trained on, "
            f"since they have a caption or match no image: {some_of(doubtful)}"
        )
    return kept


def leave_out_previews(names: Sequence[str], listing: Listing) -> list[str]:
    """A picture with the name of a video is its thumbnail, or the still of a Live Photo."""
    of_videos = {stem(name) for name in names if suffix(name) in videos.SUFFIXES}
    previews = {name for name in names if stem(name) in of_videos and suffix(name) not in videos.SUFFIXES}
    listing.left_out["preview(s) of a clip"] += sorted(previews)
    return [name for name in names if name not in previews]


def _beside_their_images(places: Mapping[str, tuple[str, bool]]) -> set[str]:
    """Files such as `masks/a.png`, where a sibling folder of any name has an image `a`."""

    def with_a_gap(name: str) -> Iterator[tuple[str, str]]:
        parts = folded(stem(name)).split("/")
        for at, folder in enumerate(parts[:-1]):
            yield folder, "/".join([*parts[:at], "", *parts[at + 1 :]])

    aside = [name for name, (_, is_aside) in places.items() if is_aside]
    gaps = {name: path for name in aside for folder, path in with_a_gap(name) if _SURE_SIDE_FOLDER.fullmatch(folder)}
    if not gaps:
        return set()
    filled = {path for name, (_, is_aside) in places.items() if not is_aside for _, path in with_a_gap(name)}
    return {name for name, path in gaps.items() if path in filled}


def _place_of(name: str) -> tuple[str, bool]:
    """A path that `images/a.jpg` and `masks/a.png` share, and whether it is in a folder of side files."""
    *folders, own = folded(stem(name)).split("/")
    rest = [part for part in folders if not (_SIDE_FOLDER.fullmatch(part) or _IMAGE_FOLDER.fullmatch(part))]
    return posixpath.join(*rest, own), any(map(_SIDE_FOLDER.fullmatch, folders))


def find_masks(images: Collection[str], listing: Listing, tree: Tree, config: DataConfig) -> dict[str, str]:
    """By image: its mask in `data.mask_path`, or else among the other files of the tree."""
    folder = Path(config.mask_path or tree.root).expanduser()
    if not folder.is_dir():
        raise InputError(f"data.mask_path: {config.mask_path} is not a folder.")
    if folder.samefile(tree.root):
        found = masks_beside(list(images), [name for name in tree.images if name not in images])
        count_as_used(found.values(), listing)
        return found
    masks = tree.another(folder)
    return {name: f"{masks.root}/{mask}" for name, mask in _in_own_folder(list(images), masks.images).items()}


def count_as_used(masks: Iterable[str], listing: Listing) -> None:
    """They were noted as left out, since they are no images to train on."""
    used = set(masks)
    for names in listing.left_out.values():
        names[:] = [name for name in names if name not in used]


def masks_beside(images: Sequence[str], others: Iterable[str]) -> dict[str, str]:
    """By image: `a-masklabel.png` or `a_mask.png` in its folder, or else `masks/a.png`."""
    in_same_folder, in_mask_folder = defaultdict(list), defaultdict(list)
    for name in others:
        if _MASK_FOLDER.search(folded(posixpath.dirname(name))):
            in_mask_folder[_subject(_place_of(name)[0])].append(name)
        elif (subject := _subject(_plain(name))) != _plain(name):
            in_same_folder[subject].append(name)
    places = Counter(_place_of(name)[0] for name in images)

    def masks_of(name: str) -> list[str]:
        place = _place_of(name)[0]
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

"""Finds the masks, depth maps and thumbnails that tools keep beside the images that they describe."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from trainer.data.records import Listing
from trainer.data.sources.tree import folded, stem
from trainer.errors import some_of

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


def may_have_any(images: Sequence[str]) -> bool:
    names = "\n".join(images).lower()
    return any(hint in names for hint in _HINTS)


def leave_out(images: Sequence[str], captioned: Collection[str], where: object, listing: Listing) -> list[str]:
    """The real images. A name alone proves nothing: a side file has no caption, and its image is there."""
    if not may_have_any(images):  # most data sets, at a fraction of the cost
        return list(images)
    places = {name: place_of(name) for name in images}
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


def place_of(name: str) -> tuple[str, bool]:
    """A path that `images/a.jpg` and `masks/a.png` share, and whether it is in a folder of side files."""
    *folders, own = folded(stem(name)).split("/")
    rest = [part for part in folders if not (_SIDE_FOLDER.fullmatch(part) or _IMAGE_FOLDER.fullmatch(part))]
    return posixpath.join(*rest, own), any(map(_SIDE_FOLDER.fullmatch, folders))

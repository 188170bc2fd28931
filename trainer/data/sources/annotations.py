"""COCO's captions and LLaVA's conversations. Neither file says which folder holds its images."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeGuard

from trainer.data.sources.tree import Tree, folded, stem
from trainer.errors import InputError, some_of
from trainer.storage.files import read_regular

_ANSWERERS = ("gpt", "assistant")
_HEAD_BYTES = 1 << 16


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "annotations"))


def coco_rows(content: dict[str, Any], file: Path) -> list[tuple[str, dict[str, Any]]]:
    captions = defaultdict(list)
    try:
        for annotation in content["annotations"]:
            if "caption" in annotation:
                captions[annotation["image_id"]].append(annotation["caption"])
        rows = [
            (f"{file}, image {image['id']}", {"file_name": image["file_name"], "caption": captions.get(image["id"])})
            for image in content["images"]
        ]
    except (KeyError, TypeError):
        raise InputError(
            f"{file}: in a COCO file, each image needs an id and a file_name, and each caption an image_id."
        ) from None
    if not captions:
        raise InputError(f"{file} is a COCO file with no captions. Give the one named like captions_train2017.json.")
    return rows


def is_turns(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def answers(turns: list[dict[str, Any]]) -> list[Any]:
    """From LLaVA's `from` and `value`, or a chat template's `role` and `content`."""
    found = []
    for turn in turns:
        if str(turn.get("from") or turn.get("role")).lower() in _ANSWERERS:
            said = turn.get("value") or turn.get("content")
            found.append(" ".join(str(part.get("text") or "") for part in said) if is_turns(said) else said)
    return found


def find_files(tree: Tree) -> list[str]:
    """Those in a folder that has no other captions."""
    beside_images = set(map(stem, tree.images))
    return [
        name
        for name in tree.with_suffix(".json", ".jsonl")
        if name.count("/") <= 2 and stem(name) not in beside_images and is_annotation(tree.root / name)
    ]


def is_annotation(file: Path) -> bool:
    """From its start alone, since such a file may take a gigabyte."""
    try:
        head = read_regular(file, _HEAD_BYTES).replace(b"\0", b"")
    except OSError:
        return False
    is_llava = b'"conversations"' in head and b'"image"' in head
    is_coco_like = b'"images"' in head or b'"annotations"' in head
    return is_llava or (is_coco_like and (b'"caption"' in head or "caption" in file.name.lower()))


def image_folder(tree: Tree, table: str, written: Iterable[str]) -> str:
    """The folder that holds the most of the rows' paths: `train2017` for `annotations/captions_train2017.json`."""
    wanted = {folded(posixpath.normpath(path.replace("\\", "/"))) for path in written}
    counts: Counter[str] = Counter()
    for name in tree.images:
        parts = name.split("/")
        counts.update("/".join(parts[:at]) for at in range(len(parts)) if folded("/".join(parts[at:])) in wanted)
    home, most = posixpath.dirname(table), max(counts.values(), default=0)
    best = [folder for folder, count in counts.items() if count == most]
    if not best or home in best:
        return home
    named = [folder for folder in best if folder and folded(posixpath.basename(folder)) in folded(stem(table))]
    usual = [folder for folder in best if folded(posixpath.basename(folder)) == "images"]
    if len(best := named or usual or best) > 1:
        raise InputError(
            f"{tree.root / table}: its images could be in {some_of(sorted(best))}. Move it into the right folder."
        )
    return best[0]

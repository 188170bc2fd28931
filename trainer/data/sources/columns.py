"""Tells which columns of a table hold the image, the caption, a second image, the mask and a pair's label."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from trainer.data.records import Listing
from trainer.data.settings import DataConfig
from trainer.data.text import clean_captions
from trainer.errors import InputError, suggest

PROMPTS_ALONE = "A job that needs only prompts reads them from a .txt file, one on each line."
_ANSWERERS = ("gpt", "assistant")
_CHAT_COLUMNS = ("conversations", "messages")
# In each role, a name in an earlier group wins over a later one. Two names of one group are ambiguous.
_USUAL = {
    "image": (("filename", "image", "imagepath", "imagefile", "imagefilename", "filepath"), ("file", "path", "img")),
    "caption": (("text", "caption", "captions", "prompt"), ("txt", "description", "tags"), _CHAT_COLUMNS),
    "mask": (("mask", "maskimage", "maskfilename", "maskimagefilename", "maskpath"),),
    "conditioning": (("conditioningimage", "conditioningimagefilename", "conditioningfilename", "conditioning"),),
}
_OF_PAIRS = {
    "image": (("chosen", "chosenimage", "chosenfilename"), ("jpg0", "image0")),
    "rejected": (("rejected", "rejectedimage", "rejectedfilename"), ("jpg1", "image1")),
}
_IMAGE_SUFFIX_COLUMNS = ("jpg", "jpeg", "png", "webp")  # tar shards that the hub has converted
HAS_LABEL = "has_label"
"""Pick-a-Pic keeps the pairs that nobody judged."""


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _candidates(role: str, names: Iterable[str], config: DataConfig) -> list[str]:
    names, asked = list(names), getattr(config, f"{role}_column")
    if asked in names:
        return [name for name in names if name == asked]
    usual = [*_OF_PAIRS.get(role, ())] * config.pairs + [*_USUAL.get(role, ())]
    groups = [(_plain(asked),)] if asked else [*usual, _IMAGE_SUFFIX_COLUMNS if role == "image" else ()]
    return next((found for group in groups if (found := [name for name in names if _plain(name) in group])), [])


def _is_turns(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def _answers(turns: list[dict[str, Any]]) -> list[Any]:
    """From LLaVA's `from` and `value`, or a chat template's `role` and `content`."""
    found = []
    for turn in turns:
        if str(turn.get("from") or turn.get("role")).lower() in _ANSWERERS:
            said = turn.get("value") or turn.get("content")
            found.append(" ".join(str(part.get("text") or "") for part in said) if _is_turns(said) else said)
    return found


def is_header(names: Iterable[str], config: DataConfig) -> bool:
    return bool(_candidates("image", names, config))


@dataclass(frozen=True)
class Columns:
    image: str = ""
    caption: str | None = None
    conditioning: str | None = None
    mask: str | None = None
    rejected: str | None = None
    label: str | None = None
    """Says which of `image` and `rejected` is preferred, where that differs from row to row."""

    @cached_property
    def images(self) -> list[str]:
        return [self.image, *filter(None, [self.conditioning, self.rejected, self.mask])]

    @property
    def is_chat(self) -> bool:
        return _plain(self.caption or "") in _CHAT_COLUMNS

    def warnings(self, cells: Iterable[object], where: object) -> list[str]:
        """About the cells of the caption column."""
        longer = sum(_is_turns(cell) and len(_answers(cell)) > 1 for cell in cells) if self.is_chat else 0
        return [f"{longer} conversation(s) in {where} have several answers. The first is the caption"] if longer else []

    def captions(self, row: Mapping[str, Any], where: str, config: DataConfig) -> tuple[str, ...]:
        value = row.get(self.caption) if self.caption else None
        if isinstance(value, str):
            return clean_captions((value,), where, config)
        if self.is_chat and _is_turns(value):
            value = _answers(value)[:1]
        texts = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"{where}: the caption must be text or a list of texts, not {type(text).__name__}.")
        return clean_captions(texts, where, config)


def choose_columns(names: Iterable[str], where: object, config: DataConfig, roles: Iterable[str] = _USUAL) -> Columns:
    names = list(names)
    chosen: dict[str, str] = {}
    for role in ("rejected" if config.pairs and role == "conditioning" else role for role in roles):
        if role == "rejected" and config.rejected_path:
            continue
        if role == "mask" and (config.mask_path or not config.has_mask_files):
            continue
        found, asked = _candidates(role, names, config), getattr(config, f"{role}_column")
        if len(found) > 1:
            raise InputError(f"{where}: {' and '.join(found)} could each be the {role}. Set data.{role}_column.")
        if not found and asked:
            raise InputError(f"{where} has no column '{asked}' (data.{role}_column). {suggest(asked, names)}")
        if not found and role == "image":
            choice = f"Set data.image_column to one of: {', '.join(names)}."
            raise InputError(f"{where} has no image column. {choice} {PROMPTS_ALONE}")
        chosen |= {role: found[0]} if found else {}
    if "rejected" in chosen:
        chosen |= _label_column(chosen, names, where)
    return Columns(**chosen)


def _label_column(chosen: Mapping[str, str], names: list[str], where: object) -> dict[str, str]:
    """Images that are only numbered, as in Pick-a-Pic, need a label."""
    number = _plain(chosen["image"])[-1:]
    if {number, _plain(chosen["rejected"])[-1:]} != {"0", "1"}:
        return {}
    if label := next((name for name in names if _plain(name) == f"label{number}"), None):
        return {"label": label}
    raise InputError(
        f"{where} has {chosen['image']} and {chosen['rejected']}, and no label_{number} to say which is preferred. "
        "If it is always the same one, name the columns chosen and rejected."
    )


def chosen_first(row: Mapping[str, Any], label: str | None, where: str, listing: Listing) -> slice | None:
    """The order of a row's images, or None if neither won. `label` is the column that says whether the first did."""
    if not label:
        return slice(None)
    if str(row.get(HAS_LABEL)).lower() in ("false", "0"):
        listing.left_out["pair(s) with no label"].append(where)
        return None
    written = str(row.get(label)).strip().lower()
    try:
        share = float({"true": "1", "false": "0"}.get(written, written))
    except ValueError:
        share = -1.0
    if share not in (0, 0.5, 1):
        raise InputError(
            f"{where}: {label} is {row.get(label)!r}. It must be 1 if the first image is preferred, 0 if the second "
            "is, or 0.5 for a tie."
        )
    if share == 0.5:
        listing.left_out["tied pair(s)"].append(where)
        return None
    return slice(None, None, 1 if share else -1)

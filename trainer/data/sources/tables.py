"""Reads metadata files as rows: JSON Lines, JSON, CSV, and the annotations of COCO and LLaVA."""

import csv
import io
import itertools
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from trainer.data.listing import Listing
from trainer.data.settings import DataConfig
from trainer.data.sources.tree import Tree, folded, stem
from trainer.data.text import clean_captions, lines_of, read_text
from trainer.errors import InputError, some_of, suggest
from trainer.storage.files import read_regular

PROMPTS_ALONE = "A job that needs only prompts reads them from a .txt file, one on each line."
_ANSWERERS = ("gpt", "assistant")
_CHAT_COLUMNS = ("conversations", "messages")
# In each role, a name in an earlier group wins over a later one. Two names of one group are ambiguous.
_USUAL = {
    "image": (("filename", "image", "imagepath", "imagefile", "imagefilename", "filepath"), ("file", "path", "img")),
    "caption": (("text", "caption", "captions", "prompt"), ("txt", "description", "tags"), _CHAT_COLUMNS),
    "mask": (("mask", "maskimage", "maskfilename", "maskimagefilename", "maskpath", "maskvideo"),),
    "conditioning": (("conditioningimage", "conditioningimagefilename", "conditioningfilename", "conditioning"),),
}
_OF_PAIRS = {
    "image": (("chosen", "chosenimage", "chosenfilename"), ("jpg0", "image0")),
    "rejected": (("rejected", "rejectedimage", "rejectedfilename"), ("jpg1", "image1")),
}
_IMAGE_SUFFIX_COLUMNS = ("jpg", "jpeg", "png", "webp")  # tar shards that the hub has converted
_CLIP_COLUMNS = (("video", "videopath", "videofile", "videofilename", "mediapath"), ("mp4", "webm", "mov", "mkv"))
HAS_LABEL = "has_label"
"""Pick-a-Pic keeps the pairs that nobody judged."""
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")
Row = dict[str, Any]
Rows = list[tuple[str, Row]]
"""Each row, after the words that locate it in a message."""
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
"""Numbers stay as they were written: 1984 is a caption, and 1.50 is not 1.5."""
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS, _LONGEST_TITLES = 20, 1 << 20
_HEAD_BYTES = 1 << 16


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _candidates(role: str, names: Iterable[str], config: DataConfig) -> list[str]:
    names, asked = list(names), getattr(config, f"{role}_column")
    if asked in names:
        return [name for name in names if name == asked]
    usual = [*_OF_PAIRS.get(role, ())] * config.pairs + [*_USUAL.get(role, ())]
    if role == "image":  # without data.frames a column of clips comes last, and its rows then say what to set
        still = [*usual, _IMAGE_SUFFIX_COLUMNS]
        usual = [*_CLIP_COLUMNS, *still] if config.frames and not config.pairs else [*still, *_CLIP_COLUMNS]
    groups = [(_plain(asked),)] if asked else usual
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


def unread_clip_column(names: Iterable[str], columns: Columns, where: object, config: DataConfig) -> list[str]:
    """A warning, if images are read from a table that also has clips."""
    unread = [name for name in names if _plain(name) in _CLIP_COLUMNS[0] and name not in columns.images]
    if not unread or config.frames or config.image_column:
        return []
    return [
        f"The clip(s) in the column {unread[0]} of {where} are left out. A video family reads them with data.frames"
    ]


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


@dataclass(frozen=True)
class Table:
    columns: Columns
    rows: Rows
    is_annotation: bool = False
    """COCO's or LLaVA's, whose paths start at a folder that the file does not name."""


def read_table(file: Path, config: DataConfig) -> Table:
    text = read_text(file, config)
    if file.suffix.lower() in (".csv", ".tsv"):
        return Table(*_read_csv(text, file, config))
    lines, content = split_json(text, file)
    is_coco = _is_coco(content)
    if lines:
        rows = [(f"{file}, line {at}", parse_json(line, file, at)) for at, line in enumerate(lines, 1) if line.strip()]
    else:
        rows = _coco_rows(content, file) if is_coco else _json_rows(content, file, config)
    for where, row in rows:
        if not isinstance(row, dict):
            raise InputError(f'{where}: a row must be an object such as {{"file_name": "a.png", "text": "a cat"}}.')
    if not rows:
        raise InputError(f"{file} has no rows.")
    columns = choose_columns(dict.fromkeys(name for _, row in rows for name in row), file, config)
    return Table(columns, rows, is_coco or columns.is_chat)


def split_json(text: str, file: object, decoder: json.JSONDecoder = JSON) -> tuple[list[str], Any]:
    """The lines of JSON Lines, or else the one value that it holds. Either is saved under either name."""
    has_lines = str(file).lower().endswith(".jsonl") or bool(re.match(r"\s*[{[].*[]}]\s*[\r\n]\s*[{[]", text))
    try:
        if not has_lines or re.match(r"\s*\[|\s*\{\s*[\r\n]", text):
            return [], parse_json(text, file, decoder=decoder)
    except InputError:
        if not has_lines:
            raise
    return lines_of(text), None


def parse_json(text: str, file: object, first_line: int = 1, decoder: json.JSONDecoder = JSON) -> Any:
    try:
        return decoder.decode(text.lstrip("\ufeff"))  # joined files each have a byte-order mark
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{file}, line {line}: not valid JSON ({error.msg}: column {error.colno}).") from None
    except RecursionError:
        raise InputError(f"{file}, line {first_line}: the JSON is nested too deeply.") from None


def _json_rows(content: Any, file: Path, config: DataConfig) -> Rows:
    if isinstance(content, dict) and is_header(content, config):
        content = [content]
    if not isinstance(content, dict):
        rows = content if isinstance(content, list) else [content]
        return [(f"{file}, row {number}", row) for number, row in enumerate(rows, 1)]
    # kohya's layout: keyed by image, with a caption or with `caption` and `tags`.
    keyed: Rows = []
    for name, value in content.items():
        row = dict(value) if isinstance(value, dict) else {config.caption_column or "caption": value}
        if not config.caption_column and all(isinstance(row.get(key, ""), str) for key in ("caption", "tags")):
            joined = ", ".join(filter(None, (row.pop("caption", ""), row.pop("tags", ""))))
            row |= {"caption": joined} if joined else {}
        keyed.append((f"{file}, entry '{name}'", row if is_header(row, config) else {"file_name": name} | row))
    return keyed


def _cells(text: str, separator: str, file: Path, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}. Look for a quote that is not closed or doubled.") from None


def _find_header(text: str, file: Path, config: DataConfig) -> tuple[str, int, list[str]]:
    """The separator, and the header's line and names. Titles and Excel's `sep=` line may come before it."""
    headers = [
        (separator, line, [cell.strip() for cell in cells])
        for separator in _SEPARATORS
        for line, cells in itertools.islice(
            _cells(text[:_LONGEST_TITLES], separator, file, strict=False), _MOST_TITLE_ROWS
        )
        if is_header(cells, config)
    ]
    if not headers:
        first = text.strip().split("\n")[0].strip()[:200]
        raise InputError(
            f"{file} has no header with an image column such as file_name; it starts with '{first}'. "
            f"Add a header, or set data.image_column. {PROMPTS_ALONE}"
        )
    # A title may be a single word such as "Image".
    return min(headers, key=lambda header: (sum(map(bool, header[2])) < 2, header[1], -len(header[2])))


def _read_csv(text: str, file: Path, config: DataConfig) -> tuple[Columns, Rows]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, header_line, names = _find_header(text, file, config)
    columns = choose_columns(filter(None, names), file, config)
    rows: Rows = []
    last_named, where = max(index for index, name in enumerate(names) if name), f"{file}, line "
    for line, cells in _cells(text, separator, file):
        if line <= header_line or list(map(str.strip, cells)) == names:  # joined files repeat their header
            continue
        if "".join(cells[last_named + 1 :]).strip():
            raise InputError(
                f"{file}, line {line}: more cells than the header has. Put captions with {separator!r} in quotes."
            )
        rows.append((f"{where}{line}", dict(zip(names, cells, strict=False))))
    return columns, rows


def _is_coco(content: object) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "annotations"))


def _coco_rows(content: dict[str, Any], file: Path) -> Rows:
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


def annotation_files(tree: Tree) -> list[str]:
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

"""kohya's dataset TOML. Each subset is a source, and its fields win over the `data.*` keys, as they do in kohya."""

import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.data.settings import LARGEST_SIDE, DataConfig, Source
from trainer.data.text import read_text
from trainer.errors import InputError, some_of, suggest
from trainer.storage.files import read_regular

_KEYS = {
    "enable_bucket": "buckets",
    "bucket_reso_steps": "bucket_step",
    "flip_aug": "flip",
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "enable_wildcard": "caption_per_line",
}
"""The fields that are `data.*` keys."""
_TYPES: dict[str, Any] = {
    **dict.fromkeys(["image_dir", "metadata_file", "conditioning_data_dir", "class_tokens"], str),
    **dict.fromkeys(["caption_extension", "caption_prefix", "caption_suffix"], str),
    **dict.fromkeys(["enable_bucket", "flip_aug", "shuffle_caption", "enable_wildcard", "random_crop"], bool),
    **dict.fromkeys(["is_reg", "alpha_mask"], bool),
    **dict.fromkeys(["num_repeats", "keep_tokens", "bucket_reso_steps", "min_bucket_reso", "max_bucket_reso"], int),
    "caption_dropout_rate": float,
    "resolution": list,
}
_IDLE: dict[str, Any] = {
    **dict.fromkeys(["bucket_no_upscale", "color_aug", "caption_tag_dropout_rate", "token_warmup_step"], 0),
    **dict.fromkeys(["caption_dropout_every_n_epochs", "validation_split"], 0),
    **dict.fromkeys(["keep_tokens_separator", "secondary_separator"], ""),
    **dict.fromkeys(["network_multiplier", "token_warmup_min", "prior_loss_weight"], 1),
    **dict.fromkeys(["batch_size", "face_crop_aug_range", "validation_seed", "custom_attributes"]),
    "caption_separator": ",",
    "resize_interpolation": "lanczos",
}
"""The fields that are not obeyed, each with the value at which that makes no difference."""
_ADVICE = {
    "batch_size": "set train.batch_size, which counts all devices",
    "validation_split": "set validation.fraction",
    "alpha_mask": "add data.mask=alpha",
    "conditioning_data_dir": "for masks, add data.mask=files",
    "enable_wildcard": "each line is a choice, and {a|b} stays as it is",
    "bucket_no_upscale": "smaller images are scaled up",
}
_OF_SIZES = ("resolution", "random_crop", "enable_bucket", "bucket_reso_steps", "min_bucket_reso", "max_bucket_reso")
_OF_KOHYAS_CACHE = "cache_info"


def with_subsets(
    sources: Sequence[Source], config: DataConfig, *, needs_conditioning: bool, has_image_processor: bool
) -> list[Source]:
    """With the subsets of each TOML file in its place."""
    found = []
    for source in sources:
        file = _file_of(source, config)
        if file and any(each.weight for each in sources):
            raise InputError(f"{file} mixes its subsets by num_repeats, so the sources can have no weights.")
        found += _Reader(source, file, config, needs_conditioning, has_image_processor).read() if file else [source]
    return found


def _file_of(source: Source, config: DataConfig) -> Path | None:
    path = Path(source.path).expanduser().absolute()
    if source.is_subset or not source.key.startswith(("data.", "validation.")):
        return None
    if path.is_file():
        return path if path.suffix.lower() == ".toml" else None
    if not path.is_dir() or config.version == 1:
        return None
    files = [file for file in sorted(path.glob("[!.]*.[tT][oO][mM][lL]")) if file.is_file()]
    files = [file for file in files if re.search(rb"\bdatasets\b", read_regular(file).replace(b"\0", b""))]
    files = [file for file in files if b"subsets" in read_regular(file).replace(b"\0", b"")]
    if len(files) > 1:
        raise InputError(f"{path} has {some_of([file.name for file in files])}. Point {source.key} at the one to use.")
    return next(iter(files), None)


@dataclass
class _Reader:
    source: Source
    file: Path
    config: DataConfig
    needs_conditioning: bool
    has_image_processor: bool
    moved: dict[Path, str] = field(default_factory=dict)
    """What was found in the place of another machine's path, with that path."""

    def read(self) -> list[Source]:
        sources, unobeyed, replaced = [], {}, set()
        for number, written in enumerate(self._subsets(), 1):
            where = f"{self.file}, subset {number}"
            fields = {name: _checked(name, value, where) for name, value in written.items()}
            for name in self._unobeyed(fields):
                unobeyed[name] = f"{name} ({_ADVICE[name]})" if name in _ADVICE else name
            fields = {
                name: value for name, value in fields.items() if not (self.has_image_processor and name in _OF_SIZES)
            }
            if fields.get("num_repeats") != 0:  # as in kohya, this switches a subset off
                sources.append(self._source(f"{self.source.key}, subset {number}", fields, where))
                replaced |= {key for key, value in sources[-1].settings.items() if self._is_replaced(key, value)}
        if not any(source.validates for source in sources):
            raise InputError(f"{self.file} has no [[datasets.subsets]] to train on.")
        warnings = [f"These fields of {self.file} are not obeyed: {'; '.join(unobeyed.values())}."] * bool(unobeyed)
        warnings += [f"{self.file} has its own value for data.{key}, which wins." for key in sorted(replaced)]
        warnings += [f"{self.file} names {path}, which is not here. {at} is read." for at, path in self.moved.items()]
        return [replace(sources[0], warnings=tuple(warnings)), *sources[1:]]

    def _subsets(self) -> Iterator[dict[str, Any]]:
        try:
            content = tomllib.loads(re.sub("\r\n?", "\n", read_text(self.file, self.config)))
        except tomllib.TOMLDecodeError as error:
            advice = " Write a Windows path in single quotes." * bool(
                re.search("escape|hex", str(error), re.IGNORECASE)
            )
            raise InputError(f"{self.file} is not valid TOML: {error}.{advice}") from None
        general, datasets = content.pop("general", {}), content.pop("datasets", None)
        if content or not isinstance(general, dict) or not _are_tables(datasets):
            found = f" It has {some_of(list(content))}." if content else ""
            raise InputError(f"{self.file} must hold [[datasets]], and may hold [general], as kohya's does.{found}")
        for dataset in datasets:
            subsets = dataset.pop("subsets", None)
            if not _are_tables(subsets):
                raise InputError(f"{self.file}: each of its [[datasets]] needs [[datasets.subsets]].")
            yield from (general | dataset | subset for subset in subsets)

    def _unobeyed(self, fields: dict[str, Any]) -> list[str]:
        config = self.config
        names = [name for name, value in fields.items() if name in _IDLE and value != _IDLE[name]]
        wanted = {
            "enable_wildcard": False,
            "alpha_mask": config.mask == "alpha",
            "conditioning_data_dir": self.needs_conditioning or config.has_mask_files,
            **dict.fromkeys(_OF_SIZES, not self.has_image_processor),
        }
        return names + [name for name, is_obeyed in wanted.items() if fields.get(name) and not is_obeyed]

    def _is_replaced(self, key: str, value: Any) -> bool:
        """Whether the user has set that key to something else. Each family has a resolution of its own."""
        return key != "resolution" and getattr(self.config, key) not in (value, getattr(DataConfig, key))

    def _source(self, key: str, fields: dict[str, Any], where: str) -> Source:
        metadata = self._find(fields, "metadata_file", where)
        folder = self._find(fields, "image_dir", where) or (metadata and metadata.parent)
        if not folder or not folder.is_dir():
            raise InputError(f"{where} needs a folder as its image_dir, or a metadata_file.")
        settings = {_KEYS[name]: value for name, value in fields.items() if name in _KEYS} | {"folder_repeats": False}
        if "random_crop" in fields:
            settings["crop"] = "random" if fields["random_crop"] else "center"
        if size := fields.get("resolution"):
            settings |= {"resolution": _side_of(size), "resolutions": None}
        sides = fields.get("min_bucket_reso", 0), fields.get("max_bucket_reso", 0)
        if fields.get("conditioning_data_dir") and (self.needs_conditioning or self.config.has_mask_files):
            second = str(self._find(fields, "conditioning_data_dir", where))
            settings["conditioning_path" if self.needs_conditioning else "mask_path"] = second
        if fields.get("alpha_mask") is False and self.config.mask == "alpha":
            settings["mask"] = None
        extension = fields.get("caption_extension", "").strip().lstrip(".").lower()
        return Source(
            key,
            str(folder),
            caption=" ".join(fields.get("class_tokens", "").split()) or self.source.caption,
            validates=not fields.get("is_reg"),
            is_subset=True,
            settings=settings,
            size=size,
            bucket_sides=(sides[0], sides[1] or LARGEST_SIDE) if any(sides) else None,
            repeats=fields.get("num_repeats", 1),
            metadata=str(metadata) if metadata else None,
            caption_suffixes=(f".{extension}",) * bool(extension),
            affixes=(fields.get("caption_prefix", "").strip(), fields.get("caption_suffix", "").strip()),
            caption_dropout=fields.get("caption_dropout_rate", 0.0),
        )

    def _find(self, fields: dict[str, Any], name: str, where: str) -> Path | None:
        """From the file's folder, or the working one. Of another machine's path, the longest end that is here."""
        written = fields.get(name, "").strip().replace("\\", "/")
        if not written:
            return None
        path, home = Path(written).expanduser(), self.file.parent
        for place in filter(Path.exists, (home / path, path.absolute())):
            return place.resolve()
        is_absolute = path.is_absolute() or written[1:3] == ":/"
        ends = [Path(*path.parts[at:]) for at in range(1, len(path.parts))] if is_absolute else []
        places = [base / end for end in ends[:-1] for base in (home, *home.parents[:2])]
        places += [place for end in ends[-1:] for place in (home / end, home) if place.name == end.name]
        for place in map(Path.resolve, filter(Path.exists, places)):
            if self.moved.setdefault(place, str(path)) == str(path):  # two folders of that machine are never one here
                return place
            break
        raise InputError(f"{where}: {name} is {fields[name]}, which does not exist here.")


def _are_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _side_of(size: tuple[int, int]) -> int:
    """Of a square with about that area, in steps that both sides are multiples of."""
    step = min(64, *(side & -side for side in size))
    return size[0] if size[0] == size[1] else int(math.sqrt(math.prod(size))) // step * step


def _checked(name: str, value: Any, where: str) -> Any:
    if name in _IDLE or name == _OF_KOHYAS_CACHE:
        return value
    if name not in _TYPES:
        raise InputError(f"{where}: '{name}' is not a field of kohya's. {suggest(name, [*_TYPES, *_IDLE])}")
    kind, least = _TYPES[name], int(name.endswith(("reso", "steps", "resolution")))
    if kind is list:
        sides = [int(side) for side in re.findall(r"\d+", value)] if isinstance(value, str) else value
        sides = sides if isinstance(sides, list) else [sides]
        if len(sides) in (1, 2) and all(type(side) is int and least <= side <= LARGEST_SIDE for side in sides):
            return sides[0], sides[-1]
    elif kind in (str, bool) and type(value) is kind:
        return value
    elif kind is float and type(value) in (int, float) and 0 <= value <= 1:
        return float(value)
    elif kind is int and type(value) in (int, float) and least <= value < 2**31 and value == int(value):
        return int(value)
    wanted = {str: "text", bool: "true or false", int: f"a whole number from {least}", float: "from 0 to 1"}
    raise InputError(f"{where}: {name} must be {wanted.get(kind, 'a side or [width, height]')}, not {value!r}.")

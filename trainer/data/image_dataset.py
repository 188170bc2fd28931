"""The captioned images of a run, from one source or a weighted mix."""

import copy
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from trainer.config.schema import DataConfig, SourceConfig
from trainer.data.buckets import Size, bucket_sizes, nearest_bucket
from trainer.data.dataset import Dataset, spread
from trainer.data.example import Example, covering_size
from trainer.data.inspection import ProgressBar, inspect, no_progress_bar
from trainer.data.masks import inspect_masks
from trainer.data.memo import Memo
from trainer.data.mixing import passes_per_epoch
from trainer.data.order import Group
from trainer.data.records import FORM_OPTIONS, Listing, Record
from trainer.data.sources import pairs, prompts
from trainer.data.sources.detect import list_source
from trainer.data.sources.own_folders import Reserved
from trainer.errors import InputError, some_of
from trainer.files import digest
from trainer.seeding import Draws, derive_seed


@dataclass(frozen=True)
class Source:
    key: str
    """The config key that holds its path."""
    path: str
    weight: float | None = None
    """Its share of the samples, against the other weights. With no weights, each image counts once."""
    caption: str | None = None
    """For its images that have none."""
    limit: int | None = None
    validates: bool = True


@dataclass(frozen=True)
class Needs:
    """What a task needs of its images."""

    captions: bool = True
    conditioning: bool = False
    size_multiple: int = 1
    masks: bool = False
    """Whether it can use them."""
    pixels: bool = True
    """If not, a file of prompts will do."""


def configured_sources(config: DataConfig) -> list[Source]:
    named: dict[str, SourceConfig] = {"data": config}
    named |= {f"data.sources.{name}": config.sources[name] for name in sorted(config.sources)}
    sources = [Source(f"{key}.path", part.path, part.weight) for key, part in named.items() if part.path]
    if not sources:
        raise InputError(
            "data.path is not set. Give it a folder of images with captions or, for a job that needs only prompts, "
            "a .txt file with one on each line."
        )
    return sources


def _reserved_folders(sources: Sequence[Source], config: DataConfig, elsewhere: Mapping[str, str | None]) -> Reserved:
    named = {source.key: source.path for source in sources if not source.key.startswith("data.")}
    paths = {**named, "data.conditioning_path": config.conditioning_path, "data.cache_dir": config.cache_root}
    paths |= {"data.mask_path": config.mask_path, "data.rejected_path": config.rejected_path}
    return {
        Path(os.path.realpath(Path(path).expanduser())): key for key, path in {**paths, **elsewhere}.items() if path
    }


def _left_out(listing: Listing) -> list[str]:
    parts = [f"{len(names)} {reason} ({some_of(names, 3)})" for reason, names in listing.left_out.items() if names]
    return [f"Left out: {'; '.join(parts)}"] if parts else []


def _with_masks_of(source: Source, config: DataConfig, *, is_first: bool) -> DataConfig:
    """`data.mask_path` is of the first source, since others may use the same file names. Validation has no masks."""
    if source.key == "validation.path":
        return replace(config, mask=None, mask_path=None, mask_column=None)
    if is_first or not config.has_mask_files:
        return config
    column = config.mask_column if source.key.startswith("data.") else None
    return replace(config, mask="files", mask_path=None, mask_column=column)


class ImageDataset(Dataset):
    """An index below `len` is an image at the largest resolution. Each further `len` is the next resolution."""

    def __init__(
        self,
        sources: Sequence[Source],
        config: DataConfig,
        needs: Needs,
        progress_bar: ProgressBar = no_progress_bar,
        elsewhere: Mapping[str, str | None] | None = None,
    ) -> None:
        """`elsewhere` has the run's other folders by their keys. They are not data, even inside a source."""
        super().__init__()
        if not needs.conditioning and (config.conditioning_path or config.conditioning_column):
            raise InputError("data.conditioning_path and data.conditioning_column do not apply to this experiment.")
        if config.pairs and (needs.conditioning or config.has_masks):
            raise InputError("data.pairs cannot be combined with conditioning images, source images or masks.")
        if config.has_masks and not needs.masks:
            raise InputError("data.mask, data.mask_path and data.mask_column do not apply: this loss takes no mask.")
        if any(side % needs.size_multiple for side in config.resolutions or ()):
            raise InputError(f"data.resolutions={config.resolutions} must be multiples of {needs.size_multiple}.")
        self._config, self._sources = config, list(sources)
        self._sizes = [bucket_sizes(config, needs.size_multiple, side) for side in config.trained_resolutions]
        self.records: list[Record] = []
        self._options_read: set[str] = set()
        reserved = _reserved_folders(sources, config, elsewhere or {})
        for number, source in enumerate(sources):
            for record in self._read(source, needs, reserved, progress_bar):
                record.source = number
                self.records.append(record)
        for option in sorted(FORM_OPTIONS - self._options_read) if sources[0].key.startswith("data") else ():
            if getattr(config, option) != getattr(DataConfig, option):
                self.warnings.append(f"data.{option} has no effect: this data has nothing for it to choose.")
        if config.buckets or config.resolutions:
            counts = Counter(map(self.shape_of, self._all_indices()))
            listing = [f"{width}x{height} ({count})" for (width, height), count in counts.most_common()]
            self.summary.append(f"{len(counts)} bucket(s): {some_of(listing, 8)}")

    def _read(self, source: Source, needs: Needs, reserved: Reserved, progress_bar: ProgressBar) -> list[Record]:
        config = _with_masks_of(source, self._config, is_first=source is self._sources[0])
        if config.rejected_path and (source is not self._sources[0] or source.key == "validation.path"):
            config = replace(config, rejected_path=None)  # other sources may use the same file names
        if needs.pixels and prompts.is_prompt_file(source.path):
            raise InputError(f"{source.key}: {source.path} holds only text, and this experiment trains on images.")
        memo = Memo(source.path, config)
        seeks_captions = needs.captions and source.caption is None
        listing = list_source(source.key, source.path, config, memo, reserved, seeks_captions=seeks_captions)
        self._options_read |= listing.options
        listing.records, wanted = listing.records[: source.limit], 2 if needs.conditioning or config.pairs else 1
        for record in listing.records:
            record.images, record.facts = record.images[:wanted], record.facts[:wanted]
        lacking = [record.name for record in listing.records if len(record.images) < wanted]
        if lacking and self._config.rejected_path and not config.rejected_path:
            raise InputError(
                f"{source.key}: {source.path} has no rejected images, and data.rejected_path pairs with the first "
                "source only. Give it a table of pairs or, to validate, use validation.fraction."
            )
        if lacking and config.pairs:
            raise InputError(
                f"{len(lacking)} image(s) have no rejected image: {some_of(lacking)}. Give data.path the chosen images "
                "and data.rejected_path a folder of images with the same names, or use the columns chosen and "
                "rejected, or jpg_0, jpg_1 and label_0."
            )
        if lacking:
            raise InputError(
                f"{len(lacking)} image(s) have no conditioning image: {some_of(lacking)}. Add a conditioning_image "
                "column to the metadata, or set data.conditioning_path to a folder of images with the same names."
            )
        if needs.captions:
            self._fill_captions(source, listing.records, listing.warnings)
        elif 0 < len(bare := [r.name for r in listing.records if not r.captions]) < len(listing.records):
            # Side files under a name that is not known would otherwise pass without a word.
            listing.warnings.append(
                f"{len(bare)} image(s) have no caption, unlike the rest, and are trained on too: {some_of(bare)}"
            )
        inspect(listing, config, memo, progress_bar)
        if config.pairs:
            pairs.leave_out_twins(listing)
        if not listing.records:
            message = f"{source.key}: there are no readable images in {source.path}."
            raise InputError("\n".join([message, *_left_out(listing)]))
        if config.has_masks:
            # Images that a task adds, such as class images, may have been generated.
            memo = Memo(f"{source.path} masks", config)
            inspect_masks(listing, config, memo, required=source.key.startswith("data."))
        masked = f", {sum(bool(r.mask) for r in listing.records)} with a mask" if config.has_masks else ""
        unit = "pair" if config.pairs else "prompt" if listing.kind == "prompts" else "image"
        self.summary.append(f"{len(listing.records)} {unit}(s) in {source.path} ({listing.kind}){masked}")
        self.summary += _left_out(listing)
        if guesses := listing.guessed_encodings:
            listing.warnings.append(
                f"{len(guesses)} file(s) are not UTF-8, and are read by a guess: {some_of(guesses, 3)}. "
                "If that is wrong, set data.encoding"
            )
        self.warnings += [f"{warning}." for warning in listing.warnings]
        return listing.records

    def _fill_captions(self, source: Source, records: list[Record], warnings: list[str]) -> None:
        default = self._config.default_caption if source.caption is None else source.caption
        uncaptioned = [record for record in records if not record.captions]
        found = f"{len(uncaptioned)} of {len(records)} image(s) have no caption"
        names = some_of([record.name for record in uncaptioned])
        if uncaptioned and default is None:
            advice = "".join(f"\n{warning}." for warning in warnings)
            raise InputError(f"{found}: {names}. Give each one, or set data.default_caption.{advice}")
        if uncaptioned and source.caption is None:
            warnings.append(f"{found}, and take data.default_caption: {names}")
        for record in uncaptioned:
            record.captions = (default or "",)

    def __len__(self) -> int:
        return len(self.records)

    def fingerprint(self) -> str:
        """Of the content alone, so the files may move or change their format."""
        rows = (f"{[f.digest for f in r.facts]} {r.captions!a} {r.repeats} {r.source}" for r in self.records)
        masks = (f"mask {index} {r.mask.digest}" for index, r in enumerate(self.records) if r.mask)
        return digest("\n".join([*rows, *masks, str([source.weight for source in self._sources])]))

    def subset(self, indices: Sequence[int]) -> Self:
        part = copy.copy(self)
        part.records = [self.records[index] for index in indices]
        return part

    def held_out_order(self) -> list[int]:
        """An image that the data holds twice would still be trained on, so it comes last."""
        copies = Counter(record.facts[0].digest for record in self.records)

        def rank(index: int) -> tuple[bool, int]:
            content = self.records[index].facts[0].digest
            return copies[content] > 1, derive_seed("validation", content)

        return sorted((i for i, record in enumerate(self.records) if self._sources[record.source].validates), key=rank)

    def _all_indices(self) -> range:
        return range(len(self) * len(self._sizes))

    def _record_at(self, index: int) -> Record:
        return self.records[index % len(self)]

    def shape_of(self, index: int) -> Size:
        facts = self._record_at(index).facts[0]
        return nearest_bucket(facts.width, facts.height, self._sizes[index // len(self)])

    def groups(self) -> list[Group]:
        weights, keys = [source.weight for source in self._sources], [source.key for source in self._sources]
        passes = passes_per_epoch(self.records, weights, keys)
        members: dict[tuple[int, Size], list[int]] = defaultdict(list)
        for index in self._all_indices():
            record = self._record_at(index)
            members[record.source, self.shape_of(index)] += [index] * record.repeats
        buckets = [size for sizes in self._sizes for size in sizes]
        return [
            Group(np.array(indices), math.floor(len(indices) * passes[source] + 0.5), buckets.index(size))
            for (source, size), indices in sorted(members.items())
        ]

    def example(self, index: int, draws: Draws | None = None) -> Example:
        record, size, config = self._record_at(index), self.shape_of(index), self._config
        scaled = covering_size(record.facts[0].width, record.facts[0].height, size)
        spare = scaled[0] - size[0], scaled[1] - size[1]
        captions, crop = record.captions or ("",), (spare[0] // 2, spare[1] // 2)
        reduced = bool(config.reduced_decoding)
        if draws is None:
            return Example(record, captions[0], size, crop, reduced=reduced)
        caption = captions[draws.below("caption", len(captions))]
        if config.shuffle_tags:
            caption = shuffle_tags(caption, config.keep_tags, draws)
        if config.crop == "random":
            crop = draws.below("crop_left", spare[0] + 1), draws.below("crop_top", spare[1] + 1)
        return Example(record, caption, size, crop, config.flip and bool(draws.below("flip", 2)), reduced)

    def views(self) -> Iterator[Example]:
        """Every way in which an image can appear, unless crops are random."""
        for index in self._all_indices():
            plain = self.example(index)
            for view in [plain, plain.rejected] if self._config.pairs else [plain]:
                yield view
                if self._config.flip:
                    yield replace(view, flipped=True)

    def showcase(self, count: int) -> list[Example]:
        """An even spread of the images that share the first one's shape, so that they fit in one batch."""
        alike = [index for index in range(len(self)) if self.shape_of(index) == self.shape_of(0)]
        return [self.example(alike[at]) for at in spread(len(alike), count)]

    def captions(self) -> list[str]:
        """Each one once, before any shuffling."""
        return list(dict.fromkeys(caption for record in self.records for caption in record.captions))


def shuffle_tags(caption: str, keep: int, draws: Draws) -> str:
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    generator = draws.random("tags")
    # Sorted by `random`, the one method whose stream Python keeps the same between versions.
    return ", ".join([*tags[:keep], *sorted(tags[keep:], key=lambda _: generator.random())])

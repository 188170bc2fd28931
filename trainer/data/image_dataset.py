"""The captioned images of a run, from one source or a weighted mix."""

import copy
import itertools
import math
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainer.data.dataset import Dataset, Indices, ProgressBar, no_progress_bar, spread
from trainer.data.example import (
    Example,
    Size,
    bucket_sizes,
    covering_size,
    have_one_shape,
    nearest_bucket,
    nearest_buckets,
    source_size,
)
from trainer.data.inspection import BadRecord, LateSource, report_skipped
from trainer.data.mixing import RecordView, index_type, passes_per_epoch
from trainer.data.opening import Needs, Opener
from trainer.data.order import Blocks, Group
from trainer.data.records import FORM_OPTIONS, Record
from trainer.data.rows import Rows
from trainer.data.settings import DataConfig, Source
from trainer.data.sources.tree import Reserved
from trainer.errors import InputError, some_of
from trainer.seeding import Draws, derive_seed, scrambled
from trainer.storage.files import digest
from trainer.storage.urls import is_url

_NEIGHBOURS, _MOST_TRIES = 8, 100
"""Of the search for a sample to take the place of a bad one."""
_SAMPLED_CAPTIONS = 1000
_MOST_NAMED_RECORDS = 1000


def _reserved_folders(sources: Sequence[Source], config: DataConfig, elsewhere: Mapping[str, str | None]) -> Reserved:
    named = {source.key: source.path for source in sources if not source.key.startswith("data.")}
    paths = {**named, "data.conditioning_path": config.conditioning_path, "data.cache_dir": config.cache_root}
    paths |= {"data.mask_path": config.mask_path, "data.rejected_path": config.rejected_path}
    local = {key: path for key, path in {**paths, **elsewhere}.items() if path and not is_url(str(path))}
    return {Path(os.path.realpath(Path(path).expanduser())): key for key, path in local.items()}


def _with_masks_of(source: Source, config: DataConfig, *, is_first: bool) -> DataConfig:
    """`data.mask_path` is of the first source, since others may use the same file names. Validation has no masks."""
    if source.key == "validation.path":
        return replace(config, mask=None, mask_path=None, mask_column=None)
    if is_first or not config.has_mask_files:
        return config
    column = config.mask_column if source.key.startswith("data.") else None
    return replace(config, mask="files", mask_path=None, mask_column=column)


def _blocks_of(rows: Rows | None, config: DataConfig) -> Blocks | None:
    return Blocks(rows.block_sizes, config.shuffle_bytes) if rows is not None and rows.is_swept else None


def _check_cache(sources: Sequence[Rows], config: DataConfig) -> list[str]:
    remote, limit = [rows for rows in sources if rows.is_remote], config.shard_cache_bytes
    setting = f"data.shard_cache_megabytes={config.shard_cache_megabytes:g}"
    for rows in (rows for rows in remote if rows.layout.form == "parquet" and rows.block_sizes.max(initial=0) > limit):
        needed = math.ceil(rows.block_sizes.max() / 1e3) / 1e3
        raise InputError(f"{setting} cannot hold a block of {rows.layout.root}, which takes {needed:g} MB.")
    if (needed := sum(rows.working_bytes for rows in remote)) <= limit:
        return []
    is_by_range = all(rows.cache is None for rows in remote)
    effect = "each sample is a request of its own" if is_by_range else "blocks are downloaded many times an epoch"
    cure = f"Raise it to {math.ceil(needed / 1e3) / 1e3:g}"
    window = math.floor((limit - sum(2 * rows.block_sizes.max() for rows in remote)) / len(remote) / 1e3) / 1e3
    if window > 0:
        cure += f" or, for a new run, set {'data.shuffle=blocks ' * (config.shuffle == 'global')}"
        cure += f"data.shuffle_megabytes={window:g}"
    return [
        f"The shuffle reads from {needed / 1e6:.3g} MB of shards at a time, which is more than {setting}, so "
        f"{effect}. {cure}."
    ]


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
        self._config, self._sources, self._needs = config, list(sources), needs
        self._sizes = [bucket_sizes(config, needs.size_multiple, side) for side in config.trained_resolutions]
        reserved, opened = _reserved_folders(sources, config, elsewhere or {}), []
        for number, source in enumerate(sources):
            own = _with_masks_of(source, config, is_first=not number)
            if number or source.key == "validation.path":
                own = replace(own, rejected_path=None)  # other sources may use the same file names
            opened.append(Opener(source, own, needs, config.rejected_path).open(number, reserved, progress_bar))
            self.summary += opened[-1].summary
            self.warnings += opened[-1].warnings
        view = RecordView([each.records for each in opened])
        self.records: Sequence[Record] = view if view.late_sources else [r for part in view.parts for r in part]
        """A list, unless a source is checked as it is read."""
        self._blocks = [_blocks_of(each.blocks, config) for each in opened]
        self.warnings += _check_cache([each.blocks for each in opened if each.blocks is not None], config)
        if sources[0].key.startswith("data"):
            self.warnings += config.warnings_of_unread(FORM_OPTIONS.difference(*(each.options for each in opened)))
        if config.buckets or config.resolutions:
            counts: Counter[Size] = Counter()
            for sizes in self._sizes:
                tally = np.bincount(self._buckets(sizes), minlength=len(sizes)).tolist()
                counts += Counter(dict(zip(sizes, tally, strict=True)))
            listing = [f"{width}x{height} ({count})" for (width, height), count in counts.most_common()]
            self.summary.append(f"{len(counts)} bucket(s): {some_of(listing, 8)}")

    def __len__(self) -> int:
        return len(self.records)

    @property
    def _view(self) -> RecordView:
        return self.records if isinstance(self.records, RecordView) else RecordView([self.records])

    @property
    def is_checked_late(self) -> bool:
        return bool(self._view.late_sources)

    def fingerprint(self) -> str:
        """Of the content alone, so the files may move. If all were checked at the start, they may change format too."""
        weights = str([source.weight for source in self._sources])
        if not self.is_checked_late:
            return digest("\n".join([*_content_lines(self.records), weights]))
        parts = ([p.fingerprint()] if isinstance(p, LateSource) else _content_lines(p) for p in self._view.parts)
        return digest("\n".join([*(line for lines in parts for line in lines), weights, self._view.choice_digest()]))

    def part_digests(self) -> dict[str, Any]:
        """A small data set has a digest for each record, so that a message can name the files."""
        if self.is_checked_late:
            return {}
        records = self.records
        parts = {
            "images": ["".join(info.digest for info in record.info) for record in records],
            "captions": [ascii(record.captions) for record in records],
            "repeats": [str(record.repeats) for record in records],
        }
        if any(record.mask for record in records):
            parts["masks"] = [record.mask.digest if record.mask else "" for record in records]
        if len(records) > _MOST_NAMED_RECORDS:
            return {part: digest("\n".join(rows)) for part, rows in parts.items()}
        digests = {part: [digest(row)[:8] for row in rows] for part, rows in parts.items()}
        return digests | {"names": [record.name for record in records]}

    def subset(self, indices: Indices) -> Self:
        part = copy.copy(self)
        part.records = self._view.subset(indices) if self.is_checked_late else [self.records[at] for at in indices]
        return part

    def held_out_order(self) -> Indices:
        """An image that the data holds twice would still be trained on, so it comes last, where that is known."""
        if self.is_checked_late:
            validates = np.array([source.validates for source in self._sources])[self._view.numbers("source")]
            order = np.argsort(scrambled(len(self)))
            return order[validates[order]]
        copies = Counter(record.info[0].digest for record in self.records)

        def rank(index: int) -> tuple[bool, int]:
            content = self.records[index].info[0].digest
            return copies[content] > 1, derive_seed("validation", content)

        return sorted((i for i, record in enumerate(self.records) if self._sources[record.source].validates), key=rank)

    def _buckets(self, sizes: tuple[Size, ...]) -> np.ndarray:
        """Each record's place in `sizes`."""
        if len(sizes) == 1:
            return np.zeros(len(self), np.int16)
        return nearest_buckets(self._view.numbers("width"), self._view.numbers("height"), sizes)

    def shape_of(self, index: int) -> Size | tuple[Size, Size]:
        """The bucket. An edit whose source has another size also has that."""
        size, source = self._size_of(index), self._source_size_of(index)
        return size if source == size else (size, source)

    def _source_size_of(self, index: int) -> Size:
        if not self._needs.edits:
            return self._size_of(index)
        part, row = self._view.locate(index % len(self))
        target, source = part.sizes(row) if isinstance(part, LateSource) else (info.size for info in part[row].info)
        if have_one_shape(target, source):
            return self._size_of(index)
        return source_size(source, self._config.trained_resolutions[index // len(self)], self._needs.size_multiple)

    def _size_of(self, index: int) -> Size:
        part, row = self._view.locate(index % len(self))
        if isinstance(part, LateSource):
            width, height = (max(1, int(part.rows.numbers(side, 1)[row])) for side in ("width", "height"))
        else:
            width, height = part[row].info[0].size
        return nearest_bucket(width, height, self._sizes[index // len(self)])

    def groups(self) -> list[Group]:
        weights, keys = [source.weight for source in self._sources], [source.key for source in self._sources]
        passes, count = passes_per_epoch(self._view, weights, keys), len(self)
        sources, repeats, block_of = map(self._view.numbers, ("source", "repeats", "block"))
        dtype = index_type(count * len(self._sizes))
        members: dict[tuple[int, Size], list[np.ndarray]] = {}
        for level, sizes in enumerate(self._sizes):
            places = self._buckets(sizes)
            for source, place in itertools.product(passes, np.flatnonzero(np.bincount(places))):
                if len(found := np.flatnonzero((places == place) & (sources == source))):
                    found = np.repeat(found + level * count, repeats[found]).astype(dtype)
                    members.setdefault((source, sizes[place]), []).append(found)
        buckets: list[Hashable] = [size for sizes in self._sizes for size in sizes]
        groups = []
        for source, size in sorted(members):
            for shape, indices in self._by_shape(np.concatenate(members.pop((source, size))), size).items():
                buckets += [shape] * (shape not in buckets)
                shown, blocks = math.floor(len(indices) * passes[source] + 0.5), self._blocks[source]
                homes = block_of[indices % count] if blocks else None
                groups.append(Group(indices, shown, buckets.index(shape), blocks, homes))
        return groups

    def _by_shape(self, indices: np.ndarray, size: Size) -> dict[Hashable, np.ndarray]:
        """The members of one bucket, as they can share a batch."""
        if not self._needs.edits:
            return {size: indices}
        members: dict[Hashable, list[int]] = {}
        for index in indices.tolist():
            members.setdefault(self.shape_of(index), []).append(index)
        return {shape: np.array(own, indices.dtype) for shape, own in members.items()}

    def fetch(self, index: int) -> None:
        part, row = self._view.locate(index % len(self))
        part.fetch(row) if isinstance(part, LateSource) else part[row].images[0].fetch()

    def _checked_record(self, index: int) -> Record:
        """For a bad one, the next one, which is likely to be in the same block. Then others, far apart."""
        view, index = self._view, index % len(self)
        for attempt in range(_MOST_TRIES):
            step = attempt if attempt <= _NEIGHBOURS else derive_seed("substitute", index, attempt)
            part, row = view.locate((index + step) % len(self))
            try:
                return part.checked(row) if isinstance(part, LateSource) else part[row]
            except BadRecord as fault:
                if not self._config.skip_unreadable:
                    raise InputError(
                        f"Cannot read {fault}. Mend it, or go on with data.skip_unreadable=true."
                    ) from None
                report_skipped(fault)
        raise InputError(f"{_MOST_TRIES} samples in a row cannot be read, so data.skip_unreadable gives up.")

    def example(self, index: int, draws: Draws | None = None) -> Example:
        record, size, config = self._checked_record(index), self._size_of(index), self._config
        scaled = covering_size(*record.info[0].size, size)
        spare = scaled[0] - size[0], scaled[1] - size[1]
        captions, crop = record.captions or ("",), (spare[0] // 2, spare[1] // 2)
        reduced = bool(config.reduced_decoding)
        source: Size | None = None
        if self._needs.edits and not (
            self._source_size_of(index) == size and have_one_shape(*(info.size for info in record.info))
        ):
            source = self._source_size_of(index)
        if draws is None:
            return Example(record, captions[0], size, crop, reduced=reduced, source_size=source)
        caption = captions[draws.below("caption", len(captions))]
        if config.shuffle_tags:
            caption = shuffle_tags(caption, config.keep_tags, draws)
        if config.crop == "random":
            crop = draws.below("crop_left", spare[0] + 1), draws.below("crop_top", spare[1] + 1)
        return Example(record, caption, size, crop, config.flip and bool(draws.below("flip", 2)), reduced, source)

    def views(self) -> Iterator[Example]:
        """Every way in which an image can appear, unless crops are random."""
        for index in range(len(self) * len(self._sizes)):
            plain = self.example(index)
            for view in [plain, plain.rejected] if self._config.pairs else [plain]:
                yield view
                if self._config.flip:
                    yield replace(view, flipped=True)

    def showcase(self, count: int) -> list[Example]:
        """An even spread of the images that share the first one's shape, so that they fit in one batch."""
        places = self._buckets(self._sizes[0])
        alike = self._by_shape(np.flatnonzero(places == places[0]), self._size_of(0))[self.shape_of(0)]
        return [self.example(int(alike[at])) for at in spread(len(alike), count)]

    def captions(self) -> list[str]:
        """Each one once, before any shuffling."""
        return list(dict.fromkeys(caption for record in self.records for caption in record.captions))


def sampled_captions(dataset: Any) -> list[str]:
    """For warnings and default prompts: `captions`, but only of an even spread of data that is checked late."""
    if isinstance(dataset, ImageDataset) and dataset.is_checked_late:
        dataset = dataset.subset(spread(len(dataset), _SAMPLED_CAPTIONS))
    return dataset.captions()


def _content_lines(records: Sequence[Record]) -> list[str]:
    rows = (f"{[f.digest for f in r.info]} {r.captions!a} {r.repeats} {r.source}" for r in records)
    return [*rows, *(f"mask {index} {r.mask.digest}" for index, r in enumerate(records) if r.mask)]


def shuffle_tags(caption: str, keep: int, draws: Draws) -> str:
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    generator = draws.random("tags")
    # Sorted by `random`, the one method whose stream Python keeps the same between versions.
    return ", ".join([*tags[:keep], *sorted(tags[keep:], key=lambda _: generator.random())])

"""The captioned images and clips of a run, from one source or a weighted mix."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data import released
from trainer.data.clips import Window
from trainer.data.dataset import Indices, ProgressBar, index_type, no_progress_bar, spread
from trainer.data.example import (
    Example,
    Size,
    bucket_sizes,
    covering_size,
    have_one_shape,
    source_size,
)
from trainer.data.listing import FORM_OPTIONS, Needs, Request, Reserved
from trainer.data.mixing import LONGEST_EPOCH, passes_per_epoch
from trainer.data.order import Group
from trainer.data.records import BadRow, Mask, Record
from trainer.data.settings import MOST_ROWS_CHECKED_AT_START, DataConfig, Source
from trainer.data.table_dataset import TableDataset
from trainer.errors import InputError, some_of
from trainer.seeding import Draws, derive_seed, scrambled
from trainer.storage.files import digest
from trainer.storage.urls import is_url

_SAMPLED_CAPTIONS = 1000
_MOST_NAMED_RECORDS = 1000


def _reserved_folders(sources: Sequence[Source], config: DataConfig, elsewhere: Mapping[str, str | None]) -> Reserved:
    named = {source.key: source.path for source in sources if not source.key.startswith("data.")}
    paths = {**named, "data.conditioning_path": config.conditioning_path, "data.cache_dir": config.cache_root}
    paths |= {"data.mask_path": config.mask_path, "data.rejected_path": config.rejected_path}
    local = {key: path for key, path in {**paths, **elsewhere}.items() if path and not is_url(str(path))}
    return {Path(os.path.realpath(Path(path).expanduser())): key for key, path in local.items()}


def _config_of(source: Source, config: DataConfig, needs: Needs, *, is_first: bool) -> DataConfig:
    """The folders of masks and of rejected images are the first source's, since others may use the same file names."""
    is_validation = source.key.startswith("validation.")
    if is_validation and not needs.inpaints:
        config = replace(config, mask=None, mask_path=None, mask_column=None, rejected_path=None)
    elif is_validation or not is_first:
        config = replace(config, rejected_path=None)
        if config.has_mask_files:
            column = config.mask_column if source.key.startswith("data.") or is_validation else None
            config = replace(config, mask="files", mask_path=None, mask_column=column)
    return replace(config, **source.settings, check="start" if source.limit else config.check)


class ImageDataset(TableDataset):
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
        if not needs.conditioning and (config.conditioning_path or config.conditioning_column):
            raise InputError("data.conditioning_path and data.conditioning_column do not apply to this experiment.")
        if config.pairs and (needs.conditioning or config.has_masks):
            raise InputError("data.pairs cannot be combined with conditioning images, source images or masks.")
        if config.random_masks and not needs.inpaints:
            raise InputError("data.random_masks applies only to training a model for inpainting.")
        if config.has_masks and not (needs.masks or needs.inpaints):
            raise InputError("data.mask, data.mask_path and data.mask_column do not apply: this loss takes no mask.")
        reserved, self._needs = _reserved_folders(sources, config, elsewhere or {}), needs
        configs = [_config_of(source, config, needs, is_first=not at) for at, source in enumerate(sources)]
        self._sizes = [_sizes_of(source, own, needs) for source, own in zip(sources, configs, strict=True)]
        """By source and resolution, the buckets."""
        requests = [Request(source, own, needs, reserved) for source, own in zip(sources, configs, strict=True)]
        super().__init__(requests, config, FORM_OPTIONS, progress_bar)
        has_several_sizes = len({size for levels in self._sizes for sizes in levels for size in sizes}) > 1
        if has_several_sizes or config.buckets or config.frames:
            counts: Counter[str] = Counter()
            for _, (width, height), indices in self._buckets():
                for frames, own in self._by_length(indices).items():
                    counts[f"{width}x{height}" + f", {frames} frames" * (frames > 1)] += len(own)
            listing = [f"{shape} ({count})" for shape, count in counts.most_common()]
            self.summary.append(f"{len(counts)} bucket(s): {some_of(listing, 8)}")

    @property
    def records(self) -> list[Record]:
        """Of all its samples, which must fit in memory."""
        return [self._record(*self.locate(index)) for index in range(len(self))]

    def _record(self, source: int, at: int, *, is_checked: bool = False) -> Record:
        rows = self.tables[source]
        row = rows[at]
        record = rows.record(rows.layout.name_of(row), [row[key] for key in ("image", "second") if key in row], row)
        if is_checked and row.get("fault"):
            raise BadRow(f"{record.name} ({row['fault']})")
        mask, cell, is_alpha = None, row.get("mask", {}), rows.config.mask == "alpha"
        if cell.get("digest"):
            stored = record.images[0] if is_alpha else rows.stored(cell, row)
            is_clip = record.info[0].is_clip if is_alpha else bool(cell.get("seconds"))
            mask = Mask(stored, is_alpha, cell["digest"].hex(), is_clip)
        whole = Window(0, row["available"], row["fps"]) if record.info[0].is_clip else None
        captions, repeats = tuple(row["captions"]), row.get("repeats", 1)
        record = replace(record, captions=captions, repeats=repeats, source=source, mask=mask, whole=whole)
        return rows.checked(record) if is_checked else record

    def fingerprint(self) -> str:
        if self._config.version != 1:
            return super().fingerprint()
        weights = str([source.weight for source in self._sources])
        if not self.is_checked_late:
            return digest("\n".join([*released.content_lines(self.records), weights]))
        lines: list[str] = []
        for source, rows in enumerate(self.tables):
            records = (self._record(source, at) for at in range(len(rows)))
            lines += [rows.notes["released"]] if rows.is_late else released.content_lines(records)
        return digest("\n".join([*lines, weights, self._choice_digest()]))

    def part_digests(self) -> dict[str, Any]:
        """A few samples have digests of their own, so that a message can name the files."""
        if len(self) > _MOST_NAMED_RECORDS or self._rows > MOST_ROWS_CHECKED_AT_START:  # they would touch all its pages
            return super().part_digests()
        records = self.records
        parts = {
            "images": ["".join(info.digest for info in record.info) for record in records],
            "captions": [ascii(record.captions) for record in records],
            "repeats": [str(record.repeats) for record in records],
        }
        if any(record.mask for record in records):
            parts["masks"] = [record.mask.digest if record.mask else "" for record in records]
        digests = {part: [digest(row)[:8] for row in rows] for part, rows in parts.items()}
        return digests | {"names": [record.name for record in records]}

    def held_out_order(self) -> Indices:
        """By content, so the same in any form. An image that the data holds twice comes last."""
        if self._config.version == 1 and self.is_checked_late:
            order = np.argsort(scrambled(len(self)))
        else:
            parts = (part for rows in self.tables for part in rows.columns[self.key_column].chunks)
            digests = (each for part in parts for each in part.to_numpy(zero_copy_only=False))
            ranks = self.of_samples(np.fromiter((derive_seed("validation", each.hex()) for each in digests), np.uint64))
            _, kinds, counts = np.unique(ranks, return_inverse=True, return_counts=True)
            order = np.lexsort((ranks, (counts > 1)[kinds]))
        return order[np.array([source.validates for source in self._sources])[self.source_column()[order]]]

    def _buckets(self) -> Iterator[tuple[int, Size, np.ndarray]]:
        """Each source's samples of each size, at every resolution."""
        sources, dtype = self.source_column(), index_type(len(self) * max(map(len, self._sizes)))
        for source, (rows, levels) in enumerate(zip(self.tables, self._sizes, strict=True)):
            own: np.ndarray = np.flatnonzero(sources == source).astype(dtype)
            for level, sizes in enumerate(levels) if len(own) else ():
                if len(sizes) == 1:
                    yield source, sizes[0], own + level * len(self)
                    continue
                places = rows.buckets(sizes)
                places = places if self.chosen is None else places[self.chosen[own] - self._starts[source]]
                for place in np.flatnonzero(np.bincount(places)):
                    yield source, sizes[place], own[places == place] + level * len(self)

    def shape_of(self, index: int) -> Hashable:
        """The bucket. An edit whose source has another size also has that, and a clip its length."""
        size, source = self._size_of(index), self._source_size_of(index)
        return _with_length(size if source == size else (size, source), self._frames_of(index))

    def _frames_of(self, index: int) -> int:
        source, at = self.locate(index)
        table = self.tables[source].table
        return table["frames"][at].as_py() if "frames" in table.column_names else 1

    def _lengths(self) -> np.ndarray:
        return self.column(lambda rows: rows.numbers("frames", 1))

    def _by_length(self, indices: np.ndarray) -> dict[int, np.ndarray]:
        if not self._config.frames:
            return {1: indices}
        lengths = self._lengths()[indices % len(self)]
        return {frames: indices[lengths == frames] for frames in np.unique(lengths).tolist()}

    def substitutes(self, index: int) -> Indices:
        """A shorter clip could not fill its place in the batch."""
        frames = self._frames_of(index)
        return np.flatnonzero(self._lengths() >= frames) if frames > 1 else super().substitutes(index)

    def _source_size_of(self, index: int) -> Size:
        if not self._needs.edits:
            return self._size_of(index)
        number, at = self.locate(index)
        target, source = (self.tables[number].size_of(role, at) for role in ("image", "second"))
        if have_one_shape(target, source):
            return self._size_of(index)
        side = self.tables[number].config.trained_resolutions[index // len(self)]
        return source_size(source, side, self._needs.size_multiple)

    def _size_of(self, index: int) -> Size:
        source, at = self.locate(index)
        sizes = self._sizes[source][index // len(self)]
        return sizes[self.tables[source].buckets(sizes)[at] if len(sizes) > 1 else 0]

    def groups(self) -> list[Group]:
        count, sources = len(self), self.source_column()
        repeats = self.column(lambda rows: rows.numbers("repeats", 1))
        totals = (int(repeats.sum(where=sources == source, dtype=np.int64)) for source in range(len(self.tables)))
        counts = {source: total for source, total in enumerate(totals) if total}
        if sum(counts.values()) > max(LONGEST_EPOCH, count):
            most = self._record(*self.locate(int(repeats.argmax())))
            raise InputError(
                f"{most.name} is repeated so often that an epoch is longer than {LONGEST_EPOCH:,} samples. Lower its "
                "repeats, or set data.folder_repeats=false."
            )
        passes = passes_per_epoch(counts, self._sources)
        members = defaultdict(list)
        for source, size, indices in self._buckets():
            members[source, size].append(np.repeat(indices, repeats[indices % count]))
        is_swept = any(rows.blocks for rows in self.tables)
        block_of = self.column(lambda rows: rows.numbers("block", 0)) if is_swept else np.zeros(0)
        groups, buckets = [], dict[Hashable, int]()
        for source, size in sorted(members):
            for shape, indices in self._by_shape(np.concatenate(members.pop((source, size))), size).items():
                shown, blocks = math.floor(len(indices) * passes[source] + 0.5), self.tables[source].blocks
                homes = block_of[indices % count] if blocks else None
                groups.append(Group(indices, max(1, shown), buckets.setdefault(shape, len(buckets)), blocks, homes))
        return groups

    def _by_shape(self, indices: np.ndarray, size: Size) -> dict[Hashable, np.ndarray]:
        """The members of one bucket, as they can share a batch."""
        if not self._needs.edits:
            return {_with_length(size, frames): own for frames, own in self._by_length(indices).items()}
        members = defaultdict(list)
        for index in indices.tolist():
            members[self.shape_of(index)].append(index)
        return {shape: np.array(own, indices.dtype) for shape, own in members.items()}

    def example(self, index: int, draws: Draws | None = None) -> Example:
        record = self.first_usable(index, lambda at: self._record(*self.locate(at), is_checked=True))
        size, config = self._size_of(index), self.tables[record.source].config
        scaled = covering_size(*record.info[0].size, size)
        spare = scaled[0] - size[0], scaled[1] - size[1]
        captions, crop = record.captions or ("",), (spare[0] // 2, spare[1] // 2)
        reduced = bool(config.reduced_decoding)
        source: Size | None = None
        if self._needs.edits and not (
            self._source_size_of(index) == size and have_one_shape(*(info.size for info in record.info))
        ):
            source = self._source_size_of(index)
        window = record.whole and record.whole._replace(frames=self._frames_of(index))
        if draws is None:
            return Example(record, captions[0], size, crop, reduced=reduced, source_size=source, window=window)
        caption = captions[draws.below("caption", len(captions))]
        if config.shuffle_tags:
            caption = shuffle_tags(caption, config.keep_tags, draws)
        if (dropout := self._sources[record.source].caption_dropout) and draws.random("dropout").random() < dropout:
            caption = ""
        if config.crop == "random":
            crop = draws.below("crop_left", spare[0] + 1), draws.below("crop_top", spare[1] + 1)
        if config.crop == "random" and window and record.whole:
            window = window._replace(start=draws.below("crop_start", record.whole.frames - window.frames + 1))
        is_flipped = config.flip and bool(draws.below("flip", 2))
        return Example(record, caption, size, crop, is_flipped, reduced, source, window, draws)

    def views(self) -> Iterator[Example]:
        """Every way in which an image can appear, unless crops are random."""
        for index in range(len(self) * max(map(len, self._sizes))):
            if index // len(self) < len(self._sizes[self.locate(index)[0]]):
                plain = self.example(index)
                for view in [plain, plain.rejected] if self._config.pairs else [plain]:
                    yield view
                    if self.tables[view.record.source].config.flip:
                        yield replace(view, flipped=True)

    def showcase(self, count: int) -> list[Example]:
        """An even spread of the images that share the first one's shape, so that they fit in one batch."""
        size = self._size_of(0)
        alike = np.concatenate([own for _, its, own in self._buckets() if its == size and own[0] < len(self)])
        alike = self._by_shape(alike, size)[self.shape_of(0)]
        return [self.example(int(alike[at])) for at in spread(len(alike), count)]

    def captions(self) -> list[str]:
        """Each one once, before any shuffling."""
        own = (self.tables[source].table["captions"][at].as_py() for source, at in map(self.locate, range(len(self))))
        return list(dict.fromkeys(caption for captions in own for caption in captions))


def _with_length(shape: Hashable, frames: int) -> Hashable:
    return shape if frames == 1 else (shape, frames)


def _sizes_of(source: Source, config: DataConfig, needs: Needs) -> list[tuple[Size, ...]]:
    if any(side % needs.size_multiple for side in source.size or config.resolutions or ()):
        given = (
            f"The resolution of {source.key}, {source.size},"
            if source.size
            else f"data.resolutions={config.resolutions}"
        )
        raise InputError(f"{given} must be multiples of {needs.size_multiple}.")
    if source.size and not config.buckets:
        return [(source.size,)]
    return [bucket_sizes(config, needs.size_multiple, side, source.bucket_sides) for side in config.trained_resolutions]


def sampled_captions(dataset: Any) -> list[str]:
    """For warnings and default prompts: `captions`, but of an even spread if there are too many to tokenize."""
    if isinstance(dataset, ImageDataset) and len(dataset) > MOST_ROWS_CHECKED_AT_START:
        dataset = dataset.subset(spread(len(dataset), _SAMPLED_CAPTIONS))
    return dataset.captions()


def shuffle_tags(caption: str, keep: int, draws: Draws) -> str:
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    generator = draws.random("tags")
    # Sorted by `random`, the one method whose stream Python keeps the same between versions.
    return ", ".join([*tags[:keep], *sorted(tags[keep:], key=lambda _: generator.random())])

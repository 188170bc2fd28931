"""Judges the rows of a source of images and clips, all at once. What is wrong is counted and named."""

import functools
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data import clips, index_files, released
from trainer.data.columns import CAPTIONS, ROLES, as_dict, fields_of, in_role, is_valid, text_of
from trainer.data.examination import with_facts_of_files
from trainer.data.listing import Listing, Request
from trainer.data.records import reason
from trainer.data.settings import DataConfig
from trainer.data.text import BadText, captions_of_file, clean_captions, largest_caption_file
from trainer.errors import InputError, printable, some_of
from trainer.storage.files import read_regular

_NEARLY_BLACK = 8  # of 255. A map of labels has the levels 0 and 1
_SLOWER = 0.98
"""A clip at this share of `data.fps` or more, such as 23.976 of 24, repeats too few frames to matter."""
_UNCLEAN = r"^ | $|  |[^\PZ ]|[\t-\r\x1c-\x1f\x85\x{feff}]"
_WHERE_MASKS_ARE = (
    "A mask is a file such as a-masklabel.png, a_mask.png or masks/a.png for a.jpg, the file of the same name in "
    "data.mask_path, or a cell of data.mask_column."
)


class Checker:
    """Leaves the listing with the table that is trained on."""

    def __init__(self, listing: Listing, request: Request) -> None:
        self._listing, self._request = listing, request
        self._source, self._config, self._needs = request.source, request.config, request.needs
        self._default_caption = self._config.default_caption if self._source.caption is None else self._source.caption
        # Where some faults are found only in training, the order has a place for every row, and so for all bad ones.
        self._keeps_bad_rows = listing.is_late and self._config.skip_unreadable
        self._is_released = listing.is_late and self._config.version == 1

    def check(self) -> None:
        listing, config = self._listing, self._config
        listing.table = listed = listing.table[: self._source.limit]
        if self._source.repeats > 1:
            self._set({"repeats": np.full(len(listed), self._source.repeats, np.int32)})
        self._check_second_images()
        self._check_captions()
        for role in ROLES:
            examiner = self._request.examiner(role, is_late=listing.is_late)
            fields = with_facts_of_files(
                fields_of(role, listing.table), listing.layout.root, self._request.column_name(role), examiner, config
            )
            self._set(in_role(role, fields))
        self._check_faults()
        if config.pairs and len(listing.table) and not self._is_released:  # a pair of one image twice has no gradient
            is_twin = pc.equal(listing.table["image.digest"], listing.table["second.digest"]).to_numpy()
            listing.left_out["pair(s) of one image twice"] += map(listing.name_at, np.flatnonzero(is_twin).tolist())
            self._leave_out(is_twin)
        if not len(listing.table):
            message = f"{self._source.key}: there are no readable images in {self._source.path}."
            about_clips = [f"{warning}." for warning in listing.warnings if "clip(s)" in warning]
            raise InputError("\n".join([message, *listing.left_out_line(), *about_clips]))
        if config.has_masks:
            self._check_masks()
        if config.frames:
            self._check_lengths()
        elif (is_animated := is_valid(listing.table, "image.frames")).any():
            listing.warnings.append(
                f"{is_animated.sum()} image(s) are animated, and only their first frame is read: "
                f"{self._some(is_animated)}. A video family reads them as clips, with data.frames"
            )
        if self._is_released:
            default = self._default_caption if self._needs.captions else None
            listing.released_digest = released.large_source_digest(listed, listing, default, config)
        unit = "pair" if config.pairs else "prompt" if listing.kind == "prompts" else "image"
        note = f", {is_valid(listing.table, 'mask.digest').sum()} with a mask" if config.has_masks else ""
        note += f", {self._source.repeats} repeats" if self._source.repeats > 1 else ""
        note += ", for regularisation" if self._source.is_subset and not self._source.validates else ""
        note += ", decoded as they are read" * (listing.is_late and unit != "prompt")
        clip_count = is_valid(listing.table, "image.seconds").sum() * (unit == "image")
        counts = {"clip": clip_count, unit: len(listing.table) - clip_count}
        counted = " and ".join(f"{count} {name}(s)" for name, count in counts.items() if count)
        found = f"{counted} in {self._source.path} ({listing.kind}){note}"
        listing.summary = [found, *listing.left_out_line()]

    def _set(self, columns: dict[str, Any]) -> None:
        """None removes a column."""
        merged = as_dict(self._listing.table) | columns
        self._listing.table = pa.table({name: values for name, values in merged.items() if values is not None})

    def _numbers(self, column: str) -> np.ndarray:
        table = self._listing.table
        return table[column].fill_null(1).to_numpy() if column in table.column_names else np.ones(len(table))

    def _leave_out(self, marked: np.ndarray) -> None:
        if marked.any():
            self._listing.table = self._listing.table.filter(pa.array(~marked))

    def _some(self, marked: np.ndarray, why: Callable[[int], str] | None = None, before: Sequence[str] = ()) -> str:
        places = np.flatnonzero(marked)
        first = [self._listing.name_at(at) + (f" ({why(at)})" if why else "") for at in places[:5].tolist()]
        return some_of([*before[:5], *first], total=len(before) + len(places))

    def _skip(self, marked: np.ndarray, why: Callable[[int], str], summary: str) -> None:
        if self._keeps_bad_rows and marked.any():
            table = self._listing.table
            faults = table["fault"].to_pylist() if "fault" in table.column_names else [None] * len(table)
            for at in np.flatnonzero(marked).tolist():
                faults[at] = why(at)
            self._set({"fault": pa.array(faults, pa.large_string())})
            self._listing.warnings.append(f"{summary}. Other samples take their places")
        else:
            self._leave_out(marked)
            self._listing.warnings.append(f"{summary}. They are left out")

    def _check_second_images(self) -> None:
        source, config, table = self._source, self._config, self._listing.table
        if not (self._needs.conditioning or config.pairs):
            self._set(dict.fromkeys(in_role("second", fields_of("second", table))))
            return
        lacking = ~is_valid(table, "second.file", "second.digest")
        if lacking.any() and config.pairs:
            raise InputError(
                f"{source.key}: {lacking.sum()} image(s) have no rejected image: {self._some(lacking)}. Use the "
                "columns chosen and rejected, or jpg_0, jpg_1 and label_0. Or give data.rejected_path a folder of "
                "images with the same names: it pairs with the first source only, and so needs validation.fraction."
            )
        if lacking.any():
            raise InputError(
                f"{lacking.sum()} image(s) have no conditioning image: {self._some(lacking)}. Add a conditioning_image "
                "column to the metadata, or set data.conditioning_path to a folder of images with the same names."
            )

    def _check_captions(self) -> None:
        listing = self._listing
        if "caption_files" in listing.table.column_names:
            self._read_caption_files()
        if is_valid(listing.table, "fault").any() and not self._config.skip_unreadable:
            self._check_faults()  # now, since the cause is often the same for those that have no caption
        if listing.layout.form in ("parquet", "arrow"):  # the others' readers have done it
            is_unclean = functools.partial(pc.match_substring_regex, pattern=_UNCLEAN)
            self._rewrite_captions(self._cleaned, lambda texts: pc.or_(is_unclean(texts), self._is_long(texts)))
        is_empty = pc.list_value_length(listing.table["captions"]).to_numpy() == 0
        bare = is_empty & ~is_valid(listing.table, "fault")
        count = len(bare)
        found, named = f"{bare.sum()} of {count} {self._unit} have no caption", self._some(bare)
        if not self._needs.captions:
            if 0 < bare.sum() < count:  # side files under a name that is not known would otherwise pass without a word
                listing.warnings.append(
                    f"{bare.sum()} image(s) have no caption, unlike the rest, and are trained on too: {named}"
                )
        elif bare.any() and self._default_caption is None and self._is_released and self._keeps_bad_rows:
            self._skip(bare, lambda at: "its caption is empty", f"{found}: {named}")
        elif bare.any() and self._default_caption is None:
            advice = "".join(f"\n{warning}." for warning in listing.warnings)
            raise InputError(f"{found}: {named}. Give each one, or set data.default_caption.{advice}")
        elif bare.any():
            listing.warnings += [f"{found}, and take data.default_caption: {named}"] * (self._source.caption is None)
            default = pa.scalar([self._default_caption], CAPTIONS)
            self._set({"captions": pc.if_else(bare, default, listing.table["captions"])})
        if any(self._source.affixes):
            prefix, suffix = self._source.affixes
            self._rewrite_captions(lambda text, row: f"{prefix} {text} {suffix}".strip(), pc.is_valid)

    def _is_long(self, texts: pa.Array) -> pa.Array:
        return pc.greater(pc.binary_length(texts), self._config.max_caption_length)

    def _cleaned(self, text: str, row: Callable[[], str]) -> str:
        where = row() if len(text) > self._config.max_caption_length else ""
        return clean_captions([text], where, self._config)[0]

    def _rewrite_captions(self, rewrite: Callable[[str, Any], str], wanted: Callable[[pa.Array], pa.Array]) -> None:
        """Only those that are `wanted` become Python's."""
        parts, first = [], 0
        for part in self._listing.table["captions"].chunks:
            texts, rows = part.flatten(), pc.list_parent_indices(part).to_numpy() + first
            is_wanted, first = wanted(texts), first + len(part)
            if places := pc.indices_nonzero(is_wanted).to_pylist():
                names = (functools.partial(self._listing.name_at, rows[at]) for at in places)
                new = pa.array(map(rewrite, texts.take(places).to_pylist(), names), texts.type)
                offsets = pc.subtract(part.offsets, part.offsets[0])
                part = pa.LargeListArray.from_arrays(offsets, pc.replace_with_mask(texts, is_wanted, new))
            parts.append(part)
        self._set({"captions": pa.chunked_array(parts, CAPTIONS)})

    def _read_caption_files(self) -> None:
        """They win over the words of a folder's name. An image may have several, if those agree."""
        listing, config = self._listing, self._config
        own = pc.split_pattern(listing.table["caption_files"].combine_chunks(), "\0")
        options = (
            self._request.column_name("captions"),
            config.encoding,
            config.caption_per_line,
            config.max_caption_length,
        )
        scan = functools.partial(_read_captions, config)
        read = index_files.scan_files(listing.layout.root, own.flatten(), scan, options, config)
        rows, chosen = pc.list_parent_indices(own).to_numpy(), np.full(len(own), -1)
        has_text = np.flatnonzero(pc.list_value_length(read["captions"]).to_numpy())
        chosen[rows[has_text]] = has_text
        faults: list[str | None] = [None] * len(own)
        for at in np.flatnonzero(is_valid(read, "fault")).tolist():
            faults[rows[at]] = read["fault"][at].as_py()
        for at in has_text[chosen[rows[has_text]] != has_text].tolist():
            if read["captions"][at] != read["captions"][chosen[rows[at]]]:
                names = " and ".join(posixpath.basename(text_of(name)) for name in own[rows[at]].as_py())
                faults[rows[at]] = printable(f"it has two different captions, in {names}. Remove one")
        both = pa.chunked_array([*read["captions"].chunks, *listing.table["captions"].chunks], CAPTIONS)
        captions = both.take(np.where(chosen < 0, len(read) + np.arange(len(own)), chosen))
        fault = pa.array(faults, pa.large_string()) if any(faults) else None
        self._set({"captions": captions, "caption_files": None, "fault": fault})

    @property
    def _unit(self) -> str:
        return "clip(s) or image(s)" if self._config.frames else "image(s)"

    def _check_faults(self) -> None:
        table, missing = self._listing.table, self._listing.missing
        second = "its rejected image: " if self._config.pairs else "its conditioning image: "
        columns = {"fault": "", "image.fault": "", "second.fault": second}

        def why(at: int) -> str:
            cells = {name: table[name][at].as_py() for name in columns if name in table.column_names}
            return next(columns[name] + cell.rstrip(".") for name, cell in cells.items() if cell)

        bad = is_valid(table, *columns)
        summary = f"{len(missing) + bad.sum()} {self._unit} cannot be read: {self._some(bad, why, missing)}"
        self._set(dict.fromkeys(columns))
        if (missing or bad.any()) and not self._config.skip_unreadable:
            raise InputError(f"{summary}. Mend them, or leave them out with data.skip_unreadable=true.")
        if missing or bad.any():
            self._skip(bad, why, summary)

    def _check_lengths(self) -> None:
        """Gives each row the longest of `data.frames` that all of its clips can fill."""
        config, table = self._config, self._listing.table
        has_clip = {role: is_valid(table, f"{role}.seconds") for role in ROLES}
        is_clip, is_sound = has_clip["image"], ~is_valid(table, "fault")
        seconds = {role: self._numbers(f"{role}.seconds") for role in ROLES}
        shortest = np.min([np.where(has_clip[role], seconds[role], seconds["image"]) for role in ROLES], axis=0)
        own_fps = self._numbers("image.frames") / seconds["image"]
        fps = np.full(len(table), config.fps) if config.fps else own_fps
        available, counts = clips.frames_in(shortest, fps), np.array(config.frame_counts[::-1], np.int32)
        frames = np.where(is_clip, counts[(np.searchsorted(counts, available, "right") - 1).clip(0)], 1)
        is_mixed = (has_clip["second"] | has_clip["mask"]) & ~is_clip
        is_mixed |= is_clip & ~has_clip["second"] & config.pairs
        bad = is_sound & (is_mixed | (is_clip & (available < counts[0])))
        good = is_sound & ~bad

        def why(at: int) -> str:
            if is_mixed[at]:
                return "it joins a still image with a clip"
            whose = "it has" if shortest[at] == seconds["image"][at] else "its mask or second clip has"
            return f"{whose} {available[at]} frames at {fps[at]:.3g} a second"

        summary = f"{bad.sum()} clip(s) cannot fill {counts[0]} frames: {self._some(bad, why)}"
        if bad.any() and not (config.skip_unreadable and good.any()):
            advice = ", or leave them out with data.skip_unreadable=true" * bool(good.any())
            raise InputError(f"{summary}. Lower data.frames, or give it several lengths, as in [81,33,17]{advice}.")
        if (is_slow := good & is_clip & (own_fps < _SLOWER * fps)).any():
            self._listing.warnings.append(
                f"{is_slow.sum()} clip(s) are slower than data.fps={config.fps:g}, so some of their frames are "
                f"repeated: {self._some(is_slow, lambda at: f'{own_fps[at]:.3g} a second')}"
            )
        if good.any():  # a bad row that keeps its place must be in a bucket whose samples can take it
            frames[~good] = frames[good].min()
        self._set({"frames": frames.astype(np.int32), "available": available, "fps": fps})
        if bad.any():
            self._skip(bad, why, summary)

    def _check_masks(self) -> None:
        """A row that is left with no mask counts whole. Images that a task adds, such as class images, need none."""
        listing, config, is_required = self._listing, self._config, self._source.key.startswith("data.")
        is_required &= self._source.validates
        if config.mask_path and "image.file" not in listing.table.column_names:
            raise InputError(
                "data.mask_path pairs two folders, and this data is not a folder of images. Shards hold their own "
                "masks: set data.mask=files instead."
            )
        if config.mask == "alpha" and is_valid(listing.table, "image.brightest").any():
            image = fields_of("image", listing.table)
            digests = pc.if_else(image["brightest"].is_valid(), image["digest"], None)
            self._set({"mask.digest": digests, "mask.brightest": image["brightest"]})
        if config.has_mask_files:
            self._check_mask_files(is_required)
        opaque = ~is_valid(listing.table, "mask.digest")
        if is_required and config.mask == "alpha" and opaque.any():
            if opaque.all():
                raise InputError(f"data.mask=alpha, but no image has an alpha channel: {self._some(opaque)}.")
            listing.warnings.append(
                f"{opaque.sum()} image(s) have no alpha channel, and count whole: {self._some(opaque)}"
            )
        if (dark := is_valid(listing.table, "mask.brightest")).any():
            dark &= self._numbers("mask.brightest") < _NEARLY_BLACK
            effect = "have nothing to paint" if self._needs.inpaints else "teach nothing"
            message = f"{dark.sum()} image(s) {effect}, since their mask is black or nearly so: {self._some(dark)}"
            if is_required and dark.all() and not (self._is_released or config.random_masks):
                raise InputError(
                    f"All {message}. Only the white of a mask counts. Transparent parts are black, and so are the "
                    "levels 0 and 1 of a map of labels."
                )
            listing.warnings += [message] if dark.any() else []

    def _check_mask_files(self, is_required: bool) -> None:
        table = self._listing.table
        has_mask = is_valid(table, "mask.digest")
        bad = (~has_mask & is_required) | is_valid(table, "mask.fault")
        if has_mask.any():
            image, mask = ([self._numbers(f"{role}.{side}") for side in ("width", "height")] for role in ROLES[::2])
            bad |= has_mask & ~_have_one_shape(np.array(image, float), np.array(mask, float))

        def why(at: int) -> str:
            row = table.slice(at, 1).to_pylist()[0]
            shapes = [f"{row.get(f'{role}.width')}x{row.get(f'{role}.height')}" for role in ROLES[::2]]
            return row.get("mask.fault") or ("{}, and its mask is {}".format(*shapes) if has_mask[at] else "missing")

        summary = f"{bad.sum()} image(s) have no usable mask: {self._some(bad, why)}"
        if bad.all() or (bad.any() and not self._config.skip_unreadable):
            advice = " To leave such images out, add data.skip_unreadable=true." * (not bad.all())
            raise InputError(f"{summary}. {_WHERE_MASKS_ARE}{advice}")
        if bad.any():
            self._skip(bad, why, summary)


def _have_one_shape(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of widths and heights. A mask may be scaled, and the smaller of the two then has a side that is rounded."""
    is_smaller = first.prod(0) < second.prod(0)
    small, large = np.where(is_smaller, first, second), np.where(is_smaller, second, first)
    return (np.abs(small - large * (small.max(0) / large.max(0))) < 1).all(0)


def _read_captions(config: DataConfig, paths: list[str]) -> pa.Table:
    captions: list[tuple[str, ...]] = [()] * len(paths)
    faults: list[str | None] = [None] * len(paths)
    retry: list[bool | None] = [None] * len(paths)
    for at, path in enumerate(paths):
        name = path.rpartition("/")[2]
        try:
            captions[at] = captions_of_file(read_regular(path, largest_caption_file(config) + 1), name, config)
        except BadText as error:
            faults[at] = printable(f"its caption file {error}")
        except OSError as error:
            faults[at], retry[at] = printable(f"its caption file {name}: {reason(error)}"), True
    columns = pa.array(captions, CAPTIONS), pa.array(faults, pa.large_string()), pa.array(retry, pa.bool_())
    return pa.table(list(columns), ["captions", "fault", "retry"])

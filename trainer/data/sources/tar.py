"""WebDataset shards. Each is indexed once, then read by offset; nothing is ever extracted."""

import contextlib
import functools
import mmap
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from trainer.data import clips, index_files, videos
from trainer.data.blocks import TarBlock
from trainer.data.columns import (
    CAPTIONS,
    ROLES,
    by_file_name,
    concatenated,
    folders_of,
    in_role,
    names_array,
    texts_of,
)
from trainer.data.examination import Examiner
from trainer.data.listing import Layout, Listing, Request
from trainer.data.settings import DataConfig
from trainer.data.shards import Range, Shard
from trainer.data.sources import side_files, tables
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tables import Columns, choose_columns
from trainer.data.sources.tree import CAPTION_SUFFIXES, is_litter, media_suffixes, stem, suffix
from trainer.data.text import BadText, captions_of_file, decode_text, largest_caption_file
from trainer.errors import InputError, printable, some_of
from trainer.storage.files import digest

_BLOCK, _RECORD = tarfile.BLOCKSIZE, tarfile.RECORDSIZE
_MOST_PADDING = 2 << 20
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
NEEDS_OFFSETS = "Each rank reads its own samples by offset, so that the order is the same on any layout and on resume"
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, ".json")
_CLIP_SUFFIXES = videos.SUFFIXES.union(clips.UNREAD_SUFFIXES)
_LARGEST_TEXT = 16 << 20
Sample = dict[str, Range]
"""Where each of its files is."""


def members(data: Any, shard: object) -> Iterator[tarfile.TarInfo]:
    """All but the folders, of one archive or of several that are joined. Raises ValueError on damage.

    `tarfile` ends in silence at a bad header, and under `ignore_zeros` it skips one. So each end is looked at.
    """
    start = at = 0
    while True:
        with contextlib.suppress(tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            data.seek(start)
            archive = tarfile.TarFile(fileobj=data, encoding="utf-8")
            for member in archive:
                if member.size < 0 or archive.offset > len(data) or _has_lost_its_extension(member, data):
                    break
                at = archive.offset
                if not (member.isdir() or member.name.endswith("/")):
                    yield _without_access_time(member, data)
        if data[at : at + _BLOCK] != bytes(_BLOCK):
            if not at and data[0:_BLOCK].startswith(_COMPRESSED):
                raise refuse_compressed(shard)
            raise ValueError(f"it is cut or damaged at byte {at}")
        start = at = _past_the_end(data, start, at)
        if at == len(data):
            return


def _has_lost_its_extension(member: tarfile.TarInfo, data: Any) -> bool:
    """Older versions of `tarfile` pass over a pax header that they cannot parse."""
    if member.pax_headers or member.offset_data - member.offset <= 2 * _BLOCK:
        return False
    return tarfile.TarInfo.frombuf(data[member.offset : member.offset + _BLOCK], "utf-8", "replace").type == b"x"


def _without_access_time(member: tarfile.TarInfo, data: Any) -> tarfile.TarInfo:
    """`tar --incremental` writes it where other formats have the name's folder, and `tarfile` takes it for that."""
    header = data[member.offset_data - _BLOCK : member.offset_data]
    if header[345] and header[257:265] == tarfile.GNU_MAGIC and member.offset_data - member.offset == _BLOCK:
        member.name = member.name.partition("/")[2]
    return member


def _past_the_end(data: Any, start: int, at: int) -> int:
    """Where the zeros at `at` stop. Writers end an archive with two blocks of them, or fill up its last record."""
    rest = data[at : at + _MOST_PADDING]
    zeros = len(rest) - len(rest.lstrip(b"\0"))
    if at + zeros == len(data):
        return len(data)
    zeros -= zeros % _BLOCK
    fills_a_record = 2 * _BLOCK < zeros < 2 * _BLOCK + _RECORD and (at + zeros - start) % _RECORD == 0
    if zeros == 2 * _BLOCK or fills_a_record:
        return at + zeros
    raise ValueError(f"it has a stretch of zeros at byte {at}, as an unfinished download has")


def refuse_compressed(shard: object) -> InputError:
    return InputError(f"{shard} is compressed. {NEEDS_OFFSETS}. Decompress it to a plain .tar.")


def index_shards(shards: Sequence[Shard], request: Request) -> Listing:
    config, total = request.config, sum(shard.size for shard in shards)
    # Only a scan tells how many rows there are, so few rows are scanned again, and then decoded.
    listing = _index(shards, request, is_late=config.check != "start")
    if listing.is_late and not config.is_checked_late(len(listing.table), total):
        listing = _index(shards, request, is_late=False)
    if not config.is_shuffled_by_blocks(total):
        listing.table = by_file_name(listing.table, listing.table["name"])
    return listing


def _index(shards: Sequence[Shard], request: Request, *, is_late: bool) -> Listing:
    config, blocks = request.config, [(number, shard.size) for number, shard in enumerate(shards)]
    layout = Layout("tar", shards=list(map(astuple, shards)), blocks=list(blocks))
    listing = Listing(f"{len(shards)} tar shard(s)", layout, is_late=is_late)
    listing.reading(caption_column=True, caption_per_line=True)
    examiners = [request.examiner(role, is_late=is_late) for role in ROLES]
    options = config.encoding, config.caption_column, config.caption_per_line, config.max_caption_length
    jobs = [functools.partial(_scan, shard, examiners) for shard in shards]
    scans = index_files.scan_shards(shards, jobs, (options, config.has_mask_files, examiners), config)
    for shard, (_, notes) in zip(shards, scans, strict=True):
        listing.warnings += notes["warnings"]
        listing.missing += [f"{shard}/{name} (no image)" for name in notes["missing"]]
        for reason, names in notes["left_out"].items():
            listing.left_out[reason] += names
    listing.released_digest = digest(str([notes["released_digest"] for _, notes in scans]))
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32), [len(part) for part, _ in scans])
    table = concatenated(part for part, _ in scans).append_column("block", pa.array(numbers))
    home = posixpath.dirname(shards[0].path)
    folders = SplitFolders(texts_of(folders_of(table["name"]).dictionary), config.split, home)
    names = texts_of(table["name"]) if folders else []
    if len(folders.keep(names, listing)) < len(names):
        table = table.filter(pa.array([not folders.excludes(name) for name in names]))
    listing.table = table
    return listing


def _scan(shard: Shard, examiners: list[Examiner], config: DataConfig) -> index_files.Scan:
    try:
        if not shard.size:
            raise ValueError("it is cut or damaged at byte 0")
        with TarBlock(shard).open(config) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Scanner(shard, data, config).scan(examiners)
    except (OSError, ValueError) as error:
        raise InputError(f"{shard} is not a whole tar file: {error}.") from None


class _Scanner:
    def __init__(self, shard: Shard, data: mmap.mmap, config: DataConfig) -> None:
        self._shard, self._data, self._config = shard, data, config
        self._notes = Listing(str(shard), Layout("tar"))
        self._columns_of: dict[tuple[str, ...], Columns] = {}

    def scan(self, examiners: list[Examiner]) -> index_files.Scan:
        files, notes = self._files(), self._notes
        suffixes = media_suffixes(with_clips=bool(self._config.frames))
        pictures = {name for name in files if suffix(name) in suffixes}
        unread = {name for name in files if suffix(name) in _CLIP_SUFFIXES} - pictures
        notes.leave_out_clips(sorted(unread), self._shard)
        aside = self._side_files(files, pictures)
        rows = []
        for sample in _samples([name for name in files if name not in aside], pictures):
            own = [name for name in sample if name in pictures]
            seconds = [name for name in own if ".conditioning" in name.lower()]
            targets = [name for name in own if name not in seconds]
            if len(targets) > 1:
                targets = side_files.leave_out_previews(targets, notes)
            if len(targets) > 1:
                raise InputError(f"{self._shard}: {some_of(targets)} are one sample, which takes one image.")
            if not targets:
                notes.missing += sample[:1] if unread.isdisjoint(sample) else []
                continue
            rows.append((targets[0], next(iter(seconds), None), *self._captions_or_fault(sample, files)))
        names, seconds, captions, faults = map(list, zip(*rows, strict=True)) if rows else ([], [], [], [])
        masks = side_files.masks_beside(names, sorted(pictures - set(names))) if self._config.has_mask_files else {}
        side_files.count_as_used(masks.values(), notes)
        columns = {"name": names_array(names), "captions": pa.array(captions, CAPTIONS)}
        columns |= {"fault": pa.array(faults, pa.large_string())} if any(faults) else {}
        by_role: list[list[Any]] = [names, seconds, list(map(masks.get, names))]
        for role, examiner, found in zip(ROLES, examiners, by_role, strict=True):
            if role == "image" or any(found):
                columns |= in_role(role, self._media([files.get(name) for name in found], examiner))
        return pa.table(columns), {
            key: getattr(notes, key) for key in ("warnings", "left_out", "missing", "released_digest")
        }

    def _files(self) -> Sample:
        files, replaced, ends = Sample(), [], xxhash.xxh3_128()
        for member in members(self._data, self._shard):
            name, start, stop = member.name, member.offset_data, member.offset_data + member.size
            if "/" in name or "\\" in name or not name:
                name = posixpath.normpath(name.replace("\\", "/"))
            parts = name.split("/")
            if parts[0] != ".." and any(map(is_litter, parts)):
                continue
            if parts[0] in ("", "..") or not member.isfile() or member.issparse():
                raise InputError(f"{self._shard}: {name} is a link or a special file, or its path leaves the shard.")
            ends.update(self._data[max(start, stop - 32) : stop])
            replaced += [name] * (name in files)
            files[name] = start, stop
        if replaced:
            self._notes.warnings.append(
                f"{self._shard} holds {some_of(replaced)} more than once. The last counts, as it does for tar"
            )
        self._notes.released_digest = ends.hexdigest()
        return files

    def _side_files(self, files: Sample, pictures: set[str]) -> set[str]:
        names = [name for name in files if name in pictures]
        if not side_files.may_have_any(names):
            return set()
        described = {stem(name) for name in files if suffix(name) in _TEXT_SUFFIXES}
        captioned = {name for name in names if name in described or stem(name) in described}
        return pictures - set(side_files.leave_out(names, captioned, self._shard, self._notes))

    def _media(self, places: list[Range | None], examiner: Examiner) -> dict[str, pa.Array]:
        return {
            "offset": pa.array([place and place[0] for place in places], pa.int64()),
            "size": pa.array([place and place[1] - place[0] for place in places], pa.int64()),
            **examiner.columns(place and self._data[place[0] : place[1]] for place in places),
        }

    def _captions_or_fault(self, sample: list[str], files: Sample) -> tuple[tuple[str, ...], str | None]:
        config = self._config
        texts = [name for name in sample if suffix(name) in CAPTION_SUFFIXES and not config.caption_column]
        for name in texts or [name for name in sample if suffix(name) == ".json"]:
            start, stop = files[name]
            data = self._data[start : min(stop, start + (largest_caption_file(config) + 1 if texts else _LARGEST_TEXT))]
            try:
                return captions_of_file(data, name, config) if texts else self._json_captions(data, name), None
            except BadText as error:
                return (), printable(str(error))
        return (), None

    def _json_captions(self, data: bytes, name: str) -> tuple[str, ...]:
        try:
            row = dict(tables.JSON.decode(decode_text(data, name, self._config.encoding)))
        except (ValueError, TypeError, RecursionError):
            raise BadText(f"{name} is not a JSON object.") from None
        if (keys := tuple(row)) not in self._columns_of:
            self._columns_of[keys] = choose_columns(row, f"{self._shard}/{name}", self._config, roles=["caption"])
        return self._columns_of[keys].captions(row, name, self._config)


def _samples(names: list[str], pictures: set[str]) -> list[list[str]]:
    """The files of a sample share their path up to the first dot of the name, which is WebDataset's rule.

    Where that would join several images, as with `shot 10.15.png`, they share all but their suffix, as in a folder.
    """
    groups = defaultdict(list)
    for name in names:
        dot = name.find(".", name.rfind("/") + 1)
        groups[name[:dot] if dot > 0 else name].append(name)
    samples = []
    for group in groups.values():
        targets = [name for name in group if name in pictures and ".conditioning" not in name.lower()]
        if len(targets) < 2:
            samples.append(group)
            continue
        own = defaultdict(list)
        for name in group:
            bare = stem(name).removesuffix(".conditioning")
            own[bare if bare not in pictures else stem(bare)].append(name)  # a.png.txt
        samples += own.values()
    return samples

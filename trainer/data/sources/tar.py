"""WebDataset shards. Each is indexed once, then read by offset; nothing is ever extracted."""

import contextlib
import functools
import mmap
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from trainer.data import images, index_files
from trainer.data.records import Listing
from trainer.data.rows import CAPTIONS, Layout, Rows, folders_of, names_array, order_by_file_name, texts_of
from trainer.data.settings import DataConfig
from trainer.data.shard_images import cached_copy
from trainer.data.shards import Shard, ShardCache
from trainer.data.sources import side_files, tables
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tables import Columns, choose_columns
from trainer.data.sources.tree import CAPTION_SUFFIXES, is_litter, stem, suffix
from trainer.data.text import captions_of_file, check_caption_size, decode_text
from trainer.errors import InputError, some_of
from trainer.storage.files import digest

_BLOCK, _RECORD = tarfile.BLOCKSIZE, tarfile.RECORDSIZE
_MOST_PADDING = 2 << 20
_READ_AHEAD = 16 << 20
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
NEEDS_OFFSETS = "Each rank reads its own samples by offset, so that the order is the same on any layout and on resume"
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, ".json")
_LARGEST_TEXT = 16 << 20
_DIGESTED_BYTES = 32
"""From the end of each file, which the next header brings into memory anyway."""


class Download:
    """A remote file as `mmap` shows a local one. It is read from front to back, with only one stretch in memory."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._start, self._data = shard, 0, b""
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        data = self[self._position : self._position + size]
        self._position += len(data)
        return data

    def __len__(self) -> int:
        return self._shard.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, end = span.start, min(span.stop, len(self)), self._start + len(self._data)
        if start < stop and (start < self._start or stop > end):
            kept = self._data[start - self._start :] if self._start <= start else b""
            pieces = list(self._shard.download([(start + len(kept), min(max(stop, start + _READ_AHEAD), len(self)))]))
            is_whole = pieces[-1][0] == 0 and len(pieces[-1][1]) == len(self)
            self._start, self._data = pieces[-1] if is_whole else (start, b"".join([kept, *(p[1] for p in pieces)]))
        return self._data[start - self._start : stop - self._start]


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


class Part(NamedTuple):
    """One file of a sample."""

    name: str
    suffix: str
    offset: int
    size: int
    learned: Any
    """A text's bytes or, for buckets, an image's size."""


def refuse_compressed(shard: object) -> InputError:
    return InputError(f"{shard} is compressed. {NEEDS_OFFSETS}. Decompress it to a plain .tar.")


def index_shards(shards: Sequence[Shard], config: DataConfig) -> Listing:
    listing = Listing(f"{len(shards)} tar shard(s)", options={"caption_column", "caption_per_line"})
    total, cache = sum(shard.size for shard in shards), None
    if shards[0].is_remote and total <= config.shard_cache_bytes:  # the first epoch then downloads nothing
        cache = ShardCache(index_files.cache_folder(config, "shards"), config.shard_cache_bytes)
    options = config.encoding, config.caption_column, config.caption_per_line, config.max_caption_length
    scan = functools.partial(_scan, config=config, cache=cache)
    scans = index_files.scan_all(shards, scan, (options, config.has_mask_files, config.buckets), config)
    for shard, (_, notes) in zip(shards, scans, strict=True):
        listing.warnings += notes["warnings"]
        listing.missing += [f"{shard}/{name} (no image)" for name in notes["missing"]]
        for reason, names in notes["left_out"].items():
            listing.left_out[reason] += names
    table = pa.concat_tables([part for part, _ in scans], promote_options="default")
    blocks = np.repeat(np.arange(len(shards), dtype=np.int32), [len(part) for part, _ in scans])
    table = table.append_column("block", pa.array(blocks))
    folders = SplitFolders(
        texts_of(folders_of(table["name"]).dictionary), config.split, posixpath.dirname(shards[0].path)
    )
    names = texts_of(table["name"]) if folders else []
    if len(folders.keep(names, listing)) < len(names):
        table = table.filter(pa.array([not folders.excludes(name) for name in names]))
    if not config.is_shuffled_by_blocks(total):
        table = table.take(order_by_file_name(table["name"]))
    layout = Layout("tar", shards=list(map(astuple, shards)), content=digest(str([n["content"] for _, n in scans])))
    layout.blocks = [(number, shard.size, 0) for number, shard in enumerate(shards)]
    return listing.holding(Rows(table, layout, config), is_checked_late=config.is_checked_late(len(table), total))


@contextlib.contextmanager
def _bytes_of(shard: Shard, cache: ShardCache | None) -> Iterator[Any]:
    if not shard.size:
        raise ValueError("it is cut or damaged at byte 0")
    if shard.is_remote and not cache:
        yield Download(shard)
    else:
        with (
            cached_copy(shard, cache) if cache else open(shard.path, "rb") as file,  # noqa: PTH123
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            yield mapped


def _scan(shard: Shard, config: DataConfig, cache: ShardCache | None) -> index_files.Scan:
    notes, content = Listing(str(shard)), xxhash.xxh3_128()
    try:
        with _bytes_of(shard, cache) as data:
            groups = _group(data, shard, config, content, notes)
    except (OSError, ValueError) as error:
        raise InputError(f"{shard} is not a whole tar file: {error}.") from None
    targets, seconds, captions, columns_of = [], [], [], dict[tuple[str, ...], Columns]()
    for parts in _without_side_files(groups, shard, notes):
        target, second = _images(parts, shard)
        texts = _captions(shard, parts, config, columns_of)
        if target:
            targets.append(target)
            seconds.append(second)
            captions.append(texts)
        else:
            notes.missing.append(parts[0].name)
    columns = {"name": names_array([part.name for part in targets]), "captions": pa.array(captions, CAPTIONS)}
    masks = _masks(groups, [part.name for part in targets], notes) if config.has_mask_files else []
    for role, found in (("image", targets), ("second", seconds), ("mask", masks)):
        if role == "image" or any(found):
            columns[f"{role}_at"] = pa.array([part and part.offset for part in found], pa.int64())
            columns[f"{role}_part"] = pa.array([part and part.size for part in found], pa.int64())
    for axis, name in enumerate(("width", "height") if config.buckets else ()):
        columns[name] = pa.array([part.learned[axis] for part in targets], pa.int32())
    remarks = {key: getattr(notes, key) for key in ("warnings", "left_out", "missing")}
    return pa.table(columns), remarks | {"content": content.hexdigest()}


def _group(data: Any, shard: Shard, config: DataConfig, content: Any, notes: Listing) -> Collection[list[Part]]:
    """WebDataset's rule: the files of a sample share their path up to the first dot of the name."""
    samples: dict[str, dict[str, Part]] = defaultdict(dict)
    replaced = []
    for member in members(data, shard):
        name, offset, size = member.name, member.offset_data, member.size
        if "/" in name or "\\" in name or not name:
            name = posixpath.normpath(name.replace("\\", "/"))
        parts = name.split("/")
        if parts[0] != ".." and (is_litter(name) if len(parts) == 1 else any(map(is_litter, parts))):
            continue
        if parts[0] in ("", "..") or not member.isfile() or member.issparse():
            raise InputError(f"{shard}: {name} is a link or a special file, or its path leaves the shard.")
        kind, end, learned = suffix(parts[-1]), offset + size, None
        if kind in _TEXT_SUFFIXES and size <= _LARGEST_TEXT:
            learned = data[offset:end]
        elif config.buckets and kind in images.SUFFIXES:
            head = data[offset : min(end, offset + images.HEAD_BYTES)]
            learned = images.plain_size(head) or images.size_of(data[offset:end])
        content.update(data[max(offset, end - _DIGESTED_BYTES) : end])
        sample = samples[name[: len(name) - len(parts[-1])] + parts[-1].partition(".")[0]]
        if name in sample:
            replaced.append(name)
        sample[name] = Part(name, kind, offset, size, learned)
    if replaced:
        notes.warnings.append(f"{shard} holds {some_of(replaced)} more than once. The last counts, as it does for tar")
    return [list(sample.values()) for sample in samples.values()]


def _masks(groups: Collection[list[Part]], samples: list[str], notes: Listing) -> list[Part | None]:
    files = {part.name: part for parts in groups for part in parts if part.suffix in images.SUFFIXES}
    found = side_files.masks_beside(samples, sorted(files.keys() - set(samples)))
    side_files.count_as_used(found.values(), notes)
    return [files[found[name]] if name in found else None for name in samples]


def _without_side_files(samples: Collection[list[Part]], shard: Shard, notes: Listing) -> Collection[list[Part]]:
    image_files = [part.name for parts in samples for part in parts if part.suffix in images.SUFFIXES]
    if not side_files.may_have_any(image_files):
        return samples
    described = {stem(part.name) for parts in samples for part in parts if part.suffix in _TEXT_SUFFIXES}
    captioned = {name for name in image_files if name in described or stem(name) in described}
    aside = set(image_files) - set(side_files.leave_out(image_files, captioned, shard, notes))
    return list(filter(None, ([part for part in parts if part.name not in aside] for parts in samples)))


def _images(parts: list[Part], shard: Shard) -> tuple[Part | None, Part | None]:
    """The image and its conditioning image."""
    found = [part for part in parts if part.suffix in images.SUFFIXES]
    conditioning = [part for part in found if ".conditioning" in part.name.lower()]
    targets = [part for part in found if part not in conditioning]
    if len(targets) > 1:
        raise InputError(f"{shard}: {some_of([part.name for part in targets])} are one sample, which takes one image.")
    return targets[0] if targets else None, conditioning[0] if conditioning else None


def _captions(
    shard: Shard, parts: list[Part], config: DataConfig, columns_of: dict[tuple[str, ...], Columns]
) -> tuple[str, ...]:
    for part in parts:
        if part.suffix in CAPTION_SUFFIXES and not config.caption_column:
            check_caption_size(part.size, where := f"{shard.path}/{part.name}", config)
            return captions_of_file(_text_of(part, where), where, config)
    for part in parts:
        if part.suffix == ".json":
            where = f"{shard.path}/{part.name}"
            text = decode_text(_text_of(part, where), where, config.encoding)
            try:
                row = dict(tables.JSON.decode(text))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{where} is not a JSON object.") from None
            if (keys := tuple(row)) not in columns_of:
                columns_of[keys] = choose_columns(row, where, config, roles=["caption"])
            return columns_of[keys].captions(row, where, config)
    return ()


def _text_of(part: Part, where: str) -> bytes:
    if part.learned is None:
        raise InputError(f"{where} has {part.size} bytes, too many for the metadata of one image.")
    return part.learned

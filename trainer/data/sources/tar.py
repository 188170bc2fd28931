"""WebDataset shards. Each is indexed once, then read by offset; nothing is ever extracted."""

import contextlib
import functools
import mmap
import posixpath
import zlib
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
from trainer.data.sources.columns import Columns, choose_columns
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, is_litter, stem, suffix
from trainer.data.text import captions_of_file, check_caption_size, decode_text
from trainer.errors import InputError, some_of
from trainer.storage.files import digest

_BLOCK = 512
_END = bytes(_BLOCK)
_RECORD = 20 * _BLOCK
_MOST_PADDING = 2 << 20
_READ_AHEAD = 16 << 20
_FILE, _FOLDER, _PAX, _LONG_NAME = b"0\x007", b"5", b"xX", b"L"
_IGNORED = b"gK"
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
NEEDS_OFFSETS = "Each rank reads its own samples by offset, so that the order is the same on any layout and on resume"
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, ".json")
_LARGEST_TEXT = 16 << 20
_DIGESTED_BYTES = 32
"""From the end of each file, which the next header brings into memory anyway."""


class Compressed(ValueError):
    pass


class Download:
    """Slices of a remote file, from front to back, with only the current stretch in memory."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._start, self._data = shard, 0, b""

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


def members(data: Any) -> Iterator[tuple[str, int, int, bool]]:
    """The name, offset and size of all but folders, and whether it is a plain file. Raises ValueError on damage."""
    at, total, extended = 0, len(data), dict[bytes, bytes]()
    start = 0  # of this archive, where several are joined
    while True:
        if (header := data[at : at + _BLOCK]) == _END:
            start = at = _past_the_end(data, start, at)
            if at == total:
                return
            continue
        if not _is_sound(header):
            if not at and header.startswith(_COMPRESSED):
                raise Compressed
            raise ValueError(f"it is cut or damaged at byte {at}")
        kind, size, at = header[156:157], _number(header[124:136]), at + _BLOCK
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        is_file = kind in _FILE
        if kind in _PAX:
            extended |= _pax_fields(data[at : at + size])
        elif kind == _LONG_NAME:
            extended[b"path"] = data[at : at + size].partition(b"\0")[0]
        elif kind not in _IGNORED:
            if extended:
                name, size = extended.get(b"path", name), int(extended.get(b"size", size))
                is_file = is_file and not any(key.startswith(b"GNU.sparse") for key in extended)
                extended = {}
            if size < 0 or at + size > total:
                raise ValueError(f"it is cut or damaged at byte {at - _BLOCK}")
            if kind == _FOLDER or (is_file and name.endswith(b"/")):
                continue
            yield name.decode(errors="surrogateescape"), at, size, is_file
        at += -(-size // _BLOCK) * _BLOCK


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


def _is_sound(header: bytes) -> bool:
    """The checksum is the sum of the bytes, with spaces for its own eight. Adler-32 holds such a sum, and is fast."""
    try:
        written = _number(header[148:156])
    except ValueError:
        return False
    found = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(header[148:156]) & 0xFFFF) + 8 * 32
    if len(header) == _BLOCK and (found - written) % 65521 == 0:
        return True
    return len(header) == _BLOCK and found - 256 * sum(byte > 127 for byte in header) == written  # signed, on old Suns


def _number(field: bytes) -> int:
    if field[:1] == b"\x80":  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    if (number := int(field.partition(b"\0")[0].strip() or b"0", 8)) < 0:
        raise ValueError("a header is damaged")
    return number


def _pax_fields(block: bytes) -> dict[bytes, bytes]:
    """Each is `<length> <key>=<value>` and a newline."""
    fields, at = {}, 0
    while at < len(block) and block[at]:
        space = block.index(b" ", at)
        if (end := at + int(block[at:space])) <= space:
            raise ValueError("an extended header is damaged")
        key, _, value = block[space + 1 : end - 1].partition(b"=")
        if key in (b"path", b"size") or key.startswith(b"GNU.sparse"):
            fields[key] = value
        at = end
    return fields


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
        yield b""
    elif shard.is_remote and not cache:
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
            groups = _group(data, shard, config, content)
    except Compressed:
        raise refuse_compressed(shard) from None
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


def _group(data: Any, shard: Shard, config: DataConfig, content: Any) -> Collection[list[Part]]:
    """WebDataset's rule: the files of a sample share their path up to the first dot of the name."""
    samples = defaultdict(list)
    for name, offset, size, is_file in members(data):
        if "/" in name or "\\" in name or not name:
            name = posixpath.normpath(name.replace("\\", "/"))
        parts = name.split("/")
        if parts[0] != ".." and (is_litter(name) if len(parts) == 1 else any(map(is_litter, parts))):
            continue
        if parts[0] in ("", "..") or not is_file:
            raise InputError(f"{shard}: {name} is a link or a special file, or its path leaves the shard.")
        kind, end, learned = suffix(parts[-1]), offset + size, None
        if kind in _TEXT_SUFFIXES and size <= _LARGEST_TEXT:
            learned = data[offset:end]
        elif config.buckets and kind in images.SUFFIXES:
            head = data[offset : min(end, offset + images.HEAD_BYTES)]
            learned = images.plain_size(head) or images.size_of(data[offset:end])
        content.update(data[max(offset, end - _DIGESTED_BYTES) : end])
        samples[name[: len(name) - len(parts[-1])] + parts[-1].partition(".")[0]].append(
            Part(name, kind, offset, size, learned)
        )
    return samples.values()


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
    targets: list[Part] = []
    conditioning: list[Part] = []
    for part in parts:
        if part.suffix in images.SUFFIXES:
            (conditioning if ".conditioning" in part.name.lower() else targets).append(part)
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

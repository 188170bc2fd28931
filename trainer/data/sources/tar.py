"""WebDataset shards. Each is indexed once, then read by offset; nothing is ever extracted."""

import functools
import io
import json
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.decoding import decode_text
from trainer.data.memo import Memo
from trainer.data.records import Listing, Mask, Record, StoredImage, by_file_name
from trainer.data.sources import mask_files, side_files
from trainer.data.sources.columns import choose_columns
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, is_litter, stem, suffix
from trainer.data.text import captions_of_file, check_caption_size
from trainer.errors import InputError, some_of
from trainer.files import file_stamp

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
NEEDS_OFFSETS = "Each rank reads its own samples by offset, so that the order is the same on any layout and on resume"
_LARGEST_JSON = 16 << 20
Parts = list[tarfile.TarInfo]
"""The files of one sample."""


@dataclass(frozen=True, slots=True)
class Member(StoredImage):
    shard: str
    shard_stamp: str
    offset: int
    size: int

    def read(self) -> bytes:
        with Path(self.shard).open("rb") as opened:
            opened.seek(self.offset)
            return opened.read(self.size)

    def stamp(self) -> str:
        return f"{self.shard_stamp} {self.offset}"


def refuse_compressed(shard: object) -> InputError:
    return InputError(f"{shard} is compressed. {NEEDS_OFFSETS}. Decompress it to a plain .tar.")


def list_shards(shards: Sequence[Path], config: DataConfig, memo: Memo) -> Listing:
    listing = Listing(f"{len(shards)} tar shard(s)", options={"caption_column", "caption_per_line"})
    named: list[tuple[str, Record]] = []
    # What the index holds depends on these too.
    options = (config.encoding, config.caption_column, config.caption_per_line, config.max_caption_length)
    for shard in shards:
        stamp, file = file_stamp(shard), str(shard)
        index = memo.get(
            f"{stamp} {options}{' masks' * config.has_mask_files}", functools.partial(_index, shard, config)
        )
        listing.warnings += index["warnings"]
        listing.guessed_encodings += index["guessed_encodings"]
        for reason, names in index["left_out"].items():
            listing.left_out[reason] += names
        for name, places, captions in index["samples"]:
            if places:
                members = tuple(Member(file, stamp, offset, size) for offset, size in places)
                mask = Mask(Member(file, stamp, *at)) if (at := index.get("masks", {}).get(name)) else None
                named.append((name, Record(f"{shard}/{name}", members, tuple(captions), mask=mask)))
            else:
                listing.missing.append(f"{shard}/{name} (no image)")
    names = [name for name, _ in named]
    kept = set(SplitFolders(names, config.split, shards[0].parent).keep(names, listing))
    listing.records = [record for name, record in sorted(named, key=lambda pair: by_file_name(pair[0])) if name in kept]
    return listing


def _index(shard: Path, config: DataConfig) -> dict[str, Any]:
    """Plain values, for the memo."""
    notes = Listing(str(shard))
    try:
        with tarfile.open(shard) as archive:
            if not isinstance(archive.fileobj, io.BufferedReader):
                raise refuse_compressed(shard)
            groups = _without_side_files(_group(archive, shard).values(), shard, notes)
            samples = [_sample(archive, shard, parts, config, notes.guessed_encodings) for parts in groups]
            masks = _masks(archive, [name for name, _, _ in samples], notes) if config.has_mask_files else {}
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        reason = "it is compressed, or damaged at its start" if "\n" in str(error) else error  # a line for each format
        raise InputError(f"{shard} is not a whole tar file: {reason}.") from None
    remarks = {key: getattr(notes, key) for key in ("warnings", "guessed_encodings", "left_out")}
    return {"samples": samples, "masks": masks, **remarks}


def _masks(archive: tarfile.TarFile, samples: list[str], notes: Listing) -> dict[str, tuple[int, int]]:
    """The offset and size of each sample's mask."""
    places = {m.name: (m.offset_data, m.size) for m in archive if m.isreg() and suffix(m.name) in images.SUFFIXES}
    found = mask_files.beside(samples, sorted(places.keys() - set(samples)))
    mask_files.count_as_used(found.values(), notes)
    return {name: places[mask] for name, mask in found.items()}


def _without_side_files(samples: Collection[Parts], shard: Path, notes: Listing) -> list[Parts]:
    names = [part.name for parts in samples for part in parts]
    image_files = [name for name in names if suffix(name) in images.SUFFIXES]
    described = {stem(name) for name in names if suffix(name) in (*CAPTION_SUFFIXES, ".json")}
    captioned = {name for name in image_files if name in described or stem(name) in described}
    aside = set(image_files) - set(side_files.leave_out(image_files, captioned, shard, notes))
    return list(filter(None, ([part for part in parts if part.name not in aside] for parts in samples)))


def _group(archive: tarfile.TarFile, shard: Path) -> dict[str, Parts]:
    """WebDataset's rule: the files of a sample share their path up to the first dot of the name."""
    samples = defaultdict(list)
    for member in archive:
        member.name = posixpath.normpath(member.name.replace("\\", "/"))
        parts = member.name.split("/")
        if member.isdir() or (parts[0] != ".." and any(map(is_litter, parts))):
            continue
        if parts[0] in ("", "..") or not member.isreg() or member.issparse():
            raise InputError(f"{shard}: {member.name} is a link or a special file, or its path leaves the shard.")
        samples[posixpath.join(*parts[:-1], parts[-1].split(".")[0])].append(member)
    # tarfile takes a cut or garbled header for the end of the archive.
    with shard.open("rb") as file:
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut or damaged at byte {archive.offset}")
    return samples


def _sample(
    archive: tarfile.TarFile, shard: Path, parts: Parts, config: DataConfig, guesses: list[str]
) -> tuple[str, list[tuple[int, int]], tuple[str, ...]]:
    image_files = [part for part in parts if suffix(part.name) in images.SUFFIXES]
    conditioning = [part for part in image_files if ".conditioning" in part.name.lower()]
    targets = [part for part in image_files if part not in conditioning]
    if len(targets) > 1:
        raise InputError(f"{shard}: {some_of([part.name for part in targets])} are one sample, which takes one image.")
    places = [(part.offset_data, part.size) for part in targets + conditioning[:1]] if targets else []
    return (targets or parts)[0].name, places, _captions(archive, shard, parts, config, guesses)


def _captions(
    archive: tarfile.TarFile, shard: Path, parts: Parts, config: DataConfig, guesses: list[str]
) -> tuple[str, ...]:
    def read(part: tarfile.TarInfo) -> bytes:
        return opened.read() if (opened := archive.extractfile(part)) else b""

    for part in parts:
        if suffix(part.name) in CAPTION_SUFFIXES and not config.caption_column:
            check_caption_size(part.size, f"{shard}/{part.name}", config)
            return captions_of_file(read(part), f"{shard}/{part.name}", config, guesses)
    for part in parts:
        if suffix(part.name) == ".json":
            where = f"{shard}/{part.name}"
            if part.size > _LARGEST_JSON:
                raise InputError(f"{where} has {part.size} bytes, too many for the metadata of one image.")
            text = decode_text(read(part), where, config.encoding, guesses)
            try:
                row = dict(json.loads(text, parse_int=str, parse_float=str))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{where} is not a JSON object.") from None
            return choose_columns(row, where, config, roles=["caption"]).captions(row, where, config)
    return ()

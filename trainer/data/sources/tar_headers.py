"""Walks the headers of a tar file. `tarfile` takes ten times as long, which is minutes for a million samples."""

import zlib
from collections.abc import Iterator
from typing import Any

from trainer.data.shards import Shard

_BLOCK = 512
_END = bytes(_BLOCK)
_RECORD = 20 * _BLOCK
_MOST_PADDING = 2 << 20
_READ_AHEAD = 16 << 20
_FILE, _FOLDER, _PAX, _LONG_NAME = b"0\x007", b"5", b"xX", b"L"
_IGNORED = b"gK"
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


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

"""An image's upright size from its first bytes. For plain JPEGs and PNGs, ten times sooner than through Pillow."""

import os
import struct

from trainer.data import images

HEAD_BYTES = 4096
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
UNKNOWN = (1, 1)
"""Of an image that cannot be read. It is named when its turn comes."""


def plain_size(head: bytes) -> tuple[int, int] | None:
    """None if the header is longer than `head`, is of another format, or may say to turn the image."""
    try:
        if head[:4] == b"\x89PNG":
            is_plain = b"IDAT" in head and b"eXIf" not in head and b"Orientation" not in head and b"exif" not in head
            size = struct.unpack_from(">II", head, 16)
            return size if is_plain and all(size) and max(size) < 2**31 else None
        at = 2
        while head[:2] == b"\xff\xd8" and head[at] == 0xFF and (marker := head[at + 1]) != 0xE1:  # EXIF or XMP
            if marker in _FRAME_MARKERS:
                size = struct.unpack_from(">HH", head, at + 5)[::-1]
                return size if all(size) else None
            at += 2 + (head[at + 2] << 8 | head[at + 3])
    except (IndexError, struct.error):
        pass
    return None


def size_of(data: bytes) -> tuple[int, int]:
    try:
        return plain_size(data[:HEAD_BYTES]) or images.upright_size(data)
    except images.ERRORS:
        return UNKNOWN


def size_of_file(file: str | bytes) -> tuple[int, int]:
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would wait for a writer
    except OSError:
        return UNKNOWN
    try:
        if size := plain_size(os.pread(descriptor, HEAD_BYTES, 0)):
            return size
        if (size := size_of(os.pread(descriptor, 1 << 17, 0))) != UNKNOWN:
            return size
        return size_of(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    except OSError:
        return UNKNOWN
    finally:
        os.close(descriptor)

"""What an index records of each image. Every image is hashed; how much more is read depends on the run."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from trainer.data import images
from trainer.data.columns import MEDIA, as_dict
from trainer.data.index_files import scan_files
from trainer.data.records import reason
from trainer.data.settings import DataConfig
from trainer.data.shards import read_file

_FACTS = ("digest", "width", "height", "brightest", "fault")


class Depth(enum.IntEnum):
    BYTES = 0
    HEADER = 1
    PIXELS = 2


@dataclass(frozen=True)
class Examiner:
    depth: Depth
    max_megapixels: float
    mask: str | None = None
    """`levels` if the image is a mask, and `alpha` if it holds one."""
    decoders: str = field(default_factory=lambda: images.DECODERS)

    def columns(self, contents: Iterable[bytes | OSError | None]) -> dict[str, pa.Array]:
        """Fields of a media column, with a row for each of `contents`."""
        rows = [(None,) * len(_FACTS) if data is None else self._examine(data) for data in contents]
        fields = dict(zip(_FACTS, zip(*rows, strict=True), strict=False))
        kept = ["digest", *["width", "height"] * bool(self.depth), *["brightest"] * bool(self.mask)]
        kept += ["fault"] * any(fields.get("fault", ()))
        return {name: pa.array(fields.get(name, []), MEDIA[name]) for name in kept}

    def of_array(self, contents: pa.Array) -> dict[str, pa.Array]:
        values = contents.to_numpy(zero_copy_only=False)
        if self.depth or contents.null_count:
            return self.columns(values)
        digests = pa.py_buffer(b"".join(map(xxh3_128_digest, values)))  # a third of the time of a row each
        return {"digest": pa.Array.from_buffers(MEDIA["digest"], len(values), [None, digests])}

    def of_files(self, paths: list[str]) -> pa.Table:
        retry: list[bool | None] = [None] * len(paths)

        def content_of(at: int) -> bytes | OSError:
            try:
                return read_file(paths[at])
            except OSError as error:
                retry[at] = True
                return error

        return pa.table(self.columns(map(content_of, range(len(paths)))) | {"retry": pa.array(retry, pa.bool_())})

    def facts(self, data: bytes) -> dict[str, Any]:
        return dict(zip(_FACTS, self._examine(data), strict=True))

    def _examine(self, data: bytes | OSError) -> tuple[bytes, int, int, int | None, str | None]:
        if isinstance(data, OSError):
            return bytes(16), 1, 1, None, reason(data)
        digest, size, brightest = xxh3_128_digest(data), None, None
        if not self.depth:
            return digest, 1, 1, None, None
        try:
            size = images.plain_size(data) or images.upright_size(data)
            if self.depth == Depth.PIXELS:
                size = images.measure(data, self.max_megapixels)
            levels = images.decode_mask(data, of_alpha=self.mask == "alpha") if self.mask else None
            brightest = None if levels is None else int(np.asarray(levels).max())
        except images.ERRORS as error:
            return digest, *(size or (1, 1)), None, reason(error)
        return digest, *size, brightest, None


def with_facts_of_files(
    fields: dict[str, Any], root: str, column: str, examiner: Examiner, config: DataConfig
) -> dict[str, Any]:
    """The fields of a media column, once those of its cells that name a file are examined too.

    `column` tells it from the other columns, of any source, whose files are in `root`.
    """
    if "file" not in fields or fields["file"].null_count == len(fields["file"]):
        return fields
    files = pa.chunked_array(fields["file"]).combine_chunks().dictionary_encode()
    found = scan_files(root, files.dictionary, examiner.of_files, (column, examiner), config).take(files.indices)
    known = {name: pc.coalesce(fields[name], found[name]) for name in found.column_names if name in fields}
    return fields | as_dict(found) | known

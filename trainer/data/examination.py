"""What an index records of each image. Every image is hashed; how much more is read depends on the run."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from trainer.data import clips, images, videos
from trainer.data.columns import MEDIA, as_dict
from trainer.data.index_files import scan_files
from trainer.data.records import reason
from trainer.data.settings import DataConfig
from trainer.data.shards import read_file

_RARE_FACTS = ("frames", "seconds", "fault")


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
    reads_clips: bool = False
    decoders: str = field(default_factory=lambda: f"{images.DECODERS} {videos.decoder_version()}")

    def columns(self, contents: Iterable[bytes | OSError | None]) -> dict[str, pa.Array]:
        """Fields of a media column, with a row for each of `contents`."""
        rows = [{} if data is None else self.facts(data) for data in contents]
        kept = ["digest", *["width", "height"] * bool(self.depth), *["brightest"] * bool(self.mask)]
        kept += [name for name in _RARE_FACTS if any(name in row for row in rows)]
        return {name: pa.array([row.get(name) for row in rows], MEDIA[name]) for name in kept}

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

    def facts(self, data: bytes | OSError) -> dict[str, Any]:
        if isinstance(data, OSError):
            return {"digest": bytes(16), "width": 1, "height": 1, "fault": reason(data)}
        facts: dict[str, Any] = {"digest": xxh3_128_digest(data), "width": 1, "height": 1}
        try:
            if self.reads_clips and clips.is_clip(data):
                self._examine_clip(data, facts)
            elif self.depth:
                self._examine_image(data, facts)
        except images.ERRORS as error:
            facts["fault"] = reason(error)
        return facts

    def _examine_image(self, data: bytes, facts: dict[str, Any]) -> None:
        facts["width"], facts["height"] = images.plain_size(data) or images.upright_size(data)
        if self.depth == Depth.PIXELS:
            facts["width"], facts["height"] = images.measure(data, self.max_megapixels)
        if images.is_animated(data):
            facts["frames"] = 2  # or more: counting them would decode them all
        levels = images.decode_mask(data, of_alpha=self.mask == "alpha") if self.mask else None
        if levels is not None:
            facts["brightest"] = int(np.asarray(levels).max())

    def _examine_clip(self, data: bytes, facts: dict[str, Any]) -> None:
        facts |= clips.measure(data, self.max_megapixels, decodes=self.depth == Depth.PIXELS)
        if self.mask:
            facts["brightest"] = clips.brightest_level(data, of_alpha=self.mask == "alpha")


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

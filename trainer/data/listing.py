"""What a reader of a source is asked for, and what it gives: a table with one row for each sample."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainer.data import clips, videos
from trainer.data.columns import packed, text_of
from trainer.data.examination import Depth, Examiner
from trainer.data.records import GeneratedImage
from trainer.data.settings import DataConfig, Source
from trainer.errors import some_of

COLUMN_OPTIONS = {"image_column", "caption_column", "conditioning_column", "rejected_column", "mask_column"}
FORM_OPTIONS = {*COLUMN_OPTIONS, "split", "subset", "folder_repeats", "caption_per_line"}
"""The `data.*` keys that only some kinds of source have."""
Reserved = Mapping[Path, str]
"""Real paths of folders that are not this source's data, each with the config key that names it."""


@dataclass(frozen=True)
class Needs:
    """What a task needs of its rows."""

    captions: bool = True
    conditioning: bool = False
    size_multiple: int = 1
    masks: bool = False
    """Whether it can use them."""
    pixels: bool = True
    """If not, a file of prompts will do."""
    edits: bool = False
    """Conditioning images are the sources of edits, which keep their own proportions."""
    inpaints: bool = False
    """Masks are then an input, so validation data has them too."""
    unit: str = "image"
    """Or `conversation`, or `prompt` for a row with any columns beside its prompt."""
    ignored_fields: tuple[str, ...] = ()
    """Of conversations."""


@dataclass(frozen=True)
class Request:
    source: Source
    config: DataConfig
    """This source's own."""
    needs: Needs
    reserved: Reserved = field(default_factory=dict)

    def column_name(self, role: str) -> str:
        return f"{self.source.path} {self.source.metadata} {role}"

    def examiner(self, role: str, *, is_late: bool) -> Examiner:
        """What must be learned of each image in that role before training."""
        config, is_chat = self.config, self.needs.unit != "image"
        mask = "levels" if role == "mask" else "alpha" if role == "image" and config.mask == "alpha" else None
        reads_clips = bool(config.frames) and not is_chat
        needs_sizes = config.buckets or config.has_masks or self.needs.edits or is_chat or reads_clips
        needs_pixels = mask or not is_late or config.cache is True
        depth = Depth.PIXELS if needs_pixels else Depth.HEADER if needs_sizes else Depth.BYTES
        return Examiner(depth, config.max_megapixels, mask, reads_clips)


@dataclass
class Layout:
    """What the rows refer to. It is saved as JSON."""

    form: str
    """`files`, `prompts`, `generated`, `json`, `tar`, `parquet` or `arrow`."""
    root: str = ""
    """What relative files start from."""
    shards: list[Sequence[Any]] = field(default_factory=list)
    """The fields of each `Shard`."""
    blocks: list[Sequence[int]] = field(default_factory=list)
    """Each one's shard and bytes. In Parquet, also its first row group and the one after its last."""
    columns: list[str] = field(default_factory=list)
    """Those of a table that hold images."""
    drawings: list[GeneratedImage] = field(default_factory=list)
    """The images of a generated source, which is never saved."""

    def add(self, drawing: GeneratedImage) -> dict[str, Any]:
        """Returns its media fields."""
        self.drawings.append(drawing)
        return {"index": len(self.drawings) - 1, **drawing.facts()}

    @property
    def block_sizes(self) -> list[int]:
        return [block[1] for block in self.blocks]

    def path_of(self, file: bytes) -> str:
        return os.path.join(self.root, text_of(file))  # noqa: PTH118

    def name_of(self, row: Mapping[str, Any]) -> str:
        """How messages name it."""
        name = text_of(row.get("name"))
        if not self.shards:
            return name or self.path_of(row["image"]["file"])
        shard = self.shards[self.blocks[row.get("block", 0)][0]][0]
        return f"{shard}/{name}" if self.form == "tar" else f"{shard}, {name or 'row ' + str(row['row'] + 1)}"


@dataclass
class Listing:
    kind: str
    layout: Layout
    table: pa.Table = None
    """Beside its media: `captions`, `repeats`, `name`, `block`, and a `fault` where a reader has found one.

    With clips, the check adds the `frames` that each row is trained at, of those `available` at its `fps`.
    """
    is_late: bool = False
    """Whether it is so large that its images are decoded only as they are read."""
    missing: list[str] = field(default_factory=list)
    """Rows whose image is not there."""
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """What is there and is not data, under the words that say why."""
    summary: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    options: set[str] = field(default_factory=set)
    """Which of `FORM_OPTIONS` this kind of source has read."""
    released_digest: str = ""
    """What `data.version=1` took for the content of a large source's shards."""

    def reading(self, **options: bool) -> "Listing":
        self.options |= {option for option, is_read in options.items() if is_read}
        return self

    def leave_out_clips(self, names: Sequence[str], where: object) -> None:
        """Those of these files that are videos. The caller has not taken them for samples."""
        for suffixes, advice in (
            (tuple(videos.SUFFIXES), "To train on them, use a video family such as pipeline=wan, and set data.frames"),
            (clips.UNREAD_SUFFIXES, "Only mp4, mov, mkv and webm are read, so convert them"),
        ):
            if found := [name for name in names if name.lower().endswith(suffixes)]:
                self.warnings.append(f"{len(found)} clip(s) in {where} are left out: {some_of(found)}. {advice}")

    def name_at(self, at: int) -> str:
        return self.layout.name_of(packed(self.table.slice(at, 1)).to_pylist()[0])

    def left_out_line(self) -> list[str]:
        parts = [f"{len(names)} {reason} ({some_of(names, 3)})" for reason, names in self.left_out.items() if names]
        return [f"Left out: {'; '.join(parts)}"] if parts else []

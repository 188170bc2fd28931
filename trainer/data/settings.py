"""The `data` and `validation` settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import InputError, no_effect
from trainer.fields import AUTO, Auto, bounded, one_of, ruled

MOST_ROWS_CHECKED_AT_START = 50_000
LARGEST_SIDE = 2**16


@dataclass
class SourceConfig:
    path: str | None = None
    weight: float | None = bounded(None, above=0)


@dataclass
class DataConfig(SourceConfig):
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    conditioning_path: str | None = None
    split: str = "train"
    subset: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    conditioning_column: str | None = None
    pairs: bool = False
    rejected_path: str | None = None
    rejected_column: str | None = None
    mask: str | None = one_of(None, "files", "alpha")
    mask_path: str | None = None
    mask_column: str | None = None
    random_masks: float | None = bounded(None, least=0, most=1)
    """For inpainting: the share of samples that get a new one. Null is 0 if the data has masks, and else 1."""
    encoding: str | None = None
    caption_per_line: bool = False
    default_caption: str | None = ruled(None, blank=True)
    folder_repeats: bool | None = None
    follow_links: bool = False
    skip_unreadable: bool = False
    max_megapixels: float = bounded(256.0, above=0)
    max_caption_length: int = bounded(100_000, least=1)

    resolution: int = bounded(512, least=1, most=LARGEST_SIDE)
    resolutions: list[int] | None = ruled(None, least=1, most=LARGEST_SIDE)
    frames: Any = ruled(None, kind=int | list[int] | None, least=1, most=LARGEST_SIDE)
    """Of a clip: one length, or several. Null reads only images."""
    fps: float | None = bounded(None, above=0, most=1000)
    """Null keeps each clip's own average rate."""
    buckets: bool = False
    bucket_step: int | None = bounded(None, least=1)
    max_aspect_ratio: float = bounded(2.0, least=1)
    crop: str = one_of("center", "center", "random")
    flip: bool = False
    shuffle_tags: bool = False
    keep_tags: int = bounded(0, least=0)
    caption_chunks: int = bounded(1, least=1, most=16)
    reduced_decoding: bool | None = None
    """Null is true for a new run, and what it was for a resumed one."""
    check: str | None = one_of(None, AUTO, "start", "read")
    """Null is `auto` for a new run, and what it was for a resumed one."""
    shuffle: str | None = one_of(None, "blocks", "global", "none")
    """Likewise `blocks`."""
    version: int | None = bounded(None, least=1, most=2)
    """Likewise 2. Under 1, rows are held out and compared as they were before every row had a digest."""
    shuffle_megabytes: float = bounded(4000.0, above=0)
    shard_cache_megabytes: float = bounded(20_000.0, above=0)

    workers: Any = ruled(AUTO, kind=int | Auto, least=0, most=1024)
    cache: Any = ruled(None, kind=bool | Auto | None)
    """Null is `auto` on GPUs, and false elsewhere."""
    cache_dir: str | None = None
    cache_megabytes: float = bounded(50_000.0, above=0)

    @property
    def paired_path(self) -> str | None:
        """The folder that holds each image's second image, under the same name."""
        return self.rejected_path if self.pairs else self.conditioning_path

    @property
    def has_mask_files(self) -> bool:
        return self.mask == "files" or bool(self.mask_path or self.mask_column)

    @property
    def has_masks(self) -> bool:
        return self.has_mask_files or self.mask == "alpha"

    @property
    def random_mask_share(self) -> float:
        return float(not self.has_masks) if self.random_masks is None else self.random_masks

    @property
    def trained_resolutions(self) -> list[int]:
        """The largest first."""
        return sorted(self.resolutions or [self.resolution], reverse=True)

    @property
    def frame_counts(self) -> list[int]:
        """The lengths that a clip may take, the longest first."""
        return sorted({self.frames} if isinstance(self.frames, int) else set(self.frames or ()), reverse=True)

    @property
    def shuffle_bytes(self) -> float:
        return self.shuffle_megabytes * 1e6

    @property
    def shard_cache_bytes(self) -> float:
        return self.shard_cache_megabytes * 1e6

    def is_shuffled_by_blocks(self, shard_bytes: int) -> bool:
        return self.shuffle not in ("global", "none") and shard_bytes > self.shuffle_bytes

    def is_checked_late(self, rows: int, shard_bytes: int = 0) -> bool:
        """Whether the images of such a source are checked as they are read."""
        if self.check is None and self.skip_unreadable:  # see `training.datasets.settle_data_defaults`
            return False
        is_large = rows > MOST_ROWS_CHECKED_AT_START or shard_bytes > self.shuffle_bytes
        return self.check == "read" or (is_large and self.check != "start")

    def warnings_of_unread(self, options: Iterable[str]) -> list[str]:
        """For those of these keys that are set, although the source has not read them."""
        given = [option for option in sorted(options) if getattr(self, option) != getattr(DataConfig, option)]
        return [no_effect(f"data.{option}", "this data has nothing for it to choose") for option in given]

    @property
    def cache_root(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fsdp-trainer")
        return Path(self.cache_dir or default).expanduser()


@dataclass
class ValidationConfig:
    path: str | None = None
    fraction: float = bounded(0.0, least=0, below=1)
    max_samples: int | None = bounded(None, least=1)
    """Null is all of `path`, or 256 of a `fraction`."""
    every: int = bounded(0, least=0)
    batch_size: int | None = bounded(None, least=1)
    """What `models.gather` and `models.total` span. Null is `train.batch_size`."""


@dataclass(frozen=True)
class Source:
    key: str
    """The config key that holds its path."""
    path: str
    weight: float | None = None
    """Its share of the samples, against the other weights. With no weights, each image counts once."""
    caption: str | None = None
    """For its images that have none."""
    limit: int | None = None
    validates: bool = True
    """Regularisation images do not."""
    # The rest is for a subset of kohya's.
    is_subset: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """The `data.*` keys that it has its own values of."""
    size: tuple[int, int] | None = None
    bucket_sides: tuple[int, int] | None = None
    """The least and the most."""
    repeats: int = 1
    metadata: str | None = None
    caption_suffixes: tuple[str, ...] = ()
    affixes: tuple[str, str] = ("", "")
    """What comes before and after each caption."""
    caption_dropout: float = 0.0
    warnings: tuple[str, ...] = ()

    @property
    def is_nested(self) -> bool:
        return not self.is_subset or bool(self.metadata)

    def sampling(self) -> list[Any]:
        """What decides its samples, beside its content and the run's keys."""
        settings = {key: value for key, value in sorted(self.settings.items()) if not key.endswith("_path")}
        return [settings, self.size, self.bucket_sides, self.caption_dropout, self.validates]


def configured_sources(config: DataConfig) -> list[Source]:
    named: dict[str, SourceConfig] = {"data": config}
    named |= {f"data.sources.{name}": config.sources[name] for name in sorted(config.sources)}
    sources = [Source(f"{key}.path", part.path, part.weight) for key, part in named.items() if part.path]
    if not sources:
        raise InputError(
            "data.path is not set. Give it a folder of images with captions or, for a job that needs only prompts, "
            "a .txt file with one on each line."
        )
    return sources

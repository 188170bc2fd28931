"""The captioned pictures of a run."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from trainer.config.schema import DataConfig
from trainer.data import images, shapes
from trainer.errors import InputError, some_of, suggest

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


@dataclass(frozen=True)
class Record:
    name: str
    image: Path | shapes.Shape | shapes.Clutter
    caption: str | None


@dataclass(frozen=True)
class Example:
    """What a task is given for one sample."""

    pixels: torch.Tensor
    caption: str


class Dataset:
    def __init__(self, config: DataConfig, *, needs_captions: bool) -> None:
        self._config = config
        self.records = _scan(str(config.path))
        if not self.records:
            raise InputError(f"data.path: there are no images in {config.path}.")
        uncaptioned = [record.name for record in self.records if record.caption is None]
        if uncaptioned and needs_captions and config.default_caption is None:
            raise InputError(
                f"{len(uncaptioned)} of {len(self)} images have no caption: {some_of(uncaptioned)}. "
                "Add a .txt file beside each, or set data.default_caption."
            )
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr([(r.name, r.caption) for r in self.records]).encode())

    def __len__(self) -> int:
        return len(self.records)

    def caption(self, index: int) -> str:
        return self.records[index].caption or self._config.default_caption or ""

    def example(self, index: int) -> Example:
        source, side = self.records[index].image, self._config.resolution
        image = images.decode(source) if isinstance(source, Path) else source.draw(side)
        return Example(images.to_tensor(images.fit(image, (side, side))), self.caption(index))


def check_path(path: str) -> None:
    if not path.startswith("shapes:") and not Path(path).expanduser().is_dir():
        raise InputError(f"data.path: {path} is not a folder.")


def _scan(path: str) -> list[Record]:
    check_path(path)
    if path.startswith("shapes:"):
        name = path.removeprefix("shapes:")
        if name not in shapes.COLLECTIONS:
            raise InputError(f"data.path={path} does not exist. {suggest(name, shapes.COLLECTIONS)}")
        return [Record(f"{name}/{index}", shape, shape.caption) for index, shape in enumerate(shapes.collection(name))]
    root = Path(path).expanduser()
    if (root / "metadata.jsonl").is_file():
        rows = [json.loads(line) for line in (root / "metadata.jsonl").read_text("utf-8-sig").splitlines() if line]
        return sorted(
            (Record(r["file_name"], root / r["file_name"], r.get("text")) for r in rows), key=lambda r: r.name
        )
    records = []
    for file in sorted(root.rglob("[!.]*")):
        if file.suffix.lower() in _SUFFIXES:
            sidecar = file.with_suffix(".txt")
            caption = sidecar.read_text("utf-8-sig").strip() if sidecar.is_file() else None
            records.append(Record(file.relative_to(root).as_posix(), file, caption))
    return records

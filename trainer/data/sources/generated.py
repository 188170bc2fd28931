"""Sources with no image files: `shapes:<collection>`, which are drawn when they are needed, and files of prompts."""

import re
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from trainer.data import shapes
from trainer.data.records import Blank, GeneratedImage, Listing, Record
from trainer.data.settings import DataConfig
from trainer.data.text import clean_captions, read_text
from trainer.errors import InputError, suggest

PREFIX = "shapes:"


@dataclass(frozen=True, slots=True)
class Drawing(GeneratedImage):
    shape: shapes.Shape | shapes.Clutter
    side: int
    outline: bool = False

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        image = self.shape.draw(self.side)
        return shapes.outline(image) if self.outline else image


def check_collection(path: str) -> str:
    name = path.removeprefix(PREFIX)
    if name not in shapes.COLLECTIONS:
        raise InputError(f"{path} does not exist. {suggest(name, shapes.COLLECTIONS)}")
    return name


def list_generated(path: str, side: int, *, as_pairs: bool) -> Listing:
    records = []
    for index, shape in enumerate(shapes.collection(check_collection(path))):
        drawings = Drawing(shape, side), Drawing(shape, side, outline=True)
        if as_pairs:
            larger, smaller = shapes.larger_and_smaller(shape, index)
            drawings = Drawing(larger, side), Drawing(smaller, side)
        info = tuple(drawing.info() for drawing in drawings)
        # Like the photos that DreamBooth is given, those of the subject have no captions.
        captions = () if path == f"{PREFIX}subject" else (shape.caption,)
        records.append(Record(f"{path}/{index}", drawings, captions, info=info))
    return Listing("generated", records)


def is_prompt_file(path: str) -> bool:
    return path.lower().endswith(".txt") and Path(path).expanduser().is_file()


def list_prompts(file: Path, config: DataConfig) -> Listing:
    listing = Listing("prompts")
    text = read_text(file, config)
    # Not `splitlines`, which also splits at characters that pasted text holds and editors show within a line.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if captions := clean_captions([line], where := f"{file}, line {number}", config):
            listing.records.append(Blank(captions[0], config.trained_resolutions[0]).record(where))
    if not listing.records:
        raise InputError(f"{file} has no prompts.")
    return listing

"""`shapes:<collection>`: images that are drawn when they are needed."""

from dataclasses import dataclass

from PIL import Image

from trainer.data import shapes
from trainer.data.records import Facts, Listing, Record, StoredImage
from trainer.errors import InputError, suggest

PREFIX = "shapes:"


@dataclass(frozen=True, slots=True)
class Drawing(StoredImage):
    shape: shapes.Shape | shapes.Clutter
    side: int
    outline: bool = False

    def read(self) -> bytes:
        return self.stamp().encode()

    def stamp(self) -> str:
        return repr(self)

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        image = self.shape.draw(self.side)
        return shapes.outline(image) if self.outline else image


def check_collection(path: str) -> str:
    name = path.removeprefix(PREFIX)
    if name not in shapes.COLLECTIONS:
        raise InputError(f"{path} does not exist. {suggest(name, shapes.COLLECTIONS)}")
    return name


def list_generated(path: str, side: int, *, as_pairs: bool = False) -> Listing:
    records = []
    for index, shape in enumerate(shapes.collection(check_collection(path))):
        drawings = Drawing(shape, side), Drawing(shape, side, outline=True)
        if as_pairs:
            larger, smaller = shapes.larger_and_smaller(shape, index)
            drawings = Drawing(larger, side), Drawing(smaller, side)
        facts = tuple(Facts.of(drawing.read(), (side, side)) for drawing in drawings)
        # Like the photos that DreamBooth is given, those of the subject have no captions.
        captions = () if path == f"{PREFIX}subject" else (shape.caption,)
        records.append(Record(f"{path}/{index}", drawings, captions, facts=facts))
    return Listing("generated", records)

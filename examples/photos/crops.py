"""Writes captioned crops of photographs that come with scikit-image, to FOLDER/train and FOLDER/held_out."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

import skimage.data
from PIL import Image

SIDE = 128
CROPS_PER_PHOTO = {"train": 64, "held_out": 16}
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Photo:
    name: str
    """Its function in `skimage.data`."""
    caption: str
    """Model-labelled."""
    credit: str
    region: Box | None = None

    def open(self) -> Image.Image:
        return Image.fromarray(getattr(skimage.data, self.name)()).convert("RGB").crop(self.region)


PHOTOS = (
    Photo("chelsea", "a tabby cat", "Stefan van der Walt, CC0"),
    Photo("rocket", "a rocket launch pad at dusk", "SpaceX, public domain"),
    Photo("retina", "blood vessels of a retina", "Mikael Häggström, CC0", (220, 220, 1190, 1190)),
    Photo("hubble_deep_field", "galaxies in deep space", "NASA, public domain", (400, 300, 850, 750)),
    Photo("brick", "a grey brick wall", "CC0Textures, CC0"),
)


def crop_boxes(size: tuple[int, int], split: str) -> list[Box]:
    """Held-out crops lie in the right third of a photograph, and training crops in the rest, so no pixel is in both."""
    width, height = size
    side = width // 3
    generator = random.Random(split)
    boxes = []
    for _ in range(CROPS_PER_PHOTO[split]):
        left = generator.randint(0, width - 2 * side) if split == "train" else width - side
        top = generator.randint(0, height - side)
        boxes.append((left, top, left + side, top + side))
    return boxes


def write_crops(folder: Path) -> None:
    for split in CROPS_PER_PHOTO:
        (folder / split).mkdir(parents=True, exist_ok=True)
        for photo in PHOTOS:
            image = photo.open()
            for number, box in enumerate(crop_boxes(image.size, split)):
                file = folder / split / f"{photo.name}-{number:02d}.png"
                image.crop(box).resize((SIDE, SIDE), Image.Resampling.LANCZOS).save(file)
                file.with_suffix(".txt").write_text(photo.caption)
    credits = "".join(f"- `skimage.data.{photo.name}`: {photo.credit}\n" for photo in PHOTOS)
    (folder / "CREDITS.md").write_text(f"The captions are model-labelled. The photographs:\n\n{credits}", "utf-8")


def read_crops(folder: Path, side: int) -> tuple[list[Image.Image], list[str]]:
    files = sorted(folder.glob("*.png"))
    images = [Image.open(file).resize((side, side), Image.Resampling.LANCZOS) for file in files]
    return images, [file.with_suffix(".txt").read_text() for file in files]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_crops(parser.parse_args().folder)

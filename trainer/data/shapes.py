"""Generated images of shapes, with captions or conversations: what the bundled miniatures are trained on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageFilter

from trainer.errors import InputError, suggest

COLOURS = {
    "red": (220, 45, 45),
    "green": (40, 170, 70),
    "blue": (45, 90, 225),
    "yellow": (240, 200, 30),
    "purple": (150, 60, 200),
    "black": (30, 30, 30),
}
BACKGROUND = (245, 245, 245)
# The miniature is pretrained on `basic`, so the demo's rings are new to it.
_KINDS = {"basic": ("circle", "square", "triangle", "cross"), "rings": ("ring",), "subject": ("ring",)}
KINDS = (*_KINDS["basic"], "ring")
COLLECTIONS = {"basic": 19200, "rings": 480, "subject": 8, "toy": 16, "held_out": 240, "clutter": 24000}
COLLECTIONS["prompts"] = 4000
HELD_OUT_PROMPTS = (("circle", "blue"), ("square", "yellow"), ("triangle", "red"), ("cross", "purple"))
"""`prompts` is `basic` without these."""
_SUPERSAMPLING = 4
_INK_LEVEL = 90
Ink = tuple[int, int, int]


@dataclass(frozen=True)
class Shape:
    """One image. Positions and the radius are fractions of its side."""

    kind: str
    colour: str
    x: float
    y: float
    radius: float

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.kind}"

    def draw(self, side: int) -> Image.Image:
        return _draw([(self, COLOURS[self.colour])], side)

    def paint(self, pen: ImageDraw.ImageDraw, ink: Ink, canvas: int) -> None:
        x, y, r = self.x * canvas, self.y * canvas, self.radius * canvas

        def box(half_width: float, half_height: float) -> tuple[float, float, float, float]:
            return x - half_width, y - half_height, x + half_width, y + half_height

        if self.kind == "square":
            pen.rectangle(box(0.85 * r, 0.85 * r), fill=ink)
        elif self.kind == "triangle":
            half_height = r * math.sqrt(3) / 2
            pen.polygon([(x, y - half_height), (x + r, y + half_height), (x - r, y + half_height)], fill=ink)
        elif self.kind == "cross":
            pen.rectangle(box(r, 0.35 * r), fill=ink)
            pen.rectangle(box(0.35 * r, r), fill=ink)
        else:
            pen.ellipse(box(r, r), fill=ink)
            if self.kind == "ring":
                pen.ellipse(box(0.52 * r, 0.52 * r), fill=BACKGROUND)


class Toy(Shape):
    """A subject for a new token, which can only name what the frozen miniature can draw already."""

    @property
    def caption(self) -> str:
        return "a <toy>"


@dataclass(frozen=True)
class Clutter:
    """Overlapping basic shapes of any size and colour, so that an autoencoder learns to draw more than they show."""

    seed: int
    caption = "clutter"

    def draw(self, side: int) -> Image.Image:
        rng, layers = random.Random(self.seed), []
        for _ in range(rng.randint(1, 7)):
            any_colour = (rng.randrange(256), rng.randrange(256), rng.randrange(256))
            ink = rng.choice([any_colour, any_colour, BACKGROUND, BACKGROUND, *COLOURS.values()])
            x, y, radius = rng.uniform(0.15, 0.85), rng.uniform(0.15, 0.85), rng.uniform(0.1, 0.42)
            layers.append((Shape(rng.choice(_KINDS["basic"]), "", x, y, radius), ink))
        return _draw(layers, side)


def _draw(layers: list[tuple[Shape, Ink]], side: int) -> Image.Image:
    image = Image.new("RGB", (side * _SUPERSAMPLING,) * 2, BACKGROUND)
    for shape, ink in layers:
        shape.paint(ImageDraw.Draw(image), ink, image.width)
    return image.reduce(_SUPERSAMPLING)


def larger_and_smaller(shape: object, seed: int) -> tuple[Shape, Shape]:
    """A preference pair: two of the same kind and colour, of which the larger is preferred."""
    if not isinstance(shape, Shape):
        raise InputError("Only the collections of still, single shapes have preference pairs.")
    rng = random.Random(f"{shape} {seed}")

    def sized(low: float, high: float) -> Shape:
        radius = rng.uniform(low, high)
        x, y = (rng.uniform(radius + 0.03, 0.97 - radius) for _ in range(2))
        return Shape(shape.kind, shape.colour, x, y, radius)

    return sized(0.38, 0.42), sized(0.30, 0.34)


def silhouette(image: Image.Image) -> Image.Image:
    """White where the image is not background."""
    red, green, blue = ImageChops.difference(image, Image.new("RGB", image.size, BACKGROUND)).split()
    return ImageChops.lighter(ImageChops.lighter(red, green), blue).point(lambda level: 255 * (level > _INK_LEVEL))


def outline(image: Image.Image) -> Image.Image:
    """The edge of the shape, white on black: a conditioning image."""
    filled = silhouette(image)
    return ImageChops.subtract(filled, filled.filter(ImageFilter.MinFilter(3))).convert("RGB")


def collection(name: str) -> Sequence[Shape | Clutter]:
    """The same shapes on every machine, with each kind and colour equally often."""
    if name == "clutter":
        return [Clutter(seed) for seed in range(COLLECTIONS[name])]
    rng, make = random.Random(name), Toy if name == "toy" else Shape
    colours = ["green"] if name == "subject" else COLOURS
    pairs = [(kind, colour) for kind in _KINDS.get(name, _KINDS["basic"]) for colour in colours]
    pairs = [pair for pair in pairs if name != "prompts" or pair not in HELD_OUT_PROMPTS]
    pairs = [("cross", "green")] if name == "toy" else pairs
    shapes = []
    for index in range(COLLECTIONS[name]):
        radius = rng.uniform(0.30, 0.42)
        x, y = (rng.uniform(radius + 0.03, 0.97 - radius) for _ in range(2))
        shapes.append(make(*pairs[index % len(pairs)], x, y, radius))
    return shapes


def prompts(name: str) -> list[dict[str, Any]]:
    if name not in (names := COLLECTIONS.keys() - {"clutter"}):
        raise InputError(f"shapes:{name} has no prompts. {suggest(name, names)}")
    drawn: Any = collection(name)
    return [{"prompt": each.caption, "colour": each.colour, "shape": each.kind} for each in drawn]


CHAT_COLLECTIONS = {"chat": ("basic", 2400), "chat_held_out": ("held_out", 240)}
"""The shapes that each shows, and its number of rows."""
Chat = tuple[list[dict[str, str]], list[Shape]]


def chats(name: str) -> list[Chat]:
    if name not in CHAT_COLLECTIONS:
        raise InputError(f"shapes:{name} has no conversations. {suggest(name, CHAT_COLLECTIONS)}")
    source, count = CHAT_COLLECTIONS[name]
    drawn, rng = [shape for shape in collection(source) if isinstance(shape, Shape)], random.Random(name)
    return [_chat(shape, drawn[int(rng.random() * count)], rng.random()) for shape in drawn[:count]]


def _chat(shape: Shape, other: Shape, choice: float) -> Chat:
    forms = [
        ([], [f"Name the colour of {shape.caption}.", shape.colour]),
        ([shape], ["What is this?", shape.caption]),
        ([shape], ["What shape is it?", shape.kind]),
        ([shape], ["What colour is it?", shape.colour, "What shape is it?", shape.kind]),
        ([shape, other], ["What is the first?", shape.caption]),
        ([other, shape], ["What is the second?", shape.caption]),
    ]
    shown, texts = forms[int(choice * len(forms))]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)], shown

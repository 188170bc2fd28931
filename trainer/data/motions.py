"""Generated clips of moving circles, with captions: what the miniature video model is trained on."""

import random
from dataclasses import dataclass, replace

from PIL import Image

from trainer.data.shapes import COLOURS, Shape

FRAMES, FPS = 9, 8
HELD_OUT_COLOURS = ("blue", "green")
"""`bouncing` has none of these."""
DISTANCE = 0.36
_STRAIGHT = {"moving left": (-1, 0), "moving right": (1, 0), "moving up": (0, -1), "moving down": (0, 1)}
MOTIONS = (*_STRAIGHT, "bouncing")
# The miniature is pretrained on `moving`, so the demo's bounce is new to it.
COLLECTIONS = {"moving": 1200, "bouncing": 160}


def path_of(motion: str) -> list[tuple[float, float]]:
    """How far a shape is from its start in each frame, as fractions of the side. A bounce goes down, and up again."""
    times = [frame / (FRAMES - 1) for frame in range(FRAMES)]
    if motion == "bouncing":
        return [(0.0, DISTANCE * (1 - abs(2 * time - 1))) for time in times]
    right, down = _STRAIGHT[motion]
    return [(DISTANCE * right * time, DISTANCE * down * time) for time in times]


@dataclass(frozen=True)
class MovingShape:
    start: Shape
    motion: str

    @property
    def caption(self) -> str:
        return f"{self.start.caption} {self.motion}"

    def at(self, frame: int) -> Shape:
        """After the last frame, it starts again."""
        right, down = path_of(self.motion)[frame % FRAMES]
        return replace(self.start, x=self.start.x + right, y=self.start.y + down)

    def draw(self, side: int) -> Image.Image:
        return self.start.draw(side)


def collection(name: str) -> list[MovingShape]:
    """The same clips on every machine. No shape leaves the picture."""
    if name == "bouncing":
        prompts = [(colour, "bouncing") for colour in COLOURS if colour not in HELD_OUT_COLOURS]
    else:
        prompts = [(colour, motion) for colour in COLOURS for motion in _STRAIGHT]
    rng, clips = random.Random(name), []
    for index in range(COLLECTIONS[name]):
        colour, motion = prompts[index % len(prompts)]
        radius = rng.uniform(0.22, 0.26)
        margin = radius + 0.02
        axes = zip(*path_of(motion), strict=True)
        x, y = (rng.uniform(margin - min(offsets), 1 - margin - max(offsets)) for offsets in axes)
        clips.append(MovingShape(Shape("circle", colour, x, y, radius), motion))
    return clips

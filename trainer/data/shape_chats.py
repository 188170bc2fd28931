"""Generated conversations about shapes, with no image, one or two."""

import random

from trainer.data import shapes
from trainer.errors import InputError, suggest

COLLECTIONS = {"chat": ("basic", 2400), "chat_held_out": ("held_out", 240)}
"""The shapes that each shows, and its number of rows."""
Chat = tuple[list[dict[str, str]], list[shapes.Shape]]


def collection(name: str) -> list[Chat]:
    if name not in COLLECTIONS:
        raise InputError(f"shapes:{name} has no conversations. {suggest(name, COLLECTIONS)}")
    source, count = COLLECTIONS[name]
    drawn, rng = [shape for shape in shapes.collection(source) if isinstance(shape, shapes.Shape)], random.Random(name)
    return [_chat(shape, drawn[int(rng.random() * count)], rng.random()) for shape in drawn[:count]]


def _chat(shape: shapes.Shape, other: shapes.Shape, choice: float) -> Chat:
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

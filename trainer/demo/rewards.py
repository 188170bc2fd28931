"""The rewards of the `nft` and `grpo` demos. None has a gradient."""

from PIL import Image

from trainer.data import shapes


def half_size(images: list[Image.Image], prompts: list[str]) -> list[float]:
    """1 if the box around the ink is half as wide and half as high as the picture, and less the further it is."""
    scores = []
    for image in images:
        left, top, right, bottom = shapes.silhouette(image).getbbox() or (0, 0, 0, 0)
        scores.append(1 - abs((right - left) / image.width - 0.5) - abs((bottom - top) / image.height - 0.5))
    return scores


def names_a_colour(completions: list[str]) -> list[bool]:
    return [bool(_colours_in(text)) for text in completions]


def names_its_colour(completions: list[str], colour: list[str]) -> list[bool]:
    """And no other."""
    return [_colours_in(text) == {wanted} for text, wanted in zip(completions, colour, strict=True)]


def _colours_in(text: str) -> set[str]:
    return {colour for colour in shapes.COLOURS if colour in text}

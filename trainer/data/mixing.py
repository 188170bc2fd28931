"""How long an epoch is when sources repeat and have weights."""

import math
from collections.abc import Sequence

from trainer.data.settings import Source
from trainer.errors import InputError

LONGEST_EPOCH = 200_000_000
"""Each rank holds the order of a whole epoch, and needs about 24 bytes a sample to shuffle it."""


def passes_per_epoch(counts: dict[int, int], sources: Sequence[Source]) -> dict[int, float]:
    """By source. The epoch is just long enough to show every image; the other sources repeat to keep their share."""
    if not any(source.weight for source in sources):
        # As in kohya, regularisation images are shown as often as all the others together.
        of_class = sum(count for number, count in counts.items() if not sources[number].validates)
        rest = sum(counts.values()) - of_class
        return {number: 1.0 if sources[number].validates or not rest else rest / of_class for number in counts}
    given = {number: sources[number].weight or 1.0 for number in counts}
    # Scaling by a power of two is exact, and keeps weights that are all tiny or all huge in range.
    exponent = math.frexp(max(given.values()))[1]
    shares = {number: math.ldexp(given[number], -exponent) / count for number, count in counts.items()}
    least = min(shares.values())
    passes = {number: share / least if least else math.inf for number, share in shares.items()}
    if not sum(count * passes[number] for number, count in counts.items()) <= max(LONGEST_EPOCH, *counts.values()):
        listed = ", ".join(_describe(sources[number].key, weight) for number, weight in given.items())
        raise InputError(
            f"The weights are too far apart ({listed}): an epoch that shows every image would be longer than "
            f"{LONGEST_EPOCH:,} samples. Bring them closer, or remove the lightest source."
        )
    return passes


def _describe(key: str, weight: float) -> str:
    """A source that the task adds has no key for its weight."""
    return f"{key.removesuffix('.path')}.weight={weight:g}" if key.startswith("data.") else f"{weight:g} for {key}"

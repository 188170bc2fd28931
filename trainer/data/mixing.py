"""How long an epoch is when images repeat and sources have weights."""

import math
from collections.abc import Sequence

import numpy as np

from trainer.data.record_view import RecordView
from trainer.errors import InputError

_LONGEST_EPOCH = 200_000_000
"""Each rank holds the order of a whole epoch, and needs about 24 bytes a sample to shuffle it."""


def passes_per_epoch(records: RecordView, weights: Sequence[float | None], keys: Sequence[str]) -> dict[int, float]:
    """By source. The epoch is just long enough to show every image; the other sources repeat to keep their share."""
    longest = max(_LONGEST_EPOCH, len(records))
    sources, repeats = records.numbers("source"), records.numbers("repeats")
    totals = (int(repeats.sum(where=sources == source, dtype=np.int64)) for source in range(len(keys)))
    counts = {source: total for source, total in enumerate(totals) if total}
    if sum(counts.values()) > longest:
        most = records[int(repeats.argmax())]
        raise InputError(
            f"{most.name} is repeated {most.repeats} times, which makes an epoch longer than {longest:,} samples. "
            "Rename its folder, or set data.folder_repeats=false."
        )
    if not any(weights):
        return dict.fromkeys(counts, 1.0)
    given = {source: weights[source] or 1.0 for source in counts}
    # Scaling by a power of two is exact, and keeps weights that are all tiny or all huge in range.
    exponent = math.frexp(max(given.values()))[1]
    shares = {source: math.ldexp(given[source], -exponent) / count for source, count in counts.items()}
    least = min(shares.values())
    passes = {source: share / least if least else math.inf for source, share in shares.items()}
    if not sum(count * passes[source] for source, count in counts.items()) <= longest:
        listed = ", ".join(_describe(keys[source], weight) for source, weight in given.items())
        raise InputError(
            f"The weights are too far apart ({listed}): an epoch that shows every image would be longer than "
            f"{longest:,} samples. Bring them closer, or remove the lightest source."
        )
    return passes


def _describe(key: str, weight: float) -> str:
    """A source that the task adds has no key for its weight."""
    return f"{key.removesuffix('.path')}.weight={weight:g}" if key.startswith("data.") else f"{weight:g} for {key}"

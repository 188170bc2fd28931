"""Digests of what a data set holds, by part, so that a resumed run can say what has changed."""

import contextlib
import math
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from trainer.data.dataset import Dataset, Items
from trainer.data.image_dataset import ImageDataset
from trainer.storage.files import digest

_MOST_NAMED_RECORDS = 1000
_MOST_SECONDS = 3.0
_FIRST_COUNT, _TRIED_TWICE, _DEPTH = 64, 4, 6


def describe(dataset: Dataset, fingerprint: str | None = None) -> dict[str, Any]:
    """Takes the fingerprint if it is known already."""
    parts = _of_images(dataset) if isinstance(dataset, ImageDataset) and not dataset.is_checked_late else {}
    parts |= _of_items(dataset) if isinstance(dataset, Items) else {}
    return {"samples": len(dataset), "fingerprint": fingerprint or dataset.fingerprint(), **parts}


def _of_images(dataset: ImageDataset) -> dict[str, Any]:
    """A small data set has a digest for each record, so that a message can name the files."""
    records = dataset.records
    parts = {
        "images": ["".join(facts.digest for facts in record.facts) for record in records],
        "captions": [ascii(record.captions) for record in records],
        "repeats": [str(record.repeats) for record in records],
    }
    if any(record.mask for record in records):
        parts["masks"] = [record.mask.digest if record.mask else "" for record in records]
    if len(records) > _MOST_NAMED_RECORDS:
        return {part: digest("\n".join(rows)) for part, rows in parts.items()}
    return {part: [digest(row)[:8] for row in rows] for part, rows in parts.items()} | {
        "names": [r.name for r in records]
    }


def _of_items(dataset: Items) -> dict[str, str]:
    """Items may be slow to make, so this reads for a few seconds, in a fixed order that spreads over all of them.

    It keeps a digest each time that their number doubles, and two runs compare those that both have reached.
    """
    count, deadline = len(dataset), time.monotonic() + _MOST_SECONDS
    stride = next(step for step in range(int(0.618 * count) + 1, 2 * count + 2) if math.gcd(step, count) == 1)

    def digests(most: int) -> Iterator[tuple[int, str]]:
        running = xxhash.xxh3_128()
        with _fixed_random_state():
            for done in range(1, most + 1):
                _feed(running, dataset.example(done * stride % count), _DEPTH)
                if done == most or (done >= _FIRST_COUNT and not done & (done - 1)):
                    yield done, running.hexdigest()
                if done >= _FIRST_COUNT and time.monotonic() > deadline:
                    return

    if list(digests(min(count, _TRIED_TWICE))) != list(digests(min(count, _TRIED_TWICE))):
        return {}  # they draw from a generator of their own, and never come out the same
    return {f"items/{done}": value for done, value in digests(count)}


@contextlib.contextmanager
def _fixed_random_state() -> Iterator[None]:
    """Items may be augmented at random."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _feed(running: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        running.update(f"{value.dtype} {list(value.shape)}".encode())
        running.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        running.update(f"{value.dtype} {value.shape}".encode() + value.tobytes())
    elif isinstance(value, Image.Image):
        running.update(f"{value.mode} {value.size}".encode() + value.tobytes())
    elif isinstance(value, str | bytes | int | float | None):
        running.update(f"{value!a},".encode())
    elif depth:
        parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).items()
        for part in value.items() if isinstance(value, dict) else parts:
            _feed(running, part, depth - 1)
        running.update(b";")

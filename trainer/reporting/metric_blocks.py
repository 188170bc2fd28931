"""Reads `metrics.jsonl` a few megabytes at a time, into an array for each key."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainer.reporting.metrics import parse_row

Block = dict[str, np.ndarray]
"""A value is NaN where its step has no such key, and infinite where it has one that was not finite."""

_BLOCK_BYTES = 2 << 20
_NULL = re.compile(rb'": ?null')
_NULL_STAND_IN = 1.5e308  # Arrow reads null as it does a missing key, and may refuse Infinity


def read_blocks(file: Path, offset: int) -> Iterator[tuple[Block, int]]:
    """The whole lines from `offset` on. Each block comes with the offset after it."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        opened.seek(offset)
        while text := opened.read(_BLOCK_BYTES) + opened.readline():
            if not (text := text[: text.rfind(b"\n") + 1]):
                return
            offset += len(text)
            yield _parse_quickly(text) or _parse_by_line(text), offset


def _parse_quickly(text: bytes) -> Block | None:
    """None if any line is not a step's numbers."""
    import pyarrow as pa
    import pyarrow.json

    text = _NULL.sub(b'": %r' % _NULL_STAND_IN, text) if b"null" in text else text
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text))
    try:
        table = pyarrow.json.read_json(io.BytesIO(text), options, memory_pool=pa.system_memory_pool())
    except pa.ArrowException:
        return None
    are_numbers = all(kind in (pa.int64(), pa.float64()) for kind in table.schema.types)
    if not are_numbers or "step" not in table.column_names or table["step"].null_count:
        return None
    columns = {key: table[key].to_numpy() for key in table.column_names}
    return {key: np.where(values == _NULL_STAND_IN, math.inf, values) for key, values in columns.items()}


def _parse_by_line(text: bytes) -> Block:
    rows = list(filter(None, map(parse_row, text.splitlines())))
    keys = dict.fromkeys(["step", *(key for row in rows for key in row)])
    return {key: np.array([_number(row.get(key, math.nan)) for row in rows], float) for key in keys}


def _number(value: object) -> float:
    return math.inf if value is None else value if isinstance(value, int | float) else math.nan

"""`metrics.jsonl`: one line a step, with no repeats after a resume. It is only appended to, or cut back at a start."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.storage.files import sync

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 16


def parse_row(line: bytes) -> Row | None:
    """None for a line that is not a step's, such as one that a kill cut short."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_metrics(file: Path) -> list[Row]:
    """The whole file at once, which is for short runs."""
    return list(filter(None, map(parse_row, file.read_bytes().splitlines()))) if file.is_file() else []


def latest_rows(file: Path, having: str = "step") -> Iterator[Row]:
    """The rows that have a key, newest first. Reads only as far back as it is asked to."""
    quoted = json.dumps(having).encode()
    rows = (parse_row(line) for line, _ in _lines_from_end(file) if quoted in line)
    return (row for row in rows if row and having in row)


def _lines_from_end(file: Path) -> Iterator[tuple[bytes, int]]:
    """Each without its newline, and with the offset at which it ends."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        start = end = opened.seek(0, os.SEEK_END)
        first = b""
        while start:
            size = min(start, max(_BLOCK_BYTES, len(first)))
            start = opened.seek(start - size)
            first, *whole = (opened.read(size) + first).split(b"\n")
            for line in reversed(whole):
                yield line, end
                end -= len(line) + 1
        yield first, end


def append_to(file: Path, content: bytes) -> None:
    try:
        with file.open("ab") as opened:
            opened.write(content)
    except OSError as error:  # that of a full disk names no file
        raise OSError(error.errno, error.strerror, str(file)) from None


class MetricsFile:
    def __init__(self, file: Path, steps_done: int) -> None:
        """Drops the steps after the checkpoint, which are about to run again."""
        self._file = file
        ends = (end for line, end in _lines_from_end(file) if (row := parse_row(line)) and row["step"] <= steps_done)
        end = next(ends, 0) if steps_done else 0  # the offset of the newline after the last row that stays
        with file.open("ab") as opened:
            if end and end == opened.tell():  # a kill came just before the newline
                opened.write(b"\n")
            else:
                opened.truncate(end and end + 1)
        self.sync()

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that overflowed fp16.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        append_to(self._file, f"{json.dumps(row)}\n".encode())

    def sync(self) -> None:
        sync(self._file)

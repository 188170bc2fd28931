"""`metrics.jsonl`: one line a step, with no repeats after a resume."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.files import sync, write_atomically


def read_metrics(file: Path) -> list[dict[str, Any]]:
    """Leaves out a line that a kill cut short."""
    rows = []
    for line in file.read_bytes().splitlines() if file.is_file() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class MetricsFile:
    def __init__(self, file: Path, steps_done: int) -> None:
        """Drops the steps after the checkpoint, which are about to run again."""
        self._file = file
        write_atomically(
            file, "".join(json.dumps(row) + "\n" for row in read_metrics(file) if row["step"] <= steps_done)
        )

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that overflowed fp16.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        try:
            with self._file.open("a", encoding="utf-8") as opened:
                opened.write(json.dumps(row) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._file)) from None

    def sync(self) -> None:
        sync(self._file)

"""`report.html`: one page with no script and no link to another file, so that it can be sent as it is."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from trainer.data.dataset import spread
from trainer.reporting.charts import Point, line_chart
from trainer.reporting.metrics import read_metrics
from trainer.reporting.run_folder import RunFolder

Row = dict[str, Any]

_MOST_POINTS, _MOST_GRIDS, _WIDEST_GRID = 300, 8, 1200
_OUTLIER_FACTOR, _MOST_OUTLIERS, _MOST_NAMED = 4, 50, 3
_STYLE = """body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#1f2328}
figure{display:inline-block;margin:0 1em 1em 0;vertical-align:top;max-width:100%}img,svg{max-width:100%}
td,th{padding:.2em 1.2em .2em 0;text-align:left}pre{background:#f6f8fa;padding:1em;overflow:auto}
.chart{width:460px;overflow-wrap:anywhere}small{display:block;color:#57606a}"""


def write_report(folder: RunFolder, plan: Sequence[Sequence[object]]) -> None:
    """`plan` is a table whose first row is its header."""
    rows = read_metrics(folder.metrics)
    grids = sorted(filter(folder.owned.is_ours, folder.samples.glob("step-*.png")), reverse=True)
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(plan)], plan, strict=False)
    )
    title = escape(folder.path.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{_steps(len(rows))}</p>",
        *_training_charts(rows),
        *_speed_charts(rows),
        *_memory_chart(rows),
        *(["<h2>Samples</h2>"] if grids else []),
        *(_figure(grids[at]) for at in reversed(spread(len(grids), _MOST_GRIDS))),
        f"<h2>Plan</h2><table>{table}</table>",
        f"<h2>Config</h2><pre>{escape(folder.config.read_text(encoding='utf-8'))}</pre></html>",
    ]
    folder.write(folder.report, "\n".join(parts))


def _training_charts(rows: list[Row]) -> Iterator[str]:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    losses = {
        "Loss": [key for key in keys if key in ("loss", "validation_loss")],
        "Terms of the loss": [key for key in keys if key.startswith("loss/")],
    }
    others = {
        "Gradient norm": [key for key in keys if key.startswith("grad_norm/")],
        "Learning rate": [key for key in keys if key.startswith("lr/")],
    }
    for title, group in (losses | others).items():
        if group:
            lines = {key.partition("/")[2] or key: _points(rows, key) for key in group}
            nulls = sum(any(row.get(key, 0) is None for key in group) for row in rows)
            notes = [f"Not finite, and not drawn, at {_steps(nulls)}."] if nulls else []
            yield line_chart(title, lines, _extent(rows), from_zero=title not in losses, notes=notes)


def _speed_charts(rows: list[Row]) -> Iterator[str]:
    limit = _outlier_limit(rows)
    usual, slow = [row for row in rows if _duration(row) <= limit], [row for row in rows if _duration(row) > limit]

    def chart(title: str, lines: dict[str, list[Point]], unit: str, *notes: str) -> str:
        marked = [row["step"] for row in slow]
        notes += (_outlier_note(slow),) if slow else ()
        return line_chart(title, lines, _extent(rows), unit=unit, marked=marked, notes=notes)

    if throughput := _points(usual, "samples_per_second", _mean_rate):
        yield chart("Throughput", {"": throughput}, "samples/s")
    names = {"step_seconds": "whole step", "data_seconds": "data wait"}
    if times := {name: points for key, name in names.items() if (points := _points(usual, key))}:
        longest = max(y for points in times.values() for _, y in points)
        unit, scale = ("seconds", 1) if longest >= 1 else ("milliseconds", 1000)
        lines = {name: _scaled(points, scale) for name, points in times.items()}
        yield chart("Step time", lines, unit, *_data_wait_note(usual))
    if utilisation := _points(usual, "utilisation", _mean_rate):
        yield chart("Model FLOPs utilisation (MFU)", {"": _scaled(utilisation, 100)}, "%")


def _memory_chart(rows: list[Row]) -> Iterator[str]:
    if points := _points(rows, "peak_memory_bytes", _largest):
        peak = max(y for _, y in points)
        unit, size = ("GB", 1e9) if peak >= 1e9 else ("MB", 1e6)
        lines, note = {"": [(x, y / size) for x, y in points]}, f"At most {peak / size:.4g} {unit}."
        yield line_chart("Peak memory", lines, _extent(rows), unit=unit, notes=[note])


def _duration(row: Row) -> float:
    """In seconds, or failing that in seconds a sample, which orders and weighs steps alike. 0 if unknown."""
    return row.get("step_seconds") or 1 / (row.get("samples_per_second") or math.inf)


def _outlier_limit(rows: list[Row]) -> float:
    """The duration above which a step would flatten a chart, as one that compiles after a start or a resume does.

    Only a few steps can exceed it: stalls that keep recurring are the run's real speed, and belong in the curve.
    """
    durations = sorted(filter(None, map(_duration, rows)), reverse=True)
    few = min(len(durations) // 2, 3 + len(durations) // 50, _MOST_OUTLIERS)
    return _OUTLIER_FACTOR * durations[few] if durations else math.inf


def _outlier_note(slow: list[Row]) -> str:
    def described(row: Row) -> str:
        if not (seconds := row.get("step_seconds")):
            return f"step {row['step']:,} ({row['samples_per_second']:.3g} samples/s)"
        cause = ", mostly data wait" if (row.get("data_seconds") or 0) > seconds / 2 else ""
        return f"step {row['step']:,} ({seconds:,.{0 if seconds >= 10 else 2}f} s{cause})"

    more = f" and {len(slow) - _MOST_NAMED} more" if len(slow) > _MOST_NAMED else ""
    return f"▼ Slow, and left out: {', '.join(map(described, slow[:_MOST_NAMED]))}{more}."


def _data_wait_note(rows: list[Row]) -> Iterator[str]:
    if timed := [row for row in rows if row.get("step_seconds") and row.get("data_seconds") is not None]:
        share = sum(row["data_seconds"] for row in timed) / sum(row["step_seconds"] for row in timed)
        yield f"Data wait is {share:.1%} of the step time drawn."


def _mean(rows: list[Row], key: str) -> float:
    return fmean(row[key] for row in rows)


def _mean_rate(rows: list[Row], key: str) -> float:
    """Weighted by time: a plain mean of rates would all but hide a stall."""
    return fmean([row[key] for row in rows], [_duration(row) or 1 for row in rows])


def _largest(rows: list[Row], key: str) -> float:
    return max(row[key] for row in rows)


def _points(rows: list[Row], key: str, reduce: Callable[[list[Row], str], float] = _mean) -> list[Point]:
    """One for each of some equal stretches, so that a long run's page stays small."""
    known = [row for row in rows if row.get(key) is not None]
    size = math.ceil(len(known) / _MOST_POINTS) or 1
    stretches = (known[start : start + size] for start in range(0, len(known), size))
    return [(_mean(stretch, "step"), reduce(stretch, key)) for stretch in stretches]


def _scaled(points: list[Point], factor: float) -> list[Point]:
    return [(x, y * factor) for x, y in points]


def _extent(rows: list[Row]) -> tuple[int, int]:
    return rows[0]["step"], rows[-1]["step"]


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _figure(file: Path) -> str:
    encoded = io.BytesIO()
    try:
        with Image.open(file) as grid:
            grid.thumbnail((_WIDEST_GRID, 8 * _WIDEST_GRID))
            grid.save(encoded, "JPEG", quality=88)
    except OSError:  # a kill cut it short
        return ""
    label = f"step {escape(file.stem.removeprefix('step-').lstrip('0') or '0')}"
    source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<figure><figcaption>{label}</figcaption><img alt="Samples at {label}" src="{source}"></figure>'

"""`report.html`: one page with no script and no link to another file, so that it can be sent as it is."""

import base64
import io
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from trainer.data.dataset import spread
from trainer.files import write_atomically
from trainer.reporting.metrics import read_metrics
from trainer.run_folder import RunFolder

_MOST_POINTS, _MOST_GRIDS, _WIDEST_GRID = 300, 8, 1200
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 460, 220, 62, 22
_COLOURS = ("#1f6feb", "#d1600a", "#1a7f37", "#a33bc2", "#cf222e", "#57606a")
_STYLE = """body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#1f2328}
figure{display:inline-block;margin:0 1em 1em 0;vertical-align:top;max-width:100%}img,svg{max-width:100%}
td,th{padding:.2em 1.2em .2em 0;text-align:left}pre{background:#f6f8fa;padding:1em;overflow:auto}text{font-size:12px}"""


def write_report(folder: RunFolder, plan: Sequence[Sequence[object]]) -> None:
    """`plan` is a table whose first row is its header."""
    rows = read_metrics(folder.metrics)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    groups = {
        "Loss": [key for key in keys if key in ("loss", "validation_loss")],
        "Terms of the loss": [key for key in keys if key.startswith("loss/")],
        "Gradient norm": [key for key in keys if key.startswith("grad_norm/")],
        "Learning rate": [key for key in keys if key.startswith("lr/")],
    }
    grids = sorted(folder.samples.glob("step-*.png"), reverse=True)
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(plan)], plan, strict=False)
    )
    title = escape(folder.path.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{len(rows)} steps</p>",
        *(_chart(name, lines, rows) for name, lines in groups.items() if lines),
        *(["<h2>Samples</h2>"] if grids else []),
        *(_figure(grids[at]) for at in reversed(spread(len(grids), _MOST_GRIDS))),
        f"<h2>Plan</h2><table>{table}</table>",
        f"<h2>Config</h2><pre>{escape(folder.config.read_text(encoding='utf-8'))}</pre></html>",
    ]
    write_atomically(folder.report, "\n".join(parts))


def _points(key: str, rows: list[dict[str, Any]]) -> list[tuple[float, float]]:
    """Means over equal stretches, so that a long run's page stays small."""
    known = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
    size = math.ceil(len(known) / _MOST_POINTS) or 1
    stretches = (known[start : start + size] for start in range(0, len(known), size))
    return [(fmean(x for x, _ in stretch), fmean(y for _, y in stretch)) for stretch in stretches]


def _chart(title: str, keys: list[str], rows: list[dict[str, Any]]) -> str:
    lines = {key: _points(key, rows) for key in keys}
    values = [0.0, *(y for points in lines.values() for _, y in points)]
    low, last = min(values), rows[-1]["step"]
    span, bottom = (max(values) - low) or 1.0, _HEIGHT - _MARGIN

    def height(value: float) -> float:
        return round(bottom - (value - low) / span * (bottom - _MARGIN / 2), 1)

    shapes = [f'<text x="{_WIDTH}" y="{_HEIGHT - 5}" text-anchor="end">step {last}</text>']
    for level in (low + span * quarter / 4 for quarter in range(5)):
        shapes.append(f'<path d="M{_LEFT} {height(level)}H{_WIDTH}" stroke="#d8dee4"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{height(level) + 4}" text-anchor="end">{level:.3g}</text>')
    legend = []
    for index, (key, points) in enumerate(lines.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        path = [f"{_LEFT + x / last * (_WIDTH - _LEFT - 4):.1f},{height(y)}" for x, y in points]
        # A lone point is drawn as a line from itself to itself.
        stroke = f'stroke="{colour}" stroke-width="{1.5 if len(path) > 1 else 7}" stroke-linecap="round"'
        shapes.append(f'<polyline points="{" ".join(path[:1] + path)}" fill="none" {stroke}/>')
        legend.append(f'<span style="color:{colour}">{escape(key.partition("/")[2] or key)}</span>')
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption><b>{title}</b>: {', '.join(legend)}</figcaption>{picture}</figure>"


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

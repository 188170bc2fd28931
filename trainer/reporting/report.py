"""`report.html`: one page with no script and no link to another file, so that it can be sent as it is."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from trainer.data.dataset import spread
from trainer.errors import some_of
from trainer.reporting.charts import Point, line_chart
from trainer.reporting.history import History, TimedStep
from trainer.reporting.run_folder import RunFolder

_MOST_GRIDS, _WIDEST_GRID, _MOST_NAMED = 8, 1200, 3
_TITLES = {"loss": "Loss", "loss/": "Terms of the loss", "grad_norm/": "Gradient norm", "lr/": "Learning rate"}
_STYLE = """body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#1f2328}
figure{display:inline-block;margin:0 1em 1em 0;vertical-align:top;max-width:100%}img,svg{max-width:100%}
td,th{padding:.2em 1.2em .2em 0;text-align:left}pre{background:#f6f8fa;padding:1em;overflow:auto}
.chart{width:460px;overflow-wrap:anywhere}small{display:block;color:#57606a}"""


def write_report(folder: RunFolder, plan: Sequence[Sequence[object]], history: History | None = None) -> None:
    """`plan` is a table whose first row is its header. With the last report's `history`, only new steps are read."""
    history = history or History(folder.metrics)
    history.catch_up()
    grids = _chosen_grids(folder)
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(plan)], plan, strict=False)
    )
    title = escape(folder.path.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{_steps(history.steps)}</p>",
        *_training_charts(history),
        *_speed_charts(history),
        *_memory_chart(history),
        *(["<h2>Samples</h2>"] if grids else []),
        *map(_figure, grids),
        f"<h2>Plan</h2><table>{table}</table>",
        f"<h2>Config</h2><pre>{escape(folder.config.read_text(encoding='utf-8'))}</pre></html>",
    ]
    folder.write(folder.report, "\n".join(parts))


def _chosen_grids(folder: RunFolder) -> list[Path]:
    """Evenly spaced up to the newest. Of what may be thousands, only these are checked to be ours."""
    listed = os.listdir(folder.samples) if folder.samples.is_dir() else []  # noqa: PTH208 (a Path for each is slow)
    names = sorted((name for name in listed if name.startswith("step-") and name.endswith(".png")), reverse=True)
    while True:
        chosen = [folder.samples / names[at] for at in reversed(spread(len(names), _MOST_GRIDS))]
        if not (foreign := {file.name for file in chosen if not folder.owned.is_ours(file)}):
            return chosen
        names = [name for name in names if name not in foreign]


def _training_charts(history: History) -> Iterator[str]:
    for group, title in _TITLES.items():
        if keys := history.keys_of(group):
            lines = {key.partition("/")[2] or key: history.points(key) for key in keys}
            nulls = history.not_finite[group]
            notes = [f"Not finite, and not drawn, at {_steps(nulls)}."] if nulls else []
            if history.steps_per_bin > 1 and (peak := history.peak(keys)):  # long stretches hide a spike
                notes.append(f"Means over stretches. The highest value is {peak[1]:.4g}, at step {peak[0]:,}.")
            yield line_chart(title, lines, history.extent, from_zero=not group.startswith("loss"), notes=notes)


def _speed_charts(history: History) -> Iterator[str]:
    slow = history.slow_steps()

    def chart(title: str, lines: dict[str, list[Point]], unit: str, *notes: str) -> str:
        notes += (_outlier_note(slow),) if slow else ()
        return line_chart(title, lines, history.extent, unit=unit, marked=[each.step for each in slow], notes=notes)

    if throughput := history.points("samples_per_second", "rate", slow):
        yield chart("Throughput", {"": throughput}, "samples/s")
    names = {"step_seconds": "whole step", "data_seconds": "data wait"}
    if times := {name: points for key, name in names.items() if (points := history.points(key, "mean", slow))}:
        longest = max(y for points in times.values() for _, y in points)
        unit, scale = ("seconds", 1) if longest >= 1 else ("milliseconds", 1000)
        lines = {name: _scaled(points, scale) for name, points in times.items()}
        share = history.data_wait_share(slow)
        notes = [] if share is None else [f"Data wait is {share:.1%} of the step time drawn."]
        yield chart("Step time", lines, unit, *notes)
    if utilisation := history.points("utilisation", "rate", slow):
        yield chart("Model FLOPs utilisation (MFU)", {"": _scaled(utilisation, 100)}, "%")


def _memory_chart(history: History) -> Iterator[str]:
    if points := history.points("peak_memory_bytes", "largest"):
        peak = max(y for _, y in points)
        unit, size = ("GB", 1e9) if peak >= 1e9 else ("MB", 1e6)
        lines, note = {"": [(x, y / size) for x, y in points]}, f"At most {peak / size:.4g} {unit}."
        yield line_chart("Peak memory", lines, history.extent, unit=unit, notes=[note])


def _outlier_note(slow: list[TimedStep]) -> str:
    def described(timed: TimedStep) -> str:
        if not (seconds := timed.speeds.get("step_seconds")):
            return f"step {timed.step:,} ({timed.speeds['samples_per_second']:.3g} samples/s)"
        cause = ", mostly data wait" if timed.speeds.get("data_seconds", 0) > seconds / 2 else ""
        return f"step {timed.step:,} ({seconds:,.{0 if seconds >= 10 else 2}f} s{cause})"

    return f"▼ Slow, and left out: {some_of([described(timed) for timed in slow], _MOST_NAMED)}."


def _scaled(points: list[Point], factor: float) -> list[Point]:
    return [(x, y * factor) for x, y in points]


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _figure(file: Path) -> str:
    from PIL import Image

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

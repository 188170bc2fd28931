"""`report.html`: one page with no script and no link to another file, so that it can be sent as it is."""

import base64
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from html import escape
from pathlib import Path

from trainer.data.dataset import spread
from trainer.errors import some_of
from trainer.reporting.history import History, Point, TimedStep, group_of, validation_part
from trainer.reporting.run_folder import RunFolder

_MOST_GRIDS, _WIDEST_GRID, _MOST_NAMED = 8, 1200, 3
_TITLES = {"loss": "Loss", "loss/": "Terms of the loss", "grad_norm/": "Gradient norm", "lr/": "Learning rate"}
_STYLE = """body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#1f2328}
figure{display:inline-block;margin:0 1em 1em 0;vertical-align:top;max-width:100%}img,svg,video{max-width:100%}
td,th{padding:.2em 1.2em .2em 0;text-align:left}pre{background:#f6f8fa;padding:1em;overflow:auto}
.status{font-size:1.2em;border-left:4px solid #d1600a;padding-left:.6em;overflow-wrap:anywhere}
.Finished{border-color:#1a7f37}.Failed{border-color:#cf222e}
.earlier{max-width:460px}.chart{width:460px;overflow-wrap:anywhere}small{display:block;color:#57606a}"""
_WIDTH, _HEIGHT, _TOP, _BOTTOM, _GAP = 460, 240, 26, 202, 8
_FONT_SIZE, _CHARACTER_WIDTH = 12, 8  # no script can measure text, so this is a digit of a wide font
_MOST_INTERVALS = 6
_RESOLUTION = Decimal("1e-6")  # below this relative range, a series differs only by fp32 rounding
_COLOURS = ("#1f6feb", "#d1600a", "#1a7f37", "#a33bc2", "#cf222e", "#57606a")


@dataclass
class Status:
    state: str = "Unfinished: it was running when this page was written"
    total_steps: int | None = None
    metric: str = ""
    """The key that decides which step is the best."""
    best_step: int | None = None
    best: Mapping[str, float] = field(default_factory=dict)
    """The validation's metrics at that step."""


def write_report(
    folder: RunFolder, plan: Sequence[Sequence[object]], history: History | None = None, status: Status | None = None
) -> None:
    """`plan` is a table whose first row is its header. With the last report's `history`, only new steps are read."""
    history, status = history or History(folder.metrics), status or Status()
    history.catch_up()
    grids = _chosen_grids(folder)
    title = escape(folder.path.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1>",
        *_summary(history, status),
        *([f"<h2>Samples</h2><div>{_figure(folder, grids[-1])}</div>"] if grids else []),
        *(_figure(folder, grid, is_small=True) for grid in reversed(grids[:-1])),
        "<h2>Metrics</h2>",
        *_metric_charts(history, status),
        "<h2>Speed and memory</h2>",
        *_speed_charts(history),
        *_memory_chart(history),
        *([f"<h2>Plan</h2>{_table(plan)}"] if plan else []),
        f"<h2>Config</h2><pre>{escape(folder.config.read_text(encoding='utf-8'))}</pre></html>",
    ]
    folder.write(folder.report, "\n".join(parts))


def _summary(history: History, status: Status) -> Iterator[str]:
    kind, done = re.split(r"\W", status.state)[0], history.extent[1]
    yield f'<p class="status {kind}">{escape(status.state)}</p>'
    yield f"<p>{done:,} of {_steps(status.total_steps)}</p>" if status.total_steps else f"<p>{_steps(done)}</p>"
    latest = {key: value for key, (_, value) in history.latest.items()}
    keys = [*validation_part(latest), *(key for key in latest if key == "loss" or key.startswith("metric/"))]
    keys.sort(key=lambda key: key != status.metric)
    header = ["", f"best (step {status.best_step or 0:,})", "final" if kind == "Finished" else "latest", "at step"]
    rows = [[key, _number(status.best.get(key)), _number(latest[key]), f"{history.latest[key][0]:,}"] for key in keys]
    if status.best_step:
        yield f"<p>The best step, by {escape(status.metric)}, is the one that is kept and exported.</p>"
    if rows:
        yield _table([row if status.best_step else [row[0], *row[2:]] for row in (header, *rows)])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}" if math.isfinite(value) else "not finite"


def _table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header."""
    tags = itertools.chain(["th"], itertools.repeat("td"))
    cells = ("".join(f"<{tag}>{escape(str(c))}</{tag}>" for c in row) for tag, row in zip(tags, rows, strict=False))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _chosen_grids(folder: RunFolder) -> list[Path]:
    """Evenly spaced up to the newest. Of what may be thousands, only these are checked to be ours."""
    listed = os.listdir(folder.samples) if folder.samples.is_dir() else []  # noqa: PTH208 (a Path for each is slow)
    names = sorted((name for name in listed if name.startswith("step-") and name.endswith(".png")), reverse=True)
    while True:
        chosen = [folder.samples / names[at] for at in reversed(spread(len(names), _MOST_GRIDS))]
        if not (foreign := {file.name for file in chosen if not folder.owned.is_ours(file)}):
            return chosen
        names = [name for name in names if name not in foreign]


def _metric_charts(history: History, status: Status) -> Iterator[str]:
    """The watched metric comes first, then the loss and the other metrics, and last how the optimizer fares."""
    watched = group_of(status.metric) if status.best_step else None
    named = [group for group in history.groups() if group.startswith("metric/")]
    for group in dict.fromkeys([*filter(None, [watched]), "loss", *named, *_TITLES, *history.groups()]):
        if not (keys := history.keys_of(group)):
            continue
        nulls = history.not_finite[group]
        notes = [f"Not finite, and not drawn, at {_steps(nulls)}."] if nulls else []
        if history.steps_per_bin > 1 and (peak := history.peak(keys)):  # long stretches hide a spike
            notes.append(f"Means over stretches. The highest value is {peak[1]:.4g}, at step {peak[0]:,}.")
        marked = [status.best_step] if status.best_step and group == watched else []
        notes += [f"▼ The best, at step {step:,}." for step in marked]
        title = _TITLES.get(group) or group.removeprefix("metric/")
        is_by_model = group in ("grad_norm/", "lr/")  # in one order, so that a model keeps its colour
        lines = {_line_name(key): history.points(key) for key in (sorted(keys) if is_by_model else keys)}
        yield line_chart(title, lines, history.extent, from_zero=is_by_model, marked=marked, notes=notes)


def _line_name(key: str) -> str:
    if key.startswith("validation"):
        return "validation"
    return "training" if key == "loss" or key.startswith("metric/") else key.partition("/")[2]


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


def _figure(folder: RunFolder, file: Path, *, is_small: bool = False) -> str:
    label, video = f"step {escape(file.stem.removeprefix('step-').lstrip('0') or '0')}", file.with_suffix(".mp4")
    try:
        if video.is_file() and folder.owned.is_ours(video):
            source = _data_url("video/mp4", video.read_bytes())
            shown = f'<video aria-label="Samples at {label}" src="{source}" autoplay loop muted controls></video>'
        else:
            shown = f'<img alt="Samples at {label}" src="{_data_url("image/jpeg", _thumbnail(file))}">'
    except OSError:  # a kill cut it short
        return ""
    return f'<figure class="{"earlier" if is_small else "newest"}"><figcaption>{label}</figcaption>{shown}</figure>'


def _thumbnail(file: Path) -> bytes:
    from PIL import Image

    encoded = io.BytesIO()
    with Image.open(file) as grid:
        grid.thumbnail((_WIDEST_GRID, 8 * _WIDEST_GRID))
        grid.save(encoded, "JPEG", quality=88)
    return encoded.getvalue()


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def value_ticks(low: float, high: float) -> dict[float, str]:
    """Round values that enclose the range, with their labels."""
    # By way of the shortest text, so that 0.1 lies on its tick and not just above it.
    start, end = Decimal(str(low)), Decimal(str(high))
    size = max(abs(start), abs(end))
    if not size:
        end = Decimal(1)
    elif end - start < size * _RESOLUTION:
        start, end = start - size / 10, end + size / 10
    for interval in _round_intervals((end - start) / _MOST_INTERVALS):
        first, last = math.floor(start / interval), math.ceil(end / interval)
        if last - first <= _MOST_INTERVALS:
            break
    ticks = [index * interval for index in range(first, last + 1)]
    if Decimal("1e-3") <= max(abs(ticks[0]), abs(ticks[-1])) < 10**6:
        return {float(tick): f"{tick:,f}" for tick in ticks}
    return {float(tick): f"{tick.normalize():e}".replace("+", "") if tick else "0" for tick in ticks}


def step_ticks(first: int, last: int, width: float) -> dict[int, str]:
    """Round steps within the range, few enough for their labels to fit in `width` pixels."""
    span = last - first
    intervals = map(int, _round_intervals(max(Decimal(span) / (_MOST_INTERVALS + 1), Decimal(1))))
    while True:
        interval = next(intervals)
        steps = range(math.ceil(first / interval) * interval, last + 1, interval)
        ticks = {step: _abbreviated(step) if interval >= 1000 else f"{step:,}" for step in steps}
        if len(ticks) < 2 or _widest(ticks) + _GAP <= width * interval / span:
            return ticks


def line_chart(
    title: str,
    lines: Mapping[str, Sequence[Point]],
    steps: tuple[int, int],
    *,
    unit: str = "",
    from_zero: bool = True,
    marked: Sequence[int] = (),
    notes: Sequence[str] = (),
) -> str:
    """A `<figure>`. `steps` is the run's first and last, and each step in `marked` gets a triangle above the plot."""
    values = [y for points in lines.values() for _, y in points]
    values += [0.0] if from_zero or not values else []
    y_ticks = value_ticks(min(values), max(values))
    low, high = min(y_ticks), max(y_ticks)
    # From step 0, unless the metrics begin so late that most of the chart would be empty.
    first, last = (steps[0] - 1 if steps[0] > steps[1] / 2 else 0), steps[1]
    # The margins hold half of a step's label, which is centred on its tick.
    overhang = len(f"{last:,}") * _CHARACTER_WIDTH // 2 + 2
    left, right = max(_widest(y_ticks) + _GAP, overhang, 5 * _GAP), _WIDTH - overhang

    def x_of(step: float) -> float:
        return round(left + (step - first) / (last - first) * (right - left), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (value - low) / (high - low) * (_BOTTOM - _TOP), 1)

    shapes = [_text(0, _FONT_SIZE, "start", unit)] if unit else []
    for value, label in y_ticks.items():
        shapes.append(f'<path d="M{left} {y_of(value)}H{right}" stroke="#d8dee4"/>')
        shapes.append(_text(left - _GAP, y_of(value) + 4, "end", label))
    shapes.append(f'<path d="M{left} {_BOTTOM}H{right}" stroke="#8c959f"/>')
    for step, label in step_ticks(first, last, right - left).items():
        shapes.append(f'<path d="M{x_of(step)} {_BOTTOM}v5" stroke="#8c959f"/>')
        shapes.append(_text(x_of(step), _BOTTOM + 19, "middle", label))
    shapes.append(_text((left + right) / 2, _HEIGHT - 4, "middle", "step"))

    legend = []
    for colour, (name, points) in zip(itertools.cycle(_COLOURS), lines.items()):
        legend.append(f'<span style="color:{colour}">{escape(name)}</span>')
        if path := [f"{x_of(x)},{y_of(y)}" for x, y in points]:
            # A lone point is drawn as a line from itself to itself.
            drawn, thickness = (path, 1.5) if len(path) > 1 else (path * 2, 7)
            stroke = f'stroke="{colour}" stroke-width="{thickness}" stroke-linecap="round" stroke-linejoin="round"'
            shapes.append(f'<polyline points="{" ".join(drawn)}" fill="none" {stroke}/>')
    shapes += [f'<path class="mark" d="M{x_of(step)} {_TOP - 1}l4 -7h-8z" fill="#57606a"/>' for step in marked]

    caption = f"<b>{escape(title)}</b>" + (f": {', '.join(legend)}" if any(lines) else "")
    image = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-size="{_FONT_SIZE}" role="img">'
    below = "".join(f"<small>{escape(note)}</small>" for note in notes)
    return f'<figure class="chart"><figcaption>{caption}</figcaption>{image}{"".join(shapes)}</svg>{below}</figure>'


def _round_intervals(least: Decimal) -> Iterator[Decimal]:
    """1, 2 and 5 times the powers of ten, from `least` up."""
    rounds = (Decimal(digit).scaleb(power) for power in itertools.count(least.adjusted()) for digit in (1, 2, 5))
    return (interval for interval in rounds if interval >= least)


def _abbreviated(step: int) -> str:
    power, suffix = (6, "M") if step >= 10**6 else (3, "k")
    return f"{Decimal(step).scaleb(-power).normalize():,f}{suffix}" if step else "0"


def _widest(ticks: Mapping[int, str] | Mapping[float, str]) -> int:
    return max(map(len, ticks.values())) * _CHARACTER_WIDTH


def _text(x: float, y: float, anchor: str, label: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(label)}</text>'

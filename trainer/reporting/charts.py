"""Line charts against the step, as inline SVG."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from html import escape

from trainer.reporting.history import Point

_WIDTH, _HEIGHT, _TOP, _BOTTOM, _GAP = 460, 240, 26, 202, 8
_FONT_SIZE, _CHARACTER_WIDTH = 12, 8  # no script can measure text, so this is a digit of a wide font
_MOST_INTERVALS = 6
_RESOLUTION = Decimal("1e-6")  # below this relative range, a series differs only by fp32 rounding
_COLOURS = ("#1f6feb", "#d1600a", "#1a7f37", "#a33bc2", "#cf222e", "#57606a")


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

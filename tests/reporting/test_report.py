"""`report.html` from synthetic metrics. Curves are read back through their axes' labels, as a reader would."""

import json
import random
import re
from decimal import Decimal
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest

from trainer.reporting.report import line_chart, step_ticks, value_ticks, write_report
from trainer.reporting.run_folder import RunFolder

pytestmark = pytest.mark.smoke  # the whole file takes a second or two

MFU = "Model FLOPs utilisation (MFU)"


def number(label):
    return Decimal(label.replace(",", "").replace("k", "e3").replace("M", "e6"))


class Chart:
    def __init__(self, markup):
        self.figure = ElementTree.fromstring(markup)
        self.title = self.figure.findtext(".//b")
        self.unit = self.figure.findtext(".//text[@text-anchor='start']")
        self.notes = " ".join(note.text for note in self.figure.iter("small"))
        ys, xs = (self.figure.findall(f".//text[@text-anchor='{anchor}']") for anchor in ("end", "middle"))
        self._y_axis = [(float(text.get("y")) - 4, float(number(text.text))) for text in ys]
        self._x_axis = [(float(text.get("x")), float(number(text.text))) for text in xs if text.text != "step"]
        self.low, self.high = self._y_axis[0][1], self._y_axis[-1][1]
        lines = [[pair.split(",") for pair in line.get("points").split()] for line in self.figure.iter("polyline")]
        self.steps = [[self._read(self._x_axis, x) for x, _ in line] for line in lines]
        self.values = [[self._read(self._y_axis, y) for _, y in line] for line in lines]
        marks = self.figure.findall(".//path[@class='mark']")
        self.marked = [round(self._read(self._x_axis, mark.get("d")[1:].split()[0])) for mark in marks]

    @staticmethod
    def _read(axis, pixel):
        (start, low), (end, high) = axis[0], axis[-1]
        return low + (float(pixel) - start) / (end - start) * (high - low)

    def is_flat_at(self, *levels):
        return all(
            abs(value - level) < (self.high - self.low) / 500
            for line, level in zip(self.values, levels, strict=True)
            for value in line
        )


def row(step, seconds=0.5, wait=0.1, **more):
    return {
        "step": step,
        "loss": 1 / step,
        "step_seconds": seconds,
        "data_seconds": wait,
        "samples_per_second": 8 / seconds,
        "utilisation": 0.2 / seconds,
        "peak_memory_bytes": 12_300_000_000,
    } | more


@pytest.fixture
def page(tmp_path):
    def write(rows, name="run", config="", plan=(("model",),)):
        folder = RunFolder(tmp_path / name)
        folder.path.mkdir(exist_ok=True)
        folder.config.write_text(config)
        folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
        write_report(folder, plan)
        return folder.report.read_text(encoding="utf-8")

    return write


@pytest.fixture
def charts(page):
    return lambda rows: {chart.title: chart for chart in map(Chart, re.findall("<figure.*?</figure>", page(rows)))}


def value_ranges(count):
    rng = random.Random(0)
    yield from [(0, 0), (0, 1e-5), (1e-5, 1e-5), (-3, -3), (0.1, 0.101), (0.3, 0.1 + 0.2), (-3e38, 3e38)]
    for _ in range(count):
        low = rng.choice([-1, 0, 1, 1]) * 10 ** rng.uniform(-12, 12)
        yield low, low + (abs(low) or 1) * 10 ** rng.uniform(-17, 4)


def step_ranges(count):
    rng = random.Random(1)
    for _ in range(count):
        first = rng.choice([1, int(10 ** rng.uniform(0, 7))])
        yield first, first + int(10 ** rng.uniform(-0.5, 7))


def assert_round_and_truly_labelled(ticks):
    labelled = [number(label) for label in ticks.values()]
    assert [float(value) for value in labelled] == list(ticks)
    [interval] = {after - before for before, after in pairwise(labelled)}
    assert interval > 0
    assert interval.normalize().as_tuple().digits in [(1,), (2,), (5,)]
    assert labelled[0] % interval == 0


def test_value_ticks_are_round_and_enclose_the_range_closely():
    for low, high in value_ranges(3000):
        ticks = value_ticks(low, high)
        assert_round_and_truly_labelled(ticks)
        assert 3 <= len(ticks) <= 7
        assert min(ticks) <= low <= high <= max(ticks)
        if high - low > 1e-5 * abs(low):
            assert max(ticks) - min(ticks) <= 2 * (high - low)


def test_step_ticks_are_round_whole_steps_within_the_range():
    for first, last in step_ranges(3000):
        ticks = step_ticks(first - 1, last, 380)
        assert_round_and_truly_labelled(ticks)
        assert first - 1 <= min(ticks) < max(ticks) <= last


@pytest.mark.parametrize(
    ("ticks", "labels"),
    [
        (value_ticks(0, 1e-5), "0 2e-6 4e-6 6e-6 8e-6 1e-5"),
        (value_ticks(0.1, 0.101), "0.1000 0.1002 0.1004 0.1006 0.1008 0.1010"),
        (value_ticks(-0.9, 1.2), "-1.0 -0.5 0.0 0.5 1.0 1.5"),
        (value_ticks(0, 2900), "0 500 1,000 1,500 2,000 2,500 3,000"),
        (step_ticks(0, 1, 380), "0 1"),
        (step_ticks(0, 10**6, 380), "0 200k 400k 600k 800k 1M"),
    ],
)
def test_labels(ticks, labels):
    assert " ".join(ticks.values()) == labels


def test_labels_neither_overlap_nor_leave_the_image():
    for (low, high), (first, last) in zip(value_ranges(400), step_ranges(400), strict=False):
        lines = {"loss": [(first, low), (last, high)]}
        svg = ElementTree.fromstring(line_chart("", lines, (first, last), unit="samples/s", from_zero=False))[1]
        _, _, width, height = map(float, svg.get("viewBox").split())
        boxes = []
        for text in svg.iter("text"):
            length = 7.7 * len(text.text)  # a digit of DejaVu Sans, the widest of the usual system fonts
            left = float(text.get("x")) - length * {"start": 0, "middle": 0.5, "end": 1}[text.get("text-anchor")]
            boxes.append((left, float(text.get("y")) - 10, left + length, float(text.get("y")) + 2))
        assert all(x0 >= 0 and y0 >= 0 and x1 <= width and y1 <= height for x0, y0, x1, y1 in boxes)
        assert all(a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1] for a, b in combinations(boxes, 2))


@pytest.mark.parametrize("steps", [range(1, 2), range(1, 41), range(1000, 10**6 + 1, 1000), range(70_001, 70_011)])
def test_speed_and_memory_are_drawn_in_their_units(charts, steps):
    drawn = charts(map(row, steps))
    expected = {
        "Throughput": ("samples/s", 16),
        "Step time": ("milliseconds", 500, 100),
        MFU: ("%", 40),
        "Peak memory": ("GB", 12.3),
    }
    for title, (unit, *levels) in expected.items():
        assert (drawn[title].unit, drawn[title].low, drawn[title].marked) == (unit, 0, [])
        assert drawn[title].is_flat_at(*levels)
        assert drawn[title].steps[0][-1] == pytest.approx(steps[-1], abs=(steps[-1] - steps[0] + 1) / 200)
    assert drawn["Step time"].notes == "Data wait is 20.0% of the step time drawn."


def test_units_follow_the_size(charts):
    drawn = charts([row(1, seconds=3, wait=1, peak_memory_bytes=420_000_000)])
    assert (drawn["Step time"].unit, drawn["Peak memory"].unit) == ("seconds", "MB")
    assert drawn["Step time"].is_flat_at(3, 1)
    assert drawn["Peak memory"].is_flat_at(420)


def test_a_small_change_of_the_loss_fills_the_chart(charts):
    loss = charts([{"step": 1, "loss": 0.101}, {"step": 2, "loss": 0.1}])["Loss"]
    assert (loss.low, loss.high) == (0.1, 0.101)
    assert loss.values == [pytest.approx([0.101, 0.1])]


@pytest.mark.parametrize(("count", "slow"), [(2, [1]), (20, [1, 2, 11]), (900, [1, 451])])
def test_steps_that_compile_are_marked_and_flatten_nothing(charts, count, slow):
    drawn = charts(row(step, seconds=50 if step in slow else 0.5) for step in range(1, count + 1))
    for title, levels in {"Throughput": [16], "Step time": [500, 100], MFU: [40]}.items():
        assert drawn[title].is_flat_at(*levels)
        assert drawn[title].high < 2 * levels[0]
        assert drawn[title].marked == slow
        assert all(f"step {step} (50 s)" in drawn[title].notes for step in slow)
    assert drawn["Loss"].marked == []


def test_the_note_on_slow_steps_is_short_and_names_data_wait(charts):
    drawn = charts(row(step, 30, 29) if step % 100 == 1 else row(step) for step in range(1, 501))
    assert drawn["Throughput"].notes.endswith("step 201 (30 s, mostly data wait) and 2 more.")


def test_recurring_stalls_count_in_full(charts):
    drawn = charts(row(step, 0.5, 0) if step % 10 else row(step, 15.5, 15) for step in range(1, 3001))
    assert drawn["Throughput"].is_flat_at(80 / 20)
    assert drawn["Throughput"].marked == []
    assert drawn["Step time"].notes == "Data wait is 75.0% of the step time drawn."


def test_equal_stalls_are_drawn_equally_high(charts):
    drawn = charts(row(step, 0.5 if step % 10 else 5.5) for step in range(1, 451))
    assert {round(value, 1) for value in drawn["Step time"].values[0]} == {0.5, 3.0}


def test_a_long_run_keeps_a_small_page_and_its_memory_peak(page, charts):
    rows = [row(step, peak_memory_bytes=(20 if step == 1234 else 5) * 10**9) for step in range(1, 5001)]
    assert len(page(rows)) < 40_000
    memory = charts(rows)["Peak memory"]
    assert (max(memory.values[0]), memory.notes) == (pytest.approx(20), "At most 20 GB.")


@pytest.mark.parametrize("null", [False, True])
@pytest.mark.parametrize(
    ("keys", "gone"),
    [
        (["samples_per_second"], ["Throughput"]),
        (["step_seconds"], []),
        (["data_seconds"], []),
        (["step_seconds", "data_seconds"], ["Step time"]),
        (["step_seconds", "samples_per_second"], ["Throughput"]),
        (["utilisation", "peak_memory_bytes"], [MFU, "Peak memory"]),
    ],
)
def test_any_metric_may_be_absent(charts, keys, gone, null):
    rows = [row(step, seconds=50 if step == 1 else 0.5) | dict.fromkeys(keys) for step in range(1, 9)]
    drawn = charts({key: value for key, value in row.items() if null or value is not None} for row in rows)
    assert set(drawn) == {"Loss", "Throughput", "Step time", MFU, "Peak memory"} - set(gone)
    if "Throughput" in drawn:
        assert drawn["Throughput"].marked == [1]


def test_a_run_resumed_by_a_version_with_more_metrics(charts):
    drawn = charts([*({"step": step, "loss": 1} for step in range(1, 9)), row(9), row(10)])
    assert drawn["Throughput"].steps == [pytest.approx([9, 10], abs=0.01)]
    assert drawn["Throughput"].marked == []


def test_overflowed_steps_are_counted_and_not_drawn(charts):
    drawn = charts({"step": step, "loss": None, "grad_norm/unet": 2 if step > 1 else None} for step in (1, 2, 3))
    assert drawn["Gradient norm"].steps == [pytest.approx([2, 3], abs=0.01)]
    assert drawn["Gradient norm"].notes == "Not finite, and not drawn, at 1 step."
    assert (drawn["Loss"].values, drawn["Loss"].notes) == ([], "Not finite, and not drawn, at 3 steps.")


def test_every_metric_has_a_chart_which_its_validation_shares(charts):
    drawn = charts([row(1, scale=4) | {"metric/accuracy": 0.5, "validation/accuracy": 0.25, "validation/recall": 1}])
    assert drawn["accuracy"].is_flat_at(0.5, 0.25)
    assert drawn["recall"].is_flat_at(1) and drawn["scale"].is_flat_at(4)


def test_no_steps(page):
    assert "<p>0 steps</p>" in page([])
    assert "<svg" not in page([])


def test_the_page_stands_alone_and_escapes_text(page):
    text = "<script>&"
    written = page([row(1) | {f"loss/{text}": 1}], name=text, config=text, plan=[[text], [text]])
    assert written.count("&lt;script&gt;&amp;") == 6
    assert "<script" not in page([row(1) | {f"{kind}{text}": 1 for kind in ("metric/", "validation/", "")}])
    assert not re.search(r"<script|http|href|src=|url\(", written)

"""What grows with the steps stays bounded, and still tells the truth. The references are plain Python over all rows."""

import io
import json
import logging
import math
import random
import re
from statistics import fmean
from types import SimpleNamespace

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.reporting.test_report import Chart, row
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.reporting import console
from trainer.reporting import history as history_module
from trainer.reporting.console import LogFile
from trainer.reporting.grids import as_png
from trainer.reporting.history import History, MetricsFile, latest_rows
from trainer.reporting.report import write_report
from trainer.reporting.reporter import Reporter, TensorBoard
from trainer.reporting.run_folder import RunFolder
from trainer.storage import files
from trainer.storage.files import CONFIG_HEADER, RECORD, OwnedFolder

PLAN = [["model"]]


def lines(rows):
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write(folder.config, CONFIG_HEADER)
    return folder


def test_a_long_report_keeps_what_is_rare_and_reads_each_line_once(folder, monkeypatch):
    monkeypatch.delattr(history_module, "_parse_by_line")  # the slow way, which is only for damaged lines
    rows = [row(step, loss=2 - step / 20_000) | {"grad_norm/unet": 1} for step in range(1, 20_001)]
    rows[0] |= row(1, 90, loss=2)
    rows[12_344] |= row(12_345, 60, 59, loss=1.4, peak_memory_bytes=40e9)
    rows[7_776]["grad_norm/unet"] = 512
    for step in (5, 9_000, 19_999):
        rows[step - 1]["grad_norm/unet"] = None
    for step, loss in {101: 1.9, 150: 1.8, 20_000: 1.2}.items():
        rows[step - 1]["validation_loss"] = loss
    text, history = lines(rows), History(folder.metrics)
    for end in (1_000, 2_000_000, len(text)):  # two of them within a line
        folder.metrics.write_bytes(text[:end])
        write_report(folder, PLAN, history)
    page = folder.report.read_text()
    drawn = {chart.title: chart for chart in map(Chart, re.findall("<figure.*?</figure>", page))}

    assert "<p>20,000 steps</p>" in page and len(page) < 45_000
    assert drawn["Loss"].values[0] == pytest.approx([2 - step / 20_000 for step in drawn["Loss"].steps[0]], abs=0.003)
    assert history.points("validation_loss") == [(101, 1.9), (150, 1.8), (20_000, 1.2)]
    assert drawn["Gradient norm"].notes == (
        "Not finite, and not drawn, at 3 steps. Means over stretches. The highest value is 512, at step 7,777."
    )
    assert drawn["Step time"].is_flat_at(500, 100) and drawn["Throughput"].is_flat_at(16)
    assert drawn["Step time"].notes == (
        "Data wait is 20.0% of the step time drawn. "
        "▼ Slow, and left out: step 1 (90 s), step 12,345 (60 s, mostly data wait)."
    )
    assert drawn["Peak memory"].notes == "At most 40 GB."

    write_report(folder, PLAN)  # as after a resume
    assert folder.report.read_text() == page
    folder.metrics.write_bytes(text.replace(b'"loss"', b'"lost"'))
    write_report(folder, PLAN, history)
    assert folder.report.read_text() == page


def test_points_are_the_means_of_their_stretches_whatever_else_is_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "_BLOCK_BYTES", 30_000)
    rng, file = random.Random(0), tmp_path / "metrics.jsonl"
    rows = [row(step, rng.uniform(0.4, 1), loss=rng.choice([None, 1, rng.random()])) for step in range(1, 9_601)]
    parts = [lines([each]) for each in rows]
    for garbage in (b'{"step": 7, "lo\n', b"\0\0\0\n", b"\n", b"[1]\n", b'{"loss": 9}\n', b"\xff\n"):
        parts.insert(rng.randrange(len(parts)), garbage)
    file.write_bytes(b"".join(parts))
    (history := History(file)).catch_up()
    assert (history.steps, history.not_finite["loss"]) == (9_600, sum(each["loss"] is None for each in rows))
    seconds = [[each["step_seconds"] for each in rows[start : start + 32]] for start in range(0, 9_600, 32)]
    steps, means = zip(*history.points("step_seconds"), strict=True)
    assert steps == tuple(start + 16.5 for start in range(0, 9_600, 32))
    assert means == pytest.approx(list(map(fmean, seconds)))
    rates = [rate for _, rate in history.points("samples_per_second", "rate")]
    assert rates == pytest.approx([8 * 32 / sum(stretch) for stretch in seconds])


def test_a_start_cuts_the_metrics_back_in_place(tmp_path, monkeypatch):
    rng, file = random.Random(0), tmp_path / "metrics.jsonl"
    MetricsFile(file, 5)
    assert file.read_bytes() == b""
    inode = file.stat().st_ino
    for _ in range(100):
        monkeypatch.setattr(history_module, "_TAIL_BYTES", rng.choice([1, 7, 100, 10_000]))
        rows = [{"step": step} | ({"rare": step} if step % 7 == 0 else {}) for step in range(1, rng.randint(2, 30))]
        text, done = lines(rows), rng.randint(0, 30)
        file.write_bytes(rng.choice([text, text[:-1], text + b'{"step": 9', text + b"\0" * 300 + b"1}\n"]))
        assert list(latest_rows(file)) == rows[::-1]
        assert list(latest_rows(file, "rare")) == rows[6::7][::-1]
        MetricsFile(file, done).append(99, {"loss": math.inf})
        assert file.read_bytes() == lines([*rows[:done], {"step": 99, "loss": None}])
    assert file.stat().st_ino == inode


def test_few_grids_are_checked_and_an_edited_one_is_neither_shown_nor_replaced(folder, monkeypatch):
    monkeypatch.setattr(files, "sync", lambda path: None)
    grids = [folder.samples / f"step-{step:08d}.png" for step in range(160)]
    for grid in grids:
        folder.write(grid, as_png(Image.new("RGB", (8, 8))))
    for edited in (grids[0], grids[-1]):
        edited.write_bytes(mine := as_png(Image.new("RGB", (9, 9))))
    write_report(folder, PLAN)
    shown = re.findall(r"<figcaption>step (\d+)", folder.report.read_text())
    assert (len(shown), shown[0]) == (8, "158")
    with pytest.raises(InputError, match=r"step-00000159\.png would be replaced"):
        RunFolder(folder.path).claim()
    grids[-1].unlink()
    folder.claim()
    folder.write(grids[0], b"new")
    assert grids[0].read_bytes() == mine


def test_the_record_forgets_old_versions_and_nothing_else(tmp_path):
    owned, page = OwnedFolder(tmp_path), tmp_path / "page"
    owned.write(tmp_path / "first", "ours")
    OwnedFolder(tmp_path).write(tmp_path / "of another rank", "ours")
    for version in range(120):
        assert owned.write(page, str(version))
    assert len((tmp_path / RECORD).read_text().splitlines()) < 40
    assert {file.name for file in OwnedFolder(tmp_path).files()} == {"first", "of another rank", "page"}
    page.write_text("mine")
    assert not OwnedFolder(tmp_path).write(page, "ours")


def say(handler, level, text):
    handler.handle(logging.LogRecord("library", level, "", 0, text, None, None))


def test_a_full_log_moves_aside_for_all_ranks_and_spares_the_users_file(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.reporting.console._MOST_BYTES", 2_000)
    (tmp_path / "train.log.1").write_text("mine")
    main, other = (LogFile(tmp_path / "train.log", rank) for rank in (0, 1))
    say(other, logging.ERROR, "early")
    for number in range(300):
        say(main, logging.INFO, f"line {number}")
    say(other, logging.ERROR, "late")
    main.close(), other.close()
    logs = {file.name: file.read_text() for file in tmp_path.glob("train.log*")}
    assert sorted(logs) == ["train.log", "train.log.1", "train.log.2"] and logs["train.log.1"] == "mine"
    assert max(map(len, logs.values())) < 2_200
    kept = list(map(int, re.findall(r"line (\d+)", logs["train.log.2"] + logs["train.log"])))
    assert len(kept) > 30 and kept == list(range(kept[0], 300))
    assert logs["train.log"].endswith("rank 1 ERROR library: late\n")


def test_a_warning_at_every_step_is_counted_and_hides_no_other(tmp_path):
    handler = LogFile(tmp_path / "train.log", 0)
    for step in range(1, 2_001):
        say(handler, logging.WARNING, f"slow path at step {step}")
    say(handler, logging.WARNING, "something else")
    handler.close()
    *early, counted, last = (tmp_path / "train.log").read_text().splitlines()
    assert len(early) == 100
    assert counted.endswith("at step 1000 [1,000 like this; the next shown is number 10,000]")
    assert last.endswith("something else")


def test_progress_lines_thin_out_but_never_stop(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now))
    with console.Console().progress("step", 0, 20_000) as update:
        for step in range(1, 20_001):
            now = 10 * step
            update(step, "")
    shown = list(map(int, re.findall(r"step (\d+)/", capsys.readouterr().out)))
    assert shown[:100] == list(range(1, 101)) and len(shown) < 750
    assert (shown[-2] - shown[-3], shown[-1]) == (60, 20_000)


def test_a_reporter_goes_on_from_the_metrics_alone_and_thins_validation_lines(folder, monkeypatch, capsys):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: 0))
    folder.metrics.write_bytes(lines(map(row, range(1, 61))))
    reporter = Reporter(folder, console.Console(), Config(), {}, steps_done=50)
    with reporter.progress_bar(50, 200):
        for step in range(51, 201):
            reporter.step(step, row(step, validation_loss=1))
            if step == 55:
                reporter.samples(step, ["a cat"], [Image.new("RGB", (8, 8))])
    reporter.close()
    assert "<p>200 of 200 steps</p>" in folder.report.read_text()
    assert list(map(int, re.findall(r"step (\d+): validation", capsys.readouterr().out))) == [*range(51, 151), 200]


def test_tensorboard_gets_means_of_a_long_run(folder, monkeypatch):
    monkeypatch.setattr("trainer.reporting.reporter._UNTHINNED_STEPS", 100)
    board = TensorBoard(folder, 0)
    for step in range(1, 1_251):
        seconds = 11 if step == 995 else 1
        values = {
            "loss": step,
            "step_seconds": seconds,
            "samples_per_second": 8 / seconds,
            "peak_memory_bytes": seconds,
        }
        board.scalars(step, values | ({"validation_loss": 0.5} if step == 1_033 else {}))
        if step % 50 == 0 or step > 1_240:
            board.image(step, Image.new("RGB", (4, 4)))
    board.close()
    events = EventAccumulator(str(folder.tensorboard), {"scalars": 0, "images": 0}).Reload()
    read = {key: {event.step: event.value for event in events.Scalars(key)} for key in events.Tags()["scalars"]}
    assert list(read["loss"]) == [*range(1, 101), *range(110, 1_001, 10), 1_100, 1_200, 1_250]
    assert [read["loss"][step] for step in (100, 110, 1_100, 1_250)] == [100, 105.5, 1_050.5, 1_225.5]
    assert (read["samples_per_second"][1_000], read["peak_memory_bytes"][1_000]) == (pytest.approx(4), 11)
    assert read["validation_loss"] == {1_033: 0.5}
    assert [event.step for event in events.Images("samples")] == [*range(50, 1_201, 50), 1_241, 1_250]
    assert Image.open(io.BytesIO(events.Images("samples")[0].encoded_image_string)).mode == "RGB"

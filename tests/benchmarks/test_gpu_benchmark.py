"""`python -m benchmarks.gpu`: all of it on tiny models, and its limits on contenders that misbehave."""

import functools
import json
import math
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu.heats import Contender, Race, form_heats
from benchmarks.gpu.processes import Process
from benchmarks.gpu.results import PLAIN, TRAINER, Entry, Report

PEAK_TERAFLOPS = 0.001


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.wide
def test_tiny_run_measures_every_contender(tmp_path):
    output = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", f"--output={output}"]
    command += [f"--peak-tflops={PEAK_TERAFLOPS}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        first_line, rows_by_then = process.stdout.readline(), read_rows(output)
        printed = first_line + process.stdout.read()
    tests, *rows = read_rows(output)
    assert process.returncode == 0, "\n".join([printed, *(row["output"] or "" for row in [tests, *rows])])
    assert rows_by_then == [tests]
    assert tests["counts"].keys() == {"skipped"}

    assert len({(row["job"], row["loop"], row["tuned"]) for row in rows}) == len(rows) == 13
    eager_plain = {row["job"]: row for row in rows if row["loop"] == PLAIN and not row["tuned"]}
    table = output.with_suffix(".md").read_text()
    assert table in printed
    for row, plain in ((row, eager_plain[row["job"]]) for row in rows):
        assert all(0 < row[key] < math.inf for key in ("images_per_second", "mfu", "peak_bytes", "loss"))
        assert row["mfu"] == pytest.approx(row["images_per_second"] * plain["flops_per_sample"] / PEAK_TERAFLOPS / 1e12)
        assert row["first_loss"] == pytest.approx(plain["first_loss"], rel=5e-3)  # bf16 keeps 0.4% of each activation
        assert row["loss"] == pytest.approx(plain["loss"], rel=0.5), "it diverged"  # later steps draw other noise
        assert f"| {row['images_per_second'] / plain['images_per_second']:.2f} |" in table
        assert (row["loop"] == TRAINER and row["tuned"]) == all(
            word in str(row["choices"]) for word in ("Chose", "Tuned")
        )
        assert row["device"] == "CPU"
        assert row["torch"]


def finishes(line, loss=1.0):
    line.send({})
    line.recv()
    line.send({"step_seconds": 0.5, "loss": loss})


def falls_back(line):
    print("warning: The step runs eagerly, because it reads a tensor.")
    finishes(line)


def hangs(child_file, line):
    child_file.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)


def raises(line):
    raise ValueError("no such layer")


def dies_while_timed(line):
    line.send({})
    line.recv()
    os._exit(3)


def fits_the_second_time(mark, line):
    if not mark.exists():
        mark.touch()
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB.")
    finishes(line)


def contender(name, work=finishes, gigabytes=1, tuned=False):
    return Contender(Entry(name, 2, 16, TRAINER, tuned), gigabytes, work)


def race(heats, seconds, folder):
    """The rows on disk, each of which must be there before the next result is asked for."""
    report = Report(file := folder / "results.jsonl", {}, None)
    with closing(Race(heats, functools.partial(Process, start_method="spawn", logs=folder))) as running:
        for count, result in enumerate(running.run(time.monotonic() + seconds), 1):
            report.add(result)
            assert len(read_rows(file)) == count
    report.conclude()
    assert not report.succeeded
    return read_rows(file)


def test_a_contender_over_its_limit_is_ended_and_the_rest_go_on(tmp_path):
    heats = [[contender("hangs", functools.partial(hangs, tmp_path / "child"))], [contender("next", tuned=True)]]
    late, following = race(heats, 16, tmp_path)
    assert (late["status"], late["images_per_second"]) == ("out of time", None)
    assert "warming up" in late["cause"]
    assert (following["status"], following["images_per_second"]) == ("ok", 4)
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_failures_are_recorded_with_their_causes(tmp_path):
    works = {
        "raises": raises,
        "dies": dies_while_timed,
        "diverges": functools.partial(finishes, loss=math.nan),
        "crowded": functools.partial(fits_the_second_time, tmp_path / "mark"),
        "eager": falls_back,
    }
    *first_tries, alone = race([[contender(*named) for named in works.items()]], 120, tmp_path)
    assert {row["job"]: (row["status"], row["cause"] or row["choices"]) for row in first_tries} == {
        "raises": ("failed", "Exit status 1. ValueError: no such layer"),
        "dies": ("failed", "Exit status 3."),
        "diverges": ("failed", "The loss is nan."),
        "crowded": ("out of memory", "RuntimeError: CUDA out of memory. Tried to allocate 2 GiB."),
        "eager": ("ok", "warning: The step runs eagerly, because it reads a tensor."),
    }
    assert (alone["job"], alone["status"]) == ("crowded", "ok")


def test_nothing_starts_after_the_deadline(tmp_path):
    assert [row["status"] for row in race([[contender("late")]], 0, tmp_path)] == ["not run"]


@pytest.mark.smoke
def test_heats_fit_the_device_and_keep_eager_from_tuned():
    sizes = {"a": 30, "b": 50, "c": 90, "d": 10}
    contenders = [*(contender(name, gigabytes=size) for name, size in sizes.items()), contender("e", tuned=True)]
    assert ["".join(c.entry.job for c in heat) for heat in form_heats(contenders, 80)] == ["ab", "c", "d", "e"]

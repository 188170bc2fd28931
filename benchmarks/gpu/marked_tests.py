"""Runs the tests marked `gpu`, for a limited time."""

import contextlib
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.gpu.processes import end_group
from benchmarks.gpu.results import FAILED, KEPT_CHARACTERS, OK, OUT_OF_TIME

_CHECKOUT = Path(__file__).parents[2]
_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b")
_TEST_NAME = re.compile(r"::(\w+(?:\[.*?\])?)")


def run_marked_tests(seconds: float, workers: int, folder: Path) -> dict[str, Any]:
    command = [
        sys.executable,
        "-u",
        "-m",
        "pytest",
        "-m",
        "gpu",
        "tests/distributed/test_gpu.py",
        f"--numprocesses={workers}",
    ]
    command += ["--verbose", "--color=no", "--tb=short", "-rN", "-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
    log, started, status = folder / "tests.log", time.monotonic(), OUT_OF_TIME
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=_CHECKOUT, stdout=file, stderr=file, start_new_session=True)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = FAILED if process.wait(seconds) else OK
    finally:
        end_group(process.pid)
        process.wait()
    # A run that is cut short writes no summary, so the outcomes are taken from its lines of progress.
    output = log.read_text(errors="replace")
    found = [(_TEST_NAME.search(line), _OUTCOME.search(line)) for line in output.splitlines()]
    outcomes = {name[1]: outcome[1].lower() for name, outcome in found if name and outcome}
    return {
        "status": status,
        "seconds": time.monotonic() - started,
        "counts": Counter(outcomes.values()),
        "failures": [name for name, outcome in outcomes.items() if outcome in ("failed", "error")],
        "output": None if status == OK else output[-5 * KEPT_CHARACTERS :],
    }

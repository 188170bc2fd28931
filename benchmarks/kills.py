"""Kills a rank or the launcher with SIGKILL at seeded moments, and checks that the run ends as an unbroken one does."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

STEPS_A_KILL = 5
_ORPHAN_SECONDS = 20


def start(folder: Path, steps: int) -> subprocess.Popen:
    settings = ["+experiment=sd_unet_te", "backend=cpu", f"train.steps={steps}", "train.batch_size=4", "sample.every=0"]
    settings += ["checkpoint.every=2", "checkpoint.keep=1", "fsdp.wrap_policy=whole"]
    with folder.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "trainer", *settings, f"output_dir={folder}"], stdout=log, stderr=log
        )


def result(folder: Path) -> tuple[list[tuple[int, float]], list[bytes]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = [file.read_bytes() for file in sorted(folder.glob("export/*/*.safetensors"))]
    return [(row["step"], row["loss"]) for row in rows], weights


def kill_once(folder: Path, steps: int, moment: str, rng: random.Random) -> tuple[str, bool]:
    """Returns what was killed, and whether it left a save unfinished."""
    metrics, started, launcher = folder / "metrics.jsonl", time.time(), start(folder, steps)

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            assert launcher.poll() is None, f"The run ended before the kill: see {folder}.log"
            time.sleep(0.001)

    def lines() -> int:
        return metrics.read_bytes().count(b"\n")

    def unfinished() -> list[Path]:
        return [*folder.glob("checkpoints/*.partial"), *folder.glob("checkpoints/*.pruned")]

    wait_for(lambda: len(psutil.Process(launcher.pid).children()) == 2)
    ranks = psutil.Process(launcher.pid).children()
    if moment == "start":
        time.sleep(rng.uniform(0, 2))
    elif moment == "export":
        wait_for(lambda: any(folder.glob("export/.partial-export-*")))
    else:
        wait_for(lambda: metrics.exists() and metrics.stat().st_mtime > started)
        last = lines() + rng.randint(1, STEPS_A_KILL - 3)
        wait_for(lambda: lines() >= last and (moment == "step" or unfinished()))
        time.sleep(rng.uniform(0, 0.15))
    family = psutil.Process(launcher.pid).children(recursive=True)
    victim = rng.choice([psutil.Process(launcher.pid), *ranks])
    victim.kill()
    assert launcher.wait(_ORPHAN_SECONDS) != 0 or moment == "export"
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline, "A process outlived the job."
        time.sleep(0.05)
    return "launcher" if victim.pid == launcher.pid else "rank", moment != "start" and bool(unfinished())


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def measure(work: Path, runs: int, moments: list[str], seed: int) -> Counter[str]:
    """Each run is killed once at each of `moments`, resuming in between, and is then left to finish."""
    steps, rng, counts = STEPS_A_KILL * (len(moments) + 1), random.Random(seed), Counter[str]()
    assert start(work / "unbroken", steps).wait() == 0
    expected = result(work / "unbroken")
    assert [step for step, _ in expected[0]] == list(range(1, steps + 1)) and expected[1]
    for run in range(runs):
        folder = work / f"run-{run}"
        for moment in sorted(rng.sample(moments, len(moments)), key=lambda moment: moment == "export"):
            victim, inside_save = kill_once(folder, steps, moment, rng)
            counts.update(["kills", f"of a {victim}", f"aimed at: {moment}", *["left a save unfinished"] * inside_save])
        assert start(folder, steps).wait() == 0, f"{folder} did not resume"
        assert result(folder) == expected, f"{folder} differs from the unbroken run"
        counts["runs that ended bit-identical"] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="each is killed ten times")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments = [*["save"] * 5, *["step"] * 3, "start", "export"]
    for name, count in sorted(measure(Path(tempfile.mkdtemp()), options.runs, moments, options.seed).items()):
        print(f"{count:4d} {name}")

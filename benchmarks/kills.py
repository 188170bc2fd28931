"""Kills a rank or the launcher with SIGKILL at seeded moments, and checks that the run ends as an unbroken one does."""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tests.support import proxy, s3
from trainer.checkpoint.manifest import read_manifest
from trainer.checkpoint.store import CheckpointStore, step_of
from trainer.storage.folders import folder_at

STEPS_A_KILL = 8
_SAVE_EVERY = 2
_FILES_OF_A_SAVE = 4  # on two ranks, before the manifest
_ORPHAN_SECONDS = 20


def start(folder: Path, steps: int, url: str | None = None) -> subprocess.Popen:
    settings = ["+experiment=sd_unet_te", "backend=cpu", f"train.steps={steps}", "train.batch_size=4", "sample.every=0"]
    settings += [f"checkpoint.every={_SAVE_EVERY}", "checkpoint.keep=1", "fsdp.wrap_policy=whole"]
    settings += [f"checkpoint.dir={url}"] if url else []
    with folder.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "trainer", *settings, f"output_dir={folder}"], stdout=log, stderr=log
        )


def result(folder: Path) -> tuple[list[tuple[int, float]], list[bytes]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = [file.read_bytes() for file in sorted(folder.glob("export/*/*.safetensors"))]
    return [(row["step"], row["loss"]) for row in rows], weights


def newest_step(store: CheckpointStore) -> int:
    """Whatever counts as a checkpoint must be whole."""
    newest, damaged = store.newest_whole(store.committed())
    assert not damaged, damaged
    return step_of(newest) if newest else 0


def kill_once(folder: Path, steps: int, url: str | None, moment: str, rng: random.Random) -> list[str]:
    """Returns what to count it under."""
    store = CheckpointStore(folder_at(url or folder / "checkpoints"))
    saved, launcher = newest_step(store), start(folder, steps, url)

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            assert launcher.poll() is None, f"The run ended before the kill: see {folder}.log"
            time.sleep(0.05 if url else 0.01)  # each look costs the S3 server a share of the cores

    def committed_step() -> int:
        return max((step_of(each) for each in store.committed() if read_manifest(each)), default=0)

    def unfinished() -> list[int]:
        marks = (name for name in store.folder.list().names if name.endswith(".unfinished"))
        return [step_of(store.folder / mark.removesuffix(".unfinished")) for mark in marks]

    def has_written(step: int, files: int) -> bool:
        return (step in unfinished() and len(store.path(step).list().sizes) >= files) or committed_step() >= step

    wait_for(lambda: len(psutil.Process(launcher.pid).children()) == 2)
    ranks = psutil.Process(launcher.pid).children()
    if moment == "start":
        time.sleep(rng.uniform(0, 2))
    elif moment == "export":
        wait_for(lambda: any(folder.glob("export/.partial-export-*")))
    else:
        wait_for(lambda: committed_step() > saved)  # or no run would ever have anything to lose
        saved = max(saved, committed_step())
        if moment == "save":
            files = rng.randint(0, _FILES_OF_A_SAVE)
            wait_for(lambda: has_written(saved + _SAVE_EVERY, files))
        elif moment == "step":
            time.sleep(rng.uniform(0, 0.5))
    family = psutil.Process(launcher.pid).children(recursive=True)
    victim = rng.choice([psutil.Process(launcher.pid), *ranks])
    victim.kill()
    assert launcher.wait(_ORPHAN_SECONDS) != 0 or moment == "export"
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline, "A process outlived the job."
        time.sleep(0.05)
    newest = newest_step(store)
    assert newest >= saved, f"The checkpoint of step {saved} is lost."
    if url:
        shutil.rmtree(folder, ignore_errors=True)
    notes = ["kills", f"of a {'launcher' if victim.pid == launcher.pid else 'rank'}", f"aimed at: {moment}"]
    left = unfinished() if moment != "start" else []  # there, the last kill's may not be cleared yet
    notes += ["left a save unfinished"] * any(step > newest for step in left)
    return notes + ["left a pruning unfinished"] * any(step < newest for step in left)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def measure(work: Path, runs: int, moments: list[str], seed: int, bucket: str | None = None) -> Counter[str]:
    """Each run is killed once at each of `moments`, resuming in between, and is then left to finish.

    With a bucket, each kill also takes the run folder.
    """
    steps, rng, counts = STEPS_A_KILL * (len(moments) + 1), random.Random(seed), Counter[str]()
    assert start(work / "unbroken", steps).wait() == 0
    expected = result(work / "unbroken")
    assert [step for step, _ in expected[0]] == list(range(1, steps + 1)) and expected[1]
    for run in range(runs):
        folder, url = work / f"run-{run}", bucket and f"{bucket}/run-{run}"
        for moment in sorted(rng.sample(moments, len(moments)), key=lambda moment: moment == "export"):
            counts.update(kill_once(folder, steps, url, moment, rng))
        assert start(folder, steps, url).wait() == 0, f"{folder} did not resume"
        assert result(folder) == expected, f"{folder} differs from the unbroken run"
        resumes = folder.with_suffix(".log").read_text().count("Resuming from")
        assert resumes >= sum(moment not in ("start", "export") for moment in moments), f"{folder} started over"
        counts["resumes from a checkpoint"] += resumes
        counts["runs that ended bit-identical"] += 1
    return counts


@contextlib.contextmanager
def s3_bucket(fault_rate: float, seed: int) -> Iterator[str]:
    with s3.s3_server() as endpoint, proxy.Proxy(endpoint, proxy.at_random(fault_rate, seed)) as failing:
        s3.client(endpoint).mkdir("kills")
        os.environ |= s3.environment_for(failing.endpoint if fault_rate else endpoint)
        yield "s3://kills"
        for fault, count in failing.counts.most_common():
            print(f"{count:4d} requests: {fault or 'passed on'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="each is killed ten times")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--s3", action="store_true", help="save to an S3 server on loopback, and lose the disk each time"
    )
    parser.add_argument("--faults", type=float, default=0, help="the share of S3 requests that a proxy fails or delays")
    options = parser.parse_args()
    moments = [*["save"] * 5, *["step"] * 2, "commit", "start", "export"]
    with (
        s3_bucket(options.faults, options.seed) if options.s3 or options.faults else contextlib.nullcontext() as bucket
    ):
        counts = measure(Path(tempfile.mkdtemp()), options.runs, moments, options.seed, bucket)
    for name, count in sorted(counts.items()):
        print(f"{count:4d} {name}")

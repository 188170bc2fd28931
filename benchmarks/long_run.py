"""What a run folder costs after 10,000 to a million steps: a resume, a report, and the sizes of the logs.

A demo trains for two steps. Its folder is then aged: it gets made-up metrics, the trainer's own writers log them on a
clock that moves a second a step, a library warns at each step, and the checkpoint is renumbered.
"""

import argparse
import contextlib
import json
import logging
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from PIL import Image

from trainer.reporting import console
from trainer.reporting.history import History, MetricsFile, latest_rows
from trainer.reporting.report import write_report
from trainer.reporting.reporter import TensorBoard
from trainer.reporting.run_folder import RunFolder
from trainer.storage.files import RECORD, checksum

SEED_STEPS, GRID_EVERY, CHECKPOINT_EVERY, VALIDATE_EVERY, RESTART_EVERY = 2, 250, 500, 5_000, 86_400
PLAN = [["model"], ["vae"]]


def command(folder: Path, stop_at: int) -> list[str]:
    settings = "+experiment=vae", "devices=1", "train.steps=10000000", "backend.tune=false", f"train.stop_at={stop_at}"
    return [sys.executable, "-m", "trainer", *settings, f"output_dir={folder}"]


def made_up_metrics(step: int, rng: random.Random) -> dict[str, float]:
    """With a slow step after each restart, and now and then an overflow or a spike."""
    loss, wait = 0.1 + (1 + step / 2_000) ** -0.5, rng.expovariate(50)
    seconds = rng.gauss(1, 0.02) + wait + 120 * (step % RESTART_EVERY == SEED_STEPS + 1)
    norm = math.inf if step % 20_011 == 0 else rng.lognormvariate(0, 0.3) * (300 if step % 612_345 == 0 else 1)
    terms = {"loss/reconstruction": loss * rng.gauss(1, 0.1), "loss/kl": 0.02 * rng.gauss(1, 0.1)}
    return {
        "loss": sum(terms.values()),
        "grad_norm": norm,
        "grad_norm/vae": norm,
        **terms,
        "lr/vae": 1e-4 * min(step / 5_000, (5_000 / step) ** 0.5),
        "step_seconds": seconds,
        "data_seconds": wait,
        "samples_per_second": 256 / seconds,
        "peak_memory_bytes": 61_000_000_000 if step < 400_000 else 64_000_000_000,
        "flops_per_second": 4e14 / seconds,
        "utilisation": 0.4 / seconds,
    } | ({"validation_loss": loss + 0.05} if step % VALIDATE_EVERY == 0 else {})


def age(path: Path, steps: int) -> None:
    folder, rng, step = RunFolder(path), random.Random(0), SEED_STEPS
    grid = next(folder.samples.glob("*.png"))
    png, image = grid.read_bytes(), Image.open(grid)
    console.quieten_before_imports()
    console.capture_library_logs()
    console.log_to(folder.log, 0)
    board = TensorBoard(folder, step)
    with (
        folder.metrics.open("a") as metrics,
        (path / "stdout.txt").open("w") as stdout,
        contextlib.redirect_stdout(stdout),
        mock.patch.object(console, "time", SimpleNamespace(monotonic=lambda: step)),
        console.Console().progress("step", step, steps) as update,
    ):
        for step in range(SEED_STEPS + 1, steps + 1):
            values = made_up_metrics(step, rng)
            finite = {key: value for key, value in values.items() if math.isfinite(value)}
            metrics.write(json.dumps({"step": step} | dict.fromkeys(values) | finite) + "\n")
            board.scalars(step, finite)
            update(step, console.step_detail(values))
            logging.getLogger("torch").warning("A kernel fell back to its slow path at call %d", step)
            if step % GRID_EVERY == 0:
                folder.write(folder.samples / f"step-{step:08d}.png", png)
                folder.write(folder.report, f"the report of step {step}")
                board.image(step, image)
            if step % CHECKPOINT_EVERY == 0:
                logging.getLogger("trainer.checkpoint.saver").info("Checkpoint %d held training for 0.100 s", step)
                logging.getLogger("trainer.checkpoint.saver").info("Checkpoint %d is committed", step)
    board.close()
    renumber(folder.checkpoints, steps)


def renumber(checkpoints: Path, step: int) -> None:
    checkpoint = (checkpoints / f"step-{SEED_STEPS:08d}").rename(checkpoints / f"step-{step:08d}")
    state_file, manifest_file = checkpoint / "state.json", checkpoint / "manifest.json"
    state, manifest = json.loads(state_file.read_text()), json.loads(manifest_file.read_text())
    state["progress"] |= {"step": step, "position": state["progress"]["position"] // SEED_STEPS * step}
    state_file.write_text(json.dumps(state))
    manifest["files"]["state.json"] |= {"bytes": state_file.stat().st_size, "xxh3_128": checksum(state_file)}
    manifest_file.write_text(json.dumps(manifest))


def time_resume(path: Path, steps: int) -> dict[str, str]:
    """The first step is done when its line is in `metrics.jsonl`."""
    metrics, started = RunFolder(path).metrics, time.perf_counter()
    size = metrics.stat().st_size
    with subprocess.Popen(command(path, steps + 1), stdout=subprocess.DEVNULL) as process:
        while metrics.stat().st_size <= size and process.poll() is None:
            time.sleep(0.02)
        seconds = time.perf_counter() - started
    if process.returncode or next(latest_rows(metrics))["step"] != steps + 1:
        raise RuntimeError(f"{path} did not resume.")
    return {"Resume, from the command to the first step": f"{seconds:.1f} s"}


def timed(work: Callable[[], object]) -> float:
    """In CPU time, which other work on the machine changes less."""
    started = time.process_time()
    work()
    return time.process_time() - started


def memory(field: str) -> int:
    """From Linux's account of this process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def measure_folder(path: Path, steps: int) -> dict[str, str]:
    folder = RunFolder(path)
    opening = timed(lambda: (folder.claim(), MetricsFile(folder.metrics, steps)))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, history = memory("VmRSS"), History(folder.metrics)
    first, later = (timed(lambda: write_report(folder, PLAN, history)) for _ in range(2))
    return {
        "Opening the run folder, CPU time": f"{opening:.2f} s",
        "First report after a start, CPU time": f"{first:.2f} s",
        "Each later report, CPU time": f"{later:.2f} s",
        "Memory for the reports": f"{(memory('VmHWM') - before) / 1e6:.0f} MB",
    }


def sizes(path: Path) -> dict[str, str]:
    patterns = {
        "`report.html`": "report.html",
        "`train.log`": "train.log*",
        "Console output": "stdout.txt",
        "`tensorboard/`": "tensorboard/*",
        f"`{RECORD}`": RECORD,
        "`metrics.jsonl`": "metrics.jsonl",
    }
    return {name: f"{sum(f.stat().st_size for f in path.glob(glob)) / 1e6:.2f} MB" for name, glob in patterns.items()}


def in_new_process(function: Callable, *arguments: object) -> dict[str, str]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs in")
    arguments, columns = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        subprocess.run(command(root / "seed", SEED_STEPS), check=True, stdout=subprocess.DEVNULL)
        for steps in arguments.steps:
            in_new_process(age, path := shutil.copytree(root / "seed", root / f"{steps}-steps"), steps)
            resume = time_resume(path, steps)
            columns.append(resume | in_new_process(measure_folder, path, steps + 1) | sizes(path))
    print(f"| Steps so far | {' | '.join(f'{steps:,}' for steps in arguments.steps)} |")
    print("|---" * (1 + len(columns)) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()

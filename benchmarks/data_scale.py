"""The seconds from the imports to the end of the first step, and the memory, by the form and the size of the data.

    python -m benchmarks.data_scale FOLDER [FORM:ROWS[:all][:url] ...]

The data is written to FOLDER once. `all` adds buckets and validation.fraction, and `url` serves the data on loopback.
Each start is the real command on one
rank, with the demo's model. Memory is counted above that of the same command on 1,000 rows.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks.big_data import FORMS, written
from trainer.cli.launcher import local_rendezvous

CASES = [f"{form}:{rows}{more}" for form in FORMS for rows in (100_000, 1_000_000) for more in ("", ":all")]
CASES += ["parquet:10000000", "parquet:10000000:all", "chats:1000000:url"]
SETTINGS = ["backend=cpu", "train.batch_size=8", "train.steps=1000000", "backend.tune=false"]
JOBS = {"files": ["+experiment=sd_unet_te", "sample.steps=1"], "chats": ["+experiment=vlm_chat"]}
"""By the form of the small run that the others are compared with."""
EXTRAS = ["data.buckets=true", "validation.fraction=0.01"]
LIBRARIES = ["diffusers.models.unets.unet_2d_condition", "transformers.models.clip.modeling_clip", "peft"]
LIBRARIES += ["torch.utils.tensorboard", "trainer.cli.rank", "trainer.cli.train", "trainer.families.miniature"]
LATE_EPOCH = 1000.9


def one_rank(result: str, *settings: str) -> None:
    """Ends after the first step."""
    for name in LIBRARIES:
        importlib.import_module(name)
    from trainer import cli
    from trainer.training import fit
    from trainer.training.step import Stepper

    started, step, start_loading, runs = time.perf_counter(), Stepper.step, fit.start_loading, []

    def first_step(*arguments: Any) -> None:
        step(*arguments)
        seconds, order = time.perf_counter() - started, runs[0].order
        rank, indexer = (
            resource.getrusage(who).ru_maxrss * 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        asked = time.perf_counter()
        next(order.batches(int(order.samples_per_epoch * LATE_EPOCH)))
        row = {"seconds": seconds, "rank": rank, "indexer": indexer, "resume": time.perf_counter() - asked}
        Path(result).write_text(json.dumps(row))
        os._exit(0)

    Stepper.step = first_step
    fit.start_loading = lambda run, *rest: runs.append(run) or start_loading(run, *rest)
    sys.exit(cli.main(list(settings)))


def start(data: Path | str, scratch: Path, settings: list[str]) -> dict[str, float]:
    output = Path(tempfile.mkdtemp(dir=scratch))
    places = [f"data.path={data}", f"data.cache_dir={scratch / 'cache'}", f"output_dir={output / 'run'}"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.data_scale",
        "--rank",
        output / "result",
        *SETTINGS,
        *settings,
        *places,
    ]
    with local_rendezvous(1) as environments:
        ended = subprocess.run(command, env=os.environ | environments[0], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    return json.loads((output / "result").read_text())


@contextlib.contextmanager
def served(folder: Path) -> Iterator[str]:
    """The server ignores ranges, as Python's does."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: Any) -> None:
        pass


@functools.cache
def small_run(root: Path, form: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        return start(written(root, form, 1000), Path(scratch), JOBS[form])


def main(folder: str, *cases: str) -> None:
    root = Path(folder).absolute()
    base = small_run(root, "files")
    print(f"On 1,000 rows: {base['seconds']:.1f} s and {base['rank'] / 1e6:.0f} MB.\n")
    print("| Form | Rows | Buckets, validation | First start | Second | Rank, MB | Indexer, MB | Late resume | Load |")
    print("|---|---|---|---|---|---|---|---|---|")
    for form, rows, *more in (case.split(":") for case in cases or CASES):
        data, job = written(root, form, int(rows)), form if form in JOBS else "files"
        base, settings = small_run(root, job), [*JOBS[job], *EXTRAS * ("all" in more)]
        with tempfile.TemporaryDirectory(dir=root) as scratch, served(data) as url:
            path = f"{url}/*.{'jsonl' if form == 'chats' else form}" if "url" in more else data
            first, second = (start(path, Path(scratch), settings) for _ in range(2))
        rank, indexer = max(first["rank"], second["rank"]) - base["rank"], first["indexer"] - base["indexer"]
        cells = [
            f"{form} at a URL" if "url" in more else form,
            f"{int(rows):,}",
            "yes" if "all" in more else "no",
            f"{first['seconds']:.1f} s",
            f"{second['seconds']:.1f} s",
        ]
        cells += [f"{rank / 1e6:.0f}", f"{indexer / 1e6:.0f}", f"{second['resume']:.2f} s", f"{os.getloadavg()[0]:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    one_rank(*sys.argv[2:]) if sys.argv[1] == "--rank" else main(*sys.argv[1:])

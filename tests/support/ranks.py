"""Real gloo ranks for tests, forked from a process that has imported the libraries once."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file

from trainer import cli
from trainer.backends.launcher import local_rendezvous
from trainer.cli.job import Job
from trainer.cli.rank import run_rank
from trainer.cli.saved_run import open_saved_run
from trainer.config.compose import compose
from trainer.config.overrides import parse

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Run:
    status: int
    output: str
    folder: Path

    @property
    def metrics(self):
        return read_metrics(self.folder)

    @property
    def losses(self):
        return [row["loss"] for row in self.metrics]

    @property
    def weights(self):
        return exported_weights(self.folder / "export")


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def exported_weights(folder):
    files = sorted(folder.glob("*/*.safetensors"))
    assert files
    return {f"{file.parent.name}.{key}": value for file in files for key, value in load_file(file).items()}


def config_of(*settings):
    return compose([parse(str(setting)) for setting in settings], [Path(__file__).parent.parent / "conf"])


def _rank(job, environment, log, prepare):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    if prepare:
        prepare(int(environment["RANK"]))
    sys.exit(run_rank(job))


def run_job(job, ranks, *, prepare=None, status=0, seconds=240, environment=None):
    """`prepare(rank)` runs first in each rank: it is where a test plants a fault or a probe."""
    with local_rendezvous(ranks) as environments, tempfile.NamedTemporaryFile("r") as log:
        inherited = os.environ | (environment or {})
        # The libraries that the fork server has imported may have started CUDA, which does not survive a fork.
        context = multiprocessing.get_context("spawn") if job.config.backend.name == "cuda" else CONTEXT
        processes = [
            context.Process(target=_rank, args=(job, inherited | environments[rank], log.name, prepare))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            while True:
                codes = [process.exitcode for process in processes]
                failed = [code for code in codes if code not in (None, 0, 75)]
                if failed or None not in codes:
                    break
                assert time.monotonic() < deadline, f"The ranks hung.\n{log.read()}"
                time.sleep(0.02)
        finally:
            for process in processes:
                process.kill()
                process.join()
        assert failed or len(set(codes)) == 1
        run = Run((failed or codes)[0], log.read(), Path(job.config.output_dir))
    assert run.status == status, run.output
    return run


def sample(run, *settings, ranks=2, **options):
    """The images that the sharded models make from the newest checkpoint of a run."""
    saved = open_saved_run(run.folder, None, [parse(s) for s in (f"devices={ranks}", *settings)], ["*"])
    with tempfile.TemporaryDirectory() as output:
        run_job(Job(saved.config, "sample", {"checkpoint": str(saved.checkpoint), "output": output}), ranks, **options)
        return [Image.open(file).copy() for file in sorted(Path(output).glob("*/0*.png"))]


def command(*arguments, status=0):
    """The command line, in this process. Any ranks that it starts are real ones."""
    assert cli.main([str(argument) for argument in arguments]) == status


def train(*settings, ranks=2, **options):
    return run_job(Job(config_of(*settings)), ranks, **options)

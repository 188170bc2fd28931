"""Real gloo ranks for tests, forked from a process that has imported the libraries once."""

import atexit
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.composing import CONF, cached_files
from trainer import cli
from trainer.cli.job import Job
from trainer.cli.launcher import local_rendezvous
from trainer.cli.rank import run_rank
from trainer.cli.saved_run import open_saved_run
from trainer.config.compose import compose
from trainer.config.handover import read_handed
from trainer.config.overrides import parse
from trainer.errors import TRUST_CODE
from trainer.fields import from_plain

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


@dataclass
class Script:
    output: str
    results: list
    """What the function returned on each rank, or None where it did not return."""


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def exported_weights(folder):
    files = sorted(folder.glob("*/*.safetensors"))
    assert files
    return {f"{file.parent.name}.{key}": value for file in files for key, value in load_file(file).items()}


def config_of(*settings, config_dir=CONF):
    with cached_files():
        return compose([parse(str(setting)) for setting in settings], [config_dir])


def _become_script(environment, logs):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)  # or a DataLoader would start a fork server of its own
    torch.set_num_threads(1)


def _rank(environment, logs, job, prepare):
    _become_script(environment, logs)
    if environment["RANK"] == "0" and not torch.cuda.device_count():
        from tests.support.estimates import fork_estimates  # which the tests' own process has no use for

        fork_estimates(job.config)
    if prepare:
        prepare(int(environment["RANK"]))
    sys.exit(run_rank(job))


def _script(environment, logs, function, arguments, results):
    """multiprocessing would skip the excepthook and the atexit handlers."""
    _become_script(environment, logs)
    try:
        torch.save(function(*arguments), results / environment.get("RANK", "0"))
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()


def _run_processes(target, arguments, ranks, logs, *, seconds=240, environment=None, context=CONTEXT):
    """Returns the exit status. `logs` name the files for stdout and stderr."""
    with local_rendezvous(ranks) if ranks else contextlib.nullcontext({0: {}}) as environments:
        inherited = os.environ | (environment or {})
        processes = [
            context.Process(target=target, args=(inherited | own, logs, *arguments)) for own in environments.values()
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
                assert time.monotonic() < deadline, f"The ranks hung.\n{Path(logs[0]).read_text()}"
                running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
                multiprocessing.connection.wait(running, timeout=1)
        finally:
            for process in processes:
                process.kill()
                process.join()
    assert failed or len(set(codes)) == 1
    return (failed or codes)[0]


def _run_ranks(job, ranks, logs, *, prepare=None, **options):
    # The libraries that the fork server has imported may have started CUDA, which does not survive a fork.
    on_gpus = job.config.backend.name == "cuda" and torch.cuda.device_count()
    context = multiprocessing.get_context("spawn") if on_gpus else CONTEXT
    return _run_processes(_rank, (job, prepare), ranks, logs, context=context, **options)


def run_function(function, ranks, *arguments, status=0, seconds=240, environment=None):
    """Calls `function` as torchrun would run a script, or as plain `python` would for `ranks=None`.

    As under torchrun, the first rank that fails ends the others.
    """
    with tempfile.NamedTemporaryFile("r") as log, tempfile.TemporaryDirectory() as folder:
        work = (function, arguments, Path(folder))
        found = _run_processes(_script, work, ranks, [log.name] * 2, seconds=seconds, environment=environment)
        output = log.read()
        assert found == status, output
        files = [Path(folder, str(rank)) for rank in range(ranks or 1)]
        return Script(output, [torch.load(file, weights_only=False) if file.exists() else None for file in files])


def run_job(job, ranks, *, prepare=None, status=0, seconds=240, environment=None):
    """`prepare(rank)` runs first in each rank: it is where a test plants a fault or a probe."""
    with tempfile.NamedTemporaryFile("r") as log:
        found = _run_ranks(job, ranks, [log.name] * 2, prepare=prepare, seconds=seconds, environment=environment)
        run = Run(found, log.read(), Path(job.config.output_dir))
    assert run.status == status, run.output
    return run


def launch_forked(arguments, ranks):
    """Takes the place of the launcher, under the fixture `forked_ranks`."""
    job = from_plain(Job, read_handed(arguments[-1])["work"])
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        status = _run_ranks(job, ranks, [stdout.name, stderr.name])
        os.write(1, stdout.read())
        os.write(2, stderr.read())
    return status


def sample(run, *settings, ranks=2, **options):
    """The images that the sharded models make from the newest checkpoint of a run."""
    saved = open_saved_run(run.folder, None, [parse(s) for s in (f"devices={ranks}", TRUST_CODE, *settings)], ["*"])
    with tempfile.TemporaryDirectory() as output:
        run_job(Job(saved.config, "sample", {"checkpoint": str(saved.checkpoint), "output": output}), ranks, **options)
        return [Image.open(file).copy() for file in sorted(Path(output).glob("*/0*.png"))]


def command(*arguments, status=0):
    """The command line, in this process. Its ranks are new Python processes, unless the test has `forked_ranks`."""
    with cached_files():
        assert cli.main([str(argument) for argument in arguments]) == status


def train(*settings, ranks=2, config_dir=CONF, **options):
    return run_job(Job(config_of(*settings, config_dir=config_dir)), ranks, **options)

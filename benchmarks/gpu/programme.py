"""The whole benchmark, in the order in which its results matter."""

import argparse
import functools
import platform
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import trainer
from benchmarks.gpu.clock import ON_GPU
from benchmarks.gpu.contender import compete
from benchmarks.gpu.heats import Contender, Race, form_heats
from benchmarks.gpu.jobs import Job, list_jobs
from benchmarks.gpu.marked_tests import run_marked_tests
from benchmarks.gpu.processes import Process
from benchmarks.gpu.random_weights import DEVICE
from benchmarks.gpu.results import PLAIN, STREAMING, TRAINER, Entry, Report
from trainer.distributed.devices import peak_flops, usable_cores
from trainer.settings import BackendConfig

_TESTS_SHARE = 0.2
_MOST_TEST_WORKERS = 8
_USABLE_MEMORY = 0.95
_TINY_GIGABYTES = 85  # an H100's, so that a tiny run has the same heats
_CLOSING_SECONDS = 5


def run(options: argparse.Namespace, deadline: float) -> bool:
    """Whether everything succeeded."""
    deadline -= _CLOSING_SECONDS
    report = Report(options.output, _setting(), peak_flops(DEVICE, BackendConfig(peak_tflops=options.peak_tflops)))
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        jobs = [job for job in list_jobs(folder, tiny=options.tiny) if not options.jobs or job.family in options.jobs]
        room = 0 if options.apart else _USABLE_MEMORY * (_device_gigabytes() or _TINY_GIGABYTES)
        # CUDA does not survive a fork. On a CPU, forking saves every process its imports.
        start = functools.partial(Process, start_method="spawn" if ON_GPU else "fork", logs=folder)
        with closing(Race(form_heats(_contenders(jobs), room), start)) as race, ThreadPoolExecutor(1) as background:
            prepared = [background.submit(job.prepare) for job in jobs]  # encoding the images takes 20 seconds
            if not options.skip_tests:
                workers = min(_MOST_TEST_WORKERS, usable_cores() // 2) if ON_GPU else 0
                report.add_tests(run_marked_tests(_TESTS_SHARE * (deadline - time.monotonic()), workers, folder))
            for preparation in prepared:
                preparation.result()
            for result in race.run(deadline):
                report.add(result)
    report.conclude()
    return report.succeeded


def _contenders(jobs: list[Job]) -> list[Contender]:
    """The eager ones come first: they take seconds, and the plain one counts the job's FLOPs."""

    def contender(job: Job, loop: str, gigabytes: float, *, tuned: bool) -> Contender:
        entry = Entry(job.name, job.per_device, job.resolution, loop, tuned)
        return Contender(entry, gigabytes, functools.partial(compete, job, loop, tuned))

    eager, tuned = [], []
    for job in jobs:
        eager += [contender(job, loop, job.gigabytes, tuned=False) for loop in (PLAIN, TRAINER)]
        if job.streamed_gigabytes:
            eager.append(contender(job, STREAMING, job.streamed_gigabytes, tuned=False))
        tuned += [contender(job, PLAIN, job.gigabytes, tuned=True), contender(job, TRAINER, job.card, tuned=True)]
    return eager + tuned


def _device_gigabytes() -> float | None:
    return round(torch.cuda.get_device_properties(DEVICE).total_memory / 1e9, 1) if ON_GPU else None


def _setting() -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": torch.cuda.get_device_name(DEVICE) if ON_GPU else "CPU",
        "device_gigabytes": _device_gigabytes(),
        "cores": usable_cores(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "trainer": trainer.__version__,
        **{library: version(library) for library in ("torch", "diffusers", "transformers", "peft")},
    }

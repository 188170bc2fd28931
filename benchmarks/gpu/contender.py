"""What runs in a contender's process. Importing this loads the libraries, before the contender's time starts."""

import functools
import importlib
from multiprocessing.connection import Connection

import torch

from benchmarks.gpu.clock import Clock
from benchmarks.gpu.jobs import Job
from benchmarks.gpu.plain_loop import run_plain_loop
from benchmarks.gpu.results import PLAIN, STREAMING
from benchmarks.gpu.trainer_run import run_trainer

for _loaded_lazily in (
    "torch._inductor.compile_fx",
    "torch.utils.tensorboard",
    "transformers.conversion_mapping",
    "transformers.models.t5.modeling_t5",
    "diffusers.models.unets.unet_2d_condition",
):
    importlib.import_module(_loaded_lazily)


def compete(job: Job, loop: str, tuned: bool, line: Connection) -> None:
    if job.tiny and job.family == "flux":
        torch.compiler.set_stance(force_backend="eager")
    elif job.tiny:
        torch.compiler.set_stance("force_eager")
    run = run_plain_loop if loop == PLAIN else functools.partial(run_trainer, streams=loop == STREAMING)
    run(job, Clock(line, job.folder / "device.lock", job.timed_steps), tuned=tuned)

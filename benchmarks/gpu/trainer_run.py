"""A job as `python -m trainer` trains it, as the one rank of a run."""

import math
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NoReturn

from benchmarks.gpu.clock import Clock
from benchmarks.gpu.jobs import LEARNING_RATE, LORA_RANK, MAX_GRAD_NORM, Job
from benchmarks.gpu.random_weights import DEVICE
from trainer import cli
from trainer.cli.launcher import local_rendezvous
from trainer.reporting.history import latest_rows
from trainer.reporting.run_folder import RunFolder
from trainer.training import fit


def settings_for(job: Job, *, tuned: bool) -> list[str]:
    settings = [*job.settings(devices=1), f"backend={DEVICE.type}", "precision=bf16", f"data.workers={job.workers}"]
    settings += [f"pipeline._target_={job.pipeline.__module__}.{job.pipeline.__name__}"]
    settings += [f"train.max_grad_norm={MAX_GRAD_NORM}", *(f"models.{name}.lr={LEARNING_RATE}" for name in job.trained)]
    settings += ["train.steps=1000000", "checkpoint.every=0", "backend.stall_seconds=86400"]
    if job.t5_tokens:
        settings += [f"pipeline.t5_tokens={job.t5_tokens}"]
    if job.lora:
        denoiser = f"models.{job.pipeline.denoiser}"
        settings += ["roles.denoiser=lora", "roles.text_encoders=frozen"]
        settings += [f"{denoiser}.lora.rank={LORA_RANK}"]
        settings += [] if tuned else [f"{denoiser}.activation_checkpointing=true"]
    if not tuned:
        return [*settings, "data.cache=false", "backend.tune=false"]
    # The defaults of a GPU, written out so that `--tiny` has them too. `auto` would take this benchmark's
    # random-weight families for a user's own code, and try less.
    settings += ["backend.tune=true"]
    return [*settings, "train.micro_batch_size=auto", "data.cache=auto", f"backend.memory_gb={job.card}"]


def run_trainer(job: Job, clock: Clock, *, tuned: bool, streams: bool) -> NoReturn:
    scratch, start_loading = tempfile.mkdtemp(dir=job.folder), fit.start_loading
    folder = RunFolder(f"{scratch}/run")

    def load_batches_by_the_clock(*args: Any, **kwargs: Any) -> Iterator[Any]:
        batches = start_loading(*args, **kwargs)
        for _ in clock.steps():
            yield next(batches)
        # Metrics are written some steps late, and a loss that is not finite is written as null.
        losses = [math.nan if row["loss"] is None else row["loss"] for row in latest_rows(folder.metrics)][::-1]
        clock.finish(loss=losses[-1] if losses else None, first_loss=losses[0] if losses else None)

    fit.start_loading, fit.tune = load_batches_by_the_clock, clock.taking_turns()(fit.tune)
    places = f"output_dir={folder.path}", f"data.cache_dir={scratch}/cache"
    streaming = [f"models.{job.pipeline.denoiser}.offload=true"] * streams
    with local_rendezvous(1) as environments:
        os.environ |= environments[0]
        sys.exit(cli.main([*settings_for(job, tuned=tuned), *streaming, *places]))

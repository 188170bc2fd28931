"""The peak that `plan` estimates, beside the peak that the allocator reports in a real run."""

import itertools
import json
import os
import subprocess
import sys
from typing import Any

import torch

from benchmarks.ranks import answer, on_ranks, read_order
from benchmarks.workloads import WORK, WORKLOADS

MID, MID_FLUX = WORKLOADS["mid"], WORKLOADS["mid-flux"]
_STEP = "training step"
_DEMO = ["+experiment=sd_unet_te", "train.batch_size=48", "sample.every=0"]
_HALF = [*_DEMO, "train.batch_size=8", "precision=bf16"]
_QUANTIZED = [*MID_FLUX.settings(1), "roles.denoiser=lora", "roles.text_encoders=frozen", "pipeline.t5_tokens=64"]
_QUANTIZED += ["data.cache=true", f"data.cache_dir={WORK / 'cache'}", "fsdp.activation_checkpointing=true"]
RUNS = {
    "mid Flux, NF4 LoRA, cached, checkpointing, 1 rank": (1, [*_QUANTIZED, "models.transformer.quantize=nf4"]),
    "mid Flux, int8 LoRA, cached, checkpointing, 1 rank": (1, [*_QUANTIZED, "models.transformer.quantize=int8"]),
    "mid, full, 2 ranks": (2, [*MID.settings(2), "precision=bf16"]),
    "miniature, bf16, 1 rank, accumulation": (1, [*_HALF, "train.micro_batch_size=4"]),
    "miniature, bf16, 1 rank, LoRA, checkpointing": (
        1,
        [*_HALF, "roles.denoiser=lora", "fsdp.activation_checkpointing=true"],
    ),
    "miniature, bf16, grad_op, 2 ranks, accumulation": (
        2,
        [*_HALF, "fsdp.strategy=grad_op", "train.micro_batch_size=2"],
    ),
    "miniature, replicate, 2 ranks, EMA": (
        2,
        [*_DEMO, "precision=fp32", "fsdp.strategy=replicate", "models.unet.ema=true"],
    ),
    "miniature, full, 2 ranks, prefetch": (2, [*_DEMO, "precision=fp32", "fsdp.prefetch=2"]),
    "miniature vae_gan, full, 2 ranks": (2, ["+experiment=vae_gan", "sample.every=0", "precision=fp32"]),
}


def measure_rank() -> None:
    from trainer.cli import main
    from trainer.training.step import Stepper

    Stepper.step = torch.profiler.record_function(_STEP)(Stepper.step)
    order = read_order()
    settings = [
        *order["settings"],
        "train.steps=3",
        "train.stop_at=2",
        "data.workers=0",
        f"output_dir={order['folder']}/run",
    ]
    if torch.cuda.is_available():
        assert main(settings) == 0
        return answer(torch.cuda.max_memory_allocated())
    with torch.profiler.profile(profile_memory=True) as profiler:
        assert main(settings) == 0
    answer(peak_of_steps(profiler.profiler.kineto_results.events()))


def peak_of_steps(events: list[Any]) -> int:
    """The profiler counts a mapped file as allocated: weight files before the steps, and the ranks' shared slots."""

    def spans(prefix: str) -> list[tuple[int, int]]:
        return sorted((event.start_ns(), event.end_ns()) for event in events if event.name().startswith(prefix))

    first, last, mappings = spans(_STEP)[0][0], spans(_STEP)[-1][1], spans("aten::from_file")
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    changes = [(at, size) for at, size in changes if not any(start <= at <= end for start, end in mappings)]
    totals = itertools.accumulate(size for _, size in changes)
    return max(total for (at, _), total in zip(changes, totals, strict=True) if first <= at <= last)


def compare(word: str = "") -> None:
    """Only the runs whose names hold `word`."""
    MID.prepare()
    MID_FLUX.prepare()
    print("| Run | Estimated MB | Measured MB | Error |\n|---|---|---|---|")
    for name, (devices, settings) in (run for run in RUNS.items() if word in run[0]):
        command = [sys.executable, "-m", "trainer", "plan", *settings, f"devices={devices}", "--json"]
        command += [] if torch.cuda.is_available() else ["backend=cpu"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as planning:
            peaks = on_ranks("benchmarks.plan_accuracy", devices, {"settings": settings})
            estimated = json.loads(planning.communicate()[0])["peak"]
        assert peaks
        print(f"| {name} | {estimated / 1e6:.1f} | {max(peaks) / 1e6:.1f} | {estimated / max(peaks) - 1:+.1%} |")


if __name__ == "__main__":
    measure_rank() if "RANK" in os.environ else compare(*sys.argv[1:])

"""A rank's activations for a sample of 8,192 tokens, alone and with `context_parallel=2`, beside `plan`'s estimate.

They are measured as all that the second step adds to the process's resident memory. That also counts gradients and
gathered weights, which are small here. torch's profiler would miss the tensors that gloo's threads free.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.long_run import memory
from benchmarks.ranks import answer, on_ranks, read_order
from benchmarks.workloads import WORK, WORKLOADS

WAN = WORKLOADS["mid-wan"]
_JOB = (
    *("+experiment=video", "pipeline=wan", f"pipeline.path={WAN.model}", "models.transformer.mode=frozen"),
    *("data.path=shapes:subject", "data.resolution=512", "data.frames=29", "train.batch_size=1", "sample.every=0"),
    *("data.default_caption=a toy", "data.cache=true", f"data.cache_dir={WORK / 'cache'}", "backend=cpu"),
)
_ADDED_BY_A_STEP = ("activations", "gradients", "gathered")
_RETURN_WHAT_IS_FREED = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def measure_rank() -> None:
    from trainer.cli import main
    from trainer.training.step import Stepper

    step, added = Stepper.step, []

    def measured_step(*arguments: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = memory("VmRSS")
        result = step(*arguments)
        added.append(memory("VmHWM") - before)
        return result

    Stepper.step = measured_step
    order = read_order()
    run = "train.steps=3", "train.stop_at=2", "data.workers=0", f"output_dir={order['folder']}/run"
    assert main([*order["settings"], *run]) == 0
    answer(added[-1])


def estimate(settings: list[str], devices: int) -> int:
    command = [sys.executable, "-m", "trainer", "plan", *settings, f"devices={devices}", "--json"]
    kinds = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["device"]
    return sum(kinds[kind] for kind in _ADDED_BY_A_STEP)


def compare() -> None:
    WAN.prepare()
    print("| Blocks | Degree | Measured MB | Of degree 1 | Estimated MB | Error |\n|---|---|---|---|---|---|")
    for blocks in ("recomputed", "kept"):
        measured = {}
        for degree in (1, 2):
            settings = [*_JOB, f"context_parallel={degree}", f"fsdp.activation_checkpointing={blocks == 'recomputed'}"]
            ranks = on_ranks("benchmarks.context_parallel", degree, {"settings": settings}, **_RETURN_WHAT_IS_FREED)
            assert ranks
            own = measured[degree] = max(ranks)
            estimated = estimate(settings, degree)
            figures = f"{own / 1e6:.0f} | {own / measured[1]:.2f} | {estimated / 1e6:.0f} | {estimated / own - 1:+.1%}"
            print(f"| {blocks} | {degree} | {figures} |", flush=True)


if __name__ == "__main__":
    measure_rank() if "RANK" in os.environ else compare()

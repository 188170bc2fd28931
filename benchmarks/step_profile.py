"""Where the time of a step on the mid workload goes, for each strategy, on two CPU ranks."""

import os
from collections import Counter
from collections.abc import Iterator
from statistics import mean
from typing import Any

from torch.profiler import profile, record_function

from benchmarks import bf16_kernels
from benchmarks.ranks import answer, on_ranks, read_order
from benchmarks.workloads import WORKLOADS

MID = WORKLOADS["mid"]
_STRATEGIES = ("full", "grad_op", "replicate")
_WARM_UP_STEPS, _STEPS = 2, 4
_COMPUTE, _WAIT, _REDUCE = "Forward and backward", "Waiting for the other rank", "Reducing gradients"
_GATHER, _CLIP, _OPTIMIZER = "Casting and gathering weights", "Norm and clip", "Optimizer"
# A span belongs to the first row whose key starts its name, or else to the row of the span around it.
_ROWS = {
    _COMPUTE: _COMPUTE,
    "FSDP::all_gather": _GATHER,
    _GATHER: _GATHER,
    "FSDP::post_backward_reduce": _REDUCE,
    _REDUCE: _REDUCE,
    "FSDP::": "The rest of FSDP's hooks",
    _WAIT: _WAIT,
    _CLIP: _CLIP,
    _OPTIMIZER: _OPTIMIZER,
}


def measure_rank() -> None:
    from trainer.cli import main
    from trainer.distributed.parallel_dims import ParallelDims
    from trainer.distributed.shared_memory import Exchange
    from trainer.optim.updater import Updater
    from trainer.sharding.replicas import Bucket, Replicas
    from trainer.training.step import Stepper

    for owner, name, span in (
        (Exchange, "_barrier", _WAIT),
        (ParallelDims, "total", _WAIT),
        (Bucket, "copies", _GATHER),
        (Bucket, "add_gradients", _REDUCE),
        (Replicas, "finish_gradients", _REDUCE),
        (Updater, "_own_square", _CLIP),
        (Updater, "clip", _CLIP),
        (Updater, "step", _OPTIMIZER),
    ):
        setattr(owner, name, record_function(span)(getattr(owner, name)))
    if bf16_kernels.are_needed():
        bf16_kernels.install()
    seconds: Counter[str] = Counter()

    def profiled_step(stepper: Stepper, batch: Any, step: Any = Stepper.step) -> Any:
        if stepper.progress.step < _WARM_UP_STEPS:
            return step(stepper, batch)
        with profile() as profiler, record_function(_COMPUTE):
            metrics = step(stepper, batch)
        for row, own in own_seconds(next(event for event in profiler.events() if event.name == _COMPUTE)):
            seconds[row] += own / _STEPS
        stepper._engine.world.barrier()  # reading the trace takes the ranks different times
        return metrics

    Stepper.step = profiled_step
    order = read_order()
    length = "train.steps=1000", "backend.tune=false", f"train.stop_at={_WARM_UP_STEPS + _STEPS}"
    assert main([*order["settings"], *length, "data.workers=0", f"output_dir={order['folder']}/run"]) == 0
    answer(seconds)


def own_seconds(event: Any, row: str = _COMPUTE) -> Iterator[tuple[str, float]]:
    row = next((found for start, found in _ROWS.items() if event.name.startswith(start)), row)
    yield row, event.self_cpu_time_total / 1e6
    for child in event.cpu_children:
        yield from own_seconds(child, row)


def compare() -> None:
    MID.prepare()
    columns = []
    for strategy in _STRATEGIES:
        settings = [*MID.settings(2), "precision=bf16", f"fsdp.strategy={strategy}"]
        ranks = on_ranks("benchmarks.step_profile", 2, {"settings": settings})
        assert ranks
        columns.append(ranks)
    print(f"| Seconds a step | {' | '.join(_STRATEGIES)} |\n|---{'|---' * len(_STRATEGIES)}|")
    for row in dict.fromkeys(_ROWS.values()):
        cells = [f"{mean(rank.get(row, 0) for rank in ranks):.2f}" for ranks in columns]
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    measure_rank() if "RANK" in os.environ else compare()

"""This trainer beside accelerate DDP, DeepSpeed ZeRO-2 and ZeRO-3, and a floor with no communication."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from benchmarks import bf16_kernels
from benchmarks.ranks import on_ranks
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Contender:
    peer: str | None = None
    settings: tuple[str, ...] = ()
    accumulation: int = 1
    speed_against: str | None = None
    memory_against: str | None = None


CONTENDERS = {
    "no communication": Contender("floor"),
    "accelerate DDP": Contender("ddp"),
    "DeepSpeed ZeRO-2": Contender("zero2"),
    "DeepSpeed ZeRO-3": Contender("zero3"),
    "full": Contender(None, ("fsdp.strategy=full",), 1, "DeepSpeed ZeRO-3", "accelerate DDP"),
    "grad_op": Contender(None, ("fsdp.strategy=grad_op",), 1, "DeepSpeed ZeRO-2", "DeepSpeed ZeRO-2"),
    "replicate": Contender(None, ("fsdp.strategy=replicate",), 1, "accelerate DDP", "accelerate DDP"),
    "accelerate DDP x4": Contender("ddp", accumulation=4),
    "grad_op x4": Contender(None, ("fsdp.strategy=grad_op",), 4, "accelerate DDP x4", "accelerate DDP x4"),
}


def run_once(contender: Contender, options: argparse.Namespace) -> tuple[float, float] | None:
    """The median seconds of the steps after the first, and the largest rank's peak bytes. None if it failed."""
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # DeepSpeed builds with ninja
    variables |= {} if torch.cuda.is_available() else {"DS_ACCELERATOR": "cpu"}
    steps = 1 + max(2, options.steps // contender.accumulation)
    order = vars(contender) | {"workload": options.workload, "steps": steps, "widen": options.widen}
    order["settings"] = [*contender.settings, *options.settings]
    if not (ranks := on_ranks("benchmarks.contender", options.devices, order, **variables)):
        return None
    return max(median(rank["seconds"][1:]) for rank in ranks), max(rank["bytes"] for rank in ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="further KEY=VALUE settings for this trainer")
    parser.add_argument("--workload", choices=WORKLOADS, default="mid")
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, default=3, help="each runs every contender once, so that noise is shared")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument(
        "--widen",
        action=argparse.BooleanOptionalAction,
        default=bf16_kernels.are_needed(),
        help="every contender computes bf16 products with fp32 kernels; the default on a CPU without bf16",
    )
    options = parser.parse_args()
    WORKLOADS[options.workload].prepare()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in options.only or CONTENDERS}
    for _ in range(options.rounds):
        for name, own in results.items():
            own += filter(None, [result := run_once(CONTENDERS[name], options)])
            print(f"{name}: {result}", file=sys.stderr)
    medians = {name: [median(column) for column in zip(*own, strict=True)] for name, own in results.items() if own}
    print("| | s a step (range) | GB a rank | Throughput | Memory |\n|---|---|---|---|---|")
    for name, own in results.items():
        if not own:
            print(f"| {name} | failed | | | |")
            continue
        (seconds, peak), contender = medians[name], CONTENDERS[name]
        speed, memory = contender.speed_against, contender.memory_against
        cells = [name, f"{seconds:.2f} ({min(own)[0]:.2f}-{max(own)[0]:.2f})", f"{peak / 1e9:.2f}"]
        cells.append(f"{medians[speed][0] / seconds:.2f}x {speed}" if speed in medians else "")
        cells.append(f"{peak / medians[memory][1]:.2f}x {memory}" if memory in medians else "")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

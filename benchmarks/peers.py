"""This trainer beside accelerate DDP, DeepSpeed ZeRO-2 and ZeRO-3, and a floor with no communication."""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import quantiles

import torch

from benchmarks import bf16_kernels
from benchmarks.ranks import Ranks
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Contender:
    peer: str | None = None
    settings: tuple[str, ...] = ()
    accumulation: int = 1
    speed_against: str | None = None
    memory_against: str | None = None
    tuned: bool = False


CONTENDERS = {
    "no communication": Contender("floor", speed_against="DeepSpeed ZeRO-3"),
    "accelerate DDP": Contender("ddp"),
    "accelerate DDP, tuned": Contender("ddp", (), 1, "accelerate DDP", "accelerate DDP", tuned=True),
    "DeepSpeed ZeRO-2": Contender("zero2"),
    "DeepSpeed ZeRO-2, tuned": Contender("zero2", (), 1, "DeepSpeed ZeRO-2", "DeepSpeed ZeRO-2", tuned=True),
    "DeepSpeed ZeRO-3": Contender("zero3"),
    "full": Contender(None, ("fsdp.strategy=full",), 1, "DeepSpeed ZeRO-3", "accelerate DDP"),
    "grad_op": Contender(None, ("fsdp.strategy=grad_op",), 1, "DeepSpeed ZeRO-2", "DeepSpeed ZeRO-2"),
    "replicate": Contender(None, ("fsdp.strategy=replicate",), 1, "accelerate DDP", "accelerate DDP"),
    "accelerate DDP x4": Contender("ddp", accumulation=4),
    "grad_op x4": Contender(None, ("fsdp.strategy=grad_op",), 4, "accelerate DDP x4", "accelerate DDP x4"),
}
_WARM_UP_STEPS = 2  # ZeRO-3 records its order in the first, and plans its prefetching in the second


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak: int = 0
    failed: bool = False


def start(contender: Contender, options: argparse.Namespace) -> Ranks:
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}  # DeepSpeed builds with ninja
    variables |= {} if torch.cuda.is_available() else {"DS_ACCELERATOR": "cpu"}
    order = vars(contender) | {"workload": options.workload, "precision": options.precision}
    order["widen"] = options.widen and options.precision == "bf16"
    order["settings"] = [*contender.settings, *options.settings]
    return Ranks("benchmarks.contender", options.devices, order, **variables)


def race(names: list[str], results: dict[str, Result], options: argparse.Namespace) -> None:
    """The contenders take one step each in turn, so that a change in the machine's speed reaches them all."""
    steps = max(2, options.steps // min(2, CONTENDERS[names[0]].accumulation))
    with ExitStack() as stack:
        running = {name: stack.enter_context(start(CONTENDERS[name], options)) for name in names}
        for step in range(_WARM_UP_STEPS + steps):
            for name, ranks in list(running.items()):
                if not (answers := ranks.take_turn()):
                    del running[name]
                    results[name].failed = True
                    continue
                seconds, peak = (max(answer[key] for answer in answers) for key in ("seconds", "bytes"))
                print(f"{name}, step {step + 1}: {seconds:.2f} s, {peak / 1e9:.2f} GB", file=sys.stderr)
                results[name].seconds += [seconds] if step >= _WARM_UP_STEPS else []
                results[name].peak = max(results[name].peak, peak)


def spread(values: list[float], unit: str = "") -> str:
    low, middle, high = quantiles(values, method="inclusive")
    return f"{middle:.2f}{unit} ({low:.2f}-{high:.2f})"


def row(name: str, results: dict[str, Result]) -> list[str]:
    timed = {name: result for name, result in results.items() if not result.failed}
    if name not in timed:
        return [name, "failed", "", "", ""]
    own, speed, memory = timed[name], CONTENDERS[name].speed_against, CONTENDERS[name].memory_against
    cells = [name, spread(own.seconds), f"{own.peak / 1e9:.2f}", "", ""]
    if speed in timed:
        ratios = [theirs / ours for theirs, ours in zip(timed[speed].seconds, own.seconds, strict=False)]
        cells[3] = f"{spread(ratios, 'x')} {speed}"
    if memory in timed:
        cells[4] = f"{own.peak / timed[memory].peak:.2f}x {memory}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="further KEY=VALUE settings for this trainer")
    parser.add_argument("--workload", choices=WORKLOADS, default="mid")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, help="how often each contender is started: 1, or 3 with --apart")
    parser.add_argument("--steps", type=int, default=24, help="timed in each round; half as many under accumulation")
    parser.add_argument(
        "--apart",
        action=argparse.BooleanOptionalAction,
        help="one contender in memory at a time; the default for the full-size workloads",
    )
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument(
        "--widen",
        action=argparse.BooleanOptionalAction,
        default=bf16_kernels.are_needed(),
        help="every contender computes bf16 products with fp32 kernels; the default on a CPU without bf16",
    )
    options = parser.parse_args()
    WORKLOADS[options.workload].prepare()
    apart = options.workload != "mid" if options.apart is None else options.apart
    results = {name: Result() for name in CONTENDERS if name in (options.only or CONTENDERS)}
    heats: dict[str, list[str]] = {}
    for name in results:
        heats.setdefault(name if apart else CONTENDERS[name].speed_against or name, []).append(name)
    for _ in range(options.rounds or (3 if apart else 1)):
        for names in heats.values():
            race(names, results, options)
    print("| | s a step | GB a rank | Throughput | Memory |\n|---|---|---|---|---|")
    for name in results:
        print(f"| {' | '.join(row(name, results))} |")


if __name__ == "__main__":
    main()

"""The host's cost of a step, which limits a GPU at ordinary batch sizes, beside loops written by hand.

The thin workload has every layer of Stable Diffusion 1.5 and almost no arithmetic. All contenders use one thread a
rank and gloo's own collectives, unless a row says otherwise.
"""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from benchmarks.peers import spread
from benchmarks.ranks import Ranks
from benchmarks.thin_contender import COUNTED_TURN, STEPS_A_TURN, THIN


@dataclass(frozen=True)
class Pair:
    ranks: int
    by_hand: str
    lora: bool = False
    settings: tuple[str, ...] = ()
    own_loop: bool = False
    """The loop by hand is raced against itself under `trainer.shard`."""
    shared_memory: bool = False


PAIRS = {
    "1 device": Pair(1, "plain"),
    "1 device, LoRA": Pair(1, "plain", lora=True),
    "2 ranks, `replicate`": Pair(2, "ddp", settings=("fsdp.strategy=replicate",)),
    "2 ranks, `full`": Pair(2, "fsdp2", settings=("fsdp.strategy=full",)),
    "`trainer.shard`, 1 device": Pair(1, "plain", own_loop=True),
    "`trainer.shard`, 2 ranks, `replicate`": Pair(2, "ddp", own_loop=True),
    "The same, with shared memory": Pair(2, "ddp", own_loop=True, shared_memory=True),
}
_NAMES = {"plain": "a plain loop", "ddp": "stock DDP", "fsdp2": "FSDP2 with a unit for each block"}


def race(pair: Pair, turns: int, settings: list[str]) -> list[str]:
    """The two take turns, so that a change in the machine's speed reaches both."""
    ours = {"by_hand": "shard" if pair.own_loop else None, "settings": [*pair.settings, *settings]}
    orders = [ours | {"shared_memory": pair.shared_memory}, {"by_hand": pair.by_hand}]
    with ExitStack() as stack:
        running = [
            stack.enter_context(
                Ranks("benchmarks.thin_contender", pair.ranks, order | {"lora": pair.lora}, OMP_NUM_THREADS="1")
            )
            for order in orders
        ]
        rounds = [[ranks.take_turn() for ranks in running] for _ in range(COUNTED_TURN + 1 + turns)]
    if not all(map(all, rounds)):
        raise SystemExit("A contender failed.")
    calls = [answers[0]["calls"] for answers in rounds[COUNTED_TURN]]
    timed = [[max(rank["seconds"] for rank in answers) for answers in both] for both in rounds[COUNTED_TURN + 1 :]]
    milliseconds = [f"{1000 * median(seconds):.0f}" for seconds in zip(*timed, strict=True)]
    ratio = spread([own / theirs for own, theirs in timed], "x")
    return [_NAMES[pair.by_hand], " / ".join(milliseconds), ratio, f"{calls[0]:,.0f} / {calls[1]:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="further KEY=VALUE settings for this trainer")
    parser.add_argument("--turns", type=int, default=15, help=f"timed turns of {STEPS_A_TURN} steps each")
    parser.add_argument("--only", action="append", choices=PAIRS)
    options = parser.parse_args()
    THIN.prepare()
    print("| This trainer | Beside | ms a step | Time | Python calls a step |\n|---|---|---|---|---|")
    for name in options.only or PAIRS:
        print(f"| {name} | {' | '.join(race(PAIRS[name], options.turns, options.settings))} |", flush=True)


if __name__ == "__main__":
    main()

"""A rank's memory for a sample of 8,192 tokens, alone and with `context_parallel=2`, beside `plan`'s estimate.

The activations are all that a step adds to what it finds. That counts gradients and gathered weights too, which are
small here.
"""

from benchmarks.plan_accuracy import estimate_and_measure
from benchmarks.workloads import WORK, WORKLOADS

WAN = WORKLOADS["mid-wan"]
_JOB = (
    *("+experiment=video", "pipeline=wan", f"pipeline.path={WAN.model}", "models.transformer.mode=frozen"),
    *("data.path=shapes:subject", "data.resolution=512", "data.frames=29", "train.batch_size=1", "sample.every=0"),
    *("data.default_caption=a toy", "data.cache=true", f"data.cache_dir={WORK / 'cache'}"),
)
_ADDED_BY_A_STEP = ("activations", "gradients", "gathered")


def main() -> None:
    WAN.prepare()
    print("| Blocks | Degree | Measured MB | Of degree 1 | Estimated MB | Error |\n|---|---|---|---|---|---|")
    for blocks in ("kept", "recomputed"):
        measured = {}
        for degree in (1, 2):
            layout = f"context_parallel={degree}", f"fsdp.activation_checkpointing={blocks == 'recomputed'}"
            plan, ranks = estimate_and_measure([*_JOB, *layout], degree)
            own = measured[degree] = max(rank["peak"] - rank["before"] for rank in ranks)
            estimated = sum(plan["device"][kind] for kind in _ADDED_BY_A_STEP)
            figures = f"{own / 1e6:.1f} | {own / measured[1]:.2f} | {estimated / 1e6:.1f} | {estimated / own - 1:+.1%}"
            print(f"| {blocks} | {degree} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

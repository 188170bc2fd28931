"""How long a checkpoint of the mid workload holds training up, in the background and not."""

import re
import tempfile
from statistics import median

import trainer
from benchmarks.workloads import WORKLOADS
from trainer.reporting.history import latest_rows

EVERY, SAVES = 4, 3

if __name__ == "__main__":
    WORKLOADS["mid"].prepare()
    last = EVERY * SAVES + 2
    for asynchronous in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            settings = f"checkpoint.asynchronous={asynchronous}", f"checkpoint.every={EVERY}", f"train.stop_at={last}"
            folder = trainer.train(*WORKLOADS["mid"].settings(2), *settings, "precision=bf16", f"output_dir={scratch}")
            held = [float(s) for s in re.findall(r"held training for ([\d.]+)", (folder / "train.log").read_text())][
                :SAVES
            ]
            seconds = {row["step"]: row["step_seconds"] for row in latest_rows(folder / "metrics.jsonl")}
        after, before = (median(seconds[EVERY * save + offset] for save in range(1, SAVES + 1)) for offset in (1, 0))
        print(f"{asynchronous=}: held {median(held):.2f} s {held}; step {before:.2f} s, next {after:.2f} s")

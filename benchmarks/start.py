"""The time from a command to the end of its first step, for a small job of one's own and for its plain script."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

_MODELS = """
import os
import time

import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def dataset():
    return list(torch.randn(64, 8, generator=torch.Generator().manual_seed(0)))


def stop_the_clock():
    os.write(1, b"\\nfirst step done\\n")
    time.sleep(600)
"""
_TASK = """
from dataclasses import dataclass

import toy_models
import trainer


@dataclass
class Reconstruction(trainer.Task):
    def dataset(self):
        return toy_models.dataset()

    def prepare(self, example, draws):
        return {"x": example}

    def loss(self, models, batch, phase):
        if self.step == 2:
            toy_models.stop_the_clock()
        return trainer.mean_per_sample((models["decoder"](models["encoder"](batch["x"])) - batch["x"]) ** 2)
"""
_PLAIN = """
import os

import torch
import toy_models

model, data, sampler = torch.nn.Sequential(toy_models.network(), toy_models.network()), toy_models.dataset(), None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    sampler = torch.utils.data.DistributedSampler(data)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for x in torch.utils.data.DataLoader(data, batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)), sampler=sampler):
    ((model(x) - x) ** 2).mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    toy_models.stop_the_clock()
"""


class Seconds(NamedTuple):
    wall: float
    cpu: float


def write_job(folder: Path) -> list[str]:
    """Returns the trainer's arguments for it."""
    for name, text in ("toy_models", _MODELS), ("toy_task", _TASK), ("toy_plain", _PLAIN):
        (folder / f"{name}.py").write_text(text)
    models = [
        f"+models.{name}={{_target_: toy_models.network, mode: train, lr: 1e-3}}" for name in ("encoder", "decoder")
    ]
    return ["--config-dir", str(folder), "+experiment=custom", "task._target_=toy_task.Reconstruction", *models]


def time_to_first_step(arguments: list[str], ranks: int) -> Seconds:
    """CPU seconds are those of the command and of all the processes that it has started."""
    started, output = time.perf_counter(), ""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = psutil.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, text=True
    )
    for line in command.stdout:
        output += line
        if output.count("first step done") == ranks:
            break
    else:
        raise SystemExit(f"The command ended before its first step:\n{output}")
    wall = time.perf_counter() - started
    processes = [command, *command.children(recursive=True)]
    cpu = sum(sum(process.cpu_times()[:4]) for process in processes)  # its own, and those of its ended children
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    command.communicate()
    return Seconds(wall, cpu)


def race(folder: Path, ranks: int, turns: int) -> list[str]:
    """The two take turns, so that a change in the machine's speed reaches both. The first turn warms the caches."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    plain_script = [*(torchrun if ranks > 1 else []), str(folder / "toy_plain.py")]
    job = ["-m", "trainer", *write_job(folder), f"devices={ranks}"]
    ours, plain = [], []
    for turn in range(1 + turns):
        ours.append(time_to_first_step([*job, f"output_dir={folder}/run-{ranks}-{turn}"], ranks))
        plain.append(time_to_first_step(plain_script, ranks))
    cells = [str(ranks)]
    for clock in Seconds._fields:
        own, other = (median(getattr(seconds, clock) for seconds in timed[1:]) for timed in (ours, plain))
        cells.append(f"{own:.1f} / {other:.1f} = {own / other:.2f}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--ranks", type=int, action="append", help="default: 1 and 2")
    options = parser.parse_args()
    print("| Ranks | Wall seconds, trainer / plain | CPU seconds, trainer / plain |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for ranks in options.ranks or (1, 2):
            print(f"| {' | '.join(race(Path(folder), ranks, options.turns))} |", flush=True)


if __name__ == "__main__":
    main()

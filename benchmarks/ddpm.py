"""A pretrained DDPM's fine-tuning, tuned, beside a loop written with diffusers and beside each fast path on its own.

The loop is plain on one device, and under accelerate's DDP on two ranks. All contenders read the same files, and use
fp32, fused AdamW and a clip.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image

from benchmarks.contender import ON_GPU, adamw, run_trainer, timed_turns
from benchmarks.peers import spread
from benchmarks.ranks import Ranks, read_order
from benchmarks.workloads import Workload
from trainer.data.images import to_tensor

MODEL = "google/ddpm-cifar10-32"
BATCH_SIZE = 4  # over all ranks, as in examples/photos
IMAGES = Workload("ddpm", "ddpm", resolution=32, per_device=BATCH_SIZE)
TUNED, BY_HAND = "tuned", "by hand"
SETTINGS = {
    TUNED: ["backend.tune=true"],
    BY_HAND: None,
    "eager": [],
    "channels-last": ["backend.channels_last=true"],
    "compile": ["fsdp.compile=true"],
}
_WARM_UP_STEPS = 2


def run_by_hand(turns: Iterator[None]) -> None:
    accelerator = Accelerator(cpu=not ON_GPU)
    unet, scheduler = UNet2DModel.from_pretrained(MODEL).train(), DDPMScheduler.from_pretrained(MODEL)
    unet, optimizer = accelerator.prepare(unet, adamw(unet.to(accelerator.device)))
    files = sorted(IMAGES.data.glob("*.png"))
    for _ in turns:
        chosen = torch.randint(len(files), (BATCH_SIZE // accelerator.num_processes,))
        pixels = torch.stack([to_tensor(Image.open(files[index])) for index in chosen]).to(accelerator.device)
        noise, timesteps = torch.randn_like(pixels), torch.randint(1000, (len(pixels),), device=accelerator.device)
        prediction = unet(scheduler.add_noise(pixels, noise, timesteps), timesteps).sample
        accelerator.backward(torch.nn.functional.mse_loss(prediction, noise))
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def one_rank() -> None:
    order, turns = read_order(), timed_turns(imports=0)
    if order["settings"] is None:
        if os.environ["WORLD_SIZE"] == "1":  # the turns need a group, and accelerate makes none for one process
            torch.distributed.init_process_group("gloo")
        return run_by_hand(turns)
    job = ["+experiment=sd_unet_te", "pipeline=ddpm", f"data.path={IMAGES.data}", f"train.batch_size={BATCH_SIZE}"]
    job += ["sample.every=0", "precision=fp32", "fsdp.strategy=replicate", *order["settings"]]
    run_trainer(job, Path(order["folder"], "run"), turns)


def race(devices: int, steps: int) -> None:
    """The contenders start one after another, so that the tuner has the machine to itself. Then they take turns."""
    with ExitStack() as stack:
        running = {}
        for name, settings in SETTINGS.items():
            running[name] = stack.enter_context(Ranks("benchmarks.ddpm", devices, {"settings": settings}))
            if not all(running[name].take_turn() for _ in range(_WARM_UP_STEPS)):
                raise SystemExit(f"'{name}' failed.")
        turns = [{name: ranks.take_turn() for name, ranks in running.items()} for _ in range(steps)]
        print(*(line for line in running[TUNED].log.splitlines() if line.startswith("Tuned")), sep="\n")
    seconds = {name: [max(rank["seconds"] for rank in turn[name]) for turn in turns] for name in SETTINGS}
    print(f"| {devices} rank(s) | s a step | The tuned run's throughput beside it |\n|---|---|---|")
    for name, own in seconds.items():
        ratios = [theirs / tuned for theirs, tuned in zip(own, seconds[TUNED], strict=True)]
        print(f"| {name} | {median(own):.2f} | {'' if name == TUNED else spread(ratios, 'x')} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    IMAGES.write_images()
    for devices in options.devices:
        race(devices, options.steps)


if __name__ == "__main__":
    sys.exit(one_rank() if "RANK" in os.environ else main())

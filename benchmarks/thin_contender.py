"""One rank of one contender on the thin workload, under torchrun: this trainer, or a loop written by hand."""

import cProfile
import itertools
import os
import pstats
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from diffusers import AutoencoderKL, DDPMScheduler
from torch import nn
from torch.distributed.fsdp import fully_shard

import trainer
from benchmarks.contender import Trained, adamw, run_trainer
from benchmarks.ranks import answer, read_order, wait_for_turn
from benchmarks.workloads import WORKLOADS
from trainer.families.components import CLIP_TRAITS
from trainer.families.stable_diffusion import UNET_TRAITS

THIN = WORKLOADS["thin"]
STEPS_A_TURN = 7  # the trainer reads its metrics once in so many steps
COUNTED_TURN = 1
_LORA_RANK = 16


def timed_steps() -> Iterator[None]:
    """A step is everything between two items. One turn counts Python calls, and is not timed."""
    for turn in itertools.count():
        goes_on = wait_for_turn(turn)
        dist.barrier()
        if not goes_on:
            os._exit(0)
        profile, started = cProfile.Profile(), time.perf_counter()
        if turn == COUNTED_TURN:
            profile.enable()
        yield from itertools.repeat(None, STEPS_A_TURN)
        profile.disable()
        seconds, calls = time.perf_counter() - started, pstats.Stats(profile).total_calls if turn == COUNTED_TURN else 0
        answer({"seconds": seconds / STEPS_A_TURN, "calls": calls / STEPS_A_TURN}, turn)


def add_lora(model: Trained) -> None:
    for part, traits in ((model.unet, UNET_TRAITS), (model.first, CLIP_TRAITS)):
        peft.inject_adapter_in_model(peft.LoraConfig(r=_LORA_RANK, target_modules=list(traits.lora_targets)), part)


def shard_each_block(model: Trained) -> nn.Module:
    for part, traits in ((model.unet, UNET_TRAITS), (model.first, CLIP_TRAITS)):
        for module in part.modules():
            if type(module).__name__ in traits.block_classes:
                fully_shard(module)
        fully_shard(part)
    return fully_shard(model)


def run_by_hand(kind: str, *, lora: bool, shared_memory: bool) -> None:
    """Its batch is ready in memory and it logs nothing, while the trainer reads files and writes its metrics."""
    dist.init_process_group("gloo")
    model = Trained(THIN.model)
    if lora:
        add_lora(model)
    vae, scheduler = AutoencoderKL.from_pretrained(THIN.model / "vae").requires_grad_(False), DDPMScheduler()
    sharded = None
    if kind == "shard":
        models = {"unet": model.unet, "text_encoder": model.first, "vae": vae}
        sharded = trainer.shard(models, strategy="replicate", shared_memory=shared_memory)
    wrap = {"ddp": nn.parallel.DistributedDataParallel, "fsdp2": shard_each_block}.get(kind, lambda same: same)
    wrapped, optimizer = wrap(model), adamw(model)
    trained = optimizer.param_groups[0]["params"]
    pixels, ids = torch.rand(1, 3, THIN.resolution, THIN.resolution), torch.randint(500, (1, 77))
    for _ in timed_steps():
        latents = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (1,))
        loss = wrapped(scheduler.add_noise(latents, noise, timesteps), timesteps, ids, noise)
        if sharded:
            sharded.backward(loss)
            sharded.step(optimizer, max_grad_norm=1.0)
        else:
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()


def main() -> None:
    order = read_order()
    if order["by_hand"]:
        return run_by_hand(order["by_hand"], lora=order["lora"], shared_memory=order.get("shared_memory", False))
    settings = [*THIN.settings(int(os.environ["WORLD_SIZE"])), "backend=cpu", "backend.shared_memory=false"]
    settings += ["roles.denoiser=lora", "roles.text_encoders=lora"] if order["lora"] else []
    run_trainer([*settings, "precision=fp32", *order["settings"]], Path(order["folder"], "run"), timed_steps())


if __name__ == "__main__":
    sys.exit(main())

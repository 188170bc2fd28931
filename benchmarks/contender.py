"""One rank of one contender, under torchrun: this trainer, or a peer on the same models, data and precision."""

import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from PIL import Image
from torch import nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from benchmarks import bf16_kernels
from benchmarks.ranks import answer, read_order, wait_for_turn
from benchmarks.workloads import WORKLOADS, Workload
from trainer.data.images import to_tensor
from trainer.distributed.devices import peak_memory_bytes
from trainer.sharding.precision import TORCH_DTYPES

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
MicroStep = Callable[[tuple[torch.Tensor, ...], bool], None]
"""Takes a micro-batch, and whether it is the last of its step."""


class Trained(nn.Module):
    """The trained models as one module, which is the only way that the peers take several."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.unet = UNet2DConditionModel.from_pretrained(folder / "unet")
        self.first = CLIPTextModel.from_pretrained(folder / "text_encoder")
        second = folder / "text_encoder_2"
        self.second = CLIPTextModelWithProjection.from_pretrained(second) if second.is_dir() else None
        if self.second:  # SDXL never reads these, and DDP waits for a gradient of all that is trained
            self.first.encoder.layers[-1].requires_grad_(False)
            self.first.final_layer_norm.requires_grad_(False)
        self.train()

    def forward(
        self, noisy: torch.Tensor, timesteps: torch.Tensor, ids: torch.Tensor, noise: torch.Tensor
    ) -> torch.Tensor:
        if self.second:
            outputs = [encoder(ids, output_hidden_states=True) for encoder in (self.first, self.second)]
            text = torch.cat([output.hidden_states[-2] for output in outputs], -1)
            added = {"text_embeds": outputs[1].text_embeds, "time_ids": noise.new_zeros(len(ids), 6)}
        else:
            text, added = self.first(ids)[0], None
        return (
            (self.unet(noisy, timesteps, text, added_cond_kwargs=added).sample.float() - noise.float()).square().mean()
        )


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def with_accelerate(
    model: nn.Module, accumulation: int, precision: str, *, communicates: bool, tuned: bool
) -> MicroStep:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    options = DistributedDataParallelKwargs(gradient_as_bucket_view=tuned)
    accelerator = Accelerator(
        mixed_precision="no" if precision == "fp32" else precision, cpu=not ON_GPU, kwargs_handlers=[options]
    )
    optimizer = adamw(model.to(DEVICE))
    if communicates:
        model, optimizer = accelerator.prepare(model, optimizer)

    def micro_step(batch: tuple[torch.Tensor, ...], last: bool) -> None:
        with nullcontext() if last or not communicates else accelerator.no_sync(model):
            with accelerator.autocast():
                loss = model(*batch) / accumulation
            accelerator.backward(loss)
        if last:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return micro_step


def with_deepspeed(
    model: nn.Module, accumulation: int, precision: str, rows: int, stage: int, *, tuned: bool
) -> MicroStep:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage}
        | ({"reduce_bucket_size": 10**7, "overlap_comm": ON_GPU} if tuned else {}),
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(model.to(DEVICE)), config=config)[0]

    def micro_step(batch: tuple[torch.Tensor, ...], last: bool) -> None:
        engine.backward(engine(*batch))
        engine.step()

    return micro_step


def run_peer(
    name: str, workload: Workload, accumulation: int, precision: str, turns: Iterator[None], *, tuned: bool
) -> None:
    model, rows = Trained(workload.model), workload.per_device
    if name.startswith("zero"):
        micro_step = with_deepspeed(model, accumulation, precision, rows, int(name[-1]), tuned=tuned)
    else:
        micro_step = with_accelerate(model, accumulation, precision, communicates=name == "ddp", tuned=tuned)
    vae = (
        AutoencoderKL.from_pretrained(workload.model / "vae").to(DEVICE, TORCH_DTYPES[precision]).requires_grad_(False)
    )
    tokenizer, scheduler = CLIPTokenizer.from_pretrained(workload.model / "tokenizer"), DDPMScheduler()
    files = sorted(workload.data.glob("*.png"))
    for _ in turns:
        for number in range(1, accumulation + 1):
            chosen = [files[index] for index in torch.randint(len(files), (rows,))]
            pixels = torch.stack([to_tensor(Image.open(file)) for file in chosen]).to(DEVICE, TORCH_DTYPES[precision])
            ids = tokenizer(
                [f.with_suffix(".txt").read_text() for f in chosen], padding="max_length", return_tensors="pt"
            ).input_ids
            latents = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
            noise, timesteps = torch.randn_like(latents), torch.randint(1000, (rows,), device=DEVICE)
            micro_step(
                (scheduler.add_noise(latents, noise, timesteps), timesteps, ids.to(DEVICE), noise),
                number == accumulation,
            )


def run_trainer(settings: list[str], folder: Path, turns: Iterator[None]) -> None:
    from trainer.cli import main
    from trainer.training import fit

    def load_batches_in_turns(*arguments: Any, load: Callable[..., Iterator] = fit.start_loading) -> Iterator:
        return (batch for _, batch in zip(turns, load(*arguments), strict=False))

    fit.start_loading = load_batches_in_turns
    endless = "train.steps=1000000", "checkpoint.every=0", "backend.stall_seconds=86400"
    sys.exit(main(["backend.tune=false", *settings, *endless, "data.workers=0", f"output_dir={folder}"]))


def timed_turns(imports: int) -> Iterator[None]:
    """One clock for all contenders: a step is everything between two items. After the last, the process exits."""
    for turn in itertools.count():
        goes_on = wait_for_turn(turn)
        dist.barrier()
        if not goes_on:
            os._exit(0)
        if ON_GPU:  # the peers load whole models before they partition them
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        yield
        if ON_GPU:
            torch.cuda.synchronize()
        answer({"seconds": time.perf_counter() - started, "bytes": peak_memory_bytes(DEVICE) - imports}, turn)


def main() -> None:
    order = read_order()
    name, workload, folder = order["peer"], WORKLOADS[order["workload"]], Path(order["folder"])
    own = ["deepspeed"] if name and name.startswith("zero") else ["accelerate"] if name else ["trainer.cli.train"]
    for module in [*own, "torch.utils.tensorboard"]:
        importlib.import_module(module)
    if order["widen"]:
        bf16_kernels.install()
    turns = timed_turns(imports=0 if ON_GPU else psutil.Process().memory_info().rss)
    if name:
        run_peer(name, workload, order["accumulation"], order["precision"], turns, tuned=order["tuned"])
    else:
        settings = workload.settings(int(os.environ["WORLD_SIZE"]), order["accumulation"])
        run_trainer([*settings, f"precision={order['precision']}", *order["settings"]], folder / "run", turns)


if __name__ == "__main__":
    main()

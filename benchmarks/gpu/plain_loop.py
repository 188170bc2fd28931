"""A job as diffusers' example scripts train it, without accelerate's wrappers."""

import itertools
from typing import Any, NoReturn

import numpy as np
import peft
import torch
from diffusers import AutoencoderKL, DDPMScheduler, FlowMatchEulerDiscreteScheduler, FluxPipeline
from diffusers.training_utils import cast_training_params
from PIL import Image
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, RandomSampler, default_collate
from transformers import CLIPTokenizer

from benchmarks.gpu.clock import ON_GPU, Clock
from benchmarks.gpu.jobs import LEARNING_RATE, LORA_RANK, MAX_GRAD_NORM, Job
from benchmarks.gpu.random_weights import DEVICE, random_weight
from benchmarks.workloads import architecture
from trainer.data.images import to_tensor
from trainer.data.loader import Batch
from trainer.data.order import Group, Order
from trainer.families.noise_schedule import FlowSchedule
from trainer.models.hub import Location
from trainer.models.pretrained import SPECS
from trainer.seeding import Draws
from trainer.sharding.modules import move_buffers, replace_parameters
from trainer.training.passes import FlopCounter

_ENDLESS = 1_000_000  # samples in an epoch, so that none ends and restarts the workers


class Images(Dataset):
    def __init__(self, job: Job) -> None:
        self._files = sorted(job.data.glob("*.png"))
        self._tokenizer = CLIPTokenizer.from_pretrained(job.model / "tokenizer")  # a skeleton's are all alike
        self._lengths = dict.fromkeys(job.pipeline.text_encoders, self._tokenizer.model_max_length)
        if job.t5_tokens:
            self._lengths["text_encoder_2"] = job.t5_tokens

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Batch:
        file = self._files[index]
        caption = file.with_suffix(".txt").read_text()
        return {"pixels": to_tensor(Image.open(file))} | {
            encoder: torch.tensor(self._tokenizer(caption, padding="max_length", max_length=length).input_ids)
            for encoder, length in self._lengths.items()
        }


def trainers_first_batch(job: Job, images: Images) -> Batch:
    """With the trainer's noise and timesteps, so that the first losses show whether both loops do the same work."""
    vae = AutoencoderKL.load_config(job.model / "vae")
    side = job.resolution // 2 ** (len(vae["block_out_channels"]) - 1)
    shape = vae.get("latent_channels", 4), side, side
    order = Order([Group(np.arange(len(images)), len(images))], job.per_device, seed=0)
    rows = []
    for slot in next(order.batches()):
        draws = Draws(0, slot.position)
        if job.family == "flux":
            schedule = FlowSchedule(FlowMatchEulerDiscreteScheduler.from_pretrained(job.model / "scheduler"))
            level = {"sigmas": schedule.draw(draws, shape)["timestep"] / 1000}
        else:
            level = {"timesteps": torch.tensor(draws.below("timestep", 1000))}
        noises = {"latent_noise": draws.normal("latent", shape), "noise": draws.normal("noise", shape)}
        rows.append(images[slot.index] | level | {key: noise.bfloat16() for key, noise in noises.items()})
    return default_collate(rows)


def build_model(job: Job, name: str) -> nn.Module:
    library, class_name, _ = architecture(job.family)[name]
    traits, is_trained = job.pipeline.traits[name], name in job.trained
    model: Any = SPECS[library](class_name, Location("model", str(job.model)), name, None, traits).build_empty()
    trains_whole = is_trained and not job.lora
    dtype = torch.float32 if trains_whole else torch.bfloat16
    weights = {
        empty: nn.Parameter(random_weight(path, empty.shape).to(dtype), requires_grad=trains_whole)
        for path, empty in model.named_parameters()
    }
    replace_parameters(model, weights)
    move_buffers(model, DEVICE)
    if is_trained and job.lora:
        model.add_adapter(peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=list(traits.lora_targets)))
        cast_training_params(model, torch.float32)
        model.enable_gradient_checkpointing()
    return model.train(is_trained)


def tune(job: Job, models: dict[str, nn.Module]) -> None:
    """Compiles the blocks that the trainer does. diffusers' `compile_repeated_blocks` would leave out the ResNets."""
    torch.backends.cudnn.benchmark = True
    # Each width of a block is a version of its own, and past the limit they would quietly run uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    for name, model in models.items():
        model.to(memory_format=torch.channels_last)
        for block in model.modules() if name in job.compiled else ():
            if type(block).__name__ in job.pipeline.traits[name].block_classes:
                block.compile(dynamic=False)


class Objective:
    """Only the trained models run under autocast, as under accelerate. The frozen ones are bf16 throughout."""

    def __init__(self, job: Job, models: dict[str, Any]) -> None:
        self._job, self._models = job, models
        if job.family != "flux":
            self._scheduler = DDPMScheduler.from_pretrained(job.model / "scheduler")

    def __call__(self, on_host: Batch) -> torch.Tensor:
        batch = {key: value.to(DEVICE, non_blocking=True) for key, value in on_host.items()}
        vae = self._models["vae"]
        posterior = vae.encode(batch["pixels"].bfloat16()).latent_dist
        batch = self._draw(posterior.mean) | batch
        latents = posterior.mean + posterior.std * batch["latent_noise"]
        latents = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
        predict = self._velocity if self._job.family == "flux" else self._noise
        prediction, target = predict(latents, batch["noise"], batch)
        return mse_loss(prediction.float(), target.float())

    def _draw(self, latents: torch.Tensor) -> Batch:
        noises = {"latent_noise": torch.randn_like(latents), "noise": torch.randn_like(latents)}
        if self._job.family == "flux":
            return noises | {"sigmas": torch.randn(len(latents), device=DEVICE).sigmoid()}
        return noises | {"timesteps": torch.randint(len(self._scheduler), (len(latents),), device=DEVICE)}

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=name in self._job.trained):
            return self._models[name](*args, **kwargs)

    def _noise(self, latents: torch.Tensor, noise: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        if self._job.family == "sdxl":
            encoders = self._job.pipeline.text_encoders
            outputs = [self._call(name, batch[name], output_hidden_states=True) for name in encoders]
            text = torch.cat([output.hidden_states[-2] for output in outputs], -1)
            sizes = latents.new_full((len(latents), 6), self._job.resolution)
            sizes[:, 2:4] = 0  # the crop
            added = {"text_embeds": outputs[1].text_embeds, "time_ids": sizes}
        else:
            text, added = self._call("text_encoder", batch["text_encoder"])[0], None
        timesteps = batch["timesteps"]
        noisy = self._scheduler.add_noise(latents, noise, timesteps)
        return self._call("unet", noisy, timesteps, text, added_cond_kwargs=added).sample, noise

    def _velocity(self, latents: torch.Tensor, noise: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        rows, _, height, width = latents.shape
        sigmas = batch["sigmas"]
        noisy = torch.lerp(latents, noise, sigmas.to(latents.dtype)[:, None, None, None])
        text = self._call("text_encoder_2", batch["text_encoder_2"])[0]
        prediction = self._call(
            "transformer",
            FluxPipeline._pack_latents(noisy, *noisy.shape),
            encoder_hidden_states=text,
            pooled_projections=self._call("text_encoder", batch["text_encoder"]).pooler_output,
            timestep=sigmas,
            guidance=torch.ones_like(sigmas),
            img_ids=FluxPipeline._prepare_latent_image_ids(rows, height // 2, width // 2, DEVICE, latents.dtype),
            txt_ids=text.new_zeros(text.shape[1], 3),
        ).sample
        return prediction, FluxPipeline._pack_latents(noise - latents, *latents.shape)


def run_plain_loop(job: Job, clock: Clock, *, tuned: bool) -> NoReturn:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    images = Images(job)
    loader = DataLoader(
        images,
        job.per_device,
        sampler=RandomSampler(images, replacement=True, num_samples=_ENDLESS),
        num_workers=job.workers,
        multiprocessing_context="fork",
        pin_memory=ON_GPU,
    )
    first_batch = trainers_first_batch(job, images)
    batches = itertools.chain([first_batch], iter(loader))
    models = {name: build_model(job, name) for name in job.pipeline.traits}
    objective, counter = Objective(job, models), FlopCounter()
    if tuned:
        tune(job, models)
    else:
        with counter:
            objective(first_batch)
    trained = [parameter for model in models.values() for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)
    losses = []
    for _ in clock.steps():
        loss = objective(next(batches))
        loss.backward()
        nn.utils.clip_grad_norm_(trained, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    clock.finish(loss=losses[-1], first_loss=losses[0], flops_per_sample=counter.total / job.per_device or None)

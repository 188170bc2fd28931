"""From noise to latents with the stock scheduler. It runs on the host, so that no device changes the result."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainer.errors import InputError


def sample_latents(
    scheduler: Any,
    steps: int,
    options: dict[str, Any],
    shape: tuple[int, ...],
    seeds: Sequence[int],
    predict: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """`predict` takes noisy latents and one timestep. `options` are for `set_timesteps`."""
    scheduler = type(scheduler).from_config(scheduler.config)  # it keeps state from step to step
    scheduler.set_timesteps(steps, **options)
    if not scheduler.timesteps.isfinite().all():  # as `shift_terminal` makes a single one
        raise InputError(f"This model's scheduler cannot take sample.steps={steps}. Set more.")
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    step_options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    latents = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
    latents = latents * getattr(scheduler, "init_noise_sigma", 1.0)
    scale_input = getattr(scheduler, "scale_model_input", lambda sample, timestep: sample)
    for timestep in scheduler.timesteps:
        prediction = predict(scale_input(latents, timestep), timestep)
        latents = scheduler.step(prediction, timestep, latents, **step_options).prev_sample
    return latents

"""How latents are noised for training, what the denoiser is to predict, and how a sample removes the noise."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
import torch

from trainer.data.loader import Batch
from trainer.errors import InputError, RunError
from trainer.families.codec import kept_on
from trainer.families.components import check_fields
from trainer.models import internals
from trainer.models.pretrained import library_class
from trainer.seeding import Draws

NoiseLevel = Batch | torch.Tensor
"""A batch that holds what `draw` gave for each sample, or a timestep for each sample."""
_PREDICTIONS = ("epsilon", "v_prediction")


class NoiseSchedule(ABC):
    """The denoiser's input and its target are both a weighted sum of the clean latents and the noise.

    A noise level holds the two pairs of weights, `input_mix` and `target_mix`. So the methods below are the same for
    noise, v and flow prediction. All but `draw` work on batches on any device, and read nothing back from it.
    """

    samplers: ClassVar[tuple[str, ...]] = ()
    """The stock schedulers that sample a model trained on this schedule, less the word `Scheduler`."""
    takes_min_snr: ClassVar[bool] = False
    few_step: tuple[str, dict[str, Any]] | None = None
    """The name of the class of `few_step_scheduler`, and its settings."""
    limits: tuple[int, int] | None = None
    """See `between`."""

    def __init__(self, scheduler: Any) -> None:
        self.config = scheduler.config
        self._grids: dict[tuple[int, tuple[int, ...]], torch.Tensor] = {}

    @classmethod
    def is_of(cls, scheduler: Any) -> bool:
        return any(kind.__name__.removesuffix("Scheduler") in cls.samplers for kind in type(scheduler).__mro__)

    @abstractmethod
    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        """For a task's `prepare`: one sample's `timestep`, `input_mix`, `target_mix` and `loss_weight`."""

    @abstractmethod
    def at(self, timesteps: torch.Tensor) -> Batch:
        """The `timestep`, `input_mix` and `target_mix` of given timesteps."""

    def _drawn(self, timestep: torch.Tensor, loss_weight: float = 1.0) -> Batch:
        level = {key: value[0] for key, value in self.at(timestep[None]).items()}
        return level | {"loss_weight": torch.tensor(loss_weight)}

    def between(self, low: int, high: int | None) -> Self:
        """A copy that draws from `low` to below `high`, where 0 is clean and `num_train_timesteps` is noise."""
        if self.draw.__module__ != __name__:
            raise InputError("task.min_timestep and task.max_timestep do not apply to a family that draws its own.")
        most = self.config.num_train_timesteps
        if not low < (high or most) <= most:
            raise InputError(f"task.min_timestep={low} must be below task.max_timestep, which is at most {most}.")
        narrowed = copy.copy(self)
        narrowed.limits = low, high or most
        return narrowed

    def share_of_draws(self) -> float:
        """Of the family's whole distribution, what lies within the limits."""
        raise NotImplementedError(f"{type(self).__name__} cannot be divided between experts.")

    def sampler_options(self, shape: tuple[int, ...], steps: int) -> dict[str, Any]:
        """For the scheduler's `set_timesteps`."""
        return {}

    def few_step_scheduler(self) -> Any:
        """The stock one for a distilled model: each step predicts the clean latents and adds fresh noise to them."""
        if not self.few_step:
            raise InputError(
                "No stock scheduler samples this model in few steps. It needs DDPM's noise levels or a flow."
            )
        name, changes = self.few_step
        kind = library_class("diffusers", name)
        # `from_config` would put the new class's defaults in place of those that the old one had filled in.
        known = inspect.signature(kind).parameters
        return kind(**{key: value for key, value in self.config.items() if key in known} | changes)

    def timesteps(self, steps: int, shape: tuple[int, ...]) -> torch.Tensor:
        """On the host: those of `few_step_scheduler` for latents of this shape, from the noisiest."""
        if (steps, shape) not in self._grids:
            scheduler = self.few_step_scheduler()
            if steps > (most := scheduler.config.get("original_inference_steps", steps)):
                raise InputError(
                    f"{type(scheduler).__name__} takes at most {most} steps, not {steps}. "
                    "Lower sample.steps or task.solver_steps."
                )
            scheduler.set_timesteps(steps, **self.sampler_options(shape, steps))
            self._grids[steps, shape] = scheduler.timesteps
        return self._grids[steps, shape].clone()

    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, level: NoiseLevel) -> torch.Tensor:
        """The denoiser's input."""
        if latents.ndim == noise.ndim == 5 and latents.shape[2] != noise.shape[2]:  # one frame would be broadcast
            raise RunError("The noise has other frames than the latents. Take its shape from codec.shape_of(example).")
        of_latents, of_noise = self._weights(level, "input_mix", latents)
        return of_latents * latents + of_noise * noise

    def target(self, latents: torch.Tensor, noise: torch.Tensor, level: NoiseLevel) -> torch.Tensor:
        """What the denoiser should make of `add_noise`."""
        of_latents, of_noise = self._weights(level, "target_mix", latents)
        return of_latents * latents + of_noise * noise

    def clean_latents(self, prediction: torch.Tensor, noisy: torch.Tensor, level: NoiseLevel) -> torch.Tensor:
        """The latents (x0) that a prediction implies."""
        return self._unmix(prediction, noisy, level)[0]

    def predicted_noise(self, prediction: torch.Tensor, noisy: torch.Tensor, level: NoiseLevel) -> torch.Tensor:
        """The noise (epsilon) that a prediction implies."""
        return self._unmix(prediction, noisy, level)[1]

    def solver_step(
        self, prediction: torch.Tensor, noisy: torch.Tensor, level: NoiseLevel, next_level: NoiseLevel
    ) -> torch.Tensor:
        """The denoiser's input at `next_level`, by one deterministic step: DDIM's, which for a flow is Euler's."""
        latents, noise = self._unmix(prediction, noisy, level)
        return self.add_noise(latents, noise, next_level)

    def _unmix(self, prediction: torch.Tensor, noisy: torch.Tensor, level: NoiseLevel) -> tuple[torch.Tensor, ...]:
        """Solves `noisy = a * latents + b * noise` and `prediction = c * latents + d * noise`."""
        level = self.at(level) if isinstance(level, torch.Tensor) else level
        (a, b), (c, d) = self._weights(level, "input_mix", noisy), self._weights(level, "target_mix", noisy)
        determinant = a * d - b * c
        return (d * noisy - b * prediction) / determinant, (a * prediction - c * noisy) / determinant

    def _weights(self, level: NoiseLevel, mix: str, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pairs = (self.at(level) if isinstance(level, torch.Tensor) else level)[mix]
        return pairs.reshape(-1, 2, *[1] * (like.ndim - 1)).unbind(1)


class DdpmSchedule(NoiseSchedule):
    """Discrete timesteps, drawn uniformly, with noise or v prediction."""

    samplers = (
        *("DDPM", "DDPMParallel", "DDIM", "DDIMParallel", "PNDM", "LMSDiscrete", "LCM", "TCD", "SASolver"),
        *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete"),
        *("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverSDE", "DEISMultistep", "UniPCMultistep"),
    )
    takes_min_snr = True
    few_step = "LCMScheduler", {"clip_sample": False, "thresholding": False}

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        check_fields(
            "the scheduler",
            self.config,
            {"prediction_type": _PREDICTIONS, "use_flow_sigmas": [False], "timestep_type": ["discrete"]},
        )
        self.prediction_type: str = self.config.prediction_type
        # Not the scheduler's own alphas_cumprod: at zero SNR, some samplers move the last away from 0.
        betas = scheduler.betas
        rescales_itself = "rescale_betas_zero_snr" in inspect.signature(type(scheduler)).parameters
        if self.config.get("rescale_betas_zero_snr") and not rescales_itself:
            betas = internals.rescale_zero_terminal_snr(betas)
        self.alphas_cumprod: torch.Tensor = torch.cumprod(1 - betas, dim=0)
        exact = self.alphas_cumprod.double()
        signal, noise = exact.sqrt(), (1 - exact).sqrt()
        predicts_noise = self.prediction_type == "epsilon"
        target = (torch.zeros_like(noise), torch.ones_like(noise)) if predicts_noise else (-noise, signal)
        self._mixes = torch.stack([signal, noise, *target], dim=1).float()

    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        low, high = self.limits or (0, len(self.alphas_cumprod))
        timestep = low + draws.below("timestep", high - low)
        weight = self.min_snr_weight(timestep, min_snr_gamma) if min_snr_gamma else 1.0
        return self._drawn(torch.tensor(timestep), weight)

    def min_snr_weight(self, timestep: int, gamma: float) -> float:
        """Hang et al. 2023, "Efficient Diffusion Training via Min-SNR Weighting Strategy"."""
        signal = self.alphas_cumprod[timestep].item()
        snr = signal / (1 - signal)
        if self.prediction_type == "v_prediction":
            return min(snr, gamma) / (snr + 1)
        return gamma / snr if snr > gamma else 1.0

    def at(self, timesteps: torch.Tensor) -> Batch:
        """A fractional timestep takes the nearest level."""
        rows = timesteps.round().long() if timesteps.is_floating_point() else timesteps
        mixes = kept_on(timesteps.device, self._mixes).index_select(0, rows.flatten())
        return {"timestep": timesteps, "input_mix": mixes[:, :2], "target_mix": mixes[:, 2:]}


class EdmSchedule(NoiseSchedule):
    """Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Generative Models".

    Sigma is drawn uniformly from the scheduler's own. The denoiser's raw output is trained, whose loss weight is 1.
    """

    samplers = ("EDMEuler", "EDMDPMSolverMultistep")

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        check_fields("the scheduler", self.config, {"prediction_type": _PREDICTIONS})
        self._timesteps = scheduler.timesteps.float()

    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        low, high = self.limits or (0, len(self._timesteps))
        index = len(self._timesteps) - high + draws.below("timestep", high - low)  # the noisiest comes first
        return self._drawn(self._timesteps[index].clone())

    def at(self, timesteps: torch.Tensor) -> Batch:
        """A timestep is ln(sigma) / 4. The target is `(latents - c_skip * (latents + sigma * noise)) / c_out`."""
        sigma, sigma_data = (4 * timesteps.flatten().float()).exp(), self.config.sigma_data
        c_in = (sigma**2 + sigma_data**2).rsqrt()
        sign = 1 if self.config.prediction_type == "epsilon" else -1
        return {
            "timestep": timesteps,
            "input_mix": torch.stack([c_in, c_in * sigma], dim=1),
            "target_mix": sign * torch.stack([c_in * sigma / sigma_data, -c_in * sigma_data], dim=1),
        }


class FlowSchedule(NoiseSchedule):
    """Flow matching: the denoiser predicts the velocity on the straight path from the latents to the noise."""

    samplers = ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM")
    few_step = "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}

    def __init__(self, scheduler: Any, patch: int = 2, *, even_sigmas: bool = False) -> None:
        """A token is `patch` latents a side. With `even_sigmas`, samples take sigmas from 1 to 1/steps, unshifted."""
        super().__init__(scheduler)
        if not self.is_of(scheduler):
            raise InputError(
                f"The pipeline's scheduler is a {type(scheduler).__name__}, and this family trains by flow matching, "
                "with the shift of a FlowMatchEulerDiscreteScheduler."
            )
        check_fields("the scheduler", self.config, {"invert_sigmas": [False]})
        self.patch, self._even_sigmas = patch, even_sigmas

    def tokens(self, shape: tuple[int, ...]) -> int:
        return shape[-2] * shape[-1] // self.patch**2

    def dynamic_shift(self, shape: tuple[int, ...], steps: int | None = None) -> float:
        """The scheduler's `mu`: larger images need more noise to lose their content. Training has no `steps`."""
        config = self.config
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + slope * (self.tokens(shape) - config.base_image_seq_len)

    def log_shift(self, shape: tuple[int, ...]) -> float:
        if not self.config.get("use_dynamic_shifting"):
            return math.log(self.config.get("shift", 1.0))
        mu = self.dynamic_shift(shape)
        return math.log(mu) if self.config.get("time_shift_type") == "linear" else mu

    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        """Logit-normal (Esser et al. 2024), under the shift that the family's sampler uses."""
        normal, shift = draws.normal("timestep", ()).item(), self.log_shift(shape)
        if self.limits:
            normal = self._within_limits(normal, shift, self.limits)
        sigma = 1 / (1 + math.exp(-normal - shift))
        return {
            "timestep": torch.tensor(sigma * self.config.num_train_timesteps),
            "input_mix": torch.tensor([1 - sigma, sigma]),
            "target_mix": torch.tensor([-1.0, 1.0]),
            "loss_weight": torch.tensor(1.0),
        }

    def _within_limits(self, normal: float, shift: float, limits: tuple[int, int]) -> float:
        """The same quantile of the distribution that is cut off at the limits."""
        gauss, (low, high) = NormalDist(), self.quantiles(limits, shift)
        quantile = low + (high - low) * gauss.cdf(normal)
        return gauss.inv_cdf(min(max(quantile, math.ulp(0)), 1 - math.ulp(1)))

    def quantiles(self, timesteps: Sequence[float], shift: float) -> list[float]:
        """The share of all draws that lie below each."""
        sigmas = torch.tensor(timesteps, dtype=torch.float64) / self.config.num_train_timesteps
        # Not `NormalDist.cdf`, which rounds to 0 far below the mean.
        return [math.erfc((shift - logit) / math.sqrt(2)) / 2 for logit in sigmas.logit().tolist()]

    def at(self, timesteps: torch.Tensor) -> Batch:
        sigma = timesteps.flatten().float() / self.config.num_train_timesteps
        one = torch.ones_like(sigma)
        return {
            "timestep": timesteps,
            "input_mix": torch.stack([1 - sigma, sigma], dim=1),
            "target_mix": torch.stack([-one, one], dim=1),
        }

    def sampler_options(self, shape: tuple[int, ...], steps: int) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.config.get("use_dynamic_shifting"):
            options["mu"] = self.dynamic_shift(shape, steps)
        if self._even_sigmas:
            options["sigmas"] = np.linspace(1.0, 1 / steps, steps)
        return options


def schedule_for(scheduler: Any) -> NoiseSchedule:
    """The one that a stock scheduler's class stands for."""
    for kind in (DdpmSchedule, EdmSchedule, FlowSchedule):
        if kind.is_of(scheduler):
            return kind(scheduler)
    raise InputError(
        f"The pipeline's scheduler is a {type(scheduler).__name__}, whose noise levels the trainer does not know. "
        "It knows those of DDPM and its samplers, of EDM and of flow matching."
    )


def sample_latents(
    scheduler: Any,
    steps: int,
    options: dict[str, Any],
    draw_noise: Callable[[torch.Generator], torch.Tensor],
    seeds: Sequence[int],
    predict: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """From noise, with the stock scheduler. It runs on the host, so that no device changes the result.

    `predict` takes noisy latents and one timestep. `options` are for `set_timesteps`.
    """
    scheduler = type(scheduler).from_config(scheduler.config)  # it keeps state from step to step
    scheduler.set_timesteps(steps, **options)
    if not scheduler.timesteps.isfinite().all():  # as `shift_terminal` makes a single one
        raise InputError(
            f"This model's scheduler cannot take {steps} step(s). Set more, in sample.steps or task.steps."
        )
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    step_options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    latents = torch.stack(list(map(draw_noise, generators)))
    latents = latents * getattr(scheduler, "init_noise_sigma", 1.0)
    scale_input = getattr(scheduler, "scale_model_input", lambda sample, timestep: sample)
    for timestep in scheduler.timesteps:
        prediction = predict(scale_input(latents, timestep), timestep)
        latents = scheduler.step(prediction, timestep, latents, **step_options).prev_sample
    return latents

"""How latents are noised for training, and what the denoiser is to predict."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.pipelines.constants import kept_on
from trainer.seeding import Draws

NoiseLevel = Batch | torch.Tensor
"""A batch that holds what `draw` gave for each sample, or a timestep for each sample."""


class NoiseSchedule(ABC):
    """The denoiser's input and its target are both a weighted sum of the clean latents and the noise.

    A noise level holds the two pairs of weights, `input_mix` and `target_mix`. So the methods below are the same for
    noise, v and flow prediction. All but `draw` work on batches on any device, and read nothing back from it.
    """

    def __init__(self, scheduler: Any) -> None:
        self.config = scheduler.config

    @abstractmethod
    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        """For a task's `prepare`: one sample's `timestep`, `input_mix`, `target_mix` and `loss_weight`."""

    @abstractmethod
    def at(self, timesteps: torch.Tensor) -> Batch:
        """The `timestep`, `input_mix` and `target_mix` of given timesteps."""

    def sampler_options(self, shape: tuple[int, ...], steps: int) -> dict[str, Any]:
        """For the scheduler's `set_timesteps`."""
        return {}

    def add_noise(self, latents: torch.Tensor, noise: torch.Tensor, level: NoiseLevel) -> torch.Tensor:
        """The denoiser's input."""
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

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # A pipeline names the sampler that it prefers; training needs only the noise levels that they all share.
        noising = DDPMScheduler.from_config(scheduler.config)
        self.alphas_cumprod: torch.Tensor = noising.alphas_cumprod
        self.prediction_type: str = noising.config.prediction_type
        if self.prediction_type not in ("epsilon", "v_prediction"):
            raise InputError(
                f"The scheduler's prediction_type is '{self.prediction_type}', not epsilon or v_prediction."
            )
        self._alphas_cumprod: list[float] = self.alphas_cumprod.tolist()
        exact = self.alphas_cumprod.double()
        signal, noise = exact.sqrt(), (1 - exact).sqrt()
        predicts_noise = self.prediction_type == "epsilon"
        target = (torch.zeros_like(noise), torch.ones_like(noise)) if predicts_noise else (-noise, signal)
        self._mixes = torch.stack([signal, noise, *target], dim=1).float()

    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        timestep = draws.below("timestep", len(self._alphas_cumprod))
        weight = self.min_snr_weight(timestep, min_snr_gamma) if min_snr_gamma else 1.0
        input_mix, target_mix = self._mixes[timestep].clone().chunk(2)
        return {
            "timestep": torch.tensor(timestep),
            "input_mix": input_mix,
            "target_mix": target_mix,
            "loss_weight": torch.tensor(weight),
        }

    def min_snr_weight(self, timestep: int, gamma: float) -> float:
        """Hang et al. 2023, "Efficient Diffusion Training via Min-SNR Weighting Strategy"."""
        snr = self._alphas_cumprod[timestep] / (1 - self._alphas_cumprod[timestep])
        if not snr:
            return 1.0
        return min(snr, gamma) / (snr if self.prediction_type == "epsilon" else snr + 1)

    def at(self, timesteps: torch.Tensor) -> Batch:
        """A fractional timestep takes the nearest level."""
        rows = timesteps.round().long() if timesteps.is_floating_point() else timesteps
        mixes = kept_on(timesteps.device, self._mixes).index_select(0, rows.flatten())
        return {"timestep": timesteps, "input_mix": mixes[:, :2], "target_mix": mixes[:, 2:]}


class FlowSchedule(NoiseSchedule):
    """Flow matching: the denoiser predicts the velocity on the straight path from the latents to the noise."""

    def __init__(self, scheduler: Any, patch: int = 2, *, even_sigmas: bool = False) -> None:
        """A token is `patch` latents a side. With `even_sigmas`, samples take sigmas from 1 to 1/steps, unshifted."""
        super().__init__(scheduler)
        self.patch, self._even_sigmas = patch, even_sigmas

    def tokens(self, shape: tuple[int, ...]) -> int:
        return shape[-2] * shape[-1] // self.patch**2

    def log_shift(self, shape: tuple[int, ...]) -> float:
        """Larger images need more noise to lose their content."""
        config = self.config
        if not config.get("use_dynamic_shifting"):
            return math.log(config.get("shift", 1.0))
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        return config.base_shift + slope * (self.tokens(shape) - config.base_image_seq_len)

    def draw(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None = None) -> Batch:
        """Logit-normal (Esser et al. 2024), under the shift that the family's sampler uses."""
        sigma = 1 / (1 + math.exp(-draws.normal("timestep", ()).item() - self.log_shift(shape)))
        return {
            "timestep": torch.tensor(sigma * self.config.num_train_timesteps),
            "input_mix": torch.tensor([1 - sigma, sigma]),
            "target_mix": torch.tensor([-1.0, 1.0]),
            "loss_weight": torch.tensor(1.0),
        }

    def at(self, timesteps: torch.Tensor) -> Batch:
        sigma = timesteps.flatten().float() / self.config.num_train_timesteps
        one = torch.ones_like(sigma)
        return {
            "timestep": timesteps,
            "input_mix": torch.stack([1 - sigma, sigma], dim=1),
            "target_mix": torch.stack([-one, one], dim=1),
        }

    def sampler_options(self, shape: tuple[int, ...], steps: int) -> dict[str, Any]:
        options: dict[str, Any] = {"mu": self.log_shift(shape)} if self.config.get("use_dynamic_shifting") else {}
        if self._even_sigmas:
            options["sigmas"] = np.linspace(1.0, 1 / steps, steps)
        return options

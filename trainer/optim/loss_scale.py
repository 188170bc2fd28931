"""The one fp16 loss scale. Overflow is read from the global gradient norm, so all ranks and models agree on it."""

import torch


class LossScale:
    """It is kept and changed on the device, so that no step waits to learn whether the last one overflowed."""

    def __init__(self, scale: float, clean_steps: int, growth_interval: int, device: torch.device) -> None:
        self.scale = torch.tensor(float(scale), device=device)
        self.clean_steps = torch.tensor(float(clean_steps), device=device)
        """Since the scale last changed."""
        self._growth_interval = growth_interval

    def update(self, overflowed: torch.Tensor) -> None:
        grows = self.clean_steps + 1 >= self._growth_interval
        self.scale.mul_(torch.where(overflowed, 0.5, 1.0 + grows))  # in place, since a CUDA graph reads it
        self.clean_steps = torch.where(overflowed | grows, 0.0, self.clean_steps + 1)

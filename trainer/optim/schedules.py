"""What moves from step to step: learning rates, counts of updates, and the one fp16 loss scale."""

import math
from collections import deque
from collections.abc import Callable

import torch

from trainer.settings import ScheduleConfig

_TABLE_ROWS = 16  # more than the host is ever behind, so that every step has the same shapes

Skipped = torch.Tensor | bool
"""Whether a step is skipped: a flag on the device, unless the host has read it."""


def is_constant(schedule: ScheduleConfig) -> bool:
    return schedule.name == "constant" and not schedule.warmup_steps


def lr_factor(schedule: ScheduleConfig, updates_done: int, total_steps: int) -> float:
    warmup = schedule.warmup_steps or 0
    if updates_done < warmup:
        return (updates_done + 1) / warmup
    if schedule.name == "constant":
        return 1.0
    progress = min(1.0, (updates_done - warmup) / max(1, total_steps - warmup))
    remaining = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    final = schedule.final_ratio or 0.0
    return final + (1 - final) * remaining


class UpdateCount:
    """A step that is not finite is no update. With `may_skip`, the device learns of it some steps before the host."""

    def __init__(self, done: int, device: torch.device, *, may_skip: bool) -> None:
        self.confirmed = done
        self._unconfirmed: deque[bool] = deque()
        """For each attempt, whether it counts as far as the host knows."""
        self._on_device = torch.tensor([done], device=device) if may_skip else None

    def attempt(self, skipped: Skipped) -> None:
        self._unconfirmed.append(skipped is not True)
        if self._on_device is not None:
            self._on_device += ~skipped if isinstance(skipped, torch.Tensor) else int(not skipped)

    def confirm(self, *, skipped: bool) -> None:
        """The oldest attempt."""
        self._unconfirmed.popleft()
        self.confirmed += not skipped

    def look_up(self, value_at: Callable[[int], float]) -> float | torch.Tensor:
        """The value at the count. Where the host cannot know the count, the device picks from all that it may be."""
        most = sum(self._unconfirmed)
        if self._on_device is None:
            return value_at(self.confirmed + most)
        values = [value_at(self.confirmed + more) for more in range(most + 1)]
        table = torch.tensor(values + [0.0] * (-len(values) % _TABLE_ROWS), dtype=torch.float32)
        table = table.pin_memory() if self._on_device.is_cuda else table  # or the copy may wait for the device
        return table.to(self._on_device.device, non_blocking=True).gather(0, self._on_device - self.confirmed)[0]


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

"""A count of a model's updates or steps, which places it in its EMA's warm-up or its learning-rate schedule."""

from collections import deque
from collections.abc import Callable

import torch

_TABLE_ROWS = 16  # more than the host is ever behind, so that every step has the same shapes

Skipped = torch.Tensor | bool
"""Whether a step is skipped: a flag on the device, unless the host has read it."""


class UpdateCount:
    """A step that is not finite is no update. With `may_skip`, the device learns of it some steps before the host."""

    def __init__(self, done: int, *, may_skip: bool, device: torch.device) -> None:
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

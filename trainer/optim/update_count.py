"""A count of a model's updates or steps, which places it in its EMA's warm-up or its learning-rate schedule."""

from collections.abc import Callable

import torch


class UpdateCount:
    """Under fp16 a step that overflows is no update, and the host learns of it some steps later than the device."""

    def __init__(self, done: int, *, may_skip: bool, device: torch.device) -> None:
        self.confirmed, self._unconfirmed = done, 0
        self._on_device = torch.tensor([done], device=device) if may_skip else None

    def attempt(self, skipped: torch.Tensor | None) -> None:
        self._unconfirmed += 1
        if self._on_device is not None:
            self._on_device += 1 if skipped is None else ~skipped

    def confirm(self, *, skipped: bool) -> None:
        """The oldest attempt."""
        self._unconfirmed -= 1
        self.confirmed += not skipped

    def look_up(self, value_at: Callable[[int], float]) -> float | torch.Tensor:
        """The value at the count. Where the host cannot know the count, the device picks from all that it may be."""
        if self._on_device is None:
            return value_at(self.confirmed + self._unconfirmed)
        table = torch.tensor([value_at(self.confirmed + more) for more in range(self._unconfirmed + 1)])
        return table.to(self._on_device.device, non_blocking=True).gather(0, self._on_device - self.confirmed)[0]

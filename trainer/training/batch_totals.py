"""`models.total`: a sum over the whole global batch, which under accumulation needs a first look at all of it."""

from collections.abc import Callable, Iterator

import torch

from trainer.errors import RunError


class BatchTotals:
    """For one phase of one step. `over_ranks` sums a tensor over the ranks."""

    def __init__(self, over_ranks: Callable[[torch.Tensor], torch.Tensor], micro_steps: int) -> None:
        self._over_ranks, self._micro_steps = over_ranks, micro_steps
        self._sums: list[torch.Tensor] = []
        self._calls = 0
        self.was_called = False
        self._totals: Iterator[torch.Tensor] | None = None

    @property
    def is_incomplete(self) -> bool:
        """The loss has been given the sum of some micro-batches only, and must be computed again."""
        return bool(self._sums) and self._totals is None

    def begin_pass(self) -> None:
        self._calls = 0
        self._totals = self._totals and iter(self._sums)

    def complete(self) -> None:
        self._totals = iter(self._sums)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        self.was_called = True
        if self._totals is not None:
            if (total := next(self._totals, None)) is None:
                raise RunError("The loss must call models.total as often for one micro-batch as for another.")
            return total
        total = self._over_ranks(values.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format))
        if self._micro_steps > 1:
            if self._calls == len(self._sums):
                self._sums.append(torch.zeros_like(total))
            self._sums[self._calls] = self._sums[self._calls] + total
            self._calls += 1
        return total

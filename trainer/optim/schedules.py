"""What moves from step to step: learning rates, counts of updates, and the one fp16 loss scale."""

import array
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from trainer.errors import InputError
from trainer.fields import find
from trainer.settings import ScheduleConfig

_TABLE_ROWS = 16  # more than the host is ever behind, so that every step has the same shapes
_MOMENTA = ("momentum", "betas")
_LENGTH_ARGUMENTS = {"T_max", "total_steps", "num_training_steps"}

Skipped = torch.Tensor | bool
"""Whether a step is skipped: a flag on the device, unless the host has read it."""


def follows_metric(config: ScheduleConfig) -> bool:
    kind = find("schedule._target_", config._target_) if config._target_ else None
    return isinstance(kind, type) and issubclass(kind, torch.optim.lr_scheduler.ReduceLROnPlateau)


class Schedule:
    """One model's learning rate, as a function of the steps done. So it has no state to save."""

    sets_momentum = False

    def __init__(self, config: ScheduleConfig, lr: float, total_steps: int) -> None:
        self._config, self._lr, self._warmup = config, lr, config.warmup_steps or 0
        self._length = max(1, total_steps - self._warmup)
        self.is_constant = config.name == "constant" and not (self._warmup or config._target_)

    def rate(self, steps_done: int) -> float:
        if steps_done < self._warmup:
            return self._after_warmup(0) * ((steps_done + 1) / self._warmup)
        return self._after_warmup(steps_done - self._warmup)

    def _after_warmup(self, steps: int) -> float:
        if self._config.name == "constant" or not steps:
            return self._lr
        progress = min(1.0, steps / self._length)
        remaining = 1 - progress if self._config.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        final = self._config.final_ratio or 0.0
        return self._lr * (final + (1 - final) * remaining)

    def set_momentum(self, optimizer: torch.optim.Optimizer, steps_done: int) -> None:
        """Only a scheduler such as OneCycleLR does."""


class TorchSchedule(Schedule):
    """Runs a torch scheduler on a stand-in optimizer, ahead of training, and notes its rates.

    A resume runs it again from the start. `watched` are the validation's values so far, for ReduceLROnPlateau.
    """

    def __init__(
        self, config: ScheduleConfig, lr: float, total_steps: int, defaults: Mapping[str, Any], watched: Sequence[float]
    ) -> None:
        """`defaults` are those of the real optimizer."""
        super().__init__(config, lr, total_steps)
        momenta = {key: defaults[key] for key in _MOMENTA if key in defaults}
        self._stand_in = torch.optim.Optimizer([torch.zeros(())], {"lr": lr, **momenta})
        self._group = self._stand_in.param_groups[0]
        self._watched = watched if follows_metric(config) else None
        with self._explained("cannot be built"):
            self._scheduler = self._build()
            vars(self._stand_in)["_opt_called"] = True  # or the scheduler would warn that it comes before a step
            is_plateau = isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            if not hasattr(self._scheduler, "step") or (is_plateau and self._watched is None):
                raise TypeError("it must give a scheduler, and ReduceLROnPlateau must be named itself")
        cycles = getattr(self._scheduler, "cycle_momentum", False)
        self.sets_momentum = cycles or any(self._group[key] != value for key, value in momenta.items())
        self._rates = array.array("d")
        self._momenta: list[dict[str, Any]] = []
        self._note()

    def _build(self) -> Any:
        make, arguments = find("schedule._target_", str(self._config._target_)), dict(self._config.args)
        if "epochs" not in arguments:
            lengths = inspect.signature(make).parameters.keys() & _LENGTH_ARGUMENTS
            if make is torch.optim.lr_scheduler.PolynomialLR:  # it would reach 0 after five steps
                lengths.add("total_iters")
            arguments = dict.fromkeys(lengths, self._length) | arguments
        return make(self._stand_in, **arguments)

    @contextmanager
    def _explained(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
            raise InputError(f"schedule._target_={self._config._target_} {fault}: {error}") from None

    def _note(self) -> None:
        rate = float(self._group["lr"])
        if not 0 <= rate < math.inf:
            raise InputError(f"schedule._target_={self._config._target_} gives a learning rate of {rate}.")
        self._rates.append(rate)
        if self.sets_momentum:
            self._momenta.append({key: self._group[key] for key in _MOMENTA if key in self._group})

    def _place(self, steps: int) -> int:
        """In the notes, which this extends."""
        place = min(steps, self._length - 1) if self._watched is None else len(self._watched)
        while (done := len(self._rates)) <= place:
            with self._explained(f"fails after {done} step(s)"):
                self._scheduler.step(*([] if self._watched is None else [self._watched[done - 1]]))
            self._note()
        return place

    def _after_warmup(self, steps: int) -> float:
        return self._rates[self._place(steps)]

    def set_momentum(self, optimizer: torch.optim.Optimizer, steps_done: int) -> None:
        for group in optimizer.param_groups if self.sets_momentum else ():
            group.update(self._momenta[self._place(max(0, steps_done - self._warmup))])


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

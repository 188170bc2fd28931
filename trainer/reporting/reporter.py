"""Sends a run's metrics and samples to the console, the run folder and the trackers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trainer.config.schema import Config
from trainer.data.settings import DataConfig
from trainer.reporting.console import Console, Pace, count, step_detail
from trainer.reporting.history import History
from trainer.reporting.metrics import MetricsFile
from trainer.reporting.report import write_report
from trainer.reporting.run_folder import RunFolder
from trainer.reporting.trackers import TensorBoard, WeightsAndBiases
from trainer.sharding.plan import ModelPlan

if TYPE_CHECKING:
    from PIL.Image import Image

PLAN_COLUMNS = ("model", "mode", "parameters", "policy", "units", "largest unit", "strategy", "dtype")
_VALIDATIONS_ALWAYS_SHOWN = 100
_LEAST_STEPS, _LEAST_SECONDS = 5, 1.0


def plan_rows(plans: Iterable[ModelPlan]) -> Iterator[tuple[object, ...]]:
    for plan in plans:
        mode = f"EMA of {plan.ema_of}" if plan.ema_of else plan.mode
        mode += f", on {plan.base_holder}" * plan.borrows_base
        units = [unit.parameters for unit in plan.units if unit.parameters]
        sharded = plan.policy, len(units), count(max(units, default=0)), plan.strategy + ", offload" * plan.offload
        layout = sharded if plan.wrapped else ("-", "-", "-", "not sharded")
        dtype = ", ".join(filter(None, [plan.dtypes.compute, plan.quantize]))
        yield plan.name, mode, count(plan.parameters), *layout, dtype


class Reporter:
    """Only rank 0 has one."""

    def __init__(
        self, folder: RunFolder, console: Console, config: Config, plans: Mapping[str, ModelPlan], steps_done: int
    ) -> None:
        self._folder, self._console, self._plan = folder, console, [PLAN_COLUMNS, *plan_rows(plans.values())]
        self._metrics = MetricsFile(folder.metrics, steps_done)
        self._history = History(folder.metrics)  # read by the first report, so that the first step does not wait
        self._trackers: list[TensorBoard | WeightsAndBiases] = [TensorBoard(folder, steps_done)]
        self._trackers += [WeightsAndBiases(folder, config)] if config.wandb.project else []
        self._data_wait = _DataWait(config.data)
        self._validations, self._validation_pace, self._total_steps = 0, Pace(), 0
        self._update_bar: Callable[[int, str], None]

    @contextmanager
    def progress_bar(self, done: int, total: int) -> Iterator[None]:
        self._total_steps = total
        with self._console.progress("step", done, total) as self._update_bar:
            yield

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._metrics.append(step, metrics)
        for tracker in self._trackers:
            tracker.scalars(step, {key: value for key, value in metrics.items() if math.isfinite(value)})
        self._update_bar(step, step_detail(metrics))
        if metrics.get("skipped") and "loss_scale" not in metrics:  # a loss scale overflows by design
            self._console.warn(f"Step {step} is not finite, and was skipped ({metrics['skipped_steps']} so far).")
        if warning := self._data_wait.warning(metrics):
            self._console.warn(warning)
        if "validation_loss" in metrics:
            self._show_validation(step, metrics["validation_loss"])

    def _show_validation(self, step: int, loss: float) -> None:
        self._validations += 1
        is_early = self._validations <= _VALIDATIONS_ALWAYS_SHOWN
        if self._validation_pace.is_due() or is_early or step == self._total_steps:
            self._console.say(f"step {step}: validation loss {loss:.5f}")

    def samples(self, step: int, labels: Sequence[str], images: Sequence[Image]) -> None:
        from trainer.reporting.grids import as_png, make_grid  # a job with no samples needs no PIL

        grid = make_grid(labels, images)
        self._folder.write(self._folder.samples / f"step-{step:08d}.png", as_png(grid))
        for tracker in self._trackers:
            tracker.image(step, grid)
        write_report(self._folder, self._plan, self._history)

    def sync(self) -> None:
        """Makes the metrics durable, so that no checkpoint is ahead of them."""
        self._metrics.sync()

    def close(self) -> None:
        write_report(self._folder, self._plan, self._history)
        for tracker in self._trackers:
            tracker.close()


class _DataWait:
    """Notices when a run mostly waits for its data."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._steps, self._waited, self._elapsed, self._has_warned = 0, 0.0, 0.0, False

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """Takes each step's metrics, and returns a warning at most once."""
        self._steps += 1
        if self._steps == 1 or self._has_warned:  # the first step also starts the workers
            return None
        self._waited += metrics["data_seconds"]
        self._elapsed += metrics["step_seconds"]
        if self._steps <= _LEAST_STEPS or self._waited < max(_LEAST_SECONDS, self._elapsed / 2):
            return None
        self._has_warned, config = True, self._config
        advice = [
            "Move the data to a local disk",
            f"raise data.workers (now {config.workers}) as far as there are cores",
        ]
        advice += [] if config.cache else ["set data.cache=true if an encoder is frozen"]
        advice += [] if config.reduced_decoding else ["set data.reduced_decoding=true for large JPEGs"]
        share = min(1.0, self._waited / self._elapsed)
        return f"This run waits for data {share:.0%} of the time. {', or '.join(advice)}."

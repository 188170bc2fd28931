"""Sends a run's metrics and samples to the console, the run folder and TensorBoard."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from PIL import Image

from trainer.reporting.console import Console, count, step_detail
from trainer.reporting.metrics import MetricsFile
from trainer.run_folder import RunFolder
from trainer.sharding.plan import ModelPlan


def show_plan(console: Console, plans: Iterable[ModelPlan]) -> None:
    def row(plan: ModelPlan) -> tuple[object, ...]:
        units = [unit.parameters for unit in plan.units if unit.parameters]
        largest, dtype = count(max(units, default=0)), plan.dtypes.compute
        return plan.name, plan.mode, count(plan.parameters), plan.policy, len(units), largest, plan.strategy, dtype

    console.table(
        ("model", "mode", "parameters", "policy", "units", "largest unit", "strategy", "dtype"), map(row, plans)
    )


class Reporter:
    """The reporter of the ranks other than 0, which do not report."""

    @contextmanager
    def progress_bar(self, done: int, total: int) -> Iterator[None]:
        yield

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        pass

    def samples(self, step: int, grid: Image.Image) -> None:
        pass

    def sync(self) -> None:
        """Makes the metrics durable, so that no checkpoint is ahead of them."""

    def close(self) -> None:
        pass


class RunReporter(Reporter):
    def __init__(self, folder: RunFolder, console: Console, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder, self._console = folder, console
        self._metrics = MetricsFile(folder.metrics, steps_done)
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=steps_done + 1, flush_secs=10)
        self._update_bar: Callable[[int, str], None]

    @contextmanager
    def progress_bar(self, done: int, total: int) -> Iterator[None]:
        with self._console.progress("step", done, total) as self._update_bar:
            yield

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._metrics.append(step, metrics)
        for key, value in metrics.items():
            if math.isfinite(value):
                self._board.add_scalar(key, value, step)
        self._update_bar(step, step_detail(metrics))

    def samples(self, step: int, grid: Image.Image) -> None:
        self._folder.samples.mkdir(exist_ok=True)
        grid.save(self._folder.samples / f"step-{step:08d}.png")
        self._board.add_image("samples", np.asarray(grid), step, dataformats="HWC")

    def sync(self) -> None:
        self._metrics.sync()

    def close(self) -> None:
        self._board.close()

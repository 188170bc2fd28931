"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from trainer.backends.devices import peak_flops, peak_memory_bytes
from trainer.backends.signals import StopRequest
from trainer.backends.world import World
from trainer.checkpoint.saver import Saver
from trainer.config.schema import Config
from trainer.data.loader import GlobalBatch
from trainer.reporting.reporter import Reporter
from trainer.run_folder import RunFolder
from trainer.step import Stepper


@dataclass
class Loop:
    config: Config
    world: World
    stepper: Stepper
    saver: Saver
    reporter: Reporter
    stop: StopRequest
    write_samples: Callable[[int], None]
    validate: Callable[[], float] | None

    def run(self, batches: Iterator[GlobalBatch], last_step: int) -> None:
        """Trains to `last_step` or a stop signal. Either way, the step that it ends on is checkpointed."""
        config, progress = self.config, self.stepper.progress
        if progress.step == 0 and config.sample.every:
            self.write_samples(0)
        with self.stop.deferred(), self.reporter.progress_bar(progress.step, self.stepper.total_steps):
            while True:
                started = time.perf_counter()
                batch = next(batches)
                loaded = time.perf_counter()
                with self._profiled() if progress.step + 1 == config.profile else nullcontext():
                    metrics = self.stepper.step(batch)
                self.saver.raise_if_failed()

                # A signal reaches one rank and clocks differ, so the ranks decide together.
                own = [self.stop.requested, self.saver.interval_has_passed(), peak_memory_bytes(self.world.device)]
                stopping, interval_passed, memory, data_seconds = self.world.largest([*own, loaded - started])
                seconds = time.perf_counter() - started
                metrics |= {
                    "step_seconds": seconds,
                    "data_seconds": data_seconds,
                    "samples_per_second": len(batch.slots) / seconds,
                    "peak_memory_bytes": int(memory),
                    **self._arithmetic(len(batch.slots) / seconds),
                }

                step, finished = progress.step, progress.step == self.stepper.total_steps
                if self.validate and (finished or _is_due(step, config.validation.every)):
                    metrics["validation_loss"] = self.validate()
                self.reporter.step(step, metrics)
                # Samples come before the checkpoint, so that a resumed run has missed none.
                if config.sample.every and (finished or (_is_due(step, config.sample.every) and not stopping)):
                    self.write_samples(step)
                leaving = bool(stopping) or step == last_step
                if leaving or interval_passed or _is_due(step, config.checkpoint.every):
                    self.saver.save(progress, self.reporter.sync, background=not leaving)
                if leaving:
                    return

    def _arithmetic(self, samples_per_second: float) -> dict[str, float]:
        if not (rate := sum(self.stepper.flops_a_sample.values()) * samples_per_second):
            return {}
        peak = peak_flops(self.world.device, self.config.backend)
        return {"flops_per_second": rate} | ({"utilisation": rate / (peak * self.world.device_count)} if peak else {})

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        with self.world.watchdog.patient():
            (folder := RunFolder(self.config.output_dir).profile).mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(folder / f"step-{self.config.profile:08d}-rank-{self.world.rank}.json"))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

"""The one training loop."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from trainer.backends.devices import peak_flops, peak_memory_bytes
from trainer.backends.signals import StopRequest
from trainer.backends.streams import Mark
from trainer.backends.world import World
from trainer.backlog import Backlog, Entry
from trainer.checkpoint.saver import Saver
from trainer.config.schema import Config
from trainer.data.loader import GlobalBatch
from trainer.errors import SAME_CALLS, RunError
from trainer.reporting.reporter import Reporter
from trainer.run_folder import RunFolder
from trainer.step import NotFinite, Stepper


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
        progress, peak = self.stepper.progress, peak_flops(self.world.device, self.config.backend)
        backlog = Backlog(self.stepper, self.reporter, peak and peak * self.world.device_count)
        if progress.step == 0 and self.config.sample.every:
            self.write_samples(0)
        with self.stop.deferred(), self.reporter.progress_bar(progress.step, self.stepper.total_steps):
            try:
                while self._step(batches, backlog, last_step):
                    pass
            except Exception as error:
                self.saver.finish_after_failure()
                if not isinstance(error, NotFinite):
                    with suppress(OSError, RuntimeError):
                        backlog.report_finished()
                raise

    def _step(self, batches: Iterator[GlobalBatch], backlog: Backlog, last_step: int) -> bool:
        """Returns whether to go on."""
        config, progress, device = self.config, self.stepper.progress, self.world.device
        started, asked = Mark(device), time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - asked
        with self._profiled() if progress.step + 1 == config.profile else nullcontext():
            queued = self.stepper.step(batch)
        self.saver.raise_if_failed()

        # A signal reaches one rank and clocks differ, so the ranks decide together.
        own = [self.stop.requested, self.saver.interval_has_passed(), backlog.is_due(), peak_memory_bytes(device)]
        *agreed, highest, negated_lowest = self.world.largest([*own, waited, queued.checksum, -queued.checksum])
        stopping, interval_passed, reads, memory, waited = agreed
        if highest != -negated_lowest:
            raise RunError(f"The ranks gave gradients to different parameters. {SAME_CALLS}")
        flops = sum(self.stepper.flops_a_sample.values()) * len(batch.slots)
        backlog.add(Entry(queued, started, Mark(device), len(batch.slots), flops, waited, int(memory)))

        step, finished = progress.step, progress.step == self.stepper.total_steps
        leaving = bool(stopping) or step == last_step
        validates = self.validate and (finished or _is_due(step, config.validation.every))
        samples = config.sample.every and (finished or (_is_due(step, config.sample.every) and not stopping))
        saves = leaving or interval_passed or _is_due(step, config.checkpoint.every)
        if validates or samples or saves:  # whatever sees the weights must first know that every step was finite
            backlog.report_all(self.validate if validates else None)
        elif reads:
            backlog.report_older()
        # Samples come before the checkpoint, so that a resumed run has missed none.
        if samples:
            self.write_samples(step)
        if saves:
            self.saver.save(progress, self.reporter.sync, background=not leaving, is_final=finished)
        return not leaving

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        with self.world.watchdog.patient():
            folder = RunFolder(self.config.output_dir)
            with tempfile.TemporaryDirectory() as scratch:
                profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
                for rank in range(self.world.size):  # in turn, since each adds to the folder's record
                    if rank == self.world.rank:
                        folder.write(
                            folder.profile / f"step-{self.config.profile:08d}-rank-{rank}.json", trace.read_bytes()
                        )
                    self.world.barrier()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

"""What happens between steps. Callbacks that are due run in the order of their list, on every rank."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainer.checkpoint.manifest import library_versions
from trainer.checkpoint.saver import BeforeCommit, Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import collect
from trainer.data.dataset import Dataset, ProgressBar, no_progress_bar
from trainer.distributed.world import World
from trainer.reporting.reporter import Reporter
from trainer.reporting.run_folder import RunFolder
from trainer.runs.identity import as_stored
from trainer.runs.state import Identity, RunState
from trainer.tasks.base import SampleRequest, Task
from trainer.training.evaluation import labelled, make_samples, validation_loss
from trainer.training.state import TrainingState
from trainer.training.step_metrics import Metrics

OnCheckpoint = Callable[[int], None] | None


@dataclass(frozen=True)
class StepEnd:
    """The same on all ranks."""

    step: int
    is_final: bool
    """The run is finished."""
    is_interrupted: bool
    """A signal has asked the run to stop."""
    is_last: bool
    """No step follows in this process: the run is finished, interrupted, or at `train.stop_at`."""

    def is_multiple_of(self, every: int) -> bool:
        return every > 0 and self.step % every == 0


class Callback:
    needs_weights: ClassVar[bool] = True
    """It runs right after its step, once the outcome of all steps so far is known. Otherwise it may run steps late."""

    def is_due(self, end: StepEnd) -> bool:
        return False

    def is_overdue(self) -> bool:
        """By this rank's clock. The callback is due if any rank says so."""
        return False

    def run(self, end: StepEnd, metrics: Metrics) -> None:
        """It may add to the step's metrics, for the callbacks after it."""

    def before_training(self, steps_done: int) -> None:
        pass

    def around_training(self, steps_done: int) -> AbstractContextManager[None]:
        return nullcontext()

    def around_step(self, step: int) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(eq=False)
class Validation(Callback):
    every: int
    task: Task
    state: TrainingState
    dataset: Dataset
    rows: int
    workers: int

    def is_due(self, end: StepEnd) -> bool:
        return end.is_final or end.is_multiple_of(self.every)

    def run(self, end: StepEnd, metrics: Metrics) -> None:
        with self.state.evaluation_weights():
            loss = validation_loss(self.task, self.state.engine, self.dataset, self.rows, self.workers)
        metrics["validation_loss"] = loss


@dataclass(eq=False)
class Reporting(Callback):
    needs_weights = False
    reporter: Reporter | None
    total_steps: int

    def around_training(self, steps_done: int) -> AbstractContextManager[None]:
        return self.reporter.progress_bar(steps_done, self.total_steps) if self.reporter else nullcontext()

    def is_due(self, end: StepEnd) -> bool:
        return True

    def run(self, end: StepEnd, metrics: Metrics) -> None:
        if self.reporter:
            self.reporter.step(end.step, metrics)


@dataclass(eq=False)
class Sampling(Callback):
    every: int
    task: Task
    state: TrainingState
    requests: Sequence[SampleRequest]
    rows: int
    reporter: Reporter | None

    def before_training(self, steps_done: int) -> None:
        if steps_done == 0:
            self._write(0, self.task.progress_bar)  # later ones come under the bar of the steps

    def is_due(self, end: StepEnd) -> bool:
        return end.is_final or (end.is_multiple_of(self.every) and not end.is_interrupted)

    def run(self, end: StepEnd, metrics: Metrics) -> None:
        self._write(end.step)

    def _write(self, step: int, progress_bar: ProgressBar = no_progress_bar) -> None:
        with self.state.evaluation_weights():
            samples = make_samples(self.task, self.state.engine, self.requests, self.rows, progress_bar)
        if self.reporter:
            self.reporter.samples(step, *labelled(self.requests, samples))


class Saving(Callback):
    """`on_checkpoint` is called with the step, once its checkpoint is committed and before it can be pruned."""

    def __init__(
        self,
        store: CheckpointStore,
        state: TrainingState,
        identity: Identity,
        before_commit: BeforeCommit,
        on_checkpoint: OnCheckpoint = None,
    ) -> None:
        options = identity.config.checkpoint
        self._every, self._saver, self._state = options.every, Saver(store, state.engine, options), state
        self._identity, self._versions = as_stored(identity), library_versions()
        self._before_commit, self._on_checkpoint = before_commit, on_checkpoint

    @contextmanager
    def around_training(self, steps_done: int) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._saver.finish_after_failure()
            raise

    @contextmanager
    def around_step(self, step: int) -> Iterator[None]:
        yield
        self._saver.raise_if_failed()

    def is_due(self, end: StepEnd) -> bool:
        return end.is_last or end.is_multiple_of(self._every)

    def is_overdue(self) -> bool:
        return self._saver.interval_has_passed()

    def run(self, end: StepEnd, metrics: Metrics) -> None:
        in_a_row = max(self._state.progress.skips_in_a_row.values(), default=0)
        if metrics.get("skipped") and in_a_row > 1 and not end.is_last:
            return  # the run may have diverged, and a save would prune a checkpoint from before that
        self._state.engine.state.learn(thoroughly=True)
        self._state.progress.changed_state = self._state.engine.state.found_names()
        self._saver.save(
            end.step, self._contents, self._before_commit, background=not end.is_last, is_final=end.is_final
        )
        if self._on_checkpoint:
            self._saver.wait()
            self._on_checkpoint(end.step)

    def _contents(self) -> tuple[dict[str, Any], str]:
        state = self._state
        tensors, values = collect(state.engine, self._identity.saved_models, state.optimizers, state.ema.state)
        return tensors, RunState(state.progress, self._identity, values, self._versions).to_json()


class Profiling(Callback):
    def __init__(self, step: int, folder: RunFolder, world: World) -> None:
        self._step, self._folder, self._world = step, folder, world

    def around_step(self, step: int) -> AbstractContextManager[None]:
        return self._profiled() if step == self._step else nullcontext()

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        with self._world.watchdog.patient(), tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
            for rank in range(self._world.size):  # in turn, since each adds to the folder's record
                if rank == self._world.rank:
                    file = self._folder.profile / f"step-{self._step:08d}-rank-{rank}.json"
                    RunFolder(self._folder.path).write(file, trace.read_bytes())
                self._world.barrier()

"""What happens between steps. Hooks that are due run in the order of their list, on every rank."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainer.checkpoint.manifest import library_versions
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.tensors import collect
from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.errors import InputError
from trainer.reporting.history import validation_part
from trainer.reporting.reporter import Reporter
from trainer.reporting.run_folder import RunFolder
from trainer.runs.best import watched_value
from trainer.runs.identity import as_stored
from trainer.runs.state import RunState
from trainer.sharding.state_rules import StateFound
from trainer.tasks.base import SampleRequest
from trainer.training.assembly import micro_batch_rows
from trainer.training.evaluation import TrainingState, labelled, make_samples
from trainer.training.run import Run
from trainer.training.step import Metrics
from trainer.training.user_callbacks import UserCallbacks
from trainer.training.validation import Validator

OnCheckpoint = Callable[[int], None] | None
_SOON_STEPS = 50  # a validation so near needs no trial


@dataclass
class StepEnd:
    """The same on all ranks."""

    step: int
    is_final: bool
    """The run is finished."""
    is_interrupted: bool
    """A signal has asked the run to stop."""
    is_last: bool
    """No step follows in this process: the run is finished, interrupted, or at `train.stop_at`."""
    is_best: bool = False

    def finish(self) -> None:
        """Before the run's last step. Only for a hook that `needs_weights`."""
        self.is_final = self.is_last = True

    def is_multiple_of(self, every: int) -> bool:
        return every > 0 and self.step % every == 0


class Hook:
    needs_weights: ClassVar[bool] = True
    """It runs right after its step, once the outcome of all steps so far is known. Otherwise it may run steps late."""

    def __init__(self, run: Run, state: TrainingState, reporter: Reporter | None) -> None:
        self._run, self._config, self._state, self._reporter = run, run.config, state, reporter

    def is_due(self, end: StepEnd) -> bool:
        return False

    def is_overdue(self) -> bool:
        """By this rank's clock. The hook is due if any rank says so."""
        return False

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        """It may add to the step's metrics, for the hooks after it."""

    def before_training(self, steps_done: int) -> None:
        pass

    def around_training(self, steps_done: int) -> AbstractContextManager[None]:
        return nullcontext()

    def around_step(self, step: int) -> AbstractContextManager[None]:
        return nullcontext()


class Calling(Hook):
    """Of the user's callbacks."""

    def __init__(self, run: Run, state: TrainingState, reporter: Reporter | None, callbacks: UserCallbacks) -> None:
        super().__init__(run, state, reporter)
        self._callbacks = callbacks

    def before_training(self, steps_done: int) -> None:
        self._callbacks.notify("on_start")

    def is_due(self, end: StepEnd) -> bool:
        return self._callbacks.is_due(end.step)

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        self._callbacks.report("on_step", metrics)
        if self._run.early_stop:
            end.finish()

    @contextmanager
    def around_training(self, steps_done: int) -> Iterator[None]:
        yield
        self._callbacks.notify("on_end")


class Validation(Hook):
    def __init__(
        self, run: Run, state: TrainingState, reporter: Reporter | None, validator: Validator, callbacks: UserCallbacks
    ) -> None:
        super().__init__(run, state, reporter)
        self._validator, self._callbacks, self._options = validator, callbacks, run.config.validation
        self._error: InputError | None = None

    @contextmanager
    def around_training(self, steps_done: int) -> Iterator[None]:
        yield
        if self._error:
            raise self._error

    def before_training(self, steps_done: int) -> None:
        """A wrong name or a faulty scorer is refused now, and not hours in."""
        options, left = self._options, self._run.total_steps - steps_done
        wait = min(left, options.every - steps_done % options.every) if options.every else left
        is_baseline = options.keeps_best and steps_done == 0
        if not is_baseline and (wait <= _SOON_STEPS or not (options.scorers or options.key != "validation_loss")):
            return
        self._run.task.step = steps_done
        with self._state.evaluation_weights():
            metrics = self._validator.measure(self._state.engine, is_trial=not is_baseline)
        if options.keeps_best and (options.key in metrics or not self._callbacks.overrides("on_validation")):
            value = watched_value(options, metrics)
            if is_baseline and math.isfinite(value):
                self._state.progress.best.baseline = value
                self._run.console.say(f"Before training, {options.key} is {value:.5g}.")

    def is_due(self, end: StepEnd) -> bool:
        return end.is_final or end.is_multiple_of(self._options.every)

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        options, progress = self._options, self._state.progress
        with self._state.evaluation_weights():
            metrics |= self._validator.measure(self._state.engine)
        self._callbacks.report("on_validation", metrics)
        try:
            if self._run.identity.follows_validation and end.is_multiple_of(options.every):
                progress.watched_values.append(watched_value(options, metrics))
            if options.keeps_best:
                watched_value(options, metrics)
                progress.best.update(options, end.step, validation_part(metrics))
                end.is_best = progress.best.step == end.step
        except InputError as error:  # a wrong name, which must not cost the steps so far
            self._error, end.is_last = error, True
        if self._run.early_stop:
            end.finish()


class Reporting(Hook):
    needs_weights = False

    @contextmanager
    def around_training(self, steps_done: int) -> Iterator[None]:
        if not self._reporter:
            yield
            return
        try:
            with self._reporter.progress_bar(steps_done, self._run.total_steps):
                yield
        except Exception as error:
            if not isinstance(error, StateFound):  # the run starts again
                self._reporter.failed(error)
            raise

    def is_due(self, end: StepEnd) -> bool:
        return True

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        if self._reporter:
            best = self._state.progress.best
            self._reporter.status.best_step, self._reporter.status.best = best.step, best.metrics
            self._reporter.step(end.step, metrics)


class Sampling(Hook):
    def __init__(
        self, run: Run, state: TrainingState, reporter: Reporter | None, requests: list[SampleRequest]
    ) -> None:
        super().__init__(run, state, reporter)
        self._requests, self._rows = requests, micro_batch_rows(run.config.train, run.world)

    def before_training(self, steps_done: int) -> None:
        if steps_done == 0:
            self._write(0, self._run.task.progress_bar)  # later ones come under the bar of the steps

    def is_due(self, end: StepEnd) -> bool:
        return end.is_final or (end.is_multiple_of(self._config.sample.every) and not end.is_interrupted)

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        self._write(end.step)

    def _write(self, step: int, progress_bar: ProgressBar = no_progress_bar) -> None:
        with self._state.evaluation_weights():
            samples = make_samples(self._run.task, self._state.engine, self._requests, self._rows, progress_bar)
        if self._reporter:
            self._reporter.samples(step, *labelled(self._requests, samples))


class Saving(Hook):
    """`on_checkpoint` is called with the step, once its checkpoint is committed and before it can be pruned."""

    def __init__(
        self,
        run: Run,
        state: TrainingState,
        reporter: Reporter | None,
        on_checkpoint: OnCheckpoint,
        callbacks: UserCallbacks,
    ) -> None:
        super().__init__(run, state, reporter)
        self._callbacks = callbacks
        self._saver, self._on_checkpoint = Saver(run.store, state.engine, run.config.checkpoint), on_checkpoint
        self._identity, self._versions = as_stored(run.identity), library_versions()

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
        return end.is_last or end.is_best or end.is_multiple_of(self._config.checkpoint.every)

    def is_overdue(self) -> bool:
        return self._saver.interval_has_passed()

    def after_step(self, end: StepEnd, metrics: Metrics) -> None:
        in_a_row = max(self._state.progress.skips_in_a_row.values(), default=0)
        if metrics.get("skipped") and in_a_row > 1 and not (end.is_last or end.is_best):
            return  # the run may have diverged, and a save would prune a checkpoint from before that
        self._state.engine.state.learn(thoroughly=True)
        self._state.progress.changed_state = self._state.engine.state.found_names()
        self._saver.save(
            end.step,
            self._contents,
            self._before_commit,
            background=not end.is_last,
            is_final=end.is_final,
            spared=self._state.progress.best.step,
        )
        if self._on_checkpoint or self._callbacks.overrides("on_checkpoint"):
            self._saver.wait()
        if self._on_checkpoint:
            self._on_checkpoint(end.step)
        self._callbacks.notify("on_checkpoint", str(self._run.store.path(end.step)))

    def _contents(self) -> tuple[dict[str, Any], str]:
        state = self._state
        tensors, values = collect(state.engine, self._identity.saved_models, state.optimizers, state.ema.state)
        tensors |= self._callbacks.saved_tensors()
        return tensors, RunState(state.progress, self._identity, values, self._versions).to_json()

    def _before_commit(self) -> dict[str, bytes]:
        if self._reporter:
            self._reporter.sync()
        return self._run.history.save() if self._run.history else {}


class Profiling(Hook):
    def around_step(self, step: int) -> AbstractContextManager[None]:
        return self._profiled(step) if step == self._config.profile else nullcontext()

    @contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        world, folder = self._run.world, self._run.folder
        with world.watchdog.patient(), tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
            for rank in range(world.size):  # in turn, since each adds to the folder's record
                if rank == world.rank:
                    file = folder.profile / f"step-{step:08d}-rank-{rank}.json"
                    RunFolder(folder.path).write(file, trace.read_bytes())
                world.barrier()


def make_hooks(
    run: Run,
    state: TrainingState,
    reporter: Reporter | None,
    requests: list[SampleRequest],
    validator: Validator | None,
    on_checkpoint: OnCheckpoint,
) -> list[Hook]:
    """Validation adds to the metrics that are reported. Samples precede the checkpoint, so a resume misses none."""
    callbacks = UserCallbacks(run, state)
    hooks = [
        Calling(run, state, reporter, callbacks) if run.config.callbacks else None,
        Validation(run, state, reporter, validator, callbacks) if validator else None,
        Reporting(run, state, reporter),
        Sampling(run, state, reporter, requests) if requests else None,
        Saving(run, state, reporter, on_checkpoint, callbacks),
        Profiling(run, state, reporter) if run.config.profile else None,
    ]
    return [hook for hook in hooks if hook]

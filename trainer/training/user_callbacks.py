"""The callbacks that the config names: calls them, and keeps their state."""

from collections.abc import Callable
from typing import Any

import torch

from trainer.checkpoint import objects
from trainer.checkpoint.tensors import Restorer
from trainer.config.checks import build_callbacks
from trainer.errors import RunError
from trainer.tasks.callback import Callback, RunContext
from trainer.training.evaluation import TrainingState, evaluating
from trainer.training.run import Run
from trainer.training.validation import Metrics, as_number

_STATE_KEY = "<callbacks>"


class UserCallbacks:
    def __init__(self, run: Run, state: TrainingState) -> None:
        self._run, self._state, self._callbacks = run, state, build_callbacks(run.config)
        self._context = RunContext(run.config, run.folder.path, run.world.is_main, run.total_steps, self._evaluate)
        self._restore()
        self.saved_tensors()  # refused now, and not at the first checkpoint

    def _evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._state.evaluation_weights(), evaluating(self._state.engine):
            return self._state.engine.run(function, *arguments)

    def overrides(self, method: str) -> bool:
        return any(getattr(type(each), method) is not getattr(Callback, method) for each in self._callbacks.values())

    def is_due(self, step: int) -> bool:
        return any(callback.is_due(step) for callback in self._callbacks.values())

    def notify(self, method: str, *arguments: Any) -> None:
        """For the methods that take no metrics."""
        if self.overrides(method) and self._call(method, arguments):
            raise RunError(f"A callback can stop the run in on_step and on_validation, not in {method}.")

    def report(self, method: str, metrics: Metrics) -> None:
        """Adds the first rank's new metrics, and notes in the progress which callback has stopped the run."""
        if not self.overrides(method):
            return
        given, progress = dict(metrics), self._state.progress
        progress.stopped_by = self._call(method, [given]) or progress.stopped_by
        if taken := [key for key in ("step", *metrics) if given.get(key) is not metrics.get(key)]:
            raise RunError(f"A callback may add metrics, and cannot set '{taken[0]}'. Give it another name.")
        added = {key: as_number(f"A callback's metric '{key}'", given[key]) for key in given if key not in metrics}
        metrics |= self._run.world.from_main(lambda: added)

    def _call(self, method: str, arguments: Any) -> str | None:
        """Returns the name of a callback that wants to stop, on any rank."""
        context, world, stopping = self._context, self._run.world, []
        context.step = self._state.progress.step
        with world.watchdog.patient():  # an upload may take long
            for name, callback in self._callbacks.items():
                context.wants_stop = False
                if method != "on_step" or callback.is_due(context.step):
                    getattr(callback, method)(context, *arguments)
                stopping += [name] * context.wants_stop
            return next((name for names in world.gather(stopping) for name in names), None)

    def saved_tensors(self) -> dict[str, torch.Tensor]:
        states = {f"callbacks.{name}": dict(callback.state_dict()) for name, callback in self._callbacks.items()}
        states = {name: state for name, state in states.items() if state}
        return {_STATE_KEY: objects.pack(states)} if states and self._run.world.is_main else {}

    def _restore(self) -> None:
        start = self._run.start
        if not (self._callbacks and start.checkpoint and start.resumed):
            return
        restorer = Restorer(self._state.engine, start.checkpoint, {})
        if _STATE_KEY not in restorer.stored:
            return
        packed = torch.empty(restorer.stored[_STATE_KEY].size, dtype=torch.uint8)
        restorer.load({_STATE_KEY: packed})
        states, before = objects.unpack(packed, self._run.world.device), start.resumed.identity.config.callbacks
        for name, callback in self._callbacks.items():
            is_same_class = before.get(name, {}).get("_target_") == self._run.config.callbacks[name]["_target_"]
            if is_same_class and f"callbacks.{name}" in states:
                callback.load_state_dict(states[f"callbacks.{name}"])

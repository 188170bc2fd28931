"""Writes checkpoints, by default in the background, one at a time."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from trainer.checkpoint.dcp_storage import Writer, reported
from trainer.checkpoint.manifest import STATE_FILE, write_file
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.cuda import Mark
from trainer.errors import RunError, some_of
from trainer.settings import CheckpointConfig
from trainer.sharding.engine import Engine
from trainer.sharding.shards import local

Contents = Callable[[], tuple[dict[str, Any], str]]
"""Gives this rank's tensors, and the text of the state file."""
BeforeCommit = Callable[[], dict[str, bytes]]
"""Runs on rank 0, and gives further files for the checkpoint."""

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: CheckpointStore, engine: Engine, options: CheckpointConfig) -> None:
        self._store, self._engine, self._world, self._options = store, engine, engine.world, options
        self._background = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._in_flight: Future[None] | None = None
        self._last_save = time.monotonic()
        self._keep = self._options.keep
        self._spared: int | None = None

    def interval_has_passed(self) -> bool:
        minutes = self._options.every_minutes
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def save(
        self,
        step: int,
        contents: Contents,
        before_commit: BeforeCommit = dict,
        *,
        background: bool,
        is_final: bool = False,
        spared: int | None = None,
    ) -> None:
        """In the background, training waits only for the copy to host memory. The step `spared` is not pruned."""
        started = time.monotonic()
        self.wait()
        self._spared = spared
        with self._world.watchdog.patient():
            if overflowed := self._not_finite():
                if not is_final:
                    raise RunError(
                        f"After step {step}, weights of {', '.join(overflowed)} are not finite. "
                        "Nothing from this step on was saved. Try lower learning rates."
                    )
                self._keep = None  # the run ends with its last checkpoint, but that replaces no good one
            tensors, state = contents()
            if background and self._options.asynchronous:
                pinned = self._options.pinned_staging and self._world.backend == "cuda"
                copies = self._engine.saved.snapshot(tensors, pinned=pinned)
                self._in_flight = self._background.submit(
                    self._write_once_copied, Mark(self._world.device), step, copies, state, before_commit
                )
            else:
                self._write(step, tensors, state, before_commit)
        self._last_save = time.monotonic()
        log.info("Checkpoint %d held training for %.3f s", step, self._last_save - started)

    def _not_finite(self) -> list[str]:
        """Finite gradients can still give an update that overflows, which only the next step's loss would show."""
        engine, counts = self._engine, []
        for model in engine.root.trained:
            checks = [local(weight).detach().isfinite().all() for weight in engine.trained_parameters(model)]
            counts.append((~torch.stack(checks)).sum().to(self._world.device, torch.float32))
        totals = engine.runtime.read([*engine.world.dims.total(torch.stack(counts))])
        return [model for model, count in zip(engine.root.trained, totals, strict=True) if count]

    def finish_after_failure(self) -> None:
        """A save in flight is of a good step. The other ranks' threads go on with it, wherever those ranks wait."""
        try:
            self.wait()
        except Exception as error:
            log.warning("The save in flight could not be finished: %s", error)

    def raise_if_failed(self) -> None:
        if (lease := self._store.lease) and lease.is_lost:
            lease.check()
        if self._in_flight and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        if self._in_flight:
            with self._world.watchdog.patient():
                self._in_flight.result()
            self._in_flight = None

    def _write_once_copied(self, copied: Mark, *arguments: Any) -> None:
        copied.wait()
        self._write(*arguments)

    def _write(self, step: int, tensors: dict[str, Any], state: str, before_commit: BeforeCommit) -> None:
        failure, place = None, self._store.folder
        try:
            with reported(f"Cannot save the checkpoint of step {step} in {place}", " Earlier ones are whole."):
                self._write_and_commit(step, tensors, state, before_commit)
        except RunError as error:
            failure = error
            if self._world.is_main:
                try:
                    self._store.abandon(step)
                except RunError as taken_over:  # which is then the real cause
                    failure = taken_over
                except OSError as second:
                    log.warning("The failed save stays until the next start: %s", second)
        # No rank may finish, and end the job, before the commit or the clean-up.
        if failure := next(filter(None, self._gather(failure)), None):
            raise failure

    def _write_and_commit(self, step: int, tensors: dict[str, Any], state: str, before_commit: BeforeCommit) -> None:
        checkpoint, keys = self._store.path(step), set(tensors)
        writer, planner = Writer(checkpoint, lambda: self._store.begin(step)), self._engine.saved.save_planner()
        written = dcp.save(tensors, storage_writer=writer, planner=planner, process_group=self._world.save_group)
        tensors.clear()
        files = {name: entry for part in self._gather(writer.written) for name, entry in part.items()}
        if not self._world.is_main:
            return
        if lost := sorted(keys - written.state_dict_metadata.keys()):
            raise RunError(f"The checkpoint of step {step} would lack {some_of(lost)}. Earlier ones are whole.")
        for name, content in {STATE_FILE: state.encode(), **before_commit()}.items():
            files |= write_file(checkpoint, name, content)
        self._store.commit(step, files)
        log.info("Checkpoint %d is committed", step)
        try:
            self._store.prune(self._keep, step, self._spared)
        except OSError as error:
            log.warning("Old checkpoints stay until the next save: %s", error)

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._world.size
        dist.all_gather_object(values, value, group=self._world.save_group)
        return values

"""The forward and backward passes of one phase, over all of a rank's micro-batches."""

import functools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer.data.loader import WEIGHT, Batch
from trainer.errors import RunError
from trainer.models.composite import Composite
from trainer.seeding import derive_seed
from trainer.sharding.buffers import copies_of
from trainer.sharding.engine import Engine
from trainer.sharding.explain import explained
from trainer.tasks.base import Phase, Task
from trainer.training.flops import FlopCounter
from trainer.training.graphs import Graphs
from trainer.training.losses import loss_shares, total_loss
from trainer.training.whole_batch import BatchLayout, WholeBatch

_MOST_COUNTED_SHAPES = 256


@dataclass
class PhaseWork:
    phase: Phase
    micro_batches: list[Batch]
    layout: BatchLayout
    seed: int
    loss_scale: torch.Tensor | None


class Passes:
    def __init__(self, task: Task, engine: Engine, graphs: Graphs | None, *, counts_flops: bool) -> None:
        self._task, self._engine, self._graphs = task, engine, graphs
        # Compiled blocks cannot be watched.
        self._counts_flops = counts_flops and not any(plan.compiled for plan in engine.plans.values())
        self._flops_per_sample: dict[tuple[object, ...], float] = {}
        self._rounds: dict[tuple[Phase, int], int] = {}

    def flops_per_sample(self, work: PhaseWork) -> float:
        rows = [len(batch[WEIGHT]) for batch in work.micro_batches]
        each = [self._flops_per_sample.get(_kind(work.phase, batch), 0.0) for batch in work.micro_batches]
        return statistics.fmean(each, rows)

    def accumulate(self, work: PhaseWork) -> Batch:
        """Leaves the gradients of the global batch in the models. Returns this rank's share of each term."""
        engine, layout = self._engine, work.layout
        engine.root.whole_batch = whole = WholeBatch(layout)
        eager = functools.partial(self._forward_and_backward, work, whole)
        by_kind = {_kind(work.phase, batch): batch for batch in work.micro_batches}
        fastest = {kind: self._graphs.fastest(kind, eager, batch) for kind, batch in by_kind.items() if self._graphs}
        totals: Batch = {}
        engine.buffer_state.begin_phase()
        for micro_step, batch in enumerate(work.micro_batches):
            engine.begin_micro_step(last=micro_step == layout.micro_steps - 1)
            self._begin_pass(work, whole, micro_step)
            passes = fastest.get(_kind(work.phase, batch), eager)
            with explained(engine.plans, engine.config.engine):
                for name, term in passes(batch).items():
                    totals[name] = term + totals.get(name, 0.0)
            engine.flush()
            engine.world.watchdog.tick()
        engine.buffer_state.end_phase(sum(len(layout.span(at)) for at in range(layout.micro_steps)) / layout.samples)
        engine.finish_gradients()
        engine.root.whole_batch = None
        return totals

    def _begin_pass(self, work: PhaseWork, whole: WholeBatch, micro_step: int) -> None:
        whole.begin_pass(micro_step)
        self._engine.buffer_state.begin_pass(is_padding=not work.layout.span(micro_step))
        if whole.calls:  # each pass over a micro-batch needs the same dropout masks
            self._engine.seed(derive_seed(work.seed, micro_step))

    def _forward_and_backward(self, work: PhaseWork, whole: WholeBatch, batch: Batch) -> Batch:
        engine, may_repeat = self._engine, work.layout.micro_steps > 1 and whole.micro_step == 0
        buffers = copies_of(engine.buffer_state.changing) if may_repeat else []
        with self._counting(work.phase, batch):
            terms = engine.forward(loss_shares, self._task, batch, work.phase.name)
        if may_repeat and whole.calls:
            del terms  # frees the activations
            engine.abandon()
            self._look_ahead(work, whole)
            for home, value in buffers:
                getattr(*home).data.copy_(value)
            self._begin_pass(work, whole, 0)
            terms = engine.forward(loss_shares, self._task, batch, work.phase.name)
        loss = whole.with_surrogates(total_loss(terms))
        if not loss.requires_grad:
            raise no_gradient(", ".join(work.phase.updates))
        engine.backward(loss if work.loss_scale is None else loss * work.loss_scale)
        return {name: term.detach() for name, term in terms.items()}

    def _look_ahead(self, work: PhaseWork, whole: WholeBatch) -> None:
        """Finds what `models.gather` and `models.total` return, and the gradients of the gathered rows."""

        def collect(models: Composite, batch: Batch) -> None:
            loss_shares(models, self._task, batch, work.phase.name)

        def differentiate(models: Composite, batch: Batch) -> None:
            loss = total_loss(loss_shares(models, self._task, batch, work.phase.name))
            whole.add_gradients(loss, 1.0 if work.loss_scale is None else work.loss_scale)

        def run_all(compute: Callable[[Composite, Batch], None]) -> None:
            for micro_step, batch in enumerate(work.micro_batches):
                self._begin_pass(work, whole, micro_step)
                self._engine.forward(compute, batch)
                self._engine.abandon()
                self._engine.flush()
                self._engine.world.watchdog.tick()

        key = work.phase, len(whole.calls)
        self._rounds[key] = whole.collect_values(functools.partial(run_all, collect), self._rounds.get(key))
        whole.collect_gradients(functools.partial(run_all, differentiate), self._rounds[key])

    @contextmanager
    def _counting(self, phase: Phase, batch: Batch) -> Iterator[None]:
        """Counts the arithmetic of a phase the first time that it meets a shape."""
        kind, counted = _kind(phase, batch), self._flops_per_sample
        if kind in counted or not self._counts_flops or len(counted) >= _MOST_COUNTED_SHAPES:
            yield
        else:
            with FlopCounter() as counter:
                yield
            counted[kind] = counter.total / len(batch[WEIGHT])


def _kind(phase: Phase, batch: Batch) -> tuple[object, ...]:
    """Equal for two micro-steps that run the same operators."""
    return (phase, *((name, value.shape, value.dtype) for name, value in batch.items()))


def no_gradient(models: str) -> RunError:
    return RunError(
        f"{models} is marked as trained, but the loss gives it no gradient. Freeze it, or use it in the loss."
    )

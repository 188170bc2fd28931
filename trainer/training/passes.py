"""The forward and backward passes of one phase, over all of a rank's micro-batches."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainer.checkpoint import objects
from trainer.data.loader import COUNT, WEIGHT, Batch, GlobalBatch, map_tensors
from trainer.distributed.cuda import copying_ahead
from trainer.distributed.parallel_dims import BatchLayout
from trainer.distributed.world import World
from trainer.errors import RunError, some_of
from trainer.seeding import derive_seed, global_generators
from trainer.sharding.composite import Composite
from trainer.sharding.engine import Engine
from trainer.sharding.entry import explained
from trainer.sharding.state.gathering import Rows
from trainer.sharding.state.phase import OwnCollectives, PhaseState
from trainer.sharding.state.tracker import saved_objects
from trainer.sharding.state_rules import UNDECLARED
from trainer.sharding.whole_batch import WholeBatch
from trainer.tasks.base import Metric, Phase, Task
from trainer.training.assembly import RANDOM_DRAWS_NOTE, running_state_note, with_dropout
from trainer.training.graphs import Graphs

_MOST_COUNTED_SHAPES = 256


def layout_of(batch: GlobalBatch, world: World) -> BatchLayout:
    return world.dims.batch_layout(len(batch.slots), batch.rows, len(batch.micro_batches))


def copy_to_device(on_host: list[Batch], engine: Engine) -> list[Batch]:
    with copying_ahead(engine.runtime.to_device, engine.world.device) as copy:
        return map_tensors(copy, on_host)


def on_device(
    batch: GlobalBatch, engine: Engine, phase: str | None = None, rollouts: Sequence[Batch] = ()
) -> tuple[list[Batch], torch.Tensor | int]:
    """This rank's micro-batches, weighted for a mean, and what that is over. With `phase`, of its own draws."""
    micro_batches = copy_to_device(batch.redrawn.get(phase or "", batch.micro_batches), engine)
    if rollouts:
        micro_batches = [micro | made for micro, made in zip(micro_batches, rollouts, strict=True)]
    count: torch.Tensor | int = len(batch.slots)
    if COUNT in micro_batches[0]:
        own = torch.stack([(micro[COUNT] * micro[WEIGHT]).sum() for micro in micro_batches]).sum()
        count = engine.world.dims.total_of_rows(own.float()).clamp(min=1.0)
    return [micro | {WEIGHT: micro[WEIGHT] / count} for micro in micro_batches], count


def loss_shares(models: Composite, task: Task, batch: Batch, phase: str) -> Batch:
    """This micro-batch's part of each `loss/<term>` and `metric/<name>`."""
    result, shares = task.loss(models, batch, phase), {}
    for name, term in (result if isinstance(result, Mapping) else {phase: result}).items():
        kind, values = ("metric", _by_sample(term, batch)) if isinstance(term, Metric) else ("loss", term)
        if values.shape != batch[WEIGHT].shape:
            raise RunError(f"The {kind} '{name}' must have one value for each sample, not shape {list(values.shape)}.")
        shares[f"{kind}/{name}"] = (values.float() * batch[WEIGHT]).sum()
    if not any(key.startswith("loss/") for key in shares):
        raise RunError(f"The loss of the phase '{phase}' has no term that is not a Metric.")
    return shares


def _by_sample(metric: Metric, batch: Batch) -> torch.Tensor:
    """One number is the micro-batch's mean, and so stands for each sample, or for each thing that is counted."""
    values = metric.values
    if isinstance(values, torch.Tensor) and values.ndim:
        return values.detach()
    counts = batch[COUNT] if COUNT in batch else torch.ones_like(batch[WEIGHT])
    return counts * (values.detach() if isinstance(values, torch.Tensor) else float(values))


def total_loss(shares: Batch) -> torch.Tensor:
    return torch.stack([share for key, share in shares.items() if key.startswith("loss/")]).sum()


class FlopCounter(TorchFunctionMode):
    """Watches the forward calls and leaves them alone. As is usual for utilisation, recomputation is not counted.

    torch's FlopCounterMode changes which kernels run, so a counted step would round differently, and a resumed run
    would no longer repeat an unbroken one.
    """

    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        if name in ("linear", "conv1d", "conv2d", "conv3d"):
            self._add(result.numel() * inputs[1].shape[1:].numel(), *inputs[:2])
        elif name in ("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"):
            left, right = inputs[1:3] if "add" in name else inputs[:2]
            self._add(result.numel() * left.shape[-1], left, right)
        elif name == "scaled_dot_product_attention":
            self._add(2 * result.numel() * inputs[1].shape[-2], result, result)
        elif name == "multi_head_attention_forward":
            self._add(result[0].numel() * (4 * result[0].shape[-1] + 2 * len(inputs[1])), result[0], result[0])
        return result

    def _add(self, multiplications: int, *operands: torch.Tensor) -> None:
        """The gradient of each operand costs as much as the product itself."""
        gradients = sum(operand.requires_grad for operand in operands) if torch.is_grad_enabled() else 0
        self.total += 2 * multiplications * (1 + gradients)


@dataclass
class PhaseWork:
    phase: Phase
    micro_batches: list[Batch]
    layout: BatchLayout
    seed: int
    loss_scale: torch.Tensor | None


@dataclass
class PhaseResult:
    terms: Batch
    """This rank's share of each."""
    differences: Batch
    """For each piece of state that must agree, 1 if it does not."""
    state: PhaseState
    """To be committed before the update."""


class Passes:
    def __init__(
        self,
        task: Task,
        engine: Engine,
        graphs: Graphs | None,
        note: Callable[[str], None],
        batch_sizes: Collection[int],
        *,
        counts_flops: bool,
    ) -> None:
        self._task, self._engine, self._graphs, self._note, self._batch_sizes = task, engine, graphs, note, batch_sizes
        self._is_compiled = any(plan.compiled for plan in engine.plans.values())  # such blocks cannot be watched
        self._counts_flops = counts_flops and not self._is_compiled
        self._flops_per_sample: dict[tuple[object, ...], float] = {}
        self._has_values = engine.world.backend != "fake"
        self._inspected: set[str] = set()
        """The phases that have run. The first run of each is checked on the host, which waits for the device."""
        self._judged_counts: dict[str, set[str]] = defaultdict(set)
        self._of_whole_batch: dict[str, dict[str, bool]] = defaultdict(dict)
        """By phase, whether each piece of state is computed from `models.gather` or `models.total`."""

    def flops_per_sample(self, work: PhaseWork) -> float:
        rows = [len(batch[WEIGHT]) for batch in work.micro_batches]
        each = [self._flops_per_sample.get(_kind(work.phase, batch), 0.0) for batch in work.micro_batches]
        return statistics.fmean(each, rows)

    def accumulate(self, work: PhaseWork) -> PhaseResult:
        """Leaves the gradients of the global batch in the models."""
        engine, layout = self._engine, work.layout
        if self._is_new(work.phase):
            self._refuse_other_samples(work)
        engine.root.whole_batch = whole = WholeBatch(layout)
        by_kind = {_kind(work.phase, batch): batch for batch in work.micro_batches}
        rehearsal = functools.partial(self._forward_and_backward, work, whole, None)
        fastest = {kind: self._graphs.fastest(kind, rehearsal, b) for kind, b in by_kind.items() if self._graphs}
        of_whole_batch = [name for name, is_so in self._of_whole_batch[work.phase.name].items() if is_so]
        state = PhaseState(engine.state, of_whole_batch)
        totals: Batch = {}
        for micro_step, batch in enumerate(work.micro_batches):
            engine.begin_micro_step(last=micro_step == layout.micro_steps - 1)
            self._begin_pass(work, whole, state, micro_step)
            passes = fastest.get(_kind(work.phase, batch), rehearsal)
            if passes is rehearsal:
                passes = functools.partial(self._forward_and_backward, work, whole, state)
            with explained(engine.plans, engine.config.engine):
                for name, term in passes(batch).items():
                    totals[name] = term + totals.get(name, 0.0)
            state.end_pass(len(layout.span(micro_step)) / layout.samples, is_only=layout.micro_steps == 1)
            engine.runtime.flush()
            engine.world.watchdog.tick()
        differences = state.combine()
        if self._is_new(work.phase):
            self._inspect_state(work, state, differences)
        self._refuse_counts_of_rows(work, whole, state)
        engine.finish_gradients()
        engine.root.whole_batch = None
        if context := engine.world.dims.context:  # each of its ranks has the whole of each term
            totals = {name: term / context.size for name, term in totals.items()}
        return PhaseResult(totals, differences, state)

    def _is_new(self, phase: Phase) -> bool:
        return self._has_values and phase.name not in self._inspected

    def _inspect_state(self, work: PhaseWork, state: PhaseState, differences: Batch) -> None:
        self._inspected.add(work.phase.name)
        tracker = self._engine.state
        tracker.agreement.refuse(differences)
        if work.layout.micro_steps > 1 and (names := state.running()):
            self._note(running_state_note(names))
        objects.pack(saved_objects(tracker))  # refused now, and not at the first checkpoint

    def _refuse_other_samples(self, work: PhaseWork) -> None:
        """Each of the ranks that share a sample has prepared it by itself. This waits for the device."""
        world = self._engine.world
        if not world.dims.context:
            return
        entries = {name: value for name, value in work.micro_batches[0].items() if torch.is_tensor(value)}
        sums = {name: f"{value.shape} {value.double().sum().item()}" for name, value in entries.items()}
        of_ranks = world.gather_within_sample(sums)
        if different := [name for name in sums if any(own.get(name) != sums[name] for own in of_ranks)]:
            raise RunError(
                f"Under context_parallel, the ranks that share a sample have made other values of its "
                f"{some_of(different)}. Take the random numbers of `prepare` from its `draws`."
            )

    def _refuse_counts_of_rows(self, work: PhaseWork, whole: WholeBatch, state: PhaseState) -> None:
        """Not on a short batch with one row a rank, where a count of calls would look like one of rows."""
        layout = work.layout
        if self._has_values and layout.ranks > 1 and (layout.rows == 1 or layout.samples >= 2 * layout.ranks):
            rows = sum(len(batch[WEIGHT]) for batch in work.micro_batches)
            judged = self._judged_counts[work.phase.name]
            state.refuse_counts_of_rows(rows, layout.samples if whole.was_called else None, judged)

    def _begin_pass(self, work: PhaseWork, whole: WholeBatch, state: PhaseState, micro_step: int) -> None:
        whole.begin_pass(micro_step)
        rows = Rows(len(work.layout.span(micro_step)), len(work.micro_batches[micro_step][WEIGHT]))
        state.begin_pass(rows, is_first=micro_step == 0)
        if whole.calls:  # each pass over a micro-batch needs the same dropout masks
            self._engine.runtime.seed(derive_seed(work.seed, micro_step))

    def _forward_and_backward(
        self, work: PhaseWork, whole: WholeBatch, state: PhaseState | None, batch: Batch
    ) -> Batch:
        """A graph is rehearsed and captured without `state`."""
        engine, is_first = self._engine, whole.micro_step == 0
        with (
            self._counting(work.phase, batch),
            self._inspecting(work.layout) if is_first and self._is_new(work.phase) else nullcontext(),
        ):
            terms = engine.forward(loss_shares, self._task, batch, work.phase.name)
        if state and is_first and whole.calls:
            del terms  # frees the activations
            engine.abandon()
            self._look_ahead(work, whole, state)
            state.restore()
            self._begin_pass(work, whole, state, 0)
            terms = engine.forward(loss_shares, self._task, batch, work.phase.name)
        loss = whole.with_surrogates(total_loss(terms))
        if not loss.requires_grad:
            raise no_gradient(", ".join(work.phase.updates))
        engine.backward(loss if work.loss_scale is None else loss * work.loss_scale)
        return {name: term.detach() for name, term in terms.items()}

    @contextmanager
    def _inspecting(self, layout: BatchLayout) -> Iterator[None]:
        """Around a phase's first forward pass, since a recomputation may fail on state that is not known."""
        engine = self._engine
        generators, collectives = global_generators(engine.world.device), OwnCollectives(engine.state)
        with (
            collectives if engine.state.ranks > 1 and collectives.stateful and not self._is_compiled else nullcontext()
        ):
            yield
        has_drawn = global_generators(engine.world.device) != generators
        engine.state.learn(thoroughly=True, restarts=True)
        collectives.refuse_wrong_counts(has_padding=any(map(layout.pads, self._batch_sizes)))
        if any(engine.world.gather(has_drawn)) and not with_dropout(engine.root):
            self._note(RANDOM_DRAWS_NOTE)

    def _look_ahead(self, work: PhaseWork, whole: WholeBatch, state: PhaseState) -> None:
        """Finds what `models.gather` and `models.total` return, and the gradients of the gathered rows."""

        def collect(models: Composite, batch: Batch) -> None:
            loss_shares(models, self._task, batch, work.phase.name)

        def differentiate(models: Composite, batch: Batch) -> None:
            loss = total_loss(loss_shares(models, self._task, batch, work.phase.name))
            whole.add_gradients(loss, 1.0 if work.loss_scale is None else work.loss_scale)

        def run(compute: Callable[[Composite, Batch], None], micro_steps: int = len(work.micro_batches)) -> None:
            state.restore()
            for micro_step, batch in enumerate(work.micro_batches[:micro_steps]):
                self._begin_pass(work, whole, state, micro_step)
                self._engine.forward(compute, batch)
                self._engine.abandon()
                self._engine.runtime.flush()
                self._engine.world.watchdog.tick()

        self._find_state_of_whole_batch(work, whole, state, functools.partial(run, collect, 1))
        whole.collect_values(functools.partial(run, collect))
        whole.collect_gradients(functools.partial(run, differentiate))

    def _find_state_of_whole_batch(
        self, work: PhaseWork, whole: WholeBatch, state: PhaseState, run_first: Callable[[], None]
    ) -> None:
        """A queue that takes the gathered rows must take them once, and not in every micro-step.

        Such state differs between two passes that are given other placeholders. All of its module's goes with it.
        """
        sorted_out, undeclared = self._of_whole_batch[work.phase.name], state.carried(UNDECLARED)
        unsorted = [name for name in undeclared if name not in sorted_out]
        if not (unsorted and (changed := state.changed(unsorted))):
            return
        whole.placeholder = 1.0
        run_first()
        with_ones = self._engine.state.values(undeclared)
        whole.placeholder = math.nan
        run_first()
        modules = {name.rpartition(".")[0] for name in state.changed(undeclared, since=with_ones)}
        once = [name for name in undeclared if name.rpartition(".")[0] in modules]
        sorted_out |= dict.fromkeys(changed, False) | dict.fromkeys(once, True)
        state.change_once(once)

    @contextmanager
    def _counting(self, phase: Phase, batch: Batch) -> Iterator[None]:
        """Counts the arithmetic of a phase the first time that it meets a shape."""
        kind, counted = _kind(phase, batch), self._flops_per_sample
        if kind in counted or not self._counts_flops or len(counted) >= _MOST_COUNTED_SHAPES:
            yield
        else:
            with FlopCounter() as counter:
                yield
            counted[kind] = counter.total * self._engine.world.dims.context_size / len(batch[WEIGHT])


def _kind(phase: Phase, batch: Batch) -> tuple[object, ...]:
    """Equal for two micro-steps that run the same operators."""
    return (phase, *((name, value.shape, value.dtype) for name, value in batch.items() if torch.is_tensor(value)))


def no_gradient(models: str) -> RunError:
    return RunError(
        f"{models} is marked as trained, but the loss gives it no gradient. Freeze it, or use it in the loss."
    )

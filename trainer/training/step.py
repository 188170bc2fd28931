"""One training step: for each phase, accumulate, clip once, and update. Nothing in it waits for the device."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch

from trainer.config.optimizer_rules import learning_rate
from trainer.config.schema import Config, PrecisionConfig, ScheduleConfig
from trainer.data.loader import WEIGHT, Batch, GlobalBatch
from trainer.errors import RunError
from trainer.optim.loss_scale import LossScale
from trainer.optim.schedules import lr_factor
from trainer.optim.update_count import UpdateCount
from trainer.seeding import derive_seed
from trainer.sharding.explain import explained
from trainer.tasks.base import Phase, Task
from trainer.training.batch_totals import BatchTotals
from trainer.training.flops import FlopCounter
from trainer.training.graphs import Graphs
from trainer.training.losses import loss_shares, on_device, without_padding
from trainer.training.state import TrainingState

Metrics = dict[str, float]
_MODE = operator.attrgetter("training")


class NotFinite(RunError):
    """All ranks raise it at the same step."""


@dataclass
class QueuedStep:
    """A step that the device may not have run yet."""

    number: int
    phases: list[Phase]
    keys: list[str]
    values: torch.Tensor
    """One for each key, once the device has run the step."""
    known: Metrics
    checksum: int
    """The engine's `usage_checksum`."""


@dataclass(frozen=True)
class UpdateSettings:
    lr: float
    schedule: ScheduleConfig
    stop_at: int | None


@dataclass(frozen=True)
class StepSettings:
    """The part of the config that a step depends on."""

    seed: int
    max_grad_norm: float | None
    precision: PrecisionConfig
    models: Mapping[str, UpdateSettings]
    """The trained ones."""

    @classmethod
    def of(cls, config: Config) -> "StepSettings":
        models = {
            name: UpdateSettings(learning_rate(config, name), config.schedule_for(name), model.stop_at)
            for name, model in config.models.items()
            if model.trained
        }
        return cls(config.seed, config.train.max_grad_norm, config.precision, models)


class Stepper:
    def __init__(
        self, settings: StepSettings, task: Task, state: TrainingState, total_steps: int, graphs: Graphs | None = None
    ) -> None:
        engine, optimizers, progress = state.engine, state.optimizers, state.progress
        self._settings, self._task, self._engine, self._optimizers = settings, task, engine, optimizers
        self._ema, self.progress, self.total_steps, self._graphs = state.ema, progress, total_steps, graphs
        self._counted: dict[tuple[object, ...], float] = {}
        self.flops_per_sample: dict[str, float] = {}
        """Of the last step, by phase."""
        device, scaled = engine.world.device, any(plan.dtypes.compute == "fp16" for plan in engine.plans.values())
        progress.loss_scale = (progress.loss_scale or settings.precision.initial_scale) if scaled else None
        self._scaling = None
        if progress.loss_scale:
            interval = settings.precision.growth_interval
            self._scaling = LossScale(progress.loss_scale, progress.clean_steps, interval, device)
        self._counts = {
            name: UpdateCount(progress.updates.get(name, 0), may_skip=scaled, device=device) for name in optimizers
        }
        self._modules = list(engine.root.modules())
        self._modes: list[bool] = []

    def step(self, batch: GlobalBatch) -> QueuedStep:
        """Moves `progress` to the next step. Its updates and loss scale follow in `conclude`."""
        progress, engine = self.progress, self._engine
        # Dropout inside models: seeded by the step, it resumes exactly with no generator state to save.
        engine.seed(derive_seed(self._settings.seed, "dropout", progress.step))
        self._task.step = progress.step + 1
        self._set_modes()
        self.flops_per_sample = {}
        rates = {name: count.look_up(functools.partial(self._lr, name)) for name, count in self._counts.items()}
        micro_batches, phases = on_device(batch, engine), self._phases()
        if engine.buffer_state.has_batch_norm and batch.real_rows:
            micro_batches = list(map(without_padding, micro_batches, batch.real_rows))
        measured: Batch = {}
        skips = []
        for phase in phases:
            engine.root.updating = phase.updates
            measured |= self._measure(phase, self._accumulate(phase, micro_batches, batch))
            norm = torch.stack([measured[f"grad_norm/{name}"] for name in phase.updates]).norm()
            skips.append(~norm.isfinite())
            self._update(phase, norm, skips[-1], rates)
        if scaling := self._scaling:
            measured |= {f"skipped/{at}": skipped.float() for at, skipped in enumerate(skips)}
            scaling.update(torch.stack(skips).any())
            measured |= {"next/scale": scaling.scale, "next/clean_steps": scaling.clean_steps}
        engine.flush()
        progress.step, progress.position = progress.step + 1, batch.slots[-1].position + 1
        values = engine.start_read(list(measured.values()))
        return QueuedStep(progress.step, phases, list(measured), values, engine.metrics(), engine.usage_checksum)

    def _stopped_after(self, steps: int) -> list[str]:
        return [name for name, model in self._settings.models.items() if model.stop_at and steps >= model.stop_at]

    def _set_modes(self) -> None:
        """Also takes back a task's own `eval()`. Looking at every module's mode costs far less than setting it."""
        root, stopped = self._engine.root, self._stopped_after(self.progress.step)
        if stopped != list(root.stopped) or self._modes != list(map(_MODE, self._modules)):
            root.stopped = stopped
            root.train()
            self._modes = list(map(_MODE, self._modules))

    def _phases(self) -> list[Phase]:
        """Without the models that are frozen or stopped, and the phases that this leaves nothing to do."""
        active = [name for name in self._optimizers if name not in self._engine.root.stopped]
        phases = [Phase(p.name, tuple(name for name in p.updates if name in active)) for p in self._task.phases()]
        return [phase for phase in phases if phase.updates]

    def _lr(self, model: str, updates_done: int) -> float:
        own = self._settings.models[model]
        return own.lr * lr_factor(own.schedule, updates_done, self.total_steps)

    def _accumulate(self, phase: Phase, micro_batches: list[Batch], whole: GlobalBatch) -> Batch:
        engine, real_rows = self._engine, whole.real_rows or [len(batch[WEIGHT]) for batch in micro_batches]
        sum_over_ranks, batch_totals = engine.root.total, BatchTotals(engine.total, len(micro_batches))
        engine.root.total = batch_totals
        passes: Callable[[Batch], Batch] = functools.partial(self._passes, phase, micro_batches, real_rows)
        if self._graphs:
            passes = self._graphs.fastest(_kind(phase, micro_batches[0]), passes, micro_batches[0])
        totals: Batch = {}
        engine.buffer_state.begin_phase()
        for number, batch in enumerate(micro_batches, 1):
            engine.begin_micro_step(last=number == len(micro_batches))
            engine.buffer_state.begin_pass(is_padding=not real_rows[number - 1])
            kind = _kind(phase, batch)
            with explained(engine.plans, engine.config.engine):
                terms = passes(batch)
            for name, term in terms.items():
                totals[f"loss/{name}"] = term + totals.get(f"loss/{name}", 0.0)
            self.flops_per_sample[phase.name] = self._counted.get(kind, 0.0)
            engine.flush()
            engine.world.watchdog.tick()
        engine.buffer_state.end_phase(sum(real_rows) / len(whole.slots))
        engine.finish_gradients()
        engine.root.total = sum_over_ranks
        return totals

    def _passes(self, phase: Phase, micro_batches: list[Batch], real_rows: list[int], batch: Batch) -> Batch:
        engine, batch_totals = self._engine, cast(BatchTotals, self._engine.root.total)
        terms = self._forward(phase, batch)
        if batch_totals.is_incomplete:
            for other, rows in zip(micro_batches[1:], real_rows[1:], strict=True):
                terms.clear()  # frees the activations
                engine.abandon()
                engine.buffer_state.begin_pass(is_padding=not rows)
                terms = self._forward(phase, other)
            terms.clear()
            engine.abandon()
            batch_totals.complete()
            engine.buffer_state.begin_pass(is_padding=not real_rows[0])
            terms = self._forward(phase, batch)
        loss = torch.stack(list(terms.values())).sum()
        if not loss.requires_grad:
            raise _no_gradient(", ".join(phase.updates))
        engine.backward(loss * self._scaling.scale if self._scaling else loss)
        return {name: term.detach() for name, term in terms.items()}

    def _forward(self, phase: Phase, batch: Batch) -> Batch:
        cast(BatchTotals, self._engine.root.total).begin_pass()
        with self._counting(phase, batch):
            return self._engine.forward(loss_shares, self._task, batch, phase.name)

    @contextmanager
    def _counting(self, phase: Phase, batch: Batch) -> Iterator[None]:
        """Counts the arithmetic of a phase the first time that it meets a shape. Compiled blocks cannot be watched."""
        kind = _kind(phase, batch)
        if kind in self._counted or any(plan.compiled for plan in self._engine.plans.values()):
            yield
        else:
            with FlopCounter() as counter:
                yield
            self._counted[kind] = counter.total / len(batch[WEIGHT])

    def _unscaled(self, values: torch.Tensor) -> torch.Tensor:
        return values / self._scaling.scale if self._scaling else values

    def _measure(self, phase: Phase, losses: Batch) -> Batch:
        """The global losses and each model's unscaled gradient norm, in one collective."""
        squares = []
        for name in phase.updates:
            if not self._engine.has_gradients(name):
                raise _no_gradient(name)
            squares.append(self._engine.squared_gradient_norm(name))
        totals = self._engine.total(torch.stack([*losses.values(), *squares]))
        norms = self._unscaled(totals[len(losses) :].sqrt())
        keys = [*losses, *(f"grad_norm/{name}" for name in phase.updates)]
        return dict(zip(keys, [*totals[: len(losses)], *norms], strict=True))

    def _update(
        self, phase: Phase, norm: torch.Tensor, skipped: torch.Tensor, rates: Mapping[str, float | torch.Tensor]
    ) -> None:
        engine, limit = self._engine, self._settings.max_grad_norm
        factor = self._unscaled((limit / (norm + 1e-6)).clamp(max=1.0) if limit else torch.ones_like(norm))
        for name in phase.updates:
            optimizer, rate = self._optimizers[name], rates[name]
            if limit or self._scaling:
                engine.scale_gradients(name, factor)
            if engine.skips_on_device(name, optimizer):
                optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
                engine.step(optimizer, rate)
                del optimizer.found_inf  # type: ignore[attr-defined]
            elif isinstance(rate, torch.Tensor):  # fp16, and an optimizer that only the host can skip
                is_skipped, rate = engine.read([skipped.float(), rate])
                if not is_skipped:
                    engine.step(optimizer, rate)
            else:  # if the norm is not finite, the run stops before these weights are seen
                engine.step(optimizer, rate)
            self._counts[name].attempt(skipped)
        engine.zero_gradients()
        for name in phase.updates:
            self._ema.update(name, self._counts[name], skipped)

    def conclude(self, queued: QueuedStep) -> Metrics:
        """The deferred read. Call it for each step in order, once the device has run that step."""
        progress, read = self.progress, dict(zip(queued.keys, queued.values.tolist(), strict=True))
        terms = {key: value for key, value in read.items() if key.startswith("loss/")}
        norms = {key: value for key, value in read.items() if key.startswith("grad_norm/")}
        metrics = {"loss": sum(terms.values()), "grad_norm": math.hypot(*norms.values()), **norms}
        metrics |= terms if len(terms) > 1 else {}
        stopped = self._stopped_after(queued.number - 1)
        for name, count in self._counts.items():
            metrics[f"lr/{name}"] = 0.0 if name in stopped else self._lr(name, count.confirmed)
        metrics |= queued.known
        skips = [bool(read.get(f"skipped/{at}")) for at in range(len(queued.phases))]
        for phase, skipped in zip(queued.phases, skips, strict=True):
            for name in phase.updates:
                self._counts[name].confirm(skipped=skipped)
                progress.updates[name] = self._counts[name].confirmed
        if progress.loss_scale:
            if any(skips) and progress.loss_scale <= 1:
                raise NotFinite(
                    "The loss or its gradients overflow fp16 even without scaling. "
                    "Use precision=bf16, or models.<name>.dtype=fp32 for the model that overflows."
                )
            metrics |= {"loss_scale": progress.loss_scale, "skipped": any(skips)}
            progress.loss_scale, progress.clean_steps = read["next/scale"], int(read["next/clean_steps"])
        elif bad := [key for key, value in metrics.items() if not math.isfinite(value)]:
            raise NotFinite(
                f"At step {queued.number}, {', '.join(bad)} is not finite. Nothing from this step on was saved. "
                "Try lower learning rates or precision=fp32."
            )
        return metrics


def _kind(phase: Phase, batch: Batch) -> tuple[object, ...]:
    """Equal for two micro-steps that run the same operators."""
    return (phase, *((name, value.shape, value.dtype) for name, value in batch.items()))


def _no_gradient(models: str) -> RunError:
    return RunError(
        f"{models} is marked as trained, but the loss gives it no gradient. Freeze it, or use it in the loss."
    )

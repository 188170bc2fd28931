"""One training step: for each phase, accumulate, clip once, and update. Nothing in it waits for the device."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from trainer.config.optimizer_rules import learning_rate
from trainer.config.schema import Config, PrecisionConfig, ScheduleConfig
from trainer.data.loader import Batch, GlobalBatch
from trainer.errors import RunError
from trainer.optim.loss_scale import LossScale
from trainer.optim.schedules import lr_factor
from trainer.optim.update_count import UpdateCount
from trainer.seeding import derive_seed
from trainer.tasks.base import Phase, Task
from trainer.training.graphs import Graphs
from trainer.training.losses import layout_of, on_device
from trainer.training.passes import Passes, PhaseWork, no_gradient
from trainer.training.state import TrainingState
from trainer.training.step_metrics import Metrics, step_metrics

_MODE = operator.attrgetter("training")


class NotFinite(RunError):
    """All ranks raise it at the same step."""


@dataclass
class QueuedStep:
    """A step that the device may not have run yet."""

    number: int
    phases: list[Phase]
    keys: list[list[str]]
    """Of what each phase has measured."""
    by_phase: bool
    """The phases differ from step to step, so each metric is named by its phase."""
    values: torch.Tensor
    """Once the device has run the step: one for each key, and then those of `_advance`."""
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
        self,
        settings: StepSettings,
        task: Task,
        state: TrainingState,
        total_steps: int,
        graphs: Graphs | None = None,
        *,
        counts_flops: bool = True,
    ) -> None:
        engine, optimizers, progress = state.engine, state.optimizers, state.progress
        self._settings, self._task, self._engine, self._optimizers = settings, task, engine, optimizers
        self._ema, self.progress, self.total_steps, self._graphs = state.ema, progress, total_steps, graphs
        self._passes = Passes(task, engine, graphs, counts_flops=counts_flops)
        self.flops_per_sample = 0.0
        """Of the last step."""
        self.on_gradients: Callable[[Phase], None] = lambda phase: None
        """Called before a phase's gradients are clipped."""
        device, scaled = engine.world.device, any(plan.dtypes.compute == "fp16" for plan in engine.plans.values())
        progress.loss_scale = (progress.loss_scale or settings.precision.initial_scale) if scaled else None
        self._scaling = None
        if progress.loss_scale:
            interval = settings.precision.growth_interval
            self._scaling = LossScale(progress.loss_scale, progress.clean_steps, interval, device)
        count = functools.partial(UpdateCount, may_skip=scaled, device=device)
        self._updates = {name: count(progress.updates.get(name, 0)) for name in optimizers}
        # Counted in steps, so that a schedule spans the run however often its model is updated.
        self._schedule_steps = {name: count(progress.schedule_step(name)) for name in optimizers}
        self._modules = list(engine.root.modules())
        self._modes: list[bool] = []

    def step(self, batch: GlobalBatch) -> QueuedStep:
        """Moves `progress` to the next step. Its updates and loss scale follow in `conclude`."""
        progress, engine = self.progress, self._engine
        # Dropout inside models: seeded by the step, it resumes exactly with no generator state to save.
        engine.seed(seed := derive_seed(self._settings.seed, "dropout", progress.step))
        self._task.step = progress.step + 1
        self._set_modes()
        rates = {name: at.look_up(functools.partial(self._lr, name)) for name, at in self._schedule_steps.items()}
        every_phase, scale = self._task.phases(), self._scaling.scale if self._scaling else None
        phases, layout = self._due(every_phase, progress.step + 1), layout_of(batch, engine.world)
        micro_batches = functools.cache(lambda draws: on_device(batch, engine, draws))
        measured: list[Batch] = []
        skips: list[torch.Tensor] = []
        self.flops_per_sample = 0.0
        for at, phase in enumerate(phases):
            engine.root.updating = phase.updates
            own = micro_batches(phase.name if phase.fresh_draws else None)
            work = PhaseWork(phase, own, layout, derive_seed(seed, at), scale)
            measured.append(self._measure(phase, self._passes.accumulate(work)))
            self.on_gradients(phase)
            self.flops_per_sample += self._passes.flops_per_sample(work)
            norm = torch.stack([measured[-1][f"grad_norm/{name}"] for name in phase.updates]).norm()
            skips.append(~norm.isfinite())
            self._update(phase, norm, skips[-1], rates)
        scaling = self._advance(phases, skips)
        engine.flush()
        progress.step, progress.position = progress.step + 1, batch.slots[-1].position + 1
        values = engine.start_read([*(value for own in measured for value in own.values()), *scaling])
        keys, by_phase = [list(own) for own in measured], any(phase.every > 1 for phase in every_phase)
        return QueuedStep(progress.step, phases, keys, by_phase, values, engine.metrics(), engine.usage_checksum)

    def _advance(self, phases: list[Phase], skips: list[torch.Tensor]) -> list[torch.Tensor]:
        """Moves the schedules on. Under fp16, returns each phase's skip, the next scale and its clean steps."""
        for name, count in self._schedule_steps.items():
            own = [skip for phase, skip in zip(phases, skips, strict=True) if name in phase.updates]
            count.attempt(torch.stack(own).any() if own and self._scaling else None)
        if not self._scaling:
            return []
        self._scaling.update(torch.stack(skips).any())
        return [*(skip.float() for skip in skips), self._scaling.scale, self._scaling.clean_steps]

    def _stopped_after(self, steps: int) -> list[str]:
        return [name for name, model in self._settings.models.items() if model.stop_at and steps >= model.stop_at]

    def _set_modes(self) -> None:
        """Also takes back a task's own `eval()`. Looking at every module's mode costs far less than setting it."""
        root, stopped = self._engine.root, self._stopped_after(self.progress.step)
        if stopped != list(root.stopped) or self._modes != list(map(_MODE, self._modules)):
            root.stopped = stopped
            root.train()
            self._modes = list(map(_MODE, self._modules))

    def _due(self, phases: list[Phase], step: int) -> list[Phase]:
        """Without the models that are frozen or stopped, and the phases that this leaves nothing to do."""
        active = [name for name in self._optimizers if name not in self._engine.root.stopped]
        due = [replace(p, updates=tuple(n for n in p.updates if n in active)) for p in phases if step % p.every == 0]
        if due := [phase for phase in due if phase.updates]:
            return due
        raise RunError(f"No phase updates a model at step {step}. One phase must have every=1, and not be stopped.")

    def _lr(self, model: str, steps_done: int) -> float:
        own = self._settings.models[model]
        return own.lr * lr_factor(own.schedule, steps_done, self.total_steps)

    def _unscaled(self, values: torch.Tensor) -> torch.Tensor:
        return values / self._scaling.scale if self._scaling else values

    def _measure(self, phase: Phase, losses: Batch) -> Batch:
        """The global losses and each model's unscaled gradient norm, in one collective."""
        squares = []
        for name in phase.updates:
            if not self._engine.has_gradients(name):
                raise no_gradient(name)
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
            self._updates[name].attempt(skipped)
        engine.zero_gradients()
        for name in phase.updates:
            self._ema.update(name, self._updates[name], skipped)

    def conclude(self, queued: QueuedStep) -> Metrics:
        """The deferred read. Call it for each step in order, once the device has run that step."""
        progress, values = self.progress, iter(queued.values.tolist())
        measured = [{key: next(values) for key in keys} for keys in queued.keys]
        skips = [bool(next(values, False)) for _ in queued.phases]
        metrics = step_metrics(queued.phases, measured, by_phase=queued.by_phase)
        stopped = self._stopped_after(queued.number - 1)
        for name, count in self._schedule_steps.items():
            metrics[f"lr/{name}"] = 0.0 if name in stopped else self._lr(name, count.confirmed)
            own = [skip for phase, skip in zip(queued.phases, skips, strict=True) if name in phase.updates]
            for skipped in own:
                self._updates[name].confirm(skipped=skipped)
            count.confirm(skipped=any(own))
            progress.updates[name], progress.schedule_steps[name] = self._updates[name].confirmed, count.confirmed
        metrics |= queued.known
        if progress.loss_scale:
            if any(skips) and progress.loss_scale <= 1:
                raise NotFinite(
                    "The loss or its gradients overflow fp16 even without scaling. "
                    "Use precision=bf16, or models.<name>.dtype=fp32 for the model that overflows."
                )
            metrics |= {"loss_scale": progress.loss_scale, "skipped": any(skips)}
            progress.loss_scale, progress.clean_steps = next(values), int(next(values))
        elif bad := [
            key for key, value in metrics.items() if not math.isfinite(value) and not key.startswith("metric/")
        ]:
            raise NotFinite(
                f"At step {queued.number}, {', '.join(bad)} is not finite. Nothing from this step on was saved. "
                "Try lower learning rates or precision=fp32."
            )
        return metrics

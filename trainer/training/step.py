"""One training step: for each phase, accumulate, clip once, and update. Only rollouts wait for the device."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from trainer.config.schema import Config
from trainer.data.loader import Batch, GlobalBatch
from trainer.errors import RunError
from trainer.optim.in_backward import BackwardSteps
from trainer.optim.schedules import LossScale, Skipped, UpdateCount
from trainer.optim.updater import Gradients, Updater
from trainer.runs.state import Progress
from trainer.seeding import derive_seed
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.state.phase import PhaseState
from trainer.sharding.state_rules import disagreement
from trainer.tasks.base import Phase, Task, whose_turn
from trainer.training.assembly import running_state_note
from trainer.training.evaluation import TrainingState
from trainer.training.graphs import Graphs
from trainer.training.optimizers import make_schedule
from trainer.training.passes import Passes, PhaseResult, PhaseWork, layout_of, no_gradient, on_device
from trainer.training.rollouts import roll_out

Metrics = dict[str, float]
Rates = Mapping[str, float | torch.Tensor]
_MODE = operator.attrgetter("training")
_MOST_IN_A_ROW = 5  # of skipped steps
_MOST_RECENT, _RECENT_STEPS = 10, 100


@dataclass
class QueuedStep:
    """A step that the device may not have run yet."""

    number: int
    phases: list[Phase]
    keys: list[list[str]]
    """Of what each phase has measured."""
    compared_state: list[str]
    """What must agree on all ranks."""
    by_phase: bool
    """The phases differ from step to step, so each metric is named by its phase."""
    values: torch.Tensor
    """Once the device has run the step: one for each key and each compared name, then those of `_advance`."""
    known: Metrics
    checksum: int
    """The engine's `usage_checksum`."""


class Stepper:
    def __init__(
        self,
        config: Config,
        task: Task,
        state: TrainingState,
        total_steps: int,
        graphs: Graphs | None = None,
        *,
        counts_flops: bool = True,
        say: Callable[[str], None] = lambda text: None,
        batch_sizes: Collection[int] = (),
    ) -> None:
        engine, optimizers, progress = state.engine, state.optimizers, state.progress
        self._config, self._task, self._engine, self._optimizers = config, task, engine, optimizers
        self._ema, self.progress, self.total_steps, self._graphs = state.ema, progress, total_steps, graphs
        self._schedules = {
            name: make_schedule(config, name, each, total_steps, progress.watched_values)
            for name, each in optimizers.items()
        }
        self._note = functools.cache(lambda text: say(f"note: {text}"))
        self._passes = Passes(task, engine, graphs, self._note, batch_sizes, counts_flops=counts_flops)
        self._accumulates = False
        self.flops_per_sample = 0.0
        """Of the last step."""
        self.on_gradients: Callable[[Phase], None] = lambda phase: None
        """Called before a phase's gradients are clipped, or before each step inside its backward pass."""
        self.fixed_turn: Phase | None = None
        """For a trial: of the phases that take turns, the one that every step runs."""
        device, scaled = engine.world.device, any(plan.dtypes.compute == "fp16" for plan in engine.plans.values())
        progress.loss_scale = (progress.loss_scale or config.precision.initial_scale) if scaled else None
        self._scaling = None
        if progress.loss_scale:
            interval = config.precision.growth_interval
            self._scaling = LossScale(progress.loss_scale, progress.clean_steps, interval, device)
        self._updater = Updater(engine)
        self._backward_steps = None
        if config.train.step_in_backward:
            self._backward_steps = BackwardSteps(cast(Fsdp2Engine, engine), self._updater, optimizers)
        self._skips_on_device = {name: self._updater.skips_on_device(each, [name]) for name, each in optimizers.items()}
        # The host sets the momentum, so it must know which steps were skipped.
        self._skips_on_device |= {name: False for name, each in self._schedules.items() if each.sets_momentum}
        self._updates: dict[str, UpdateCount] = {}
        # Counted in steps, so that a schedule spans the run however often its model is updated.
        self._schedule_steps: dict[str, UpdateCount] = {}
        for name, may_skip in self._skips_on_device.items():
            # The device counts only where something depends on the count.
            warms_up = may_skip and name in self._ema.state
            varies = may_skip and not self._schedules[name].is_constant
            self._updates[name] = UpdateCount(progress.updates.get(name, 0), device, may_skip=warms_up)
            self._schedule_steps[name] = UpdateCount(progress.schedule_steps.get(name, 0), device, may_skip=varies)
        self._limits = {
            model: {name: limits for name in engine.trained_names(model) if (limits := task.weight_limits(model, name))}
            for model in optimizers
        }
        for name in optimizers:
            self._clamp(name)
        self._modules = list(engine.root.modules())
        self._modes: list[bool] = []

    def step(self, batch: GlobalBatch) -> QueuedStep:
        """Moves `progress` to the next step. Its updates and loss scale follow in `conclude`."""
        progress, engine = self.progress, self._engine
        # Dropout inside models: seeded by the step, it resumes exactly with no generator state to save.
        engine.runtime.seed(seed := derive_seed(self._config.seed, "dropout", progress.step))
        self._task.step = progress.step + 1
        rolled_out = roll_out(self._task, engine, batch)
        if rolled_out.metrics.get("metric/reward_deviation") == 0:
            self._note("In a step, all rollouts of each group had the same reward. Such a step teaches nothing.")
        self._set_modes()
        engine.state.begin_step()
        rates = {name: self._follow_schedule(name) for name in self._schedules}
        every_phase, scale = self._task.phases(), self._scaling.scale if self._scaling else None
        phases, layout = self._due(every_phase, progress.step + 1), layout_of(batch, engine.world)
        micro_batches = functools.cache(lambda draws: on_device(batch, engine, draws, rolled_out.micro_batches)[0])
        measured: list[Batch] = []
        differences: list[tuple[str, torch.Tensor]] = []
        skips: list[Skipped] = []
        self._accumulates = layout.micro_steps > 1
        self.flops_per_sample = 0.0
        for at, phase in enumerate(phases):
            engine.root.updating, engine.root.skipping = phase.updates, phase.skips
            own = micro_batches(phase.name if phase.fresh_draws else None)
            work = PhaseWork(phase, own, layout, derive_seed(seed, at), scale)
            result, gradients, own_measures = self._run_passes(work, rates)
            measured.append(own_measures)
            differences += result.differences.items()
            self.flops_per_sample += self._passes.flops_per_sample(work)
            skips.append(self._update(phase, gradients, own_measures, rates, result.state))
            del gradients  # frees them for the next phase
        outcome = self._advance(phases, skips)
        engine.runtime.flush()
        progress.step, progress.position = progress.step + 1, batch.slots[-1].position + 1
        progress.bookmark = batch.slots[-1].bookmark
        scalars = [*(value for own in measured for value in own.values()), *(flag for _, flag in differences), *outcome]
        return QueuedStep(
            number=progress.step,
            phases=phases,
            keys=[list(own) for own in measured],
            compared_state=[name for name, _ in differences],
            by_phase=any(phase.every > 1 or phase.share for phase in every_phase),
            values=engine.runtime.start_read(scalars),
            known=engine.runtime.metrics() | rolled_out.metrics,
            checksum=engine.usage_checksum,
        )

    @property
    def has_found_state(self) -> bool:
        """Whether this rank has changed something for the first time. All ranks must then call `learn_state`."""
        return bool(self._engine.state.discovery.found)

    def learn_state(self) -> None:
        names = self._engine.state.learn()
        if names and self._accumulates:
            self._note(running_state_note(names))

    def _advance(self, phases: list[Phase], skips: list[Skipped]) -> list[torch.Tensor]:
        """Moves the schedules on. Returns each phase's skip and, under fp16, the next scale and its clean steps."""
        for name, count in self._schedule_steps.items():
            own = [skip for phase, skip in zip(phases, skips, strict=True) if name in phase.updates]
            count.attempt(functools.reduce(operator.or_, own) if own else False)
        device = self._engine.world.device
        flags = [torch.full((), float(s), device=device) if isinstance(s, bool) else s.float() for s in skips]
        if not self._scaling:
            return flags
        self._scaling.update(torch.stack(flags).any())
        return [*flags, self._scaling.scale, self._scaling.clean_steps]

    def _stopped_after(self, steps: int) -> list[str]:
        return [name for name in self._optimizers if steps >= (self._config.models[name].stop_at or math.inf)]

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
        due = [phase for phase in due if phase.updates]
        turn = self.fixed_turn or whose_turn(due, self._config.seed, step)
        if due := [phase for phase in due if not (turn and phase.share) or phase.name == turn.name]:
            return due
        raise RunError(f"No phase updates a model at step {step}. One phase must have every=1, and not be stopped.")

    def _follow_schedule(self, model: str) -> float | torch.Tensor:
        """Returns this step's learning rate."""
        schedule, steps = self._schedules[model], self._schedule_steps[model]
        if schedule.sets_momentum:
            schedule.set_momentum(self._optimizers[model], int(steps.look_up(float)))
        return steps.look_up(schedule.rate)

    def _run_passes(self, work: PhaseWork, rates: Rates) -> tuple[PhaseResult, Gradients, Batch]:
        """Also returns the gradients that are still to be applied, and what `_measure` gives."""
        phase, steps = work.phase, self._backward_steps
        if not steps:
            result = self._passes.accumulate(work)
            gradients = self._gradients(phase)
            measured = self._measure(gradients, result.terms)
            self.on_gradients(phase)
            return result, gradients, measured
        assert work.layout.micro_steps == 1
        with steps.during({name: rates[name] for name in phase.updates}, lambda: self.on_gradients(phase)):
            result = self._passes.accumulate(work)
        for name in set(phase.updates) - steps.squared_norms.keys():
            raise no_gradient(name)
        return result, {}, result.terms | {f"grad_norm/{n}": steps.squared_norms[n].sqrt() for n in phase.updates}

    def _gradients(self, phase: Phase) -> Gradients:
        for name in phase.updates:
            if not self._engine.has_gradients(name):
                raise no_gradient(name)
        return {name: self._engine.local_gradients(name) for name in phase.updates}

    def _measure(self, gradients: Gradients, losses: Batch) -> Batch:
        """The global losses, and each model's unscaled gradient norm."""
        norms, totals = self._updater.norms(gradients, list(losses.values()))
        if self._scaling:
            norms = norms / self._scaling.scale
        keys = [*losses, *(f"grad_norm/{name}" for name in gradients)]
        return dict(zip(keys, [*totals, *norms], strict=True))

    def _update(self, phase: Phase, gradients: Gradients, measured: Batch, rates: Rates, state: PhaseState) -> Skipped:
        """Changes nothing if the gradients are not finite or, without a loss scale, the loss is not."""
        engine, models = self._engine, list(phase.updates)
        norm = torch.stack([measured[f"grad_norm/{name}"] for name in models]).norm()
        losses = [value for key, value in measured.items() if key.startswith("loss/") and not self._scaling]
        not_finite = ~sum(losses, start=norm).isfinite()
        state.commit(not_finite)
        found_inf = not_finite.float()
        skipped: Skipped = not_finite
        if not all(self._skips_on_device[name] for name in models):
            skipped = bool(engine.runtime.read([found_inf])[0])
        if skipped is not True:
            scale = self._scaling.scale if self._scaling else None
            self._updater.clip(gradients, norm, self._config.train.max_grad_norm, scale)
            for name in gradients:
                self._updater.step(self._optimizers[name], rates[name], found_inf if skipped is not_finite else None)
            for name in models:
                self._clamp(name)
        engine.zero_gradients()
        for name in models:
            self._updates[name].attempt(skipped)
            if skipped is not True:
                self._ema.update(name, self._updates[name], found_inf if skipped is not_finite else None)
        return skipped

    def _clamp(self, model: str) -> None:
        for name, limits in self._limits[model].items():
            self._engine.clamp(model, name, *limits)

    def conclude(self, queued: QueuedStep) -> Metrics:
        """The deferred read. Call it for each step in order, once the device has run that step."""
        progress, values = self.progress, iter(queued.values.tolist())
        measured = [{key: next(values) for key in keys} for keys in queued.keys]
        if different := [name for name in queued.compared_state if next(values)]:
            raise disagreement(list(dict.fromkeys(different)), self._engine.state.rules)
        skips = [bool(next(values)) for _ in queued.phases]
        metrics = _named_metrics(queued.phases, measured, by_phase=queued.by_phase)
        stopped = self._stopped_after(queued.number - 1)
        for name, count in self._schedule_steps.items():
            metrics[f"lr/{name}"] = 0.0 if name in stopped else self._schedules[name].rate(count.confirmed)
            own = [skip for phase, skip in zip(queued.phases, skips, strict=True) if name in phase.updates]
            for skipped in own:
                self._updates[name].confirm(skipped=skipped)
            count.confirm(skipped=any(own))
            progress.updates[name], progress.schedule_steps[name] = self._updates[name].confirmed, count.confirmed
        progress.skipped_steps += any(skips)
        metrics |= queued.known | {"skipped": any(skips)}
        if progress.skipped_steps:
            metrics["skipped_steps"] = progress.skipped_steps
        if progress.loss_scale:
            if any(skips) and progress.loss_scale <= 1:
                raise NotFinite(
                    "The loss or its gradients overflow fp16 even without scaling. "
                    "Use precision=bf16, or models.<name>.dtype=fp32 for the model that overflows."
                )
            metrics["loss_scale"] = progress.loss_scale
            progress.loss_scale, progress.clean_steps = next(values), int(next(values))
        else:
            failed = {phase.name for phase, skip in zip(queued.phases, skips, strict=True) if skip}
            by_phase = {phase.name: phase.name in failed for phase in queued.phases}
            count_skips(progress, queued.number, by_phase, metrics, is_final=queued.number == self.total_steps)
        return metrics


def _named_metrics(phases: Sequence[Phase], measured: Sequence[Mapping[str, float]], *, by_phase: bool) -> Metrics:
    """`measured` has each phase's `loss/<term>`, `metric/<name>` and `grad_norm/<model>`.

    A name that several phases share, or with `by_phase` any name, is also logged as `<kind>/<phase>/<name>`.
    """
    values: dict[str, list[float]] = {}
    for own in measured:
        for key, value in own.items():
            values.setdefault(key, []).append(value)
    terms = {key: sum(each) for key, each in values.items() if key.startswith("loss/")}
    norms = {key: math.hypot(*each) for key, each in values.items() if key.startswith("grad_norm/")}
    metrics = {"loss": sum(terms.values()), "grad_norm": math.hypot(*norms.values()), **norms}
    metrics |= terms if len(terms) > 1 or by_phase else {}
    metrics |= {key: sum(each) / len(each) for key, each in values.items() if key.startswith("metric/")}
    for label, own in zip(_labels(phases), measured, strict=True):
        for key, value in own.items():
            kind, _, name = key.partition("/")
            if len(values[key]) > 1 or (by_phase and name != label):
                metrics[f"{kind}/{label}/{name}"] = value
    return metrics


def _labels(phases: Sequence[Phase]) -> list[str]:
    """A phase that is repeated within a step is numbered."""
    counts, seen, labels = Counter(phase.name for phase in phases), Counter[str](), []
    for phase in phases:
        seen[phase.name] += 1
        labels.append(f"{phase.name}.{seen[phase.name]}" if counts[phase.name] > 1 else phase.name)
    return labels


class NotFinite(RunError):
    """All ranks raise it at the same step."""


def count_skips(
    progress: Progress, step: int, skipped: Mapping[str, bool], metrics: Mapping[str, float], *, is_final: bool
) -> None:
    """Stops a run that is too often not finite. `skipped` is by phase, since a rare one may fail every time."""
    for phase, is_skipped in skipped.items():
        in_a_row = progress.skips_in_a_row.pop(phase, 0)
        if is_skipped:
            progress.skips_in_a_row[phase] = in_a_row + 1
    if not any(skipped.values()):
        return
    progress.recent_skips = [*(other for other in progress.recent_skips if other > step - _RECENT_STEPS), step]
    recent = progress.recent_skips
    in_a_row = max(progress.skips_in_a_row.get(phase, 0) for phase in skipped)
    never_worked = in_a_row == step and (step > 1 or is_final)
    never_recovered = in_a_row > 1 and is_final
    if never_worked or never_recovered or in_a_row >= _MOST_IN_A_ROW or len(recent) >= _MOST_RECENT:
        bad = [key for key, value in metrics.items() if not (math.isfinite(value) or key.startswith("metric/"))]
        before = f" So it was at {len(recent) - 1} earlier step(s), from step {recent[0]} on." * (len(recent) > 1)
        raise NotFinite(
            f"At step {step}, {', '.join(bad) or 'grad_norm'} is not finite.{before} Nothing from this step on was "
            "saved. Try lower learning rates or precision=fp32."
        )

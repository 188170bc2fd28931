"""One training step: for each phase, accumulate, clip once, and update."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from trainer.checkpoint.state import Progress
from trainer.composite import Composite
from trainer.config.schema import Config
from trainer.data.loader import COUNT, WEIGHT, Batch, GlobalBatch
from trainer.errors import RunError
from trainer.flops import FlopCounter
from trainer.optim.ema import Averages
from trainer.optim.loss_scale import next_loss_scale
from trainer.optim.schedules import lr_factor
from trainer.seeding import derive_seed
from trainer.sharding.engine import Engine
from trainer.tasks.base import Phase, Task

Metrics = dict[str, float]


def loss_count(batch: GlobalBatch, engine: Engine) -> float:
    """What the summed loss of a global batch is divided by."""
    if COUNT not in batch.micro_batches[0]:
        return len(batch.slots)
    return max(1.0, engine.host_total([micro[COUNT].float() @ micro[WEIGHT] for micro in batch.micro_batches]))


def on_device(batch: GlobalBatch, engine: Engine, count: float) -> list[Batch]:
    """This rank's micro-batches, with weights that sum the losses of all ranks to their mean over `count`."""
    weighted = (micro | {WEIGHT: micro[WEIGHT] / count} for micro in batch.micro_batches)
    return [{key: engine.to_device(value) for key, value in micro.items()} for micro in weighted]


def loss_shares(models: Composite, task: Task, batch: Batch, phase: str) -> Batch:
    """This micro-batch's part of each term."""
    result = task.loss(models, batch, phase)
    terms = result if isinstance(result, dict) else {phase: result}
    for name, term in terms.items():
        if term.shape != batch[WEIGHT].shape:
            raise RunError(f"The loss '{name}' must have one value for each sample, not shape {list(term.shape)}.")
    return {name: (term.float() * batch[WEIGHT]).sum() for name, term in terms.items()}


class Stepper:
    def __init__(
        self,
        config: Config,
        task: Task,
        engine: Engine,
        optimizers: Mapping[str, torch.optim.Optimizer],
        averages: Averages,
        progress: Progress,
        total_steps: int,
    ) -> None:
        self._config, self._task, self._engine, self._optimizers = config, task, engine, optimizers
        self._averages, self.progress, self.total_steps = averages, progress, total_steps
        self._counted: dict[tuple[object, ...], float] = {}
        self.flops_a_sample: dict[str, float] = {}
        """Of the last step, by phase."""
        if any(plan.dtypes.compute == "fp16" for plan in engine.plans.values()):
            progress.loss_scale = progress.loss_scale or config.precision.initial_scale
        else:
            progress.loss_scale = None

    def step(self, batch: GlobalBatch) -> Metrics:
        progress, engine = self.progress, self._engine
        # Dropout inside models: seeded by the step, it resumes exactly with no generator state to save.
        engine.seed(derive_seed(self._config.seed, "dropout", progress.step))
        self._task.step = progress.step + 1
        engine.root.stopped = [
            name for name, m in self._config.models.items() if m.stop_at and progress.step >= m.stop_at
        ]
        engine.root.train()
        self.flops_a_sample = {}
        rates = {name: 0.0 if name in engine.root.stopped else self._lr(name) for name in self._optimizers}
        micro_batches = on_device(batch, engine, loss_count(batch, engine))
        pending: dict[str, torch.Tensor] = {}
        overflowed = False
        for phase in self._phases():
            engine.root.updating = phase.updates
            measured = self._measure(phase, self._accumulate(phase, micro_batches))
            norm = torch.stack([measured[f"grad_norm/{name}"] for name in phase.updates]).norm()
            # Only loss scaling needs the host to look at the norm before the update.
            if progress.loss_scale and not math.isfinite(engine.read([norm])[0]):
                overflowed = True
            else:
                self._update(phase, norm, rates)
            engine.zero_gradients()
            pending |= measured
        engine.flush()
        return self._conclude(
            batch, dict(zip(pending, engine.read(list(pending.values())), strict=True)), rates, overflowed
        )

    def _phases(self) -> list[Phase]:
        """Without the models that are frozen or stopped, and the phases that this leaves nothing to do."""
        active = [name for name in self._optimizers if name not in self._engine.root.stopped]
        phases = [Phase(p.name, tuple(name for name in p.updates if name in active)) for p in self._task.phases()]
        return [phase for phase in phases if phase.updates]

    def _lr(self, model: str) -> float:
        factor = lr_factor(self._config.schedule_for(model), self.progress.updates.get(model, 0), self.total_steps)
        return (self._config.models[model].lr or 0.0) * factor

    def _accumulate(self, phase: Phase, micro_batches: list[Batch]) -> Batch:
        totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), device=self._engine.world.device))
        for number, batch in enumerate(micro_batches, 1):
            self._engine.begin_micro_step(last=number == len(micro_batches))
            with self._counting(phase, batch):
                terms = self._engine.forward(loss_shares, self._task, batch, phase.name)
            loss = torch.stack(list(terms.values())).sum()
            if not loss.requires_grad:
                raise _no_gradient(", ".join(phase.updates))
            self._engine.backward(loss * (self.progress.loss_scale or 1.0))
            for name, term in terms.items():
                totals[f"loss/{name}"] = totals[f"loss/{name}"] + term.detach()
            self._engine.flush()
            self._engine.world.watchdog.tick()
        return dict(totals)

    @contextmanager
    def _counting(self, phase: Phase, batch: Batch) -> Iterator[None]:
        """Counts the arithmetic of a phase the first time that it meets a shape. Compiled blocks cannot be watched."""
        key = (phase, *(value.shape for value in batch.values()))
        if key in self._counted or any(plan.compiled for plan in self._engine.plans.values()):
            yield
        else:
            with FlopCounter() as counter:
                yield
            self._counted[key] = counter.total / len(batch[WEIGHT])
        self.flops_a_sample[phase.name] = self._counted.get(key, 0.0)

    def _measure(self, phase: Phase, losses: Batch) -> Batch:
        """The global losses and each model's unscaled gradient norm, in one collective."""
        squares = []
        for name in phase.updates:
            if not self._engine.has_gradients(name):
                raise _no_gradient(name)
            squares.append(self._engine.squared_gradient_norm(name))
        totals = self._engine.total(torch.stack([*losses.values(), *squares]))
        norms = totals[len(losses) :].sqrt() / (self.progress.loss_scale or 1.0)
        keys = [*losses, *(f"grad_norm/{name}" for name in phase.updates)]
        return dict(zip(keys, [*totals[: len(losses)], *norms], strict=True))

    def _update(self, phase: Phase, norm: torch.Tensor, rates: Metrics) -> None:
        limit = self._config.train.max_grad_norm
        factor = (limit / (norm + 1e-6)).clamp(max=1.0) if limit else torch.ones_like(norm)
        for name in phase.updates:
            self._engine.scale_gradients(name, factor / (self.progress.loss_scale or 1.0))
            self._engine.step(self._optimizers[name], rates[name])
            self.progress.updates[name] = self.progress.updates.get(name, 0) + 1
            self._averages.update(name, self.progress.updates[name])

    def _conclude(self, batch: GlobalBatch, measured: Metrics, rates: Metrics, overflowed: bool) -> Metrics:
        progress = self.progress
        progress.step, progress.position = progress.step + 1, batch.slots[-1].position + 1
        terms = {key: value for key, value in measured.items() if key.startswith("loss/")}
        norms = {key: value for key, value in measured.items() if key not in terms}
        metrics = {"loss": sum(terms.values()), "grad_norm": math.hypot(*norms.values()), **norms}
        metrics |= (terms if len(terms) > 1 else {}) | {f"lr/{name}": rate for name, rate in rates.items()}
        metrics |= self._engine.metrics()
        if progress.loss_scale:
            metrics |= {"loss_scale": progress.loss_scale, "skipped": overflowed}
            progress.loss_scale, progress.clean_steps = next_loss_scale(
                progress.loss_scale,
                progress.clean_steps,
                overflowed=overflowed,
                growth_interval=self._config.precision.growth_interval,
            )
        elif bad := [key for key, value in metrics.items() if not math.isfinite(value)]:
            # Nothing is saved, sampled or exported after this, so the update that just ran is never seen.
            raise RunError(
                f"At step {progress.step}, {', '.join(bad)} is not finite. Nothing from this step was saved. "
                "Try lower learning rates or precision=fp32."
            )
        return metrics


def _no_gradient(models: str) -> RunError:
    return RunError(
        f"{models} is marked as trained, but the loss gives it no gradient. Freeze it, or use it in the loss."
    )

"""The metrics of the whole validation set: the loss, the task's own, and the scores of samples."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from trainer.data.dataset import Dataset
from trainer.data.loader import Batch, GlobalBatch, load_batches
from trainer.data.order import Slot, single_pass
from trainer.errors import RunError
from trainer.patching import replaced
from trainer.seeding import Draws, derive_seed
from trainer.sharding.engine import Engine
from trainer.sharding.whole_batch import WholeBatch
from trainer.tasks.base import Task, validated_phases
from trainer.training.assembly import micro_batch_rows
from trainer.training.evaluation import Part, evaluating, in_order
from trainer.training.passes import layout_of, loss_shares, on_device, total_loss
from trainer.training.sample_scores import SampleScores

Metrics = dict[str, float]


class Validator:
    def __init__(self, task: Task, dataset: Dataset) -> None:
        """Checks all that needs no weights."""
        self._task, self._dataset = task, dataset
        self._scores = SampleScores(task, dataset) if task.config.validation.scorers else None

    def measure(self, engine: Engine, *, is_trial: bool = False) -> Metrics:
        """By the names that are logged, and the same on all ranks. A trial scores only two samples."""
        means, parts = self._pass_over_data(engine)
        own = {key.removeprefix("metric/"): value for key, value in means.items() if key != "loss"}
        with engine.world.watchdog.patient():
            own |= self._task_metrics(in_order(parts, engine.world))
        if self._scores:
            few = range(min(2, len(self._dataset)))
            scores = SampleScores(self._task, self._dataset.subset(few)) if is_trial else self._scores
            own |= scores.measure(engine)
        metrics = {"validation_loss": means["loss"]} if "loss" in means else {}
        metrics |= {f"validation/{name}": value for name, value in own.items()}
        return engine.world.from_main(lambda: metrics)

    def _pass_over_data(self, engine: Engine) -> tuple[Metrics, list[Part]]:
        """The means of the loss and of each `Metric`, and this rank's `validation_outputs`."""
        task, dataset, world = self._task.for_validation(), self._dataset, engine.world
        config, has_loss = task.config, self._task.has_validation_loss
        if not (has_loss or self._task.has_validation_outputs):
            return {}, []

        def prepare(slot: Slot) -> Batch:
            return task.prepare(dataset.example(slot.index), Draws("validation", slot.position))

        shapes, rows = map(dataset.shape_of, range(len(dataset))), micro_batch_rows(config.train, world)
        batches = single_pass(shapes, config.validation.batch_size or config.train.batch_size)
        totals: Metrics = defaultdict(float)
        counts: Metrics = defaultdict(float)
        parts: list[Part] = []
        with evaluating(engine):
            for batch in load_batches(batches, prepare, rows, config.data.workers, world, task.collate):
                micro_batches, count = on_device(batch, engine)
                for phase, weight in validated_phases(task.phases()).items() if has_loss else ():
                    for key, mean in _means(task, phase, engine, batch, micro_batches).items():
                        totals[key] += mean * weight * float(count)
                        counts[key] += weight * float(count)
                if self._task.has_validation_outputs:
                    parts += self._outputs(engine, batch, micro_batches)
        return {key: total / counts[key] for key, total in totals.items()}, parts

    def _outputs(self, engine: Engine, batch: GlobalBatch, micro_batches: list[Batch]) -> list[Part]:
        parts: list[Part] = []
        for share, micro_batch in zip(engine.world.dims.share(batch.slots, batch.rows), micro_batches, strict=True):
            outputs = engine.run(self._task.validation_outputs, micro_batch)
            if not isinstance(outputs, Mapping):
                raise RunError(f"validation_outputs must return a dict, not a {type(outputs).__name__}.")
            parts.append((share, {name: _on_host(name, rows, len(share), engine) for name, rows in outputs.items()}))
            engine.world.watchdog.tick()
        return parts

    def _task_metrics(self, outputs: dict[str, Any]) -> Metrics:
        with _as_one_process(), torch.no_grad():
            result = self._task.validation_metrics(outputs)
        if not isinstance(result, Mapping):
            raise RunError(f"validation_metrics must return a dict of numbers, not a {type(result).__name__}.")
        if "loss" in result:
            raise RunError("validation_metrics cannot name a metric 'loss', which is the name of the validation loss.")
        return {name: as_number(f"The validation metric '{name}'", value) for name, value in result.items()}


def as_number(what: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(f"{what} must be one number, not {value!r:.80}.") from None


def _on_host(name: str, rows: Any, samples: int, engine: Engine) -> Any:
    if isinstance(rows, torch.Tensor) and rows.ndim:
        rows = engine.runtime.to_host(rows)
        rows = rows.float() if rows.is_floating_point() and rows.itemsize < 4 else rows
        if len(rows) == samples:
            return rows.clone()  # a view would keep all of its base
    elif isinstance(rows, list | tuple) and len(rows) == samples:
        return list(rows)
    raise RunError(f"The validation output '{name}' must be a tensor or a list with one row for each sample.")


def _as_one_process() -> AbstractContextManager[None]:
    """Every rank has all rows. torchmetrics would gather the ranks' states, and count each row once a rank.

    Only for this thread, since a checkpoint may be being written in another.
    """
    thread, is_initialized = threading.current_thread(), dist.is_initialized
    return replaced(dist, "is_initialized", lambda: threading.current_thread() is not thread and is_initialized())


def _means(task: Task, phase: str, engine: Engine, batch: GlobalBatch, micro_batches: list[Batch]) -> Metrics:
    """`loss` and each `metric/<name>` of one global batch, as a training step computes them."""
    engine.root.whole_batch = whole = WholeBatch(layout_of(batch, engine.world))

    def run(micro_step: int) -> Batch:
        whole.begin_pass(micro_step)
        if whole.calls:  # each pass over a micro-batch needs the same random numbers
            engine.runtime.seed(derive_seed("validation", batch.slots[0].position, micro_step))
        shares = engine.run(loss_shares, task, micro_batches[micro_step], phase)
        engine.runtime.flush()
        engine.world.watchdog.tick()
        return {"loss": total_loss(shares)} | {key: share for key, share in shares.items() if key.startswith("metric/")}

    shares, micro_steps = [run(0)], range(len(micro_batches))
    if whole.calls:  # the loss looks beyond its micro-batch
        whole.collect_values(lambda: list(map(run, micro_steps)))
        shares = list(map(run, micro_steps))
    else:
        shares += map(run, micro_steps[1:])
    engine.root.whole_batch = None
    keys = list(dict.fromkeys(key for own in shares for key in own))
    sums = torch.stack([torch.stack([own[key] for own in shares if key in own]).sum() for key in keys])
    return dict(zip(keys, engine.runtime.read([*engine.world.dims.total_of_rows(sums)]), strict=True))

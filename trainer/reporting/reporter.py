"""Sends a run's metrics and samples to the console, the run folder and the trackers."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import shlex
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.references import shown
from trainer.config.schema import Config
from trainer.data.settings import DataConfig
from trainer.errors import InputError, RunError, printable
from trainer.patching import replaced
from trainer.redaction import redact
from trainer.reporting.console import Console, Pace, count, step_detail
from trainer.reporting.history import History, MetricsFile, append_to, validation_part
from trainer.reporting.report import Status, write_report
from trainer.reporting.run_folder import RunFolder
from trainer.sharding.plan import ModelPlan

if TYPE_CHECKING:
    from PIL.Image import Image

    from trainer.data.samples import Video

_WANDB_FINISH_SECONDS = 120.0
_UNTHINNED_STEPS = 10_000
_IMAGE_SPACING = 1.02
_RATES = ("samples_per_second", "flops_per_second", "utilisation")
_LARGEST = ("peak_memory_bytes", "compilations")
PLAN_COLUMNS = ("model", "mode", "parameters", "policy", "units", "largest unit", "strategy", "dtype")
_VALIDATIONS_ALWAYS_SHOWN = 100
_LONGEST_REASON = 300
_LEAST_STEPS, _LEAST_SECONDS = 5, 1.0


def check_trackers(config: Config) -> None:
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project needs the wandb library: pip install wandb")


@dataclass
class _Total:
    last_step: int = 0
    weighted: float = 0.0
    weight: float = 0.0
    largest: float = 0.0


def _ends_stretch(step: int) -> bool:
    """A stretch is the steps that share an event: one up to step 10,000, then 10 up to step 100,000, and so on.

    So each tenfold of steps adds the same number of events.
    """
    length = 1
    while step > _UNTHINNED_STEPS * length:
        length *= 10
    return step % length == 0


@functools.cache
def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


def _with_checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C. TensorBoard's own writer imports boto3 and more, which takes half a second."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15) | (crc << 17)) + 0xA282EAD8
    return data + (masked & 0xFFFFFFFF).to_bytes(4, "little")


class TensorBoard:
    """Appends to the event file itself. On a full disk, the thread of a `SummaryWriter` dies with a traceback."""

    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._file = folder.tensorboard / name
        self._totals: dict[str, _Total] = defaultdict(_Total)  # of the stretch so far
        self._last_image_step = 0
        self._unwritten_image: tuple[int, Image] | None = None
        self._append(file_version="brain.Event:2")
        self._append(step=steps_done + 1, session_log={"status": "START"})  # hides the steps that are about to rerun

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        append_to(self._file, _with_checksum(len(event).to_bytes(8, "little")) + _with_checksum(event))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            total, weight = self._totals[key], (values.get("step_seconds") or 1) if key in _RATES else 1
            total.last_step, total.largest = step, max(total.largest, value)
            total.weighted += weight * value
            total.weight += weight
        if _ends_stretch(step):
            self._write_stretch()

    def _write_stretch(self) -> None:
        """Each key's mean, at the last step that had the key, so that a validation loss stays at its own step."""
        by_step: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for key, total in self._totals.items():
            value = total.largest if key in _LARGEST else total.weighted / total.weight
            by_step[total.last_step].append({"tag": key, "simple_value": value})
        self._totals.clear()
        for step, entries in sorted(by_step.items()):
            self._append(step=step, summary={"value": entries})

    def image(self, step: int, grid: Image) -> None:
        self._unwritten_image = step, grid
        if step <= _UNTHINNED_STEPS or step >= self._last_image_step * _IMAGE_SPACING:
            self._write_image(step, grid)

    def _write_image(self, step: int, grid: Image) -> None:
        from trainer.reporting.grids import as_png

        image = {"height": grid.height, "width": grid.width, "colorspace": 3, "encoded_image_string": as_png(grid)}
        self._append(step=step, summary={"value": [{"tag": "samples", "image": image}]})
        self._last_image_step, self._unwritten_image = step, None

    def close(self) -> None:
        self._write_stretch()
        if self._unwritten_image:
            self._write_image(*self._unwritten_image)


class WeightsAndBiases:
    """A resumed run continues the same W&B run. Its steps are a metric, since W&B's own cannot go back."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        import wandb

        options, id_file = config.wandb, folder.wandb_id
        self._patience = _finish_seconds()
        settings = wandb.Settings(silent=True, console="off", finish_timeout=self._patience, finish_timeout_raises=True)
        # W&B records the command line, which under torchrun holds the user's settings.
        try:
            with replaced(sys, "argv", [redact(argument) for argument in sys.argv]):
                self._run = wandb.init(
                    project=options.project,
                    entity=options.entity,
                    name=options.name or folder.path.name,
                    id=id_file.read_text() if id_file.is_file() else None,
                    resume="allow",
                    dir=folder.path,
                    config=shown(config),
                    settings=settings,
                )
        except wandb.Error as error:
            raise InputError(f"wandb.project: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from None
        folder.write(id_file, self._run.id)
        self._run.define_metric("*", step_metric="step")
        self._image = wandb.Image

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        with _wandb_errors():
            self._run.log({"step": step, **values})

    def image(self, step: int, grid: Image) -> None:
        with _wandb_errors():
            self._run.log({"step": step, "samples": self._image(grid)})

    def close(self) -> None:
        """A server that does not answer costs the run neither its export nor its exit."""
        folder = Path(self._run.dir).parent
        with _wandb_errors():
            try:
                self._run.finish()
            except TimeoutError:
                Console().warn(
                    f"Weights & Biases has not taken the last data in {self._patience:g} s. "
                    f"To send it later, run: wandb sync {shlex.quote(str(folder))}"
                )


def _finish_seconds() -> float:
    """W&B's own default is to wait for ever."""
    try:
        return float(os.environ.get("WANDB_FINISH_TIMEOUT") or _WANDB_FINISH_SECONDS)
    except ValueError:
        raise InputError("WANDB_FINISH_TIMEOUT must be a number of seconds.") from None


@contextmanager
def _wandb_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # what it raises once its own process has died has no common base
        cause = "its wandb-core process has died" if isinstance(error, ConnectionError) else str(error) or repr(error)
        raise RunError(
            f"Weights & Biases failed: {cause}. Check the disk space and memory, or resume with wandb.project=null."
        ) from None


def plan_rows(plans: Iterable[ModelPlan]) -> Iterator[tuple[object, ...]]:
    for plan in plans:
        mode = f"EMA of {plan.ema_of}" if plan.ema_of else plan.mode
        mode += f", on {plan.base_holder}" * plan.borrows_base
        units = [unit.parameters for unit in plan.units if unit.parameters]
        sharded = plan.policy, len(units), count(max(units, default=0)), plan.strategy + ", offload" * plan.offload
        whole = f"streams {len(set(plan.streamed) & set(plan.blocks))} of {len(plan.blocks)} blocks"
        layout = sharded if plan.wrapped else ("-", "-", "-", whole if plan.streamed else "not sharded")
        dtype = ", ".join(filter(None, [plan.dtypes.compute, plan.quantize]))
        yield plan.name, mode, count(plan.parameters), *layout, dtype


class Reporter:
    """Only rank 0 has one."""

    def __init__(
        self, folder: RunFolder, console: Console, config: Config, plans: Mapping[str, ModelPlan], steps_done: int
    ) -> None:
        self._folder, self._console, self._plan = folder, console, [PLAN_COLUMNS, *plan_rows(plans.values())]
        self._metrics = MetricsFile(folder.metrics, steps_done)
        self._history = History(folder.metrics)  # read by the first report, so that the first step does not wait
        self._trackers: list[TensorBoard | WeightsAndBiases] = [TensorBoard(folder, steps_done)]
        self._trackers += [WeightsAndBiases(folder, config)] if config.wandb.project else []
        self._data_wait = _DataWait(config.data)
        self._validations, self._validation_pace, self._report_pace = 0, Pace(), Pace()
        self._has_old_status = folder.report.exists()  # it tells how the last start ended
        self.status = Status(metric=config.validation.key)
        self._update_bar: Callable[[int, str], None]

    @contextmanager
    def progress_bar(self, done: int, total: int) -> Iterator[None]:
        self.status.total_steps = total
        with self._console.progress("step", done, total) as self._update_bar:
            yield

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._metrics.append(step, metrics)
        for tracker in self._trackers:
            tracker.scalars(step, {key: value for key, value in metrics.items() if math.isfinite(value)})
        self._update_bar(step, step_detail(metrics))
        if metrics.get("skipped") and "loss_scale" not in metrics:  # a loss scale overflows by design
            self._console.warn(f"Step {step} is not finite, and was skipped ({metrics['skipped_steps']} so far).")
        if warning := self._data_wait.warning(metrics):
            self._console.warn(warning)
        if validated := validation_part(metrics):
            self._show_validation(step, validated)
        if self._has_old_status or (validated and self._report_pace.is_due()):
            self._write_report()

    def _show_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._validations += 1
        is_early = self._validations <= _VALIDATIONS_ALWAYS_SHOWN
        if self._validation_pace.is_due() or is_early or step == self.status.total_steps:
            values = ", ".join(f"{key.removeprefix('validation')[1:]} {value:.5f}" for key, value in metrics.items())
            self._console.say(f"step {step}: validation {values}" + " (best)" * (step == self.status.best_step))

    def samples(self, step: int, labels: Sequence[str], samples: Sequence[Image | Video]) -> None:
        from trainer.reporting.grids import grid_files, make_grid  # a job with no samples needs no PIL

        for name, content in grid_files(f"step-{step:08d}", labels, samples).items():
            self._folder.write(self._folder.samples / name, content)
        grid = make_grid(labels, samples)
        for tracker in self._trackers:
            tracker.image(step, grid)
        self._write_report()

    def _write_report(self) -> None:
        write_report(self._folder, self._plan, self._history, self.status)
        self._has_old_status = False

    def sync(self) -> None:
        """Makes the metrics durable, so that no checkpoint is ahead of them."""
        self._metrics.sync()

    def failed(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        first_line = printable(reason).partition("\n")[0]
        self.status.state = f"Failed: {first_line[:_LONGEST_REASON]}"
        with suppress(OSError):  # the disk may be what has failed
            self._write_report()

    def close(self, ending: str = "Finished") -> None:
        self.status.state = ending
        self._write_report()
        for tracker in self._trackers:
            tracker.close()


class _DataWait:
    """Notices when a run mostly waits for its data."""

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._steps, self._waited, self._elapsed, self._has_warned = 0, 0.0, 0.0, False

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """Takes each step's metrics, and returns a warning at most once."""
        self._steps += 1
        if self._steps == 1 or self._has_warned:  # the first step also starts the workers
            return None
        self._waited += metrics["data_seconds"]
        self._elapsed += metrics["step_seconds"]
        if self._steps <= _LEAST_STEPS or self._waited < max(_LEAST_SECONDS, self._elapsed / 2):
            return None
        self._has_warned, config = True, self._config
        advice = [
            "Move the data to a local disk",
            f"raise data.workers (now {config.workers}) as far as there are cores",
        ]
        advice += [] if config.cache else ["set data.cache=true if an encoder is frozen"]
        advice += [] if config.reduced_decoding else ["set data.reduced_decoding=true for large JPEGs"]
        share = min(1.0, self._waited / self._elapsed)
        return f"This run waits for data {share:.0%} of the time. {', or '.join(advice)}."

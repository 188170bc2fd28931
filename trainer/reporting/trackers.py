"""TensorBoard and Weights & Biases."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.references import shown
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.patching import replaced
from trainer.redaction import redact
from trainer.reporting.console import Console
from trainer.reporting.metrics import append_to
from trainer.reporting.run_folder import RunFolder

if TYPE_CHECKING:
    from PIL.Image import Image

_WANDB_FINISH_SECONDS = 120.0
_UNTHINNED_STEPS = 10_000
_IMAGE_SPACING = 1.02
_RATES = ("samples_per_second", "flops_per_second", "utilisation")
_LARGEST = ("peak_memory_bytes", "compilations")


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

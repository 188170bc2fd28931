"""TensorBoard and Weights & Biases."""

import importlib.util
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from trainer.config.references import shown
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.redaction import redact
from trainer.reporting.console import Console
from trainer.reporting.run_folder import RunFolder
from trainer.reporting.thinning import Stretch, is_image_due

_WANDB_FINISH_SECONDS = 120.0


class Tracker(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def image(self, step: int, grid: Image.Image) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: Config) -> None:
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project needs the wandb library: pip install wandb")


class TensorBoard:
    """Appends to the event file itself. On a full disk, the thread of a `SummaryWriter` dies with a traceback."""

    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._file = folder.tensorboard / name
        self._stretch = Stretch()
        self._last_image_step = 0
        self._unwritten_image: tuple[int, Image.Image] | None = None
        self._append(file_version="brain.Event:2")
        self._append(step=steps_done + 1, session_log={"status": "START"})  # hides the steps that are about to rerun

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        try:
            with self._file.open("ab") as opened:
                RecordWriter(opened).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._file)) from None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._stretch.add(step, values)
        if self._stretch.ends_at(step):
            self._write_stretch()

    def _write_stretch(self) -> None:
        for step, values in self._stretch.take():
            entries = [{"tag": key, "simple_value": value} for key, value in values.items()]
            self._append(step=step, summary={"value": entries})

    def image(self, step: int, grid: Image.Image) -> None:
        self._unwritten_image = step, grid
        if is_image_due(step, self._last_image_step):
            self._write_image(step, grid)

    def _write_image(self, step: int, grid: Image.Image) -> None:
        from torch.utils.tensorboard.summary import image

        self._append(step=step, summary=image("samples", np.asarray(grid), dataformats="HWC"))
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
        typed, sys.argv = sys.argv, [redact(argument) for argument in sys.argv]
        try:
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
        finally:
            sys.argv = typed
        folder.write(id_file, self._run.id)
        self._run.define_metric("*", step_metric="step")
        self._image = wandb.Image

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        with _wandb_errors():
            self._run.log({"step": step, **values})

    def image(self, step: int, grid: Image.Image) -> None:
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

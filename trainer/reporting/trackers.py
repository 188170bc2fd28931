"""TensorBoard and Weights & Biases."""

import importlib.util
from collections.abc import Mapping
from dataclasses import asdict
from typing import Protocol

import numpy as np
from PIL import Image

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.run_folder import RunFolder


class Tracker(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def picture(self, step: int, grid: Image.Image) -> None: ...

    def close(self) -> None: ...


def check_trackers(config: Config) -> None:
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise InputError("wandb.project needs the wandb library: pip install wandb")


class TensorBoard:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder.tensorboard), purge_step=steps_done + 1, flush_secs=10)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def picture(self, step: int, grid: Image.Image) -> None:
        self._writer.add_image("samples", np.asarray(grid), step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A resumed run continues the same W&B run. Its steps are a metric, since W&B's own cannot go back."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        import wandb

        options, id_file = config.wandb, folder.wandb_id
        try:
            self._run = wandb.init(
                project=options.project,
                entity=options.entity,
                name=options.name or folder.path.name,
                id=id_file.read_text() if id_file.is_file() else None,
                resume="allow",
                dir=folder.path,
                config=asdict(config),
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise InputError(f"wandb.project: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from None
        folder.write(id_file, self._run.id)
        self._run.define_metric("*", step_metric="step")
        self._image = wandb.Image

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def picture(self, step: int, grid: Image.Image) -> None:
        self._run.log({"step": step, "samples": self._image(grid)})

    def close(self) -> None:
        self._run.finish()

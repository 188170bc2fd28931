"""The files and folders of a run: those that it writes, and those that it reads and may not write to."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import yaml

from trainer.config.references import as_yaml, recovered, stored
from trainer.config.schema import Config, Reference
from trainer.errors import InputError
from trainer.fields import flatten
from trainer.storage.files import CONFIG_HEADER

_PLACE, _PLACE_NOTE = "checkpoint.dir", "\n# To find checkpoint.dir again: "


def config_file_text(config: Config) -> str:
    reference = stored(config).references.get(_PLACE) if _PLACE in config.references else None
    note = f"{_PLACE_NOTE}{json.dumps(asdict(reference))}\n" if reference else ""
    return CONFIG_HEADER + as_yaml(config) + note


class RunPaths:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"
        self.export = self.path / "export"
        self.loras = self.path / "loras"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self.report = self.path / "report.html"
        self.wandb_id = self.path / "wandb_id"

    def recorded_checkpoint_dir(self) -> str | None:
        """The `checkpoint.dir` of the run that last used this folder."""
        with contextlib.suppress(OSError, yaml.YAMLError, TypeError, KeyError, ValueError):
            text = self.config.read_text(encoding="utf-8-sig")
            written, note = yaml.safe_load(text)["checkpoint"]["dir"], text.partition(_PLACE_NOTE)[2]
            found = recovered(_PLACE, written, Reference(**json.loads(note))) if note else None
            return found.public if found else written
        return None


def paths_read(config: Config, relative_to: str | Path = "") -> dict[str, Path]:
    """By config key. Any key whose name says that it is a path counts, a task's own too."""
    named = {key: value for key, value in flatten(asdict(config)).items() if key.endswith(("path", "init_from"))}
    paths = {key: Path(relative_to, Path(v).expanduser()) for key, v in named.items() if v and isinstance(v, str)}
    return {key: path for key, path in paths.items() if os.path.exists(path)}  # noqa: PTH110 (text may be no path at all)


def is_model_key(key: str) -> bool:
    return key.startswith(("pipeline.", "models."))


def refuse_to_write_inputs(places: Iterable[Path], reads: dict[str, Path], advice: str) -> None:
    """`places` are folders whose files will be replaced or deleted."""
    for key, path in reads.items():
        # A model's folder may link to its parts elsewhere.
        globs = ("*", "*/*") if is_model_key(key) else ()
        parts = [part for glob in globs for part in path.glob(glob) if part.is_symlink()]
        for place in places:
            if any(Path(os.path.realpath(each)).is_relative_to(place.resolve()) for each in (path, *parts)):
                raise InputError(f"{key} reads {path}, so the run cannot write to {place}. {advice}")

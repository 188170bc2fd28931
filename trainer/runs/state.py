"""Everything in a checkpoint that is not a tensor: `state.json`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.checkpoint.state_file import FORMAT, read_state_file
from trainer.checkpoint.upgrade import upgrade_state
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.fields import from_plain
from trainer.storage.folders import Folder


@dataclass
class Progress:
    step: int = 0
    position: int = 0
    """Samples taken from the stream."""
    updates: dict[str, int] = field(default_factory=dict)
    """How many each model has had. A step that was skipped is no update."""
    loss_scale: float | None = None
    clean_steps: int = 0
    schedule_steps: dict[str, int] = field(default_factory=dict)
    """Where each model is in its schedule: the steps so far, less those that were skipped."""
    skipped_steps: int = 0
    """How many were not finite."""
    # What stops a run that has no loss scale.
    recent_skips: list[int] = field(default_factory=list)
    skips_in_a_row: dict[str, int] = field(default_factory=dict)
    """By phase."""
    tuning: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings that `backend.tune` kept, by the devices that it timed them on."""
    changed_state: list[str] = field(default_factory=list)
    """The parameters, buffers and attributes that forward passes change, as `<model>.<name>`."""


@dataclass
class BaseWeights:
    source: str
    fingerprint: str


@dataclass
class Identity:
    """What a run was trained from and on."""

    config: Config
    bases: dict[str, BaseWeights]
    data: dict[str, Any]
    saved_models: list[str]
    """The models whose weights are in the checkpoint. The others are their base weights."""
    working_directory: str = ""
    """What the config's relative paths are relative to."""
    # Version 0.1 recorded none of these.
    task: dict[str, Any] = field(default_factory=dict)
    """Every field, with its default where the config has none."""
    base_configs: dict[str, Any] | None = None
    start: str | None = None
    """A digest of the checkpoint that `checkpoint.init_from` named."""
    validation: dict[str, Any] | None = None
    """As `data`, and empty if nothing is held out."""

    @property
    def whole_models(self) -> list[str]:
        """The saved models that need no base weights: all but those that are saved as adapters."""
        return [name for name in self.saved_models if self.config.models[name].mode != "lora"]


@dataclass
class RunState:
    progress: Progress
    identity: Identity
    optimizer_values: dict[str, Any] = field(default_factory=dict)
    """Optimizer state that is not a tensor, under the key that it would have as a tensor."""
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def read_state(checkpoint: Folder | Path) -> RunState:
    plain = read_state_file(checkpoint)
    if "own_loop" in plain:
        raise InputError(
            f"{checkpoint} was saved by a loop of your own, with trainer.shard, and has no config. The command line "
            "cannot resume, start from, export or sample it. In that script, call `load`, and save each model's "
            "`state_dict` in the model's own format."
        )
    return from_plain(RunState, upgrade_state(plain))

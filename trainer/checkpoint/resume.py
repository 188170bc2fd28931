"""Decides where a run starts, and whether it still means what its checkpoint meant."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.backends.world import World
from trainer.checkpoint.state import BaseWeights, Identity, RunState, read_state
from trainer.checkpoint.store import CheckpointStore, find_damage, locate
from trainer.config.schema import Config, flatten
from trainer.errors import InputError
from trainer.run_folder import RunFolder

# The other data keys say where the data is and how to read it. What they give has a fingerprint.
_MEANING_OF_DATA = (
    *("resolution", "buckets", "bucket_step", "max_aspect_ratio", "crop", "flip"),
    *("shuffle_tags", "keep_tags", "caption_chunks"),
)


@dataclass
class Start:
    checkpoint: Path | None = None
    state: RunState | None = None
    resumes: bool = False
    """False when only weights are taken."""
    damaged: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def saved_models(self) -> list[str]:
        return self.state.identity.saved_models if self.state else []

    @property
    def reduced_decoding(self) -> bool:
        """The default of `data.reduced_decoding`: a resumed run keeps the pixels that it has been trained on."""
        return bool(self.state.identity.config.data.reduced_decoding) if self.state and self.resumes else True


def find_start(config: Config, folder: RunFolder, world: World) -> Start:
    def verify(checkpoint: Path) -> list[str]:
        with world.watchdog.patient():
            return [
                fault for faults in world.gather(find_damage(checkpoint, world.rank, world.size)) for fault in faults
            ]

    store = CheckpointStore(folder.checkpoints)
    newest, damaged = store.newest_whole(world.from_main(store.committed), verify)
    if newest:
        return Start(newest, _checked_state(newest, config), resumes=True, damaged=damaged)
    if folder.export.exists():
        raise InputError(
            f"{folder.path} has an export but no checkpoint, so it cannot be resumed. Set another output_dir; "
            f"to train on from that export, add pipeline.path={folder.export}"
        )
    restarted = [f"{folder.path} has no checkpoint, so its run starts again."] if folder.metrics.exists() else []
    if not config.checkpoint.init_from:
        return Start(warnings=restarted)
    source, warnings = locate(Path(config.checkpoint.init_from).expanduser(), verify=verify)
    return Start(source, _checked_state(source, config), warnings=restarted + warnings)


def _checked_state(checkpoint: Path, config: Config) -> RunState:
    state = read_state(checkpoint)
    for name in state.identity.saved_models:
        if name not in config.models:
            raise InputError(f"{checkpoint} holds a {name}, which this run does not have. Is it of another experiment?")
        before, now = state.identity.config.models[name].mode, config.models[name].mode
        if (before == "lora") != (now == "lora"):
            raise InputError(
                f"{checkpoint} was saved with models.{name}.mode={before}, which cannot become {now}. Export it, with "
                "export.merge_lora=true if it has adapters, and start a new run from the export."
            )
    return state


def check_bases(saved: Identity, bases: dict[str, BaseWeights]) -> None:
    """No flag overrides this: the checkpoint does not hold these weights, and the rest was trained against them."""
    for name, before in saved.bases.items():
        if name in bases and name not in saved.whole_models and bases[name].fingerprint != before.fingerprint:
            raise InputError(
                f"The frozen {name} at {bases[name].source} is not the one that this run was trained with, "
                f"which came from {before.source}. Point pipeline.path or models.{name}.path at those weights, or "
                "start a new run from this one's weights with checkpoint.init_from."
            )


def meaning(identity: Identity) -> dict[str, Any]:
    """The settings that decide a run's result. All others are layout, length or output, and may change freely."""
    config = identity.config
    models: dict[str, Any] = {}
    for name, model in config.models.items():
        models[name] = {"mode": model.mode, "base weights": identity.bases[name].fingerprint[:12]}
        if model.trained:
            optimizer, schedule = config.optimizer_for(name), config.schedule_for(name)
            models[name] |= {"lr": model.lr, "optimizer": asdict(optimizer), "schedule": asdict(schedule)}
            models[name] |= {"stop_at": model.stop_at, "ema": model.ema_decay}
        if model.mode == "lora":
            models[name]["lora"] = {key: value for key, value in asdict(model.lora).items() if key != "path"}
    data = {key: getattr(config.data, key) for key in _MEANING_OF_DATA}
    data["reduced_decoding"] = bool(config.data.reduced_decoding)
    train = {"batch_size": config.train.batch_size, "max_grad_norm": config.train.max_grad_norm}
    return flatten(
        {
            "seed": config.seed,
            "task": config.task,
            "pipeline.t5_tokens": config.pipeline.t5_tokens,
            "models": models,
            "data": data | identity.data,
            "train": train,
        }
    )


def changed_meaning(saved: Identity, current: Identity) -> list[str]:
    before, now = meaning(saved), meaning(current)
    # A key that only one side has belongs to a model whose mode is listed, or to a newer version's task.
    keys = [key for key in before | now if (key in before and key in now) or ".args." in key or key.endswith(".mode")]
    return [f"{key}: {before.get(key)} -> {now.get(key)}" for key in keys if before.get(key) != now.get(key)]


def check_meaning(saved: Identity, current: Identity) -> list[str]:
    """Returns the changes that the user has allowed."""
    check_bases(saved, current.bases)
    changes = changed_meaning(saved, current)
    if changes and not current.config.checkpoint.allow_changes:
        listing = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{current.config.output_dir} holds a run with other settings:{listing}\n"
            "To continue it with these changes, add checkpoint.allow_changes=true. "
            "For a new run, set another output_dir."
        )
    return changes


def keeps_optimizer_state(saved: Identity, config: Config, model: str) -> bool:
    """One optimizer cannot read another's state."""
    if model not in saved.config.trained_models:
        return False
    before, now = saved.config.optimizer_for(model), config.optimizer_for(model)
    return (before._target_ or before.name, before.args) == (now._target_ or now.name, now.args)

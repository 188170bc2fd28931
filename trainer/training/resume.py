"""Decides where a run starts and which weights each model takes, and reads its state from there."""

import contextlib
from dataclasses import dataclass, field

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.manifest import content_digest, find_damage
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import Restorer, SavedOptimizer
from trainer.config.optimizer_rules import optimizer_settings
from trainer.config.references import aligned
from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.errors import InputError, RunError
from trainer.families.base import Pipeline
from trainer.models.lora import LoraSpec
from trainer.models.spec import ModelSpec
from trainer.reporting.run_folder import RunFolder
from trainer.runs.identity import init_path, resolved
from trainer.runs.state import RunState, locate, read_state
from trainer.storage.files import EXPORT_MARKER
from trainer.storage.folders import Folder
from trainer.training.checkpoint_dir import History
from trainer.training.evaluation import TrainingState


@dataclass
class Start:
    checkpoint: Folder | None = None
    state: RunState | None = None
    resumes: bool = False
    """False when only weights are taken."""
    damaged: dict[Folder, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.weights_of = {name: name for name in self.state.identity.saved_models} if self.state else {}
        """For each model that starts from the checkpoint, the saved one whose weights it takes."""

    @property
    def saved_models(self) -> list[str]:
        return list(self.weights_of)

    @property
    def resumed(self) -> RunState | None:
        """The state of the run that goes on, if one does."""
        return self.state if self.resumes else None


def find_start(config: Config, folder: RunFolder, store: CheckpointStore, world: World) -> Start:
    """Rank 0 decides, and all ranks help to verify. On NFS, a node that looked for the folder would cache the miss."""

    def verify(checkpoint: Folder) -> list[str]:
        return verify_share(world.from_main(lambda: checkpoint))

    def decide() -> Start:
        newest, damaged = store.newest_whole(store.committed(), verify)
        _refuse_another_runs_folder(folder, store, newest)
        if newest:
            return Start(newest, read_state(newest), resumes=True, damaged=damaged)
        if (folder.export / EXPORT_MARKER).exists():
            raise InputError(
                f"{folder.path} has an export but no checkpoint, so it cannot be resumed. Set another output_dir; "
                f"to train on from that export, add pipeline.path={folder.export}"
            )
        restarted = [f"{folder.path} has no checkpoint, so its run starts again."] if _has_metrics(folder) else []
        if not config.checkpoint.init_from:
            return Start(warnings=restarted)
        source, warnings = locate("checkpoint.init_from", config.checkpoint.init_from, verify=verify)
        return Start(source, read_state(source), warnings=restarted + warnings)

    def verify_share(checkpoint: Folder) -> list[str]:
        return [fault for faults in world.gather(find_damage(checkpoint, world.rank, world.size)) for fault in faults]

    with world.watchdog.patient(), reported(f"Cannot read {store.folder}"):
        if world.is_main:
            start = decide()
            return world.from_main(lambda: start)
        while isinstance(request := world.from_main(Start), Folder):
            verify_share(request)
        return request


def _has_metrics(folder: RunFolder) -> bool:
    return folder.metrics.is_file() and folder.metrics.stat().st_size > 0


def _refuse_another_runs_folder(folder: RunFolder, store: CheckpointStore, newest: Folder | None) -> None:
    """With another `checkpoint.dir` than last time, the folder's metrics could be lost, or its run start over."""
    before = folder.recorded_checkpoint_dir()
    if resolved(before or str(folder.checkpoints)) == resolved(str(store.folder)):
        return
    if newest:
        is_refused = History(folder, store.folder).is_of_another_run(newest)
    elif before:
        is_refused = _has_metrics(folder)
    else:
        is_refused = any(CheckpointStore(folder.checkpoints).committed())
    if is_refused:
        raise InputError(
            f"{folder.path} holds a run whose checkpoints are in {before or folder.checkpoints}, not in "
            f"{store.folder}. To resume it, set checkpoint.dir={before or 'null'}, or copy them over. For another "
            "run, set another output_dir."
        )


def check_saved_models(start: Start, config: Config) -> None:
    checkpoint, state = start.checkpoint, start.state
    if not state:
        return
    state.identity.config = aligned(state.identity.config, config)
    for name in (name for name, saved in start.weights_of.items() if name == saved):
        if name not in config.models:
            raise InputError(f"{checkpoint} holds a {name}, which this run does not have. Is it of another experiment?")
        before, now = state.identity.config.models[name], config.models[name]
        if (before.mode == "lora") != (now.mode == "lora"):
            raise InputError(
                f"{checkpoint} was saved with models.{name}.mode={before.mode}, which cannot become {now.mode}. Export "
                "it, with export.merge_lora=true if it has adapters, and start a new run from the export."
            )
        modes = [[(part.match, part.mode) for part in model.parts.values() if part.mode] for model in (before, now)]
        if now.mode == "lora" and modes[0] != modes[1]:
            raise InputError(
                f"{checkpoint} holds only what was trained of {name}, so the modes in models.{name}.parts cannot "
                "change. Export it with export.merge_lora=true, and start a new run from the export."
            )
        if now.mode == "lora" and (before.lora.kind or "lora", before.lora.factor) != (now.lora.kind, now.lora.factor):
            raise InputError(
                f"{checkpoint} was saved with models.{name}.lora.kind={before.lora.kind or 'lora'} and lora.factor="
                f"{before.lora.factor or 'null'}, which cannot change. Export it with export.merge_lora=true, and "
                "start a new run from the export."
            )
        if before.lora.layers and before.lora.layers != now.lora.layers:
            raise InputError(
                f"The adapters of {name} in {checkpoint} took their ranks and alphas from a file, and this run has "
                f"others. Set models.{name}.lora.path to that file, or to that run's export."
            )


def first_start(start: Start, config: Config) -> Start:
    """Where the run started, even if it now resumes."""
    if not start.resumes:
        return start
    if not config.checkpoint.init_from:
        return Start()
    source, _ = locate("checkpoint.init_from", config.checkpoint.init_from)
    first = Start(source, read_state(source))
    first.weights_of = {name: name for name in first.weights_of if name in start.weights_of}
    return first


def start_digest(start: Start, config: Config) -> str | None:
    """Of the checkpoint that `checkpoint.init_from` names. A resumed run does not need it to be there still."""
    if not (path := config.checkpoint.init_from):
        return None
    if start.checkpoint and not start.resumes:
        return content_digest(start.checkpoint)
    if start.state and init_path(start.state.identity) == resolved(path):
        return start.state.identity.start
    with contextlib.suppress(RunError, OSError, ValueError):
        return content_digest(locate("checkpoint.init_from", path, verify=lambda checkpoint: [])[0])
    return None


def restore(state: TrainingState, start: Start, config: Config) -> None:
    saved, resumed = start.state, start.resumed
    restorer = Restorer(state.engine, start.checkpoint, saved.optimizer_values) if start.checkpoint and saved else None
    continued = [name for name in state.optimizers if _keeps_optimizer_state(resumed, config, name)]
    if restorer:
        restorer.load_changed_state(with_task=start.resumes)
        for name, saved_as in start.weights_of.items():
            restorer.load_weights(name, for_optimizer=name in continued, saved_as=saved_as)
    for name in state.ema.state:
        state.ema.start_from_weights(name)
    for name in (name for name in config.ema_models if name not in start.saved_models):
        state.ema.start_from_source(name)
    if restorer and resumed:
        for name in continued:
            before, now = (optimizer_settings(each, name) for each in (resumed.identity.config, config))
            target = SavedOptimizer(state.optimizers[name], [name])
            restorer.load_saved_optimizer(target, settings_changed=before != now, trusted=config.checkpoint.trust_code)
        for name in state.ema.state:
            state.ema.restore(name, restorer.read_state("ema", name))


def _keeps_optimizer_state(resumed: RunState | None, config: Config, model: str) -> bool:
    """One optimizer cannot read another's state."""
    if not resumed or model not in resumed.identity.config.trained_models:
        return False
    before, now = resumed.identity.config.optimizer_for(model), config.optimizer_for(model)
    return (before._target_ or before.name, before.args) == (now._target_ or now.name, now.args)


def start_copies(config: Config, pipeline: Pipeline, start: Start) -> None:
    """A `copy_of` model starts as its source does: with its LoRA, and with its weights from `checkpoint.init_from`.

    A frozen copy that is then more than its base goes into every checkpoint, since its start may be gone at a resume.
    """
    saved = start.state.identity.config.models if start.state else {}
    if not start.resumes:
        for name in [name for name in start.weights_of if saved[name].copy_of and not saved[name].trained]:
            if not _goes_on(name, config, start):
                del start.weights_of[name]
    for name in pipeline.specs:  # sources come first
        model = config.models[name]
        if not model.copy_of or model.lora.path:
            continue
        if _goes_on(name, config, start):
            if saved[name].mode == "lora" and saved[name].lora.layers and not saved[name].lora.path:
                pipeline.copy_adapters(name, saved[name])
        elif not model.from_base:
            _follow_source(name, config, pipeline, start)
        if not model.trained and (model.mode == "lora" or name in start.weights_of):
            model.export = False


def _goes_on(name: str, config: Config, start: Start) -> bool:
    """Whether a copy stays what it was in the checkpoint's run. A distilled student is no teacher, so that one does."""
    before = start.state.identity.config if start.state else None
    if not (before and name in before.models and name in config.models):
        return False
    if start.resumes or before.models[name].trained:
        return True
    return bool(before.pipeline.few_step) and not config.models[name].from_base


def _follow_source(name: str, config: Config, pipeline: Pipeline, start: Start) -> None:
    model = config.models[name]
    source = str(model.copy_of)
    while source not in start.weights_of and config.models[source].ema_of:
        source = str(config.models[source].ema_of)
    spec = pipeline.specs[source]
    has_adapters = isinstance(spec, LoraSpec)
    if source not in start.weights_of and not _takes_file(name, config, spec, start):
        return
    if model.mode == ("train" if has_adapters else "lora"):
        raise InputError(
            f"{name} starts as {source} does, from tuned weights, so it needs models.{name}.mode="
            f"{'lora' if has_adapters else 'train'}. Or export those weights, with export.merge_lora=true, and give "
            f"that as the path of {source}. To start it from the base, set models.{name}.from_base=true."
        )
    if has_adapters:
        pipeline.copy_adapters(name, config.models[source], spec)
    if source in start.weights_of:
        start.weights_of[name] = start.weights_of[source]


def _takes_file(name: str, config: Config, source: ModelSpec, start: Start) -> bool:
    """To distil a student further, its teacher must stay without the student's LoRA."""
    if not (isinstance(source, LoraSpec) and source.start):
        return False
    file = source.start.file
    if not config.pipeline.few_step:
        return True
    if file.distilled_from == "tuned" and not config.models[name].trained:
        raise InputError(
            f"{file.path} was distilled from a model with a LoRA. Give {name} that one, with models.{name}.mode=lora, "
            f"models.{name}.lora.frozen=true and models.{name}.lora.path, or use checkpoint.init_from."
        )
    if not file.distilled_from:
        start.warnings.append(
            f"{name} starts with the LoRA {file.path}. If that is distilled already, set models.{name}.from_base=true."
        )
    return not file.distilled_from

"""Opens a run that has been saved, and exports it: one CPU process, no ranks."""

import importlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from trainer.config.compose import override_saved
from trainer.config.overrides import Override
from trainer.config.paths import RunPaths, is_model_key, paths_read, refuse_to_write_inputs
from trainer.config.references import restored
from trainer.config.schema import Config
from trainer.errors import TRUST_CODE, InputError
from trainer.export import hub
from trainer.export.folder import loading_code
from trainer.export.writer import checked_folder, export
from trainer.families.base import Pipeline, open_pipeline
from trainer.fields import allow_imports, flatten
from trainer.reporting.console import Console, capture_library_logs
from trainer.runs.identity import indented
from trainer.runs.state import RunState, locate, read_state
from trainer.settings import BackendConfig
from trainer.storage.folders import DiskFolder, Folder, folder_at
from trainer.storage.urls import check_url, is_plain_place
from trainer.tasks.base import Task

_ALWAYS_ALLOWED = (
    *("pipeline.path", "pipeline.config_path", "models.*.path", "import_paths"),
    *("checkpoint.allow_changes", "checkpoint.trust_code"),
)
_NETWORKS = "trainer.tasks.networks"
_OUR_HOMES = ("trainer.tasks.", "trainer.families.", "trainer.models.")
_MODEL_HOMES = (*_OUR_HOMES, "torch.nn.", "diffusers.models.", "transformers.models.")
_FRONT_DOORS = ("trainer", "diffusers", "transformers")
_CODE_OPTIONS = ("trust_remote_code", "auto_map", "custom_pipeline", "allow_all_kernels", "use_kernels", "_target_")


@dataclass
class SavedRun:
    checkpoint: Folder
    state: RunState
    config: Config
    folder: Path | None
    """None if only its `checkpoint.dir` is known."""


def _run_folder(given: Folder, checkpoint: Folder) -> Path | None:
    if not isinstance(given, DiskFolder):
        return None
    if RunPaths(given.path).config.is_file():
        return given.path
    if isinstance(checkpoint, DiskFolder) and checkpoint.parent.name == "checkpoints":
        return checkpoint.path.parent.parent
    return None if given == checkpoint.parent else given.path


def _with_hidden_values(saved: Config, overrides: Sequence[Override], needs: Sequence[str]) -> Config:
    given = {override.key: override.text for override in overrides}
    trusted = given.get("checkpoint.trust_code", "").lower() == "true"
    found = restored(saved, trusted=trusted)

    def is_missed(key: str) -> bool:
        is_needed = any(fnmatchcase(key, pattern) for pattern in ("pipeline.*", "models.*", *needs))
        is_unread = key.endswith((".lora.path", ".helper_lora.path")) or ".optimizer." in key
        return is_needed and key not in given and not is_unread

    for key in filter(is_missed, found.lost):
        variables = " and ".join(saved.references[key].variables)
        advice = f"Set {variables} as in training, or add" if variables else "Add"
        raise InputError(f"The checkpoint has {key} only as {found.lost[key]}. {advice} {key}=VALUE.")
    for key in filter(is_missed, found.without_credential):
        Console().warn(f"{key} lacks its credential, which no checkpoint holds. If that is needed, add {key}=VALUE.")
    return found.config


def _as_in_training(path: str | None, state: RunState) -> str | None:
    """From that run's working directory, if it is still there."""
    if not path:
        return path
    before = Path(state.identity.working_directory, path)
    return str(before) if before.exists() else path


def open_saved_run(
    place: str | Path,
    step: int | None,
    overrides: Sequence[Override],
    allowed: Sequence[str],
    needs: Sequence[str] = (),
) -> SavedRun:
    """`allowed` are patterns of the keys that the command takes. It reads those of the models, and `needs`."""
    check_url("RUN_DIR", str(place))
    checkpoint, warnings = locate("RUN_DIR", str(place), step)
    for warning in warnings:
        Console().warn(warning)
    state = read_state(checkpoint)
    config = _with_hidden_values(state.identity.config, overrides, needs)
    # The machine that trained may not be this one, and the command may be run from another folder.
    config.backend, config.devices, config.context_parallel = BackendConfig(), 1, 1
    holders: list[Any] = [config.pipeline, config.data, config.validation]
    for holder in (*holders, *config.models.values(), *config.data.sources.values()):
        holder.path = _as_in_training(holder.path, state)
    config.pipeline.config_path = _as_in_training(config.pipeline.config_path, state)
    # The checkpoint has the adapters, so the file that they started from is not needed. Nor is a helper LoRA.
    for model in config.models.values():
        model.lora.path = model.helper_lora.path = None
    config.checkpoint.allow_changes = False  # what was allowed then is in the checkpoint by now
    config.checkpoint.trust_code = False  # no checkpoint vouches for itself
    config.export.push_to_hub, config.export.private = None, True  # only this command line decides on an upload
    config = override_saved(config, overrides, [*_ALWAYS_ALLOWED, *allowed, *state.identity.config.references])
    if not config.checkpoint.trust_code:
        given = {override.key for override in overrides}
        _refuse_chosen_code(config, checkpoint, given)
        if "import_paths" not in given:  # a library that looks for an optional module would find it there
            config.import_paths = []
    allow_imports(config.import_paths)
    return SavedRun(checkpoint, state, config, _run_folder(folder_at(place), checkpoint))


def _refuse_chosen_code(config: Config, place: object, given: Collection[str]) -> None:
    """It may choose built-in jobs and families, and stock models. Its optimizer is never built."""
    for name in config.models:
        if "/" in name or name.startswith("."):  # an export has a folder of that name
            raise InputError(f"{place} has a model named '{name}', which no run can have.")
    if choices := [*_foreign_targets(config), *_code_options(config, given)]:
        raise InputError(
            f"The config in {place} chooses code to run:{indented(choices)}\n"
            f"If the run is your own, or you trust its author, add {TRUST_CODE}."
        )


def _foreign_targets(config: Config) -> Iterator[str]:
    if not _is_subclass(_defined(target := config.task.get("_target_"), _OUR_HOMES), Task):
        yield f"task._target_={target}"
    if not _is_subclass(_defined(config.pipeline._target_, _OUR_HOMES), Pipeline):
        yield f"pipeline._target_={config.pipeline._target_}"
    for name, model in config.models.items():
        if model._target_ and not _is_stock_model(_defined(model._target_, _MODEL_HOMES)):
            yield f"models.{name}._target_={model._target_}"


def _defined(target: object, homes: tuple[str, ...]) -> Any:
    """One name in one module, and no chain of attributes. What that module has only imported does not count."""
    module, _, name = str(target).replace(":", ".").rpartition(".")
    if not (module in _FRONT_DOORS or f"{module}.".startswith(homes)):
        return None
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None
    return found if f"{getattr(found, '__module__', '')}.".startswith(homes) else None


def _is_subclass(found: Any, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def _is_stock_model(found: Any) -> bool:
    module = getattr(found, "__module__", None)
    is_auto_class = module == "transformers.models.auto.modeling_auto" and isinstance(found, type)
    return module == _NETWORKS or is_auto_class or _is_subclass(found, nn.Module)


def _code_options(config: Config, given: Collection[str]) -> Iterator[str]:
    """A library takes these as leave to fetch code, or as the name of a hub repository with kernels."""
    for key, value in flatten(asdict(config)).items():
        parts = key.split(".")
        options = parts[3:] if parts[0] == "models" and parts[2:3] == ["args"] else []
        options = parts[2:] if parts[:2] == ["pipeline", "processor_args"] else options
        names_kernel = any("_implementation" in option for option in options) and "/" in str(value)
        allows_code = any(option in _CODE_OPTIONS for option in options)
        names_reader = key.endswith("path") and not is_plain_place(str(value))
        if value and key not in given and (names_kernel or allows_code or names_reader):
            yield f"{key}={value}"


def export_run(run: SavedRun, output: Path | None) -> None:
    folder, identity = (output or (run.folder or Path()) / "export").expanduser(), run.state.identity
    is_of_run = run.folder is not None and folder.resolve() == (run.folder / "export").resolve()
    for reads in (paths_read(identity.config, identity.working_directory), paths_read(run.config)):
        refuse_to_write_inputs([folder], reads, "Choose another folder with -o.")
        for key in (key for key in reads if is_model_key(key) and not is_of_run):
            if folder.resolve().is_relative_to(reads[key].resolve()):
                raise InputError(f"{folder} is inside {reads[key]}, which {key} reads. Choose another folder with -o.")
    target = checked_folder(folder, run.config, is_of_run=is_of_run)
    if run.config.export.push_to_hub:
        hub.prepare(run.config.export)
    pipeline = open_pipeline(run.config, with_weights=False)
    pipeline.skip_all_but([*identity.bases, *identity.saved_models])
    pipeline.fetch()
    capture_library_logs()
    export(run.checkpoint, run.state, pipeline, target, allow_changes=run.config.checkpoint.allow_changes)
    Console().say(
        f"Exported step {run.state.progress.step} to {folder}. Load it with:\n{loading_code(pipeline, folder)}"
    )
    if run.config.export.push_to_hub:
        Console().say(f"Uploaded to {hub.push(folder, run.config.export)}")

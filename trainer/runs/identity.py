"""What decides the result of a run, and how two runs differ in it. Resuming, exporting, caching and sweeps ask here.

Every config key counts unless it is listed below, so a new key is compared until someone decides otherwise.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trainer.checkpoint.tensors import stored_tensors
from trainer.checkpoint.upgrade import converted_folder, released_target
from trainer.config.checks import instantiate
from trainer.config.optimizer_rules import learning_rate
from trainer.config.references import plain_values, stored, watching_environment, without_credentials
from trainer.config.schema import Config
from trainer.data.cache import Memo
from trainer.errors import InputError, some_of
from trainer.families.base import Pipeline
from trainer.fields import flatten
from trainer.models.spec import ModelSpec
from trainer.redaction import HIDDEN, map_text, redact, remember
from trainer.runs.state import BaseWeights, Identity
from trainer.storage.files import digest, file_stamp
from trainer.storage.folders import Folder
from trainer.storage.urls import local_path, one_spelling
from trainer.tasks.base import Task

MAY_CHANGE = {
    "layout": (
        *("devices", "backend.*", "fsdp.*", "train.micro_batch_size", "data.workers", "data.cache", "data.cache_dir"),
        *("data.shard_cache_megabytes", "data.cache_megabytes", "context_parallel"),
        *("models.*.strategy", "models.*.wrap.*", "models.*.offload", "models.*.activation_checkpointing"),
        *("models.*.recomputed_blocks", "models.*.compile", "models.*.methods", "models.*.find_unused_parameters"),
        *("models.*.state.*", "models.*.resident_blocks", "train.step_in_backward"),
    ),
    "precision": ("precision.*", "models.*.dtype"),
    "length": ("train.steps", "train.epochs", "train.stop_at"),
    "output": (
        *("output_dir", "profile", "import_paths", "checkpoint.*", "sample.*", "wandb.*"),
        *("export.*", "models.*.export"),
    ),
}
# These say where something is, or how to read it. What they lead to is compared instead.
_BY_CONTENT = (
    *("pipeline.path", "pipeline.revision", "pipeline.variant", "pipeline.config_path", "models.*.path"),
    *("data.path", "data.weight", "data.sources.*", "data.conditioning_path", "data.split", "data.subset"),
    *("data.*_column", "data.encoding", "data.caption_per_line", "data.default_caption", "data.folder_repeats"),
    *("data.follow_links", "data.skip_unreadable", "data.max_megapixels", "data.max_caption_length", "validation.*"),
    *("data.mask_path", "data.rejected_path", "data.check", "roles.*", "optimizer.*", "schedule.*", "task.*"),
)
_NOT_COMPARED = (*_BY_CONTENT, *(pattern for patterns in MAY_CHANGE.values() for pattern in patterns))
_SCORED_SAMPLE_KEYS = ("steps", "guidance", "guidance_2", "negative_prompt", "true_cfg", "size", "frames")
_OF_THE_MEASURE = (
    *("task.", "data.resolution", "data.bucket", "data.max_aspect_ratio", "data.caption_chunks"),
    *("data.frames", "data.fps"),
)
_LARGEST_LISTED_CONFIG = 32_000  # bytes; a vocabulary is compared as a whole
ACCEPT = "checkpoint.allow_changes=true"


def base_weights(spec: ModelSpec, config: Config) -> BaseWeights:
    """The weights are read again only when the size or the times of one of their files have changed."""
    weights = spec.weights
    if not weights.files:
        return BaseWeights(spec.origin, weights.fingerprint())
    memo = Memo(f"{weights.files[0].resolve()} weights{weights.part}", config.data)
    try:
        fingerprint = memo.get(" ".join(file_stamp(file.resolve()) for file in weights.files), weights.fingerprint)
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights at {spec.origin} have been changed or removed: {error}") from None
    memo.save()
    return BaseWeights(spec.origin, weights.decoding + fingerprint)


def base_configs(pipeline: Pipeline) -> dict[str, Any]:
    """Each field of the bases' config files, by `file: field`, and a digest of each of their other small files."""
    fields: dict[str, Any] = {}
    for name, file in pipeline.config_files().items():
        content = file.read_bytes() if file.is_file() else b""
        own = {name: digest(content)[:12]}
        with contextlib.suppress(ValueError, TypeError):
            if file.suffix == ".json" and len(content) <= _LARGEST_LISTED_CONFIG:
                own = {f"{name}: {key}": value for key, value in flatten(dict(json.loads(content))).items()}
        fields |= {key: value for key, value in own.items() if not key.endswith(("_version", "name_or_path"))}
    return fields


def task_fields(section: dict[str, Any]) -> dict[str, Any]:
    """All of them, with the defaults of those that the config leaves out."""
    with watching_environment() as variables:  # a default may refer to it
        task: Any = instantiate("task", section, Task)  # type: ignore[type-abstract]
    for name in variables:
        remember(os.environ[name], name, is_credential=False)
    return json.loads(json.dumps({"_target_": section["_target_"], **asdict(task)}, default=str))


def as_stored(identity: Identity) -> Identity:
    """With no secret. A field of the task that would hold one is left to the config, which has its digest."""
    config = stored(identity.config)
    hidden = {key.split(".")[1] for key, own in config.references.items() if own.digest and key.startswith("task.")}
    task = {name: without_credentials(f"task.{name}", value) for name, value in identity.task.items()}
    return replace(
        identity,
        config=config,
        task={name: value for name, value in task.items() if name not in hidden and map_text(value, redact) == value},
        bases={name: replace(base, source=redact(base.source)) for name, base in identity.bases.items()},
        data=_with_names_redacted(identity.data),
        validation=identity.validation and _with_names_redacted(identity.validation),
    )


def _with_names_redacted(data: dict[str, Any]) -> dict[str, Any]:
    return {part: map_text(value, redact) if part == "names" else value for part, value in data.items()}


def init_path(identity: Identity) -> str | None:
    return resolved(identity.config.checkpoint.init_from, identity.working_directory)


def resolved(place: str | None, working_directory: str = "") -> str | None:
    """One spelling for a path or a URL."""
    path = local_path(place) if place else None
    return os.path.realpath(Path(working_directory, path)) if path else place and one_spelling(place)


def _settings(identity: Identity, task: dict[str, Any]) -> dict[str, Any]:
    config, plain = identity.config, plain_values(identity.config)
    for name, model in config.models.items():
        own = plain["models"][name]
        own |= {"optimizer": asdict(config.optimizer_for(name)), "schedule": asdict(config.schedule_for(name))}
        for each in (own, *own["parts"].values()) if model.trained else ():
            each["lr"] = each["lr"] and learning_rate(config, name, each["lr"])
        own |= {"ema": model.ema_decay, "order of parts": list(model.parts)}
        is_from_args = model.mode == "train" and model._target_ and not model.path  # which are compared themselves
        if name in identity.bases and not is_from_args:
            own["base weights"] = identity.bases[name].fingerprint[:12]
        if not model.trained:
            for unused in ("lr", "optimizer", "schedule", "stop_at", *["ema"] * (not model.ema_of)):
                del own[unused]
        own["lora"]["kind"] = model.lora.kind or "lora"  # earlier releases knew no other
        if model.mode != "lora":
            del own["lora"]
    settings = {key: value for key, value in flatten(plain).items() if ".args." in key or not _is_exempt(key)}
    settings = {
        key: value for key, value in settings.items() if not key.startswith(("optimizer.", "schedule.", "task."))
    }
    settings |= flatten({"task": _task_as_built(config.task, task) | identity.task})
    return {key: without_credentials(key, value) for key, value in settings.items()}


def _task_as_built(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """A field that the task has gained has its default. Only the user's own class and values are built for that."""
    if saved.get("_target_") == current["_target_"]:
        differing = {name: value for name, value in saved.items() if name not in current or value != current[name]}
        with contextlib.suppress(InputError):
            return task_fields({name: value for name, value in current.items() if name in saved}) | differing
    return saved


def _is_exempt(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _NOT_COMPARED)


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # As text, so that a NaN equals itself.
    changed = [
        key for key in before | now if before.get(key) != now.get(key) and str(before.get(key)) != str(now.get(key))
    ]
    return [f"{key}: {before.get(key)} -> {now.get(key)}" for key in changed]


def _changed_settings(saved: Identity, current: Identity) -> list[str]:
    before, now = (_settings(identity, current.config.task) for identity in (saved, current))
    # A new mode, or a model more or less, brings keys of its own that say nothing more.
    modes = [key for key in before | now if key.endswith(".mode") and before.get(key) != now.get(key)]
    implied = [k for k in before.keys() ^ now.keys() for m in modes if k != m and k.startswith(m.removesuffix("mode"))]
    implied += [key for key in before.keys() ^ now.keys() if key.endswith(".base weights")]  # of a skipped model
    implied += [key for key in before | now if HIDDEN in (before.get(key), now.get(key))]
    return _differences(*({key: value for key, value in side.items() if key not in implied} for side in (before, now)))


def _changed_data(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Only what both have recorded can be compared."""
    changed = [key for key in before if key in now and before[key] != now[key]]
    if "samples" in changed:
        return [f"the data's samples: {before['samples']} -> {now['samples']}"]
    parts = {key.partition("/")[0] for key in changed} - {"fingerprint"}
    named = {part: _changed_records(before[part], now[part], now.get("names")) for part in parts & set(before)}
    lines = [f"the data's {part} differ{named.get(part, '')}" for part in sorted(parts - {"names"})]
    return lines or ["the data's content differs (data.path, data.weight, data.sources)"] * ("fingerprint" in changed)


def _changed_records(before: Any, now: Any, names: list[str] | None) -> str:
    if not (names and isinstance(before, list) and isinstance(now, list)):
        return ""
    return f": {some_of([name for name, old, new in zip(names, before, now, strict=True) if old != new])}"


def _changed_start(saved: Identity, current: Identity) -> list[str]:
    """The same path is the same start, though that run may have gone on since. So are the same weights elsewhere."""
    is_same = init_path(saved) == init_path(current) or (saved.start and saved.start == current.start)
    paths = (identity.config.checkpoint.init_from for identity in (saved, current))
    return [] if is_same else ["checkpoint.init_from: {} -> {}".format(*paths)]


def _changed_configs(saved: Identity, configs: dict[str, Any]) -> list[str]:
    if saved.base_configs is None:
        return []
    return [f"the base model's {line}" for line in _differences(saved.base_configs, configs)]


def changes(saved: Identity, current: Identity) -> list[str]:
    """In the user's terms."""
    lines = [
        *_changed_settings(saved, current),
        *_changed_data(saved.data, current.data),
        *_changed_configs(saved, current.base_configs or {}),
        *_changed_start(saved, current),
        *changed_measure(saved, current),
        *_changed_cadence(saved, current),
    ]
    return list(dict.fromkeys(lines))


def _changed_cadence(saved: Identity, current: Identity) -> list[str]:
    before, now = ({"validation.every": each.config.validation.every} for each in (saved, current))
    return _differences(before, now) if saved.follows_validation else []


def changed_measure(saved: Identity, current: Identity) -> list[str]:
    """What makes new values of the watched metric unfit to compare with the earlier ones."""

    def measure(config: Config) -> dict[str, Any]:
        options = config.validation
        goal = "max" if options.maximises else "min"
        own = {"metric": options.key if options.keeps_best else None, "goal": goal, "batch_size": options.batch_size}
        sample = {key: getattr(config.sample, key) for key in _SCORED_SAMPLE_KEYS}
        return flatten({"validation": own | {"scorers": options.scorers}, "sample": sample if options.scorers else {}})

    if not (saved.config.validation.keeps_best or saved.follows_validation):
        return []
    lines = _differences(measure(saved.config), measure(current.config))
    lines += [line for line in _changed_settings(saved, current) if line.startswith(_OF_THE_MEASURE)]
    if _changed_data(saved.validation or {}, current.validation or {}):
        lines.append("the validation data differs")
    return lines


def changed_validation(saved: Identity, current: Identity) -> list[str]:
    """It changes nothing that is learned, but scores on different data cannot be compared."""
    before, now = (flatten({"validation": asdict(identity.config.validation)}) for identity in (saved, current))
    if saved.config.validation.batch_size is None:  # a sweep sets it for jobs that may be older than the key
        now["validation.batch_size"] = None
    if now["validation.max_samples"] is None and before["validation.max_samples"] == 256:  # its earlier default
        before["validation.max_samples"] = None
    lines = _differences(before | {"validation.every": 0}, now | {"validation.every": 0})
    if saved.validation is None:
        return lines
    if _changed_data(saved.validation, current.validation or {}):
        return lines or ["the validation data differs"]
    return [line for line in lines if line.startswith(("validation.metric", "validation.goal", "validation.patience"))]


def indented(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def check_frozen_weights(saved: Identity, bases: dict[str, BaseWeights]) -> None:
    """No flag overrides this: the checkpoint does not hold these weights, and the rest was trained against them."""
    for name, before in saved.bases.items():
        if name in bases and name not in saved.whole_models and bases[name].fingerprint != before.fingerprint:
            if folder := converted_folder(before.source):
                raise InputError(
                    f"This run trained with a copy of its file, and that {name} differs from the one at "
                    f"{bases[name].source}. Add pipeline.path={folder} pipeline.config_path=null. If that folder is "
                    "gone, see 'Runs of earlier versions' in the changelog."
                )
            raise InputError(
                f"The frozen {name} at {bases[name].source} is not the one that this run was trained with, "
                f"which came from {before.source}. Point pipeline.path or models.{name}.path at those weights, or "
                "start a new run from this one's weights with checkpoint.init_from."
            )


def check_base(saved: Identity, pipeline: Pipeline, *, allow_changes: bool) -> None:
    """For the commands that use a checkpoint with the files of its base, as they are now."""
    frozen = {name: spec for name, spec in pipeline.used_specs().items() if name not in saved.whole_models}
    check_frozen_weights(saved, {name: base_weights(spec, pipeline.config) for name, spec in frozen.items()})
    if not allow_changes and (lines := _changed_configs(saved, base_configs(pipeline))):
        raise InputError(
            f"The base model is not as it was in training:{indented(lines)}\n"
            f"Point pipeline.path at the files that it was trained with. To export or sample with these, add {ACCEPT}."
        )


def check_resumable(saved: Identity, current: Identity) -> list[str]:
    """Returns the changes that the user has allowed."""
    check_frozen_weights(saved, current.bases)
    if (lines := changes(saved, current)) and not current.config.checkpoint.allow_changes:
        place = current.config.checkpoint.dir
        keys = "output_dir and checkpoint.dir" if place else "output_dir"
        raise InputError(
            f"{place or current.config.output_dir} holds a run with other settings:{indented(lines)}\n"
            f"To continue it with these changes, add {ACCEPT}. For a new run, set another {keys}."
        )
    return lines


def encoder_identity(identity: Identity, model: str) -> str:
    """All of a run that a frozen model's output depends on, besides its input and its dtype."""
    own = {key: value for key, value in (identity.base_configs or {}).items() if key.startswith(f"{model}/")}
    options = identity.config.models[model]
    arguments = without_credentials(f"models.{model}.args", options.args)
    built_by = released_target(identity.config.pipeline._target_), arguments, *filter(None, [options.quantize])
    return f"{identity.bases[model].fingerprint} {built_by} {json.dumps(own, sort_keys=True)}"


def follow_checkpoint(specs: Mapping[str, ModelSpec], checkpoint: Folder, whole_models: Collection[str]) -> None:
    keys = stored_tensors(checkpoint)
    for model in whole_models:
        specs[model].follow_checkpoint({key.removeprefix(f"{model}.") for key in keys if key.startswith(f"{model}.")})

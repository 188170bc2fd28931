"""Finds the keys that have no effect on a run: those that other keys switch off or replace, or the task never reads."""

import copy
import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from trainer.config.checks import apply_device_defaults, auto_keys
from trainer.config.schema import Config
from trainer.fields import AUTO
from trainer.models.settings import MIRRORED, NEW_TOKENS, REST

if TYPE_CHECKING:
    from trainer.tasks.base import Task

_SWITCHES = {
    "data.bucket_step": "data.buckets",
    "data.max_aspect_ratio": "data.buckets",
    "data.fps": "data.frames",
    "data.keep_tags": "data.shuffle_tags",
    "data.weight": "data.sources",
    "data.rejected_path": "data.pairs",
    "data.rejected_column": "data.pairs",
    "checkpoint.pinned_staging": "checkpoint.asynchronous",
    "export.private": "export.push_to_hub",
    "wandb.entity": "wandb.project",
    "wandb.name": "wandb.project",
}
_CUDA_SWITCHES = ("backend.cudnn_benchmark", "backend.attention", "backend.cuda_graphs", "checkpoint.pinned_staging")
_FSDP2_KEYS = ("fsdp.reduce_once", "fsdp.prefetch", "fsdp.unit_params")
_ROLE_MODELS = {"denoiser": ("unet", "transformer"), "text_encoders": ("text_encoder",), "autoencoder": ("vae",)}
_MODEL_DEFAULTS = {
    **{f"fsdp.{key}": key for key in ("strategy", "offload", "activation_checkpointing", "compile")},
    "fsdp.wrap_policy": "wrap.policy",
    "fsdp.min_params": "wrap.min_params",
}
_GENERATION_KEYS = ("sample.steps", "sample.guidance")
_TRAINING_KEYS = ("lr", "optimizer", "schedule", "ema", "stop_at")


def unused_keys(task: "Task", typed: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each with its reason. Most count only if typed, since an experiment's file sets many in case they apply."""
    config = task.config
    chosen = [key for key in (*_CUDA_SWITCHES, "backend.memory_gb") if attrgetter(key)(config)]
    for key in dict.fromkeys([*typed, *chosen]):
        if (task.generates_images or config.validation.scorers) and key in _GENERATION_KEYS:
            continue
        if reason := why_unused(config, key) or task.why_unused(key):
            yield key, reason
    if config.data.cache == AUTO and not task.is_built_in:  # its default is null until the run opens
        yield "data.cache=auto", "it never caches for a task of your own. Set data.cache=true if the task allows that"


def why_unused(config: Config, key: str) -> str | None:
    """Under any task."""
    section, _, rest = key.partition(".")
    if section == "models":
        return _why_model_ignores(config, *rest.partition(".")[::2])
    is_scored = config.validation.scorers and rest in ("negative_prompt", "true_cfg", "guidance_2", "size", "frames")
    if section == "sample" and rest != "every" and not (config.sample.every or is_scored):
        return "sample.every is 0"
    if section == "roles" and not any(name.startswith(_ROLE_MODELS.get(rest, "")) for name in config.models):
        return "no model of this pipeline has that role"
    if key in _SWITCHES and not attrgetter(_SWITCHES[key])(config):
        return f"{_SWITCHES[key]} is not set"
    for reason, *keys in (*_switched_off_by_job(config), *_switched_off_by_layout(config)):
        if key in keys:
            return reason
    return _why_replaced(config, key)


def _switched_off_by_job(config: Config) -> Iterator[tuple[str, ...]]:
    """Each reason, followed by the keys that it applies to."""
    if config.pipeline.few_step:
        yield "a few-step student samples without guidance", "sample.negative_prompt", "sample.true_cfg"
    if NEW_TOKENS in config.models and config.models[NEW_TOKENS].path:
        yield f"the tokens start from models.{NEW_TOKENS}.path", "pipeline.token_init", "pipeline.token_vectors"
    if not (config.validation.path or config.validation.fraction):
        yield "nothing is held out", "validation.max_samples", "validation.batch_size"
    schedules = [config.schedule_for(name) for name in config.trained_models]
    if all(schedule._target_ for schedule in schedules):
        yield "the schedule has a _target_", "schedule.name", "schedule.final_ratio"
    if all(schedule.name == "constant" or schedule._target_ for schedule in schedules):
        yield "the schedule is constant", "schedule.final_ratio"
    if (config.profile or 0) > (config.train.steps or math.inf):
        yield "the run ends before that step", "profile"
    if config.data.cache is False:
        yield "data.cache is false", "data.cache_megabytes"
    if not config.ema_decays:
        yield "no model has an EMA", "export.ema"
    if not config.add_on_models:
        yield "no model's mode is lora, and there are no new tokens", "export.every_checkpoint"
    if not any(model.mode == "lora" for model in config.models.values()):
        yield "no model's mode is lora", "export.merge_lora"


def _switched_off_by_layout(config: Config) -> Iterator[tuple[str, ...]]:
    models, backend = config.models.values(), config.backend.name
    if not any((model.dtype or config.precision.compute) in ("fp16", AUTO) for model in models):
        yield "nothing computes in fp16", "precision.initial_scale", "precision.growth_interval"
    if not any(model.strategy == "hybrid" for model in models):
        yield "no model's strategy is hybrid", "fsdp.group_size"
    if config.fsdp.engine != "fsdp2" or backend == "xla":
        yield "it is a setting of the FSDP2 engine", *_FSDP2_KEYS
        if config.backend.tune:
            yield "only the FSDP2 engine is tuned", "backend.tune"
    if all(model.strategy == "replicate" and not model.offload for model in models):
        yield "no model is sharded", *_FSDP2_KEYS
    if not any(model.wrap.policy == "layer" and not model.wrap.classes for model in models):
        yield "no model is wrapped by its default layers", "fsdp.unit_params"
    if not any(model.wrap.policy == "size" for model in models):
        yield "no model's wrap policy is size", "fsdp.min_params"
    if backend == "xla":
        yield "XLA's compiler chooses how gradients are reduced", "precision.reduce"
    if backend in ("cpu", "xla"):
        yield "it is a setting of CUDA", "backend.tf32", *(key for key in _CUDA_SWITCHES if attrgetter(key)(config))
    if backend in ("cuda", "xla"):
        yield "it is a setting of CPU ranks", "backend.shared_memory"
    if config.backend.memory_gb and not auto_keys(apply_device_defaults(copy.deepcopy(config), backend)):
        yield "neither train.micro_batch_size nor fsdp.strategy is auto", "backend.memory_gb"


def _why_model_ignores(config: Config, name: str, option: str) -> str | None:
    model = config.models.get(name)
    if not model:
        return None
    if model.ema_of:
        is_its_own = option == "ema" or not option.startswith((*MIRRORED, *_TRAINING_KEYS))
        return None if is_its_own else f"{name} follows {model.ema_of}"
    if option.startswith((*_TRAINING_KEYS, "parts")) and not model.trained:
        return f"{name} is frozen"
    if option.startswith("helper_lora.") and not model.helper_lora.path:
        return f"{name} has no helper_lora.path"
    if option.startswith("lora.") and model.mode != "lora":
        return f"the mode of {name} is {model.mode}"
    if option in ("schedule.name", "schedule.final_ratio") and config.schedule_for(name)._target_:
        return "the schedule has a _target_"
    if option == "schedule.final_ratio" and config.schedule_for(name).name == "constant":
        return "the schedule is constant"
    if option == "recomputed_blocks" and not model.recomputes:
        return f"models.{name}.activation_checkpointing is false"
    if option == "resident_blocks" and not model.offload:
        return f"models.{name}.offload is not true"
    if option == "resident_blocks" and model.mode == "train":
        return f"{name} is trained whole, and only frozen weights are streamed"
    uses_classes = model.wrap.policy == "layer" or model.recomputes or model.compile
    if (option == "wrap.classes" and not uses_classes) or (option == "wrap.min_params" and model.wrap.policy != "size"):
        return f"the wrap policy of {name} is {model.wrap.policy}"
    return None


def _why_replaced(config: Config, key: str) -> str | None:
    """Of a key that is only the default of the models' own."""
    section, _, rest = key.partition(".")
    option, trained = rest.partition(".")[0], config.trained_models
    if section == "optimizer" and rest in ("name", "betas", "eps", "weight_decay", "momentum"):
        if rest == "name" and config.optimizer._target_:
            return "optimizer._target_ is set"
        if all(rest in config.optimizer_for(name).args for name in trained):
            return f"optimizer.args.{rest} is set"
    if section == "optimizer" and option == "args":
        is_taken = any(config.optimizer.args.keys() <= config.optimizer_for(name).args.keys() for name in trained)
        return None if is_taken else "every trained model has another optimizer"
    if section == "schedule" and option == "args":
        is_taken = any(config.schedule_for(name)._target_ == config.schedule._target_ for name in trained)
        return None if is_taken else "every trained model has another schedule"
    if section in ("optimizer", "schedule") and option:
        taken = [getattr(getattr(config, f"{section}_for")(name), option) for name in trained]
    elif key in _MODEL_DEFAULTS:
        taken = [attrgetter(_MODEL_DEFAULTS[key])(model) for model in config.models.values()]
    elif section == "roles" and option:
        taken = [model.parts[REST].mode if REST in model.parts else model.mode for model in config.models.values()]
    elif key == "precision.compute":
        taken = [model.dtype or config.precision.compute for model in config.models.values()]
    else:
        return None
    value = attrgetter(key)(config)
    return None if value is None or value in taken else "each model that it applies to has a setting of its own"

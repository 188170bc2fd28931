"""Checks of values, alone and across keys, that need neither torch nor a model."""

import importlib.util
import math
import operator
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from trainer.config.copies import MIRRORED, check_copies
from trainer.config.optimizer_rules import LEAST_PRODIGY_LR, PRESET_OPTIONS, XLA_PRESETS, check_support, replaces_lr
from trainer.config.schema import AUTO, NEW_TOKENS, Config, OptimizerConfig, flatten
from trainer.config.urls import check_url_setting, refuse_remote_output
from trainer.errors import InputError, suggest

_LIMITS = {"least": (operator.ge, "at least"), "above": (operator.gt, "above"), "most": (operator.le, "at most")}
_SWITCHES = {
    "data.bucket_step": "data.buckets",
    "data.max_aspect_ratio": "data.buckets",
    "data.keep_tags": "data.shuffle_tags",
    "data.weight": "data.sources",
    "data.rejected_path": "data.pairs",
    "data.rejected_column": "data.pairs",
    "checkpoint.pinned_staging": "checkpoint.asynchronous",
    "wandb.entity": "wandb.project",
    "wandb.name": "wandb.project",
}
CUDA_SWITCHES = ("backend.cudnn_benchmark", "backend.attention", "backend.cuda_graphs", "checkpoint.pinned_staging")
_ROLE_MODELS = {"denoiser": ("unet", "transformer"), "text_encoders": ("text_encoder",), "autoencoder": ("vae",)}
_TRAINING_KEYS = ("lr", "optimizer", "schedule", "ema", "stop_at")


def check_fields(section: Any, prefix: str = "") -> None:
    """Holds each field of a dataclass to the choices or limits in its metadata."""
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if "auto" in field.metadata and type(value) is not int:
            if value not in (AUTO, field.default):
                raise InputError(f"{key}={value} is not valid: it must be a whole number or auto.")
        elif "switch" in field.metadata:
            if value not in (True, False, AUTO, field.default):
                raise InputError(f"{key}={value} is not valid: it must be true, false or auto.")
        elif is_dataclass(value):
            check_fields(value, f"{key}.")
        elif isinstance(value, dict):
            for name, item in value.items():
                if is_dataclass(item):
                    check_fields(item, f"{key}.{name}.")
        elif value is not None:
            if "choices" in field.metadata and value not in field.metadata["choices"]:
                raise InputError(f"{key}={value} is not valid. {suggest(value, field.metadata['choices'])}")
            for limit, (holds, words) in _LIMITS.items():
                if limit in field.metadata and not (math.isfinite(value) and holds(value, field.metadata[limit])):
                    raise InputError(f"{key}={value} is not valid: it must be {words} {field.metadata[limit]}.")


def check_config(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        check_url_setting(key, value)
    check_fields(config)
    if not config.output_dir:
        raise InputError("output_dir is empty.")
    refuse_remote_output(config.output_dir)
    if config.train.steps is None and config.train.epochs is None:
        raise InputError("Set train.steps or train.epochs.")
    _check_data(config)
    check_copies(config)
    if not config.trained_models:
        raise InputError(f"Every model is frozen. Set models.<name>.mode=train for one of: {', '.join(config.models)}.")
    if config.sample.prompts == []:
        raise InputError(
            "sample.prompts is empty. Set sample.every=0 for no samples, or null for captions of the data."
        )
    for name, model in config.models.items():
        if model.wrap.classes == []:
            raise InputError(f"models.{name}.wrap.classes is empty. Use models.{name}.wrap.policy=whole for one unit.")
        if model.quantize and model.mode == "train":
            raise InputError(
                f"models.{name}.quantize applies to frozen weights. Set models.{name}.mode=lora or frozen."
            )
        if model.quantize and not importlib.util.find_spec("torchao"):
            raise InputError(f"models.{name}.quantize needs this package's `torchao` extra: pip install torchao")
        if model.lora.targets == []:
            raise InputError(f"models.{name}.lora.targets is empty.")
        for layer, size in model.lora.layers.items():
            if not (len(size) == 2 and size[0] >= 1 and size[1] > 0):
                raise InputError(f"models.{name}.lora.layers: {layer} needs [rank, alpha], both above 0.")
        for label, part in model.parts.items():
            if not (part.match and all(part.match)):
                raise InputError(f"models.{name}.parts.{label}.match is empty. Give it patterns of module paths.")
            if not (part.mode or part.lr or part.weight_decay is not None):
                raise InputError(f"models.{name}.parts.{label} changes nothing. Set its mode, lr or weight_decay.")
        if not (isinstance(model.ema, int | float | None) and 0 <= model.ema_decay < 1):
            raise InputError(f"models.{name}.ema={model.ema} is not valid: it must be true, false or a decay below 1.")
    _check_engine(config)
    if config.backend.name == "xla":
        check_for_xla(config)
    for name in config.trained_models:
        if config.models[name].lr is None:
            raise InputError(f"models.{name}.lr is not set.")
        _check_optimizer(name, config.optimizer_for(name))
        check_support(config, name)


def _check_engine(config: Config) -> None:
    if config.fsdp.engine == "fsdp2" and not config.fsdp.use_orig_params:
        raise InputError(
            "fsdp.use_orig_params=false needs fsdp.engine=fsdp1: FSDP2 always keeps the original parameters."
        )
    for name, model in config.models.items() if config.fsdp.engine == "fsdp1" else ():
        if model.offload:
            raise InputError(
                f"models.{name}.offload needs fsdp.engine=fsdp2: FSDP1 cannot accumulate offloaded gradients."
            )
        if model.quantize:
            raise InputError(f"models.{name}.quantize needs fsdp.engine=fsdp2.")
        if model.find_unused_parameters:
            raise InputError(f"models.{name}.find_unused_parameters needs fsdp.engine=fsdp2.")
        if model.compile:
            raise InputError(f"models.{name}.compile needs fsdp.engine=fsdp2.")
    if config.fsdp.engine == "fsdp1" and config.backend.cuda_graphs:
        raise InputError("backend.cuda_graphs needs fsdp.engine=fsdp2.")
    if config.fsdp.engine == "fsdp1" and config.backend.tune is True:
        raise InputError("backend.tune=true needs fsdp.engine=fsdp2.")
    for key in auto_keys(config) if config.fsdp.engine == "fsdp1" else ():
        raise InputError(f"{key}=auto needs fsdp.engine=fsdp2, whose memory it estimates.")


def check_for_xla(config: Config) -> None:
    if config.fsdp.engine == "fsdp1":
        raise InputError("fsdp.engine=fsdp1 does not apply to backend=xla, which shards through its compiler.")
    for name, model in config.models.items():
        refusals = {
            f"fp16 (for {name})": ((model.dtype or config.precision.compute) == "fp16", "TPUs have no fp16; use bf16"),
            "precision.master=bf16": (
                config.precision.master == "bf16",
                "it has no stochastic rounding, without which most updates are lost; use precision.master=fp32",
            ),
            f"models.{name}.offload": (model.offload, "XLA keeps every tensor on the device"),
            f"models.{name}.quantize": (model.quantize, "it needs the FSDP2 engine"),
            f"models.{name}.compile": (model.compile, "XLA compiles every step already"),
            "backend.channels_last": (config.backend.channels_last, "XLA's compiler chooses the layouts"),
            "backend.tune=true": (config.backend.tune is True, "XLA's compiler chooses the kernels"),
            **{f"{key}=auto": (True, "it estimates FSDP2's memory") for key in auto_keys(config)},
            f"optimizer._target_ (for {name})": (
                model.trained and config.optimizer_for(name)._target_,
                "its state cannot be sharded before the first step; use adamw, adam or sgd",
            ),
            f"optimizer={config.optimizer_for(name).name} (for {name})": (
                model.trained and config.optimizer_for(name).name not in XLA_PRESETS,
                "its state cannot be sharded before the first step; use adamw, adam or sgd",
            ),
        }
        for setting, (is_set, reason) in refusals.items():
            if is_set:
                raise InputError(f"{setting} does not work with backend=xla: {reason}.")


def _check_data(config: Config) -> None:
    data, validation = config.data, config.validation
    for name in (name for name, source in data.sources.items() if not source.path):
        raise InputError(f"data.sources.{name}.path is not set.")
    try:
        b"a".decode(data.encoding or "utf-8", "replace")
    except LookupError:
        raise InputError(f"data.encoding={data.encoding} is not an encoding. Western Windows uses cp1252.") from None
    sides = data.resolutions
    if sides is not None and not (sides and min(sides) > 0 and len(set(sides)) == len(sides)):
        raise InputError(f"data.resolutions={sides} must list different sizes above 0, such as [512,768].")
    if [data.mask == "alpha", bool(data.mask_path), bool(data.mask_column)].count(True) > 1:
        raise InputError("Set only one of data.mask=alpha, data.mask_path and data.mask_column.")
    if validation.path and validation.fraction:
        raise InputError("Set validation.path or validation.fraction, not both.")
    if validation.every and not (validation.path or validation.fraction):
        raise InputError("validation.every needs data to validate on. Set validation.path or validation.fraction.")


def _check_optimizer(model: str, optimizer: OptimizerConfig) -> None:
    betas = optimizer.betas
    if optimizer._target_:
        return
    if betas is not None and not (len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
        raise InputError(f"optimizer.betas={betas} (for {model}) must be two numbers from 0 to below 1.")
    takes = PRESET_OPTIONS[str(optimizer.name)]
    for option in ("betas", "eps", "momentum"):
        if getattr(optimizer, option) is not None and option not in takes:
            raise InputError(
                f"optimizer.{option} does not apply to {optimizer.name}, the optimizer of {model}. "
                f"It takes: {', '.join(sorted(takes))}."
            )


def auto_keys(config: Config) -> list[str]:
    """The keys of the layout that are `auto`, which an estimate of the run then chooses."""
    values = {"train.micro_batch_size": config.train.micro_batch_size, "data.cache": config.data.cache}
    values |= {f"models.{name}.strategy": model.strategy for name, model in config.models.items()}
    return [key for key, value in values.items() if value == AUTO]


def apply_device_defaults(config: Config, backend: str) -> Config:
    """Fills in the keys of the layout that are null. A `backend` that is still `auto` counts as a GPU."""
    on_gpu = backend in ("cuda", AUTO) and config.fsdp.engine == "fsdp2"
    if on_gpu and config.train.micro_batch_size is None:
        config.train.micro_batch_size = AUTO
    if config.data.cache is None:
        config.data.cache = AUTO if on_gpu else False
    for model in config.models.values():
        model.strategy = model.strategy or (AUTO if on_gpu else "full")
    return config


def why_unused(config: Config, key: str) -> str | None:
    section, _, rest = key.partition(".")
    if section == "sample" and rest != "every" and not config.sample.every:
        return "sample.every is 0"
    if key in ("sample.negative_prompt", "sample.true_cfg") and config.pipeline.few_step:
        return "a few-step student samples without guidance"
    if (switch := _SWITCHES.get(key)) and not operator.attrgetter(switch)(config):
        return f"{switch} is not set"
    tokens = config.models.get(NEW_TOKENS)
    if key in ("pipeline.token_init", "pipeline.token_vectors") and tokens and tokens.path:
        return f"the tokens start from models.{NEW_TOKENS}.path"
    if key == "validation.max_samples" and not (config.validation.path or config.validation.fraction):
        return "nothing is held out"
    if key == "schedule.final_ratio" and {config.schedule_for(n).name for n in config.trained_models} == {"constant"}:
        return "the schedule is constant"
    if key in ("precision.initial_scale", "precision.growth_interval"):
        dtypes = {model.dtype or config.precision.compute for model in config.models.values()}
        return None if dtypes & {"fp16", "auto"} else "nothing computes in fp16"
    models = config.models.values()
    if key == "fsdp.group_size" and not any(model.strategy == "hybrid" for model in models):
        return "no model's strategy is hybrid"
    if key in ("fsdp.reduce_once", "fsdp.prefetch", "fsdp.unit_params"):
        if config.fsdp.engine == "fsdp1" or config.backend.name == "xla":
            return "it is a setting of the FSDP2 engine"
        if all(model.strategy == "replicate" and not model.offload for model in models):
            return "no model is sharded"
    if key == "fsdp.unit_params" and not any(m.wrap.policy == "layer" and not m.wrap.classes for m in models):
        return "no model is wrapped by its default layers"
    if key == "precision.reduce" and config.backend.name == "xla":
        return "XLA's compiler chooses how gradients are reduced"
    if key == "backend.tf32" and config.backend.name in ("cpu", "xla"):
        return "it is a setting of CUDA"
    if key == "backend.shared_memory" and config.backend.name in ("cuda", "xla"):
        return "it is a setting of CPU ranks"
    if section == "roles" and not any(name.startswith(_ROLE_MODELS.get(rest, "")) for name in config.models):
        return "no model of this pipeline has that role"
    if key == "profile" and (config.profile or 0) > (config.train.steps or math.inf):
        return "the run ends before that step"
    if key == "fsdp.min_params" and not any(model.wrap.policy == "size" for model in models):
        return "no model's wrap policy is size"
    if key == "export.ema" and not config.ema_decays:
        return "no model has an EMA"
    if key == "export.every_checkpoint" and not config.add_on_models:
        return "no model's mode is lora, and there are no new tokens"
    if key == "export.merge_lora" and not any(model.mode == "lora" for model in models):
        return "no model's mode is lora"
    name, _, option = rest.partition(".")
    if section != "models" or name not in config.models:
        return None
    model = config.models[name]
    if model.ema_of:
        is_its_own = option == "ema" or not option.startswith((*MIRRORED, *_TRAINING_KEYS))
        return None if is_its_own else f"{name} follows {model.ema_of}"
    if option.startswith((*_TRAINING_KEYS, "parts")) and not model.trained:
        return f"{name} is frozen"
    if option == "lr" and replaces_lr(config, name):
        return f"Prodigy finds the step size itself, and takes a rate below {LEAST_PRODIGY_LR} as 1"
    if option.startswith("lora.") and model.mode != "lora":
        return f"the mode of {name} is {model.mode}"
    if option == "schedule.final_ratio" and config.schedule_for(name).name == "constant":
        return "the schedule is constant"
    if option == "recomputed_blocks" and not model.recomputes:
        return f"models.{name}.activation_checkpointing is false"
    uses_classes = model.wrap.policy == "layer" or model.recomputes or model.compile
    if (option == "wrap.classes" and not uses_classes) or (option == "wrap.min_params" and model.wrap.policy != "size"):
        return f"the wrap policy of {name} is {model.wrap.policy}"
    return None

"""Checks across keys, that need neither torch nor a model."""

import importlib.util
import math
import operator
from dataclasses import asdict

from trainer.config.copies import MIRRORED, check_copies
from trainer.config.optimizer_rules import XLA_PRESETS, check_support
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.fields import AUTO, flatten
from trainer.models.settings import NEW_TOKENS, REST
from trainer.storage.urls import check_url_setting, refuse_remote_output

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
_MODEL_DEFAULTS = {
    **{f"fsdp.{key}": key for key in ("strategy", "offload", "activation_checkpointing", "compile")},
    "fsdp.wrap_policy": "wrap.policy",
    "fsdp.min_params": "wrap.min_params",
}
_TRAINING_KEYS = ("lr", "optimizer", "schedule", "ema", "stop_at")


def check_config(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        check_url_setting(key, value)
    refuse_remote_output(config.output_dir)
    if config.train.steps is None and config.train.epochs is None:
        raise InputError("Set train.steps or train.epochs.")
    _check_data(config)
    check_copies(config)
    if not config.trained_models:
        raise InputError(f"Every model is frozen. Set models.<name>.mode=train for one of: {', '.join(config.models)}.")
    for name, model in config.models.items():
        if model.quantize and model.mode == "train":
            raise InputError(
                f"models.{name}.quantize applies to frozen weights. Set models.{name}.mode=lora or frozen."
            )
        if model.quantize and not importlib.util.find_spec("torchao"):
            raise InputError(f"models.{name}.quantize needs this package's `torchao` extra: pip install torchao")
        for label, part in model.parts.items():
            if not (part.mode or part.lr or part.weight_decay is not None):
                raise InputError(f"models.{name}.parts.{label} changes nothing. Set its mode, lr or weight_decay.")
    _check_engine(config)
    if config.backend.name == "xla":
        check_for_xla(config)
    for name in config.trained_models:
        if config.models[name].lr is None:
            raise InputError(f"models.{name}.lr is not set.")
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
    except (LookupError, ValueError):
        raise InputError(f"data.encoding={data.encoding} is not an encoding. Western Windows uses cp1252.") from None
    sides = data.resolutions
    if sides and len(set(sides)) < len(sides):
        raise InputError(f"data.resolutions={sides} must list different sizes, such as [512,768].")
    if [data.mask == "alpha", bool(data.mask_path), bool(data.mask_column)].count(True) > 1:
        raise InputError("Set only one of data.mask=alpha, data.mask_path and data.mask_column.")
    if validation.path and validation.fraction:
        raise InputError("Set validation.path or validation.fraction, not both.")
    if validation.every and not (validation.path or validation.fraction):
        raise InputError("validation.every needs data to validate on. Set validation.path or validation.fraction.")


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
    if section in ("optimizer", "schedule") and option:
        taken = [getattr(getattr(config, f"{section}_for")(name), option) for name in trained]
    elif key in _MODEL_DEFAULTS:
        taken = [operator.attrgetter(_MODEL_DEFAULTS[key])(model) for model in config.models.values()]
    elif section == "roles" and option:
        taken = [model.parts[REST].mode if REST in model.parts else model.mode for model in config.models.values()]
    elif key == "precision.compute":
        taken = [model.dtype or config.precision.compute for model in config.models.values()]
    else:
        return None
    value = operator.attrgetter(key)(config)
    return None if value is None or value in taken else "each model that it applies to has a setting of its own"


def why_unused(config: Config, key: str) -> str | None:
    return _why_switched_off(config, key) or _why_replaced(config, key)


def _why_switched_off(config: Config, key: str) -> str | None:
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
    is_fsdp2 = config.fsdp.engine == "fsdp2" and config.backend.name != "xla"
    if key == "fsdp.group_size" and not any(model.strategy == "hybrid" for model in models):
        return "no model's strategy is hybrid"
    if key in ("fsdp.reduce_once", "fsdp.prefetch", "fsdp.unit_params"):
        if not is_fsdp2:
            return "it is a setting of the FSDP2 engine"
        if all(model.strategy == "replicate" and not model.offload for model in models):
            return "no model is sharded"
    if key == "fsdp.unit_params" and not any(m.wrap.policy == "layer" and not m.wrap.classes for m in models):
        return "no model is wrapped by its default layers"
    if key == "backend.tune" and config.backend.tune and not is_fsdp2:
        return "only the FSDP2 engine is tuned"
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

"""What is checked with neither torch nor a model: rules across keys, and the section that a `_target_` class takes."""

import copy
import importlib.util
import re
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.optimizer_rules import XLA_PRESETS, check_for_fsdp1, check_step_in_backward
from trainer.config.schema import Config, ValidationConfig
from trainer.errors import InputError, suggest
from trainer.fields import AUTO, checked, find_class, flatten
from trainer.models.settings import check_copies, mirror_averages
from trainer.redaction import map_text
from trainer.storage.urls import check_url_setting, refuse_remote_output
from trainer.tasks.callback import Callback

Layout = dict[str, Any]
"""Config keys and their values."""
MICRO_BATCH = "train.micro_batch_size"
T = TypeVar("T")


def _holder(config: Config, key: str) -> tuple[Any, str]:
    if "." not in key:
        return config, key
    section, *_, leaf = parts = key.split(".")
    return config.models[parts[1]] if section == "models" else getattr(config, section), leaf


def value_of(config: Config, key: str) -> Any:
    return getattr(*_holder(config, key))


def apply_layout(config: Config, layout: Layout) -> Config:
    for key, value in layout.items():
        setattr(*_holder(config, key), value)
    mirror_averages(config.models)
    return config


def with_layout(config: Config, layout: Layout) -> Config:
    return apply_layout(copy.deepcopy(config), layout)


def as_overrides(layout: Layout) -> list[str]:
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in layout.items()]


def check_config(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        check_url_setting(key, value)
    refuse_remote_output(config.output_dir)
    if config.train.steps is None and config.train.epochs is None:
        raise InputError("Set train.steps or train.epochs.")
    _check_data(config)
    _check_validation(config.validation)
    _check_extensions(config)
    check_copies(config.models)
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
    if config.train.step_in_backward:
        check_step_in_backward(config)
    if config.backend.name == "xla":
        check_for_xla(config)
    for name in config.trained_models:
        if config.models[name].lr is None:
            raise InputError(f"models.{name}.lr is not set.")
        if config.fsdp.engine == "fsdp1":
            check_for_fsdp1(config, name)


def _check_engine(config: Config) -> None:
    if config.fsdp.engine == "fsdp2":
        if not config.fsdp.use_orig_params:
            reason = "FSDP2 always keeps the original parameters"
            raise InputError(f"fsdp.use_orig_params=false needs fsdp.engine=fsdp1: {reason}.")
        return
    for name, model in config.models.items():
        for option in ("offload", "quantize", "find_unused_parameters", "compile"):
            if getattr(model, option):
                reason = ": FSDP1 cannot accumulate offloaded gradients" if option == "offload" else ""
                raise InputError(f"models.{name}.{option} needs fsdp.engine=fsdp2{reason}.")
    if config.context_parallel > 1:
        raise InputError("context_parallel needs fsdp.engine=fsdp2.")
    if config.backend.cuda_graphs:
        raise InputError("backend.cuda_graphs needs fsdp.engine=fsdp2.")
    if config.backend.tune is True:
        raise InputError("backend.tune=true needs fsdp.engine=fsdp2.")
    for key in auto_keys(config):
        raise InputError(f"{key}=auto needs fsdp.engine=fsdp2, whose memory it estimates.")


def check_for_xla(config: Config) -> None:
    def refuse(setting: str, is_set: object, reason: str) -> None:
        if is_set:
            raise InputError(f"{setting} does not work with backend=xla: {reason}.")

    if config.fsdp.engine == "fsdp1":
        raise InputError("fsdp.engine=fsdp1 does not apply to backend=xla, which shards through its compiler.")
    reason = "it has no stochastic rounding, without which most updates are lost; use precision.master=fp32"
    refuse("precision.master=bf16", config.precision.master == "bf16", reason)
    refuse("backend.channels_last", config.backend.channels_last, "XLA's compiler chooses the layouts")
    refuse("context_parallel", config.context_parallel > 1, "it needs the FSDP2 engine")
    refuse("backend.tune=true", config.backend.tune is True, "XLA's compiler chooses the kernels")
    for key in auto_keys(config):
        refuse(f"{key}=auto", True, "it estimates FSDP2's memory")
    for name, model in config.models.items():
        refuse(f"fp16 (for {name})", (model.dtype or config.precision.compute) == "fp16", "TPUs have no fp16; use bf16")
        refuse(f"models.{name}.offload", model.offload, "XLA keeps every tensor on the device")
        refuse(f"models.{name}.quantize", model.quantize, "it needs the FSDP2 engine")
        refuse(f"models.{name}.compile", model.compile, "XLA compiles every step already")
    for name in config.trained_models:
        optimizer = config.optimizer_for(name)
        reason = "its state cannot be sharded before the first step; use adamw, adam or sgd"
        refuse(f"optimizer._target_ (for {name})", optimizer._target_, reason)
        refuse(f"optimizer={optimizer.name} (for {name})", optimizer.name not in XLA_PRESETS, reason)


def _check_data(config: Config) -> None:
    data = config.data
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


def _check_validation(validation: ValidationConfig) -> None:
    if validation.path and validation.fraction:
        raise InputError("Set validation.path or validation.fraction, not both.")
    for key in ("every", "metric", "patience", "scorers"):
        if getattr(validation, key) and not (validation.path or validation.fraction):
            raise InputError(f"validation.{key} needs data to validate on. Set validation.path or validation.fraction.")
    if validation.patience and not validation.every:
        raise InputError("validation.patience counts validations, and there is only one. Set validation.every.")
    if validation.goal and not validation.keeps_best:
        raise InputError("validation.goal needs a validation.metric.")
    if validation.metric and not (validation.goal or validation.usual_goal):
        raise InputError(f"validation.metric={validation.metric} needs validation.goal=min or validation.goal=max.")


def _check_extensions(config: Config) -> None:
    for name, section in config.callbacks.items():
        if not (isinstance(section, dict) and isinstance(section.get("_target_"), str)):
            raise InputError(f"callbacks.{name} needs a class: +callbacks.{name}._target_=module.Class")
    if (repository := config.export.push_to_hub) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise InputError(f"export.push_to_hub={repository} must name a repository, such as owner/name.")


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


def _escaped(text: str) -> str:
    """The config is resolved. Resolving it again would let a checkpoint read the environment, or call any resolver."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def instantiate(key: str, section: dict[str, Any], base: type[T]) -> T:
    """Builds the dataclass that a section names, holding the section to the class's fields, types and limits."""
    kind: Any = find_class(f"{key}._target_", section.get("_target_", ""), base)
    if not is_dataclass(kind):
        raise InputError(
            f"{key}._target_={section['_target_']} must be a dataclass, whose fields are the {key}.* keys."
        )
    options = {name: map_text(value, _escaped) for name, value in section.items() if name != "_target_"}
    valid = [field.name for field in fields(kind)]
    for name in options.keys() - valid:
        raise InputError(f"Unknown key '{key}.{name}'. {suggest(name, valid) if valid else 'The class has no fields.'}")
    try:
        built: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), checked(key, options, kind)))
    except OmegaConfBaseException as error:
        raise InputError(f"{key}.{error.full_key}: {str(error).splitlines()[0]}") from None
    return built


def build_callbacks(config: Config) -> dict[str, Callback]:
    return {name: instantiate(f"callbacks.{name}", section, Callback) for name, section in config.callbacks.items()}

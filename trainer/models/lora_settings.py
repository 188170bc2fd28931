"""The fields of PEFT's `LoraConfig` that come with a LoRA file. Each is obeyed, changes nothing, or is refused."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.models import internals
from trainer.models.weights import read_json

PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
DIFFUSERS_SETTINGS = "lora_adapter_metadata"

Settings = Mapping[str, Any]

_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_OBEYED = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", *_TARGETING)
_OF_TRAINED_WEIGHTS = ("bias", "modules_to_save", "ensure_weight_tying")
"""The file holds the tensors that these stand for."""
_WITHOUT_EFFECT = (
    *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config"),  # of the run that trained it
    "fan_in_fan_out",  # PEFT goes by the layer's class
    *("megatron_core", "qalora_group_size"),  # each of the rest is read only under a field that is refused
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_ALLOWED_VALUES = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other initialisations, such as PiSSA, OLoRA and LoftQ, also change the base."""
_PEFT_DEFAULT_ALPHA = 8


def read_settings(file: Path, metadata: Mapping[str, str], *, is_peft_file: bool) -> dict[str, Settings]:
    """By the prefix of the layers that they are for."""
    beside = file.with_name(PEFT_CONFIG)
    if is_peft_file:
        return dict.fromkeys((PEFT_PREFIX, ""), read_json(beside))
    if beside.is_file() and DIFFUSERS_SETTINGS not in metadata:
        return {PEFT_PREFIX: read_json(beside)}
    try:
        fields = dict(json.loads(metadata.get(DIFFUSERS_SETTINGS, "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read the {DIFFUSERS_SETTINGS} of {file}: {error}") from None
    settings: dict[str, Any] = {}
    for key, value in fields.items():
        model, dot, field = key.rpartition(".")
        settings.setdefault(model + dot, {})[field] = value
    return settings


def check_fields(file: Path, settings: Settings) -> None:
    """PEFT's options are off when they are empty, so a field of a later release passes only then."""
    for field, value in settings.items():
        is_known = field in (*_OBEYED, *_OF_TRAINED_WEIGHTS, *_WITHOUT_EFFECT)
        if value and not is_known and value not in _ALLOWED_VALUES.get(field, ()):
            raise InputError(
                f"The config of {file} sets {field}={value}, and only a plain LoRA on an unchanged base can be "
                "trained on. Merge it into its base first, with PEFT's merge_and_unload."
            )


def stated_alpha(file: Path, settings: Settings, spellings: Sequence[str], rank: int) -> float:
    """Of the layer that has these names. Without settings, a change is not scaled."""
    if not settings:
        return rank
    try:
        if not any(_is_target(settings, name) for name in spellings):
            raise InputError(f"{file} adapts {spellings[0]}, which is not among the target_modules of its config.")
        stated_rank = _by_pattern(settings.get("rank_pattern"), spellings, settings.get("r", rank))
        if stated_rank != rank:
            raise InputError(
                f"{file}: {spellings[0]} has rank {rank}, where r and rank_pattern of its config give {stated_rank}."
            )
        alpha = _by_pattern(settings.get("alpha_pattern"), spellings, settings.get("lora_alpha", _PEFT_DEFAULT_ALPHA))
        return float(alpha) * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"The config of {file} has a bad value in one of {', '.join(_OBEYED)}: {error}") from None


def _by_pattern(values: Mapping[str, Any] | None, spellings: Sequence[str], default: Any) -> Any:
    values = values or {}
    keys = (internals.matching_pattern(values, name) for name in spellings)
    return next((values[key] for key in keys if key in values), default)


def _is_target(settings: Settings, layer: str) -> bool:
    if settings.get("target_modules") in (None, "all-linear"):
        return True
    return internals.is_lora_target({key: settings.get(key) for key in _TARGETING}, layer)

"""What each preset optimizer takes, where it runs, and what a learning rate means to it."""

from trainer.config.schema import Config
from trainer.errors import InputError

_ADAM_OPTIONS = {"betas", "eps", "weight_decay"}
PRESET_OPTIONS = {
    "adamw": _ADAM_OPTIONS,
    "adam": _ADAM_OPTIONS,
    "sgd": {"momentum", "weight_decay"},
    "adafactor": {"eps", "weight_decay"},
    "prodigy": _ADAM_OPTIONS,
    "muon": _ADAM_OPTIONS | {"momentum"},
    "schedule_free": _ADAM_OPTIONS,
    "adamw8bit": _ADAM_OPTIONS,
}
XLA_PRESETS = ("adamw", "adam", "sgd")
FSDP1_PRESETS = (*XLA_PRESETS, "schedule_free")
LEAST_PRODIGY_LR = 0.01
"""Prodigy's rate multiplies the step size that it finds. Anything below this was meant for AdamW."""


def has_own_groups(config: Config, model: str) -> bool:
    return any(part.lr is not None or part.weight_decay is not None for part in config.models[model].parts.values())


def optimizer_settings(config: Config, model: str) -> tuple[object, ...]:
    """All that the config puts into the parameter groups of a model."""
    return config.optimizer_for(model), config.models[model].lr, config.models[model].parts


def check_support(config: Config, model: str) -> None:
    optimizer, is_fsdp1 = config.optimizer_for(model), config.fsdp.engine == "fsdp1"
    if is_fsdp1 and not config.fsdp.use_orig_params and has_own_groups(config, model):
        raise InputError(
            f"An lr or weight_decay in models.{model}.parts needs fsdp.use_orig_params=true: "
            "without it, FSDP1 gives the optimizer one flat tensor for each unit."
        )
    if optimizer._target_:
        return
    if is_fsdp1 and optimizer.name not in FSDP1_PRESETS:
        raise InputError(
            f"{optimizer.name}, the optimizer of {model}, needs fsdp.engine=fsdp2: FSDP1 flattens the parameters. "
            f"With FSDP1, use one of: {', '.join(FSDP1_PRESETS)}."
        )
    if optimizer.name == "schedule_free" and optimizer.betas and not optimizer.betas[0]:
        raise InputError(f"optimizer.betas (for {model}) must start with a number above 0 for schedule_free.")


def replaces_lr(config: Config, model: str) -> bool:
    optimizer = config.optimizer_for(model)
    return not optimizer._target_ and optimizer.name == "prodigy" and (config.models[model].lr or 0) < LEAST_PRODIGY_LR


def learning_rate(config: Config, model: str, part_lr: float | None = None) -> float:
    """Of a model or a part, before the schedule. Where Prodigy replaces AdamW's rates, parts keep their ratio."""
    model_lr = config.models[model].lr or 0.0
    rate = model_lr if part_lr is None else part_lr
    return rate / model_lr if replaces_lr(config, model) and rate < LEAST_PRODIGY_LR else rate

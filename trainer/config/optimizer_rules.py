"""What each preset optimizer takes, where it runs, and what a learning rate means to it."""

from typing import Annotated, Any

from trainer.config.schema import Config
from trainer.errors import InputError, suggest
from trainer.fields import NotNegative, Positive, checked
from trainer.settings import OptimizerConfig

_Beta = Annotated[float, {"least": 0, "below": 1}]
_Share = Annotated[float, {"least": 0, "most": 1}]
_ADAM = {"betas": tuple[_Beta, _Beta], "eps": Positive, "weight_decay": NotNegative}
_TORCH = {"maximize": bool, "differentiable": bool, "foreach": bool | None, "fused": bool | None}
_TORCH_ADAM = _ADAM | _TORCH | {"amsgrad": bool, "capturable": bool}
PRESET_OPTIONS: dict[str, dict[str, Any]] = {
    "adamw": _TORCH_ADAM,
    "adam": _TORCH_ADAM | {"decoupled_weight_decay": bool},
    "sgd": _TORCH | {"momentum": _Share, "dampening": _Share, "weight_decay": NotNegative, "nesterov": bool},
    "adafactor": {
        "eps": Positive,
        "weight_decay": NotNegative,
        "clip_threshold": Positive,
        "decay_rate": Annotated[float, {"most": 0}],
        "scale_parameter": bool,
    },
    "prodigy": {
        **_ADAM,
        **dict.fromkeys(("d0", "d_coef"), Positive),
        **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), bool),
        "beta3": Annotated[float | None, {"least": 0, "below": 1}],
        "growth_rate": Annotated[float, {"least": 1, "unlimited": True}],
    },
    "muon": {
        **_ADAM,
        "weight_decay": Annotated[float | None, {"least": 0}],
        "momentum": _Share,
        "nesterov": bool,
        "ns_steps": Annotated[int, {"least": 1, "most": 99}],
        "adjust_lr_fn": Annotated[str, {"choices": ("match_rms_adamw", "original")}],
    },
    "schedule_free": {
        **_ADAM,
        "betas": tuple[Annotated[float, {"above": 0, "below": 1}], _Beta],
        **dict.fromkeys(("r", "weight_lr_power"), NotNegative),
        "warmup_steps": Annotated[int, {"least": 0}],
        "foreach": bool | None,
    },
    "adamw8bit": _ADAM,
}
"""The type and the limits of each argument of each preset's constructor."""
_NAMED_OPTIONS = ("betas", "eps", "weight_decay", "momentum")
XLA_PRESETS = ("adamw", "adam", "sgd")
FSDP1_PRESETS = (*XLA_PRESETS, "schedule_free")
IN_BACKWARD_PRESETS = (*XLA_PRESETS, "adafactor", "adamw8bit", "muon")
"""Those whose step for one parameter does not depend on the others."""
LEAST_PRODIGY_LR = 0.01
"""Prodigy's rate multiplies the step size that it finds. Anything below this was meant for AdamW."""


def optimizer_settings(config: Config, model: str) -> tuple[object, ...]:
    """All that the config puts into the parameter groups of a model."""
    return config.optimizer_for(model), config.models[model].lr, config.models[model].parts


def check_options(config: Config, model: str) -> None:
    """Each is named by the key that gave it: the model's own, or the shared one."""
    optimizer, own = config.optimizer_for(model), config.models[model].optimizer
    schedule = config.schedule_for(model)
    if schedule.args and not schedule._target_:
        raise InputError(f"schedule.args needs a schedule._target_, and {model} has none.")
    if not (schedule.name or schedule._target_):
        raise InputError(f"schedule.name is not set for {model}. Choose from: constant, cosine, linear.")
    if optimizer._target_:
        return
    if not optimizer.name:
        raise InputError(f"optimizer.name is not set for {model}. {suggest('', PRESET_OPTIONS)}")
    kinds = PRESET_OPTIONS[optimizer.name]

    def source(is_own: bool) -> tuple[str, OptimizerConfig]:
        return (f"models.{model}.optimizer", own) if is_own else ("optimizer", config.optimizer)

    def read(key: str, option: str, value: Any) -> Any:
        if option not in kinds:
            raise InputError(
                f"{key} does not apply to {optimizer.name}, the optimizer of {model}. {suggest(option, kinds)}"
            )
        return checked(key, value, kinds[option])

    for option in _NAMED_OPTIONS:
        if getattr(optimizer, option) is not None:
            section, _ = source(getattr(own, option) is not None)
            read(f"{section}.{option}", option, getattr(optimizer, option))
    for option, value in optimizer.args.items():
        section, holder = source(option in own.args)
        holder.args[option] = read(f"{section}.args.{option}", option, value)


def check_for_fsdp1(config: Config, model: str) -> None:
    optimizer, parts = config.optimizer_for(model), config.models[model].parts.values()
    has_own_groups = any(part.lr is not None or part.weight_decay is not None for part in parts)
    if has_own_groups and not config.fsdp.use_orig_params:
        raise InputError(
            f"An lr or weight_decay in models.{model}.parts needs fsdp.use_orig_params=true: "
            "without it, FSDP1 gives the optimizer one flat tensor for each unit."
        )
    if not optimizer._target_ and optimizer.name not in FSDP1_PRESETS:
        raise InputError(
            f"{optimizer.name}, the optimizer of {model}, needs fsdp.engine=fsdp2: FSDP1 flattens the parameters. "
            f"With FSDP1, use one of: {', '.join(FSDP1_PRESETS)}."
        )


def check_step_in_backward(config: Config) -> None:
    """As far as the config tells. The devices and the precision may still be open."""

    def need(is_so: object, setting: str, reason: str) -> None:
        if not is_so:
            raise InputError(f"train.step_in_backward needs {setting}: {reason}.")

    train, is_fsdp2 = config.train, config.fsdp.engine == "fsdp2" and config.backend.name != "xla"
    need(is_fsdp2, "fsdp.engine=fsdp2, and no XLA", "the others have no gradients until the pass has ended")
    need(not train.max_grad_norm, "train.max_grad_norm=null", "a clip waits for all gradients")
    accumulates = isinstance(train.micro_batch_size, int) and train.micro_batch_size < train.batch_size
    need(not accumulates, "train.micro_batch_size=null", "gradients are not kept, and so cannot be accumulated")
    need(not config.backend.cuda_graphs, "backend.cuda_graphs=false", "a graph holds no optimizer step")
    for name in config.trained_models:
        optimizer, presets = config.optimizer_for(name), ", ".join(IN_BACKWARD_PRESETS)
        is_known = optimizer.name in IN_BACKWARD_PRESETS and not optimizer._target_
        need(is_known, f"one of these optimizers for {name}", f"only {presets} step each parameter by itself")


def replaces_lr(config: Config, model: str) -> bool:
    optimizer = config.optimizer_for(model)
    return not optimizer._target_ and optimizer.name == "prodigy" and (config.models[model].lr or 0) < LEAST_PRODIGY_LR


def _small_parts(config: Config, model: str) -> list[str]:
    parts = config.models[model].parts
    return [label for label, part in parts.items() if part.lr is not None and part.lr < LEAST_PRODIGY_LR]


def adapt_default_lr(config: Config, model: str) -> None:
    """A default rate is AdamW's, and Prodigy's is 1. It stays beside a part's small rate, which is then refused."""
    if replaces_lr(config, model) and not _small_parts(config, model):
        config.models[model].lr = 1.0


def refuse_replaced_rates(config: Config, resumed: Config | None) -> None:
    """Earlier releases took such a rate as 1, and a run that they started goes on so."""
    for name in config.trained_models:
        if not replaces_lr(config, name) or (resumed and name in resumed.models and replaces_lr(resumed, name)):
            continue
        keys = [f"models.{name}.parts.{label}.lr" for label in _small_parts(config, name)] or [f"models.{name}.lr"]
        raise InputError(
            f"{keys[0]} is below {LEAST_PRODIGY_LR}, as a rate for AdamW is, but Prodigy multiplies the step size that "
            f"it finds by it. Set models.{name}.lr=1, and a part's lr to a multiple of that. For smaller steps, lower "
            "optimizer.args.d_coef."
        )


def learning_rate(config: Config, model: str, part_lr: float | None = None) -> float:
    """Of a model or a part, before the schedule. Under a rate that is replaced, parts keep their ratio."""
    model_lr = config.models[model].lr or 0.0
    rate = model_lr if part_lr is None else part_lr
    return rate / model_lr if replaces_lr(config, model) and rate < LEAST_PRODIGY_LR else rate

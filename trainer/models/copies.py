"""`models.<name>.copy_of` and `ema_of`: models that take their class and their start from another."""

import copy
from collections.abc import Mapping

from trainer.errors import InputError, suggest
from trainer.models.settings import ModelConfig

DENOISER = "denoiser"
"""Stands for the family's own name of it, so that one experiment serves every family."""
MIRRORED = (
    *("mode", "lora", "parts", "wrap", "strategy", "dtype", "quantize", "offload"),
    *("activation_checkpointing", "recomputed_blocks", "find_unused_parameters", "state"),
)
"""An EMA takes these from its source, so that each of its shards lies beside the one that it follows."""


def source_key(name: str, model: ModelConfig) -> str:
    return f"models.{name}.{'ema_of' if model.ema_of else 'copy_of'}"


def check_copies(models: Mapping[str, ModelConfig]) -> None:
    for name, model in models.items():
        if model.copy_of and model.ema_of:
            raise InputError(f"Set models.{name}.copy_of or models.{name}.ema_of, not both.")
        if model.from_base and not model.copy_of:
            raise InputError(f"models.{name}.from_base applies only to a model with copy_of.")
        for option in ("path", "_target_", "args", "methods") if model.source else ():
            if getattr(model, option):
                raise InputError(
                    f"models.{name}.{option} does not apply: {name} takes its class and weights from {model.source}. "
                    f"Set it there, or set {source_key(name, model)}=null."
                )
        if model.ema_of and model.mode != "frozen" and model.lr:
            raise InputError(f"{name} is an EMA of {model.ema_of}, and is never trained. Remove its mode and lr.")
        if model.ema_of and (model.ema is False or model.ema is None):
            raise InputError(f"models.{name}.ema_of needs a decay, such as models.{name}.ema=0.999.")


def resolve_sources(models: Mapping[str, ModelConfig], denoiser: str) -> None:
    """Afterwards each source is the name of a model, and no chain of them is a circle."""
    for name, model in models.items():
        if model.source == DENOISER and DENOISER not in models and denoiser:
            setattr(model, "ema_of" if model.ema_of else "copy_of", denoiser)
        if model.source and model.source not in models:
            raise InputError(
                f"{source_key(name, model)}: there is no model '{model.source}'. {suggest(model.source, models)}"
            )
    for name, model in models.items():
        chain = [name]
        while source := models[chain[-1]].source:
            if source in chain:
                raise InputError(f"{source_key(name, model)} leads in a circle: {' -> '.join([*chain, source])}.")
            chain.append(source)
        if model.ema_of and not models[model.ema_of].trained:
            raise InputError(
                f"models.{name}.ema_of={model.ema_of}, which is not trained. For a frozen copy, use copy_of."
            )


def inherit(name: str, model: ModelConfig, source: ModelConfig) -> None:
    """A copy takes the precision of its source's weights, unless it has its own, so that they can share them."""
    if model.copy_of:
        model.dtype = model.dtype or source.dtype
        model.quantize = model.quantize or (None if model.mode == "train" else source.quantize)
        return
    if model.mode not in ("frozen", source.mode):
        raise InputError(f"models.{name}.mode={model.mode} does not apply: an EMA has the mode of {model.ema_of}.")
    _mirror(model, source)


def mirror_averages(models: Mapping[str, ModelConfig]) -> None:
    for model in models.values():
        if model.ema_of:
            _mirror(model, models[model.ema_of])


def _mirror(average: ModelConfig, source: ModelConfig) -> None:
    for option in MIRRORED:
        setattr(average, option, copy.deepcopy(getattr(source, option)))

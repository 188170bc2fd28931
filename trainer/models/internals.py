"""What the package uses of transformers, diffusers and PEFT beyond their public interfaces.

`conversions.py` has the rest, and a family's own file has what concerns only its stock model. Each function imports its
library itself, since a job may use none of them.
"""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from trainer.patching import replaced

# transformers


def build_from_config(kind: Any, config: Any, **options: Any) -> Any:
    return kind._from_config(config, **options)


def optional_weights(model: Any) -> Collection[str]:
    """Expressions for the tensors that a model's files may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def ignored_weights(model: Any) -> Collection[str]:
    """Expressions for the stored tensors that a model passes over."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def tied_weights(model: Any) -> dict[str, str]:
    """The model's own record of each tied parameter and its source."""
    return model.all_tied_weights_keys


def initialise_again(model: Any) -> None:
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()


def template_variables(source: str) -> set[str]:
    from transformers.utils.chat_template_utils import _get_template_variables

    return _get_template_variables(source)


def no_packed_sequences() -> AbstractContextManager[None]:
    """transformers would wait for the device to learn that no row holds several sequences."""
    from transformers import masking_utils

    return replaced(masking_utils, "find_packed_sequence_indices", lambda ids: None)


# diffusers


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`from_config` would ignore a value whose key is listed as having its default."""
    changed = {**config, **overrides}
    if defaults := config.get("_use_default_values"):
        changed["_use_default_values"] = [key for key in defaults if key not in overrides]
    return changed


def rescale_zero_terminal_snr(betas: torch.Tensor) -> torch.Tensor:
    from diffusers.schedulers.scheduling_ddim import rescale_zero_terminal_snr

    return rescale_zero_terminal_snr(betas)


def pipeline_of_tensors(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """The hub id whose configs `from_single_file` would take. It takes Stable Diffusion 1.5's for all else."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    try:
        found = fetch_diffusers_config({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
    except (KeyError, ValueError, IndexError, UnboundLocalError):  # it knows the family, but not this size
        return None
    return None if found == fetch_diffusers_config({}) else found["pretrained_model_name_or_path"]


def expand_new_tokens(caption: str, tokenizer: Any) -> str:
    from diffusers.loaders import TextualInversionLoaderMixin

    return TextualInversionLoaderMixin().maybe_convert_prompt(caption, tokenizer)


# PEFT


def matching_pattern(patterns: Collection[str], layer: str) -> str:
    """The key of a `rank_pattern` or an `alpha_pattern` that applies to a layer, or else the layer's name."""
    from peft.utils.other import get_pattern_key

    return get_pattern_key(list(patterns), layer)


def is_lora_target(targeting: Mapping[str, Any], layer: str) -> bool:
    """`targeting` has fields of a `LoraConfig`."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    return bool(check_target_module_exists(LoraConfig(**targeting), layer))

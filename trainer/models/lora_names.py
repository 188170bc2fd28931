"""What the layers of a LoRA are called in the files of kohya's scripts, ComfyUI and the web UIs."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

Originals = Callable[[Any, Collection[str]], dict[str, list[str]]]
"""From a model and the paths of its layers: each layer of the original implementation, with the layers that diffusers
has in its place. Where there are several, the original is fused, and its rows are theirs in that order."""

QKV = "attn.to_q attn.to_k attn.to_v"
TEXT_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_UMT5_PREFIX = "text_encoders.umt5xxl.transformer."


def no_originals(model: Any, paths: Collection[str]) -> dict[str, list[str]]:
    return {}


def originals_from(ends: Mapping[str, str], blocks: Mapping[tuple[str, str], Mapping[str, str]]) -> Originals:
    """`blocks` is by the original's and diffusers' name of a list of blocks. Each table maps an original name to
    diffusers' names, with spaces between them. Those that a model lacks are passed over."""

    def find(model: Any, paths: Collection[str]) -> dict[str, list[str]]:
        found = {original: own.split() for original, own in ends.items()}
        for (original_list, own_list), table in blocks.items():
            for index in range(len(getattr(model, own_list))):
                for original, own in table.items():
                    found[f"{original_list}.{index}.{original}"] = [f"{own_list}.{index}.{n}" for n in own.split()]
        return {original: kept for original, own in found.items() if (kept := [path for path in own if path in paths])}

    return find


def embedder(original: tuple[str, str], *own: str) -> dict[str, str]:
    """The entries of a table for the two layers of a timestep's embedding."""
    return {layer: " ".join(f"{name}.linear_{number}" for name in own) for number, layer in enumerate(original, 1)}


FINAL_LAYER = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}


def swaps_halves(model: nn.Module, path: str) -> bool:
    """This norm takes scale and then shift from its layer, where the original implementations take the shift first."""
    return type(model.get_submodule(path.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous"


@dataclass(frozen=True)
class KohyaNaming:
    """How `lora_kohya.safetensors` names a denoiser's layers. The defaults suit any diffusers transformer.

    A family chooses a form that both ComfyUI and its stock pipeline's `load_lora_weights` read.
    """

    prefix: str = "transformer."
    """If it ends in an underscore, the dots of a layer's path become underscores too."""
    has_alpha: bool = False
    """True gives `lora_down`, `lora_up` and `alpha`. False gives `lora_A`, and `lora_B` times alpha / rank, which is
    all that most diffusers pipelines read."""
    originals: Originals = no_originals
    """Files that use these names can be trained on."""
    writes_originals: bool = False
    only_for: str = ".*"
    """A LoRA with a layer whose path does not match this expression is written under the default naming."""
    version: str | None = None
    """kohya's `ss_base_model_version`."""
    architecture: str | None = None
    """As Stability AI's model specification calls it."""


def spelled(prefix: str, path: str) -> str:
    return prefix + (path.replace(".", "_") if prefix.endswith("_") else path)


def text_encoder_path(class_name: str, path: str) -> str:
    """transformers has moved these modules about, and the files have not followed."""
    if class_name.startswith("CLIP"):
        return f"text_model.{path}" if path.startswith("encoder.") else path
    return re.sub(r"^(model\.)?(language_model\.)?", "", path)


def text_encoder_prefix(name: str, class_name: str, path: str, naming: KohyaNaming, *, is_alone: bool) -> str:
    if class_name.startswith("T5"):
        return "text_encoders.t5xxl.transformer."
    if class_name.startswith("UMT5"):
        return _UMT5_PREFIX
    if not class_name.startswith("CLIP"):  # a language model, which may have a vision tower
        return "lora_te_" if path.startswith("layers.") else "text_encoders.transformer."
    if not naming.prefix.endswith("_"):
        return f"{name}."
    return "lora_te_" if is_alone else f"lora_te{_number(name)}_"


def _number(text_encoder: str) -> str:
    return text_encoder.removeprefix("text_encoder").lstrip("_") or "1"


@dataclass(frozen=True)
class KnownNames:
    """What the layers of one model may be called in a file, besides what diffusers and PEFT call them."""

    prefixes: tuple[str, ...] = ()
    originals: Originals = no_originals

    @classmethod
    def of_denoiser(cls, naming: KohyaNaming) -> "KnownNames":
        usual = "lora_unet_", "lora_transformer_", "lycoris_", "diffusion_model.", "transformer."
        return cls((naming.prefix, *usual), naming.originals)

    @classmethod
    def of_text_encoder(cls, name: str, class_name: str) -> "KnownNames":
        prefixes = [f"lora_te{_number(name)}_"]
        if class_name.startswith("T5"):
            prefixes += ["lora_te3_", "text_encoders.t5xxl.transformer."]
        elif class_name.startswith("UMT5"):
            prefixes += [_UMT5_PREFIX, "text_encoders.transformer."]
        elif name == "text_encoder":
            prefixes += ["lora_te_", "text_encoders.clip_l.transformer.", "text_encoders.transformer."]
        else:
            prefixes += ["text_encoders.clip_g.transformer."]
        return cls(tuple(prefixes))

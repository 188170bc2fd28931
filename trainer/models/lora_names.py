"""What the layers of a LoRA are called in the files of kohya's scripts, ComfyUI and the web UIs."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.models.single_file import unet_name

Originals = Callable[[Any, Collection[str]], dict[str, list[str]]]
"""From a model and the paths of its layers: each layer of the original implementation, with the layers that diffusers
has in its place. Where there are several, the original is fused, and its rows are theirs in that order."""

_ATTENTION = "attn.to_q attn.to_k attn.to_v"
_TEXT_ATTENTION = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"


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


def _unet_originals(model: Any, paths: Collection[str]) -> dict[str, list[str]]:
    return {unet_name(f"{path}.weight", model.config).removesuffix(".weight"): [path] for path in paths}


def _embedder(original: tuple[str, str], *own: str) -> dict[str, str]:
    return {layer: " ".join(f"{name}.linear_{number}" for name in own) for number, layer in enumerate(original, 1)}


_FINAL_LAYER = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}
_SD3 = originals_from(
    {
        **_embedder(("t_embedder.mlp.0", "t_embedder.mlp.2"), "time_text_embed.timestep_embedder"),
        **_embedder(("y_embedder.mlp.0", "y_embedder.mlp.2"), "time_text_embed.text_embedder"),
        **_FINAL_LAYER,
        "x_embedder.proj": "pos_embed.proj",
    },
    {
        ("joint_blocks", "transformer_blocks"): {
            "x_block.attn.qkv": _ATTENTION,
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "x_block.adaLN_modulation.1": "norm1.linear",
            "context_block.attn.qkv": _TEXT_ATTENTION,
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
        }
    },
)
# Flux.1 and Flux.2 have the same original names.
_FLUX = originals_from(
    {
        **_embedder(
            ("time_in.in_layer", "time_in.out_layer"),
            *("time_text_embed.timestep_embedder", "time_guidance_embed.timestep_embedder"),
        ),
        **_embedder(
            ("guidance_in.in_layer", "guidance_in.out_layer"),
            *("time_text_embed.guidance_embedder", "time_guidance_embed.guidance_embedder"),
        ),
        **_embedder(("vector_in.in_layer", "vector_in.out_layer"), "time_text_embed.text_embedder"),
        **_FINAL_LAYER,
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    },
    {
        ("double_blocks", "transformer_blocks"): {
            "img_attn.qkv": _ATTENTION,
            "img_attn.proj": "attn.to_out.0",
            "img_mlp.0": "ff.net.0.proj ff.linear_in",
            "img_mlp.2": "ff.net.2 ff.linear_out",
            "img_mod.lin": "norm1.linear",
            "txt_attn.qkv": _TEXT_ATTENTION,
            "txt_attn.proj": "attn.to_add_out",
            "txt_mlp.0": "ff_context.net.0.proj ff_context.linear_in",
            "txt_mlp.2": "ff_context.net.2 ff_context.linear_out",
            "txt_mod.lin": "norm1_context.linear",
        },
        ("single_blocks", "single_transformer_blocks"): {
            "linear1": f"{_ATTENTION} proj_mlp attn.to_qkv_mlp_proj",
            "linear2": "proj_out attn.to_out",
            "modulation.lin": "norm.linear",
        },
    },
)
_Z_IMAGE = originals_from(
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    },
    {
        (blocks, blocks): {
            "attention.qkv": "attention.to_q attention.to_k attention.to_v",
            "attention.out": "attention.to_out.0",
        }
        for blocks in ("layers", "noise_refiner", "context_refiner")
    },
)


def swaps_halves(model: nn.Module, path: str) -> bool:
    """This norm takes scale and then shift from its layer, where the original implementations take the shift first."""
    return type(model.get_submodule(path.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous"


@dataclass(frozen=True)
class KohyaNaming:
    """How `lora_kohya.safetensors` names a denoiser's layers. The defaults suit any diffusers transformer."""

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


_SD = KohyaNaming("lora_unet_", True, _unet_originals, version="sd_v1", architecture="stable-diffusion-v1")
_SD2 = KohyaNaming("lora_unet_", True, _unet_originals, version="sd_v2", architecture="stable-diffusion-v2")
_SDXL = KohyaNaming(
    "lora_unet_",
    True,
    _unet_originals,
    writes_originals=True,
    version="sdxl_base_v1-0",
    architecture="stable-diffusion-xl-v1-base",
)
# Each is a form that both ComfyUI and the stock pipeline's `load_lora_weights` read.
_BY_CLASS = {
    "SD3Transformer2DModel": KohyaNaming(originals=_SD3, version="sd3", architecture="stable-diffusion-3"),
    "FluxTransformer2DModel": KohyaNaming(
        "lora_transformer_",
        True,
        _FLUX,
        only_for=r".*\.(attn|self_attn|mlp)\..*",  # of this form, diffusers reads only attention and CLIP
        version="flux1",
        architecture="flux-1-dev",
    ),
    "Flux2Transformer2DModel": KohyaNaming("lora_unet_", True, _FLUX, writes_originals=True),
    "QwenImageTransformer2DModel": KohyaNaming("lora_unet_", True),
    "ZImageTransformer2DModel": KohyaNaming("diffusion_model.", True, _Z_IMAGE),
}


def usual_naming(class_name: str, config: Mapping[str, Any]) -> KohyaNaming:
    """For a denoiser of that class and config."""
    if class_name != "UNet2DConditionModel":
        return _BY_CLASS.get(class_name, KohyaNaming())
    if config.get("addition_embed_type") == "text_time":
        return _SDXL
    return _SD2 if config.get("use_linear_projection") else _SD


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
        return cls((naming.prefix, "lora_unet_", "lora_transformer_", "diffusion_model."), naming.originals)

    @classmethod
    def of_text_encoder(cls, name: str, class_name: str) -> "KnownNames":
        prefixes = [f"lora_te{_number(name)}_"]
        if class_name.startswith("T5"):
            prefixes += ["lora_te3_", "text_encoders.t5xxl.transformer."]
        elif name == "text_encoder":
            prefixes += ["lora_te_", "text_encoders.clip_l.transformer.", "text_encoders.transformer."]
        else:
            prefixes += ["text_encoders.clip_g.transformer."]
        return cls(tuple(prefixes))

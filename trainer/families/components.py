"""What the package's own families share, and how they are found."""

import importlib
import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.sharding.modules import Traits

Component = tuple[str, str, dict[str, Any]]
"""Library, class, and the options that differ from the class's defaults."""

VAE_TRAITS = Traits(
    block_classes=("ResnetBlock2D",),
    methods=("encode", "decode"),
    overflows_in_fp16=True,
    stage_classes=("Encoder", "Decoder", "DownEncoderBlock2D", "UNetMidBlock2D", "UpDecoderBlock2D"),
)
CLIP_TRAITS = Traits(
    block_classes=("CLIPEncoderLayer",),
    lora_targets=("q_proj", "k_proj", "v_proj", "out_proj"),
    stage_classes=("CLIPTextModel", "CLIPTextModelWithProjection"),
)
NO_LATENT_STATISTICS = {"latents_mean": [None], "latents_std": [None]}
"""For a family whose stock pipeline ignores them, and so would decode an export's latents wrongly."""
T5_TRAITS = Traits(block_classes=("T5Block",), overflows_in_fp16=True, lora_targets=("q", "k", "v", "o"))
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")


def clip(class_name: str, width: int, layers: int, heads: int, activation: str) -> Component:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    options = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_act": activation}
    return "transformers", class_name, {**sizes, **options, "max_position_embeddings": 77, "vocab_size": 49408}


def vae(latent_channels: int, **options: Any) -> Component:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": latent_channels}
    return "diffusers", "AutoencoderKL", {**blocks, **sizes, **options}


CLIP_L = clip("CLIPTextModel", 768, 12, 12, "quick_gelu")
CLIP_G = clip("CLIPTextModelWithProjection", 1280, 32, 20, "gelu")
_T5_SIZES = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "vocab_size": 32128}
T5_XXL: Component = "transformers", "T5EncoderModel", {**_T5_SIZES, "feed_forward_proj": "gated-gelu"}
FLOW_VAE = vae(16, use_quant_conv=False, use_post_quant_conv=False)
_QWEN3 = {"num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_4B = {**_QWEN3, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_8B = {**_QWEN3, "hidden_size": 4096, "intermediate_size": 12288}


def check_fields(origin: str, config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """`supported` has the values that are obeyed, by field. A field that the config leaves out has its default."""
    for field, values in supported.items():
        if field in config and config[field] not in values:
            raise InputError(
                f"The config of {origin} has {field}={json.dumps(config[field])}, which this family cannot obey. "
                f"It trains models that have {' or '.join(map(json.dumps, values))}."
            )


def is_built_in(family: type) -> bool:
    """Such a family, and not a subclass or a base of one."""
    return "stock_class" in vars(family) and family.__module__.startswith(f"{__package__}.")


def built_in_families() -> dict[str, Any]:
    """By the value of `pipeline=`, which is the name of the family's file unless its class has `choices`."""
    families: dict[str, Any] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for family in vars(module).values():
            if isinstance(family, type) and family.__module__ == module.__name__ and is_built_in(family):
                families |= dict.fromkeys(vars(family).get("choices", [file.name]), family)
    return dict(sorted(families.items()))


def choices_that(holds: Callable[[Any], bool]) -> str:
    """For a message: `sd15, sd21 and sdxl`."""
    *others, last = (name for name, family in built_in_families().items() if holds(family))
    return f"{', '.join(others)} and {last}" if others else last

"""What a model's tensors are called in single files: by its original implementation, by ComfyUI and by llama.cpp.

A family names its own denoiser, with the table that its LoRA files use. The other models are known by their class.
Each table serves for reading and for writing. diffusers' converters could do neither: they go one way, and some
assume the published sizes. The tests hold the tables against them.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from trainer.models.lora_names import Originals, swaps_halves


class Original(NamedTuple):
    """One tensor of a file."""

    parts: tuple[str, ...]
    """The model's own tensors whose rows it holds, in order."""
    form: Literal["plain", "swapped", "transposed", "convolution"] = "plain"

    def shape(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        """Of the parts, once they are joined."""
        first = shapes[self.parts[0]]
        return (sum(shapes[part][0] for part in self.parts), *first[1:]) if first else ()

    def from_file(self, stored: torch.Tensor) -> torch.Tensor:
        if self.form == "swapped":
            return stored.roll(len(stored) // 2, 0)
        return stored.T if self.form == "transposed" else stored

    def to_file(self, parts: list[torch.Tensor]) -> torch.Tensor:
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined[..., None, None] if self.form == "convolution" else self.from_file(joined)


Layout = dict[str, Original]
"""By the name in a file, without the prefix that says which model of a pipeline it is of."""

_UNET_ENDS = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_VAE = {
    r"mid_block\.attentions\.0\.group_norm": "mid.attn_1.norm",
    r"mid_block\.attentions\.0\.to_out\.0": "mid.attn_1.proj_out",
    r"mid_block\.attentions\.0\.to_": "mid.attn_1.",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"(up|down)samplers\.0": r"\1sample",
    "down_blocks": "down",
    "resnets": "block",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}
_WAN_VAE = {
    r"\.norm1\.": ".residual.0.",
    r"\.conv1\.": ".residual.2.",
    r"\.norm2\.": ".residual.3.",
    r"\.conv2\.": ".residual.6.",
    "conv_shortcut": "shortcut",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "^quant_conv": "conv1",
    "^post_quant_conv": "conv2",
    "(up|down)_blocks": r"\1samples",
}
_OPEN_CLIP = {
    r"^text_model\.": "",
    r"embeddings\.token_embedding": "token_embedding",
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"text_projection\.weight": "text_projection",
    "final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    r"mlp\.fc1": "mlp.c_fc",
    r"mlp\.fc2": "mlp.c_proj",
    "self_attn": "attn",
    r"[qkv]_proj\.": "in_proj_",
}
_PUBLISHED = {
    "clip_text_model": {r"^(?!text_model\.|text_projection\.)": "text_model."},
    "clip_vision_model": {r"^(?!vision_model\.|visual_projection\.)": "vision_model."},
    "qwen2_5_vl": {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
    "qwen3": {r"^(?!model\.|lm_head\.)": "model."},
}
"""By `model_type`: transformers has since moved these modules, and the files have not followed."""
_OTHER_SPELLINGS = (
    {r"(query|key)_norm\.scale$": r"\1_norm.weight"},  # Flux, as ComfyUI saves it
    {"^quant_conv": "encoder.quant_conv", "^post_quant_conv": "decoder.post_quant_conv"},  # FLUX.2's VAE
    {  # UMT5, as Wan's own code has it
        "^shared": "token_embedding",
        r"^encoder\.final_layer_norm": "norm",
        r"^encoder\.block": "blocks",
        r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
        r"layer\.0\.SelfAttention": "attn",
        r"layer\.0\.layer_norm": "norm1",
        r"layer\.1\.layer_norm": "norm2",
        r"layer\.1\.DenseReluDense\.wi_0": "ffn.gate.0",
        r"layer\.1\.DenseReluDense\.wi_1": "ffn.fc1",
        r"layer\.1\.DenseReluDense\.wo": "ffn.fc2",
    },
)
_GGUF_ARCHITECTURES = {"t5": "t5encoder", "umt5": "t5encoder", "qwen3": "qwen3", "qwen2_5_vl": "qwen2vl"}
"""By `model_type`. llama.cpp leaves the values of these as they are. In others it reorders rows or shifts norms."""


def renamed(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _one_to_one(model: nn.Module, rename: Callable[[str], str]) -> Layout:
    return {rename(name): Original((name,)) for name in model.state_dict()}


def original_layout(model: Any, originals: Originals) -> Layout:
    """The one that ComfyUI's files have, and that an export gets. `originals` is the family's, for a denoiser."""
    class_name = type(model).__name__
    if class_name in ("AutoencoderKL", "AutoencoderKLFlux2"):
        return _vae(model)
    if class_name in ("AutoencoderKLWan", "AutoencoderKLQwenImage"):
        return _one_to_one(model, lambda name: _wan_vae_name(name, model.config))
    if model_type := _model_type(model):
        return _one_to_one(model, lambda name: renamed(name, _PUBLISHED.get(model_type, {})))
    return _denoiser(model, originals)


def known_layouts(model: Any, originals: Originals, old_names: Mapping[str, str]) -> list[Layout]:
    """All that are read. `old_names` is as in `ModelSpec`."""
    original, own = original_layout(model, originals), _one_to_one(model, str)
    layouts = [original, own]
    layouts += [{renamed(name, rules): each for name, each in original.items()} for rules in _OTHER_SPELLINGS]
    if old_names:
        layouts.append({renamed(name, old_names): each for name, each in own.items()})
    if _model_type(model) == "clip_text_model":
        open_clip = open_clip_layout(model)
        layouts.append(open_clip)
        if open_clip.get("text_projection"):  # some tools store it as a linear layer's weight
            rest = {name: each for name, each in open_clip.items() if name != "text_projection"}
            layouts.append(rest | {"text_projection.weight": own["text_projection.weight"]})
    return layouts


def _model_type(model: Any) -> str | None:
    """None for a model of diffusers."""
    return None if isinstance(model.config, Mapping) else model.config.model_type


def llama_cpp_layout(model: Any, architecture: str) -> Layout | None:
    """None unless the model is of that GGUF `architecture`."""
    import gguf

    own_architecture = _GGUF_ARCHITECTURES.get(_model_type(model) or "")
    if not own_architecture or architecture not in (own_architecture, own_architecture.removesuffix("encoder")):
        return None
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == own_architecture)
    names = gguf.get_tensor_name_map(kind, model.config.get_text_config().num_hidden_layers)
    published = original_layout(model, lambda *_: {})
    return {names.get_name(name, (".weight", ".bias")) or name: each for name, each in published.items()}


def _denoiser(model: nn.Module, originals: Originals) -> Layout:
    """A table names layers, and the tensors that are not a layer's weight or bias."""
    leaves: dict[str, list[str]] = {}
    for name in model.state_dict():
        path = re.sub(r"\.(weight|bias)$", "", name)
        leaves.setdefault(path, []).append(name.removeprefix(path))
    fused = originals(model, leaves.keys())
    taken = {path for paths in fused.values() for path in paths}
    layout = {}
    for original, paths in (fused | {path: [path] for path in leaves if path not in taken}).items():
        for leaf in leaves[paths[0]]:
            name = re.sub(r"(query|key)_norm\.weight$", r"\1_norm.scale", original + leaf)
            is_swapped = original != paths[0] and swaps_halves(model, paths[0])
            layout[name] = Original(tuple(path + leaf for path in paths), "swapped" if is_swapped else "plain")
    return layout


def unet_layer(path: str, config: Mapping[str, Any]) -> str:
    match = re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.*)", path)
    if not match:
        return _UNET_ENDS.get(path, path)
    side, block, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    if kind == "resnets":
        rest = _UNET_RESNET[rest]
    stride, place = config["layers_per_block"] + 1, int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{place or 2 * index}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{(block + 1) * stride}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{(block + 1) * stride - 1}.{1 + ('Attn' in config['up_block_types'][block])}.{rest}"
    if side == "down":
        return f"input_blocks.{1 + block * stride + index}.{place}.{rest}"
    return f"output_blocks.{block * stride + index}.{place}.{rest}"


def _vae(model: Any) -> Layout:
    last = len(model.config.block_out_channels) - 1
    layout = {}
    for name, tensor in model.state_dict().items():
        original = re.sub(r"up_blocks\.(\d+)", lambda match: f"up.{last - int(match[1])}", renamed(name, _VAE))
        # The original attention is made of 1x1 convolutions.
        layout[original] = Original((name,), "convolution" if tensor.ndim == 2 else "plain")
    return layout


def _wan_vae_name(name: str, config: Mapping[str, Any]) -> str:
    """In a level, the resampler follows the residual blocks. Wan 2.1 numbers all levels through, and 2.2 each alone."""
    match = re.fullmatch(r"(\w+\.(up|down)_blocks)\.(\d+)\.(?:resnets\.(\d+)|\w+sampler(?:s\.0)?)\.(.*)", name)
    if match:
        levels, side, level, block, rest = match.groups()
        blocks = config["num_res_blocks"] + (side == "up")
        place = blocks if block is None else int(block)
        position = f"{level}.{side}samples.{place}" if config.get("is_residual") else int(level) * (blocks + 1) + place
        name = f"{levels}.{position}.{rest}"
    return renamed(name, _WAN_VAE)


def open_clip_layout(model: nn.Module) -> Layout:
    """Stable Diffusion 2's text encoder, and SDXL's second, as an all-in-one file holds them."""
    layout = {}
    for name in model.state_dict():
        if ".q_proj." in name:
            layout[renamed(name, _OPEN_CLIP)] = Original(tuple(name.replace("q_proj", f"{x}_proj") for x in "qkv"))
        elif not re.search(r"\.[kv]_proj\.", name):
            layout[renamed(name, _OPEN_CLIP)] = Original((name,), "transposed" if "projection" in name else "plain")
    return layout

"""Single files for tiny pipelines. A file's values are drawn first, and diffusers' converters make the folder from it.

Only the names come from `trainer`. `tests/models/test_original_names.py` holds those against the real files'.
"""

import contextlib
import json
import re
from unittest import mock

import diffusers
import gguf
import torch
from diffusers.loaders import single_file_utils as stock
from safetensors.torch import load_file, save_file

from trainer.families.components import built_in_families
from trainer.models.lora_names import no_originals
from trainer.models.original_names import original_layout

PREFIX = "model.diffusion_model."
FLOAT8 = torch.float8_e4m3fn


def any_flux_width(model):
    """The stock converter splits a single block at the published width."""
    split, width = torch.split, getattr(model, "inner_dim", 0)
    if not isinstance(model, diffusers.FluxTransformer2DModel) or width == 3072:
        return contextlib.nullcontext()
    return mock.patch("torch.split", lambda tensor, _, dim: split(tensor, [width, width, width, 4 * width], dim))


def _flux(tensors, model):
    with any_flux_width(model):
        return stock.convert_flux_transformer_checkpoint_to_diffusers(tensors)


def _ldm_vae(tensors, model):
    norm = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
    return stock.convert_ldm_vae_checkpoint(tensors, model.config) | norm


CONVERTERS = {
    "UNet2DConditionModel": lambda tensors, model: stock.convert_ldm_unet_checkpoint(
        prefixed(PREFIX, tensors), model.config
    ),
    "SD3Transformer2DModel": lambda tensors, _: stock.convert_sd3_transformer_checkpoint_to_diffusers(tensors),
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": lambda tensors, _: stock.convert_flux2_transformer_checkpoint_to_diffusers(tensors),
    "ZImageTransformer2DModel": lambda tensors, _: stock.convert_z_image_transformer_checkpoint_to_diffusers(tensors),
    "QwenImageTransformer2DModel": lambda tensors, _: tensors,
    "WanTransformer3DModel": lambda tensors, _: stock.convert_wan_transformer_to_diffusers(tensors),
    "AutoencoderKL": _ldm_vae,
    "AutoencoderKLFlux2": _ldm_vae,
    "AutoencoderKLQwenImage": lambda tensors, _: stock.convert_wan_vae_to_diffusers(tensors),
    "AutoencoderKLWan": lambda tensors, _: stock.convert_wan_vae_to_diffusers(tensors),
}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def layout_of(family, model):
    family = built_in_families()[family]
    is_denoiser = isinstance(model, diffusers.ModelMixin) and "Autoencoder" not in type(model).__name__
    naming = (family.kohya_naming or family.usual_naming(model.config)) if is_denoiser else None
    return original_layout(model, naming.originals if naming else no_originals)


def original_shapes(family, model):
    own = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    return {name: each.to_file([own[part] for part in each.parts]) for name, each in layout_of(family, model).items()}


def drawn(family, model):
    """Values that bf16 holds exactly."""

    def draw(name, like):
        if not like.is_floating_point():
            return torch.zeros(like.shape, dtype=like.dtype)
        is_gain = like.squeeze().ndim == 1 and re.search(r"(weight|scale|gamma|running_var)$", name)
        return (0.15 * torch.randn(like.shape) + bool(is_gain)).bfloat16().float()

    return {name: draw(name, like) for name, like in original_shapes(family, model).items()}


def _converted(tensors, model):
    return CONVERTERS[type(model).__name__](dict(tensors), model)


def _is_convertible(model):
    """The stock converter of Wan's VAE knows only the published number of blocks."""
    return model.config.get("num_res_blocks", 2) == 2 and not model.config.get("is_residual")


def as_comfyui_has_it(folder):
    """A text encoder, from the folder that transformers saved."""
    tensors, kind = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    prefix = {"CLIPTextModel": "text_model.", "Qwen3Model": "model.", "CLIPVisionModel": "vision_model."}
    prefix = prefix.get(kind["architectures"][0], "")
    return {prefix + name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def split_up(family, folder, store):
    """Gives the pipeline in `folder` new weights. Returns each model's tensors as `store` has them in a file.

    `store` takes a model's tensors, and returns what to write and what that stands for.
    """
    torch.manual_seed(0)
    files = {}
    for name, entry in json.loads((folder / "model_index.json").read_text()).items():
        if not (folder / name / "config.json").is_file():
            continue
        if entry[0] == "transformers":
            saved = load_file(folder / name / "model.safetensors")
            files[name], meant = store(as_comfyui_has_it(folder / name))
            save_file(dict(zip(saved, meant.values(), strict=True)), folder / name / "model.safetensors")
            continue
        model = getattr(diffusers, entry[1]).from_pretrained(folder / name)
        if _is_convertible(model):
            files[name], meant = store(drawn(family, model))
            model.load_state_dict(_converted(meant, model))
        else:
            files[name], meant = store(model.state_dict())
            model.load_state_dict(meant)
        model.save_pretrained(folder / name)
    return files


def _is_matrix(name, tensor):
    return tensor.ndim == 2 and name.endswith(".weight")


def plain(tensors):
    return tensors, tensors


def bf16(tensors):
    stored = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
    return stored, {name: t.to(tensors[name].dtype) for name, t in stored.items()}


def fp8(tensors):
    stored = {name: t.to(FLOAT8) if t.is_floating_point() else t for name, t in tensors.items()}
    return stored, {name: t.to(tensors[name].dtype) for name, t in stored.items()}


def _scaled(tensors, beside):
    stored, meant = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if _is_matrix(name, tensor):
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(FLOAT8)
            stored |= prefixed(name.removesuffix("weight"), beside(scale))
            meant[name] = stored[name].float() * scale
    return stored, meant


def older_scaled_fp8(tensors):
    stored, meant = _scaled(tensors, lambda scale: {"scale_weight": scale, "scale_input": torch.ones(())})
    return stored | {"scaled_fp8": torch.zeros(2, dtype=FLOAT8)}, meant


def newer_scaled_fp8(tensors):
    stated = list(b'{"format": "float8_e4m3fn"}')
    return _scaled(tensors, lambda scale: {"weight_scale": scale, "comfy_quant": torch.tensor(stated).byte()})


class Blocks:
    """A quantised tensor of a GGUF file."""

    def __init__(self, tensor, kind):
        self.shape, self.kind = tensor.shape, kind
        self.data = gguf.quantize(
            tensor.reshape(-1, tensor.shape[-1] if tensor.shape[-1] % 32 == 0 else 32).numpy(), kind
        )

    def meant(self):
        return torch.from_numpy(gguf.dequantize(self.data, self.kind)).reshape(self.shape)


def quantised(tensors):
    kinds = [gguf.GGMLQuantizationType[kind] for kind in ("Q8_0", "Q5_1", "Q4_0", "BF16")]
    stored = {
        name: Blocks(tensor, kinds[index % 4]) if _is_matrix(name, tensor) and tensor.numel() % 32 == 0 else tensor
        for index, (name, tensor) in enumerate(tensors.items())
    }
    return stored, {name: each.meant() if isinstance(each, Blocks) else each for name, each in stored.items()}


_LLAMA_CPP = {
    r"^(shared|model\.embed_tokens)": "token_embd",
    r"^encoder\.block": "enc.blk",
    r"^encoder\.final_layer_norm": "enc.output_norm",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
    r"layer\.0\.SelfAttention\.": "attn_",
    r"layer\.0\.layer_norm": "attn_norm",
    r"layer\.1\.layer_norm|post_attention_layernorm": "ffn_norm",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn_gate",
    r"layer\.1\.DenseReluDense\.wi(_1)?": "ffn_up",
    r"layer\.1\.DenseReluDense\.wo": "ffn_down",
    r"^model\.layers": "blk",
    r"^model\.norm": "output_norm",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn\.(\w)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}


def _llama_cpp_name(name):
    for pattern, replacement in _LLAMA_CPP.items():
        name = re.sub(pattern, replacement, name)
    return name


def _as_mmproj(tower):
    """Split as llama.cpp's converter splits it, and named by the gguf package."""
    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), {}
    for name, each in tower.items():
        tensor = each.meant() if isinstance(each, Blocks) else each
        if "patch_embed" in name:
            found |= {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
            continue
        parts = (
            {name.replace("qkv", letter): part for letter, part in zip("qkv", tensor.chunk(3), strict=True)}
            if "qkv" in name
            else {name: tensor}
        )
        found |= {names.get_name(own, (".weight", ".bias")): part for own, part in parts.items()}
    return {name: tensor.contiguous() for name, tensor in found.items()}


def save_gguf(tensors, file, architecture=None):
    """A language model gets llama.cpp's names, and its vision tower a second file. ggml drops a first axis of one."""
    if "shared.weight" in tensors or "model.norm.weight" in tensors:
        is_qwen3 = any("q_norm" in name for name in tensors)
        architecture = architecture or (
            "t5encoder" if "shared.weight" in tensors else "qwen3" if is_qwen3 else "qwen2vl"
        )
        if tower := {name: each for name, each in tensors.items() if name.startswith("visual.")}:
            save_gguf(_as_mmproj(tower), file.with_stem(f"{file.stem}-mmproj"), "clip")
        tensors = {_llama_cpp_name(name): each for name, each in tensors.items() if not name.startswith("visual.")}
    writer = gguf.GGUFWriter(file, architecture or "flux")
    writer.add_token_list(["a", "b"])
    for name, each in tensors.items():
        if isinstance(each, Blocks):
            writer.add_tensor(name, each.data, raw_dtype=each.kind)
            if each.shape[-1] % 32:
                writer.add_array(f"comfy.gguf.orig_shape.{name}", list(each.shape))
        elif each.is_floating_point():
            writer.add_tensor(name, (each[0] if each.ndim > 1 and len(each) == 1 else each).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def save(tensors, file):
    """In the format that suits them. `file` has no suffix."""
    if any(isinstance(each, Blocks) for each in tensors.values()):
        return save_gguf(tensors, file.with_suffix(".gguf"))
    file = file.with_suffix(".safetensors")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    return file

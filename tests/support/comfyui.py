"""What ComfyUI does with a LoRA file, restated from reading its `lora.py`, `utils.py` and `weight_adapter/`.

Nothing is imported from `trainer`. ComfyUI holds a denoiser in its original layout, looks up each layer of a file by
its whole name, and skips what it does not find. The tensors may be on the meta device.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import torch

# From diffusers' name of a layer to the original one. Layers that get the same name are fused, in the order of `ROWS`.
# Those after `None` have no second name in ComfyUI.
ROWS = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp")
FINAL = [("^proj_out", "final_layer.linear"), ("^norm_out.linear", "final_layer.adaLN_modulation.1")]
FLUX = [
    *FINAL,
    ("^x_embedder", "img_in"),
    ("^context_embedder", "txt_in"),
    *[
        (rf"^time_text_embed.{own}_embedder.linear_{number}", f"{original}_in.{side}_layer")
        for own, original in (("timestep", "time"), ("text", "vector"), ("guidance", "guidance"))
        for number, side in ((1, "in"), (2, "out"))
    ],
    (r"^single_transformer_blocks.(\d+).(attn.to_[qkv]|proj_mlp|attn.to_qkv_mlp_proj)", r"single_blocks.\1.linear1"),
    (r"^single_transformer_blocks.(\d+).(proj_out|attn.to_out)", r"single_blocks.\1.linear2"),
    (r"^single_transformer_blocks.(\d+).norm.linear", r"single_blocks.\1.modulation.lin"),
    *[
        (rf"^transformer_blocks.(\d+).{own}", rf"double_blocks.\1.{original}")
        for own, original in [
            *[("attn.to_[qkv]", "img_attn.qkv"), ("attn.add_[qkv]_proj", "txt_attn.qkv")],
            *[("attn.to_out.0", "img_attn.proj"), ("attn.to_add_out", "txt_attn.proj")],
            *[("norm1.linear", "img_mod.lin"), ("norm1_context.linear", "txt_mod.lin")],
            *[("ff.(net.0.proj|linear_in)", "img_mlp.0"), ("ff.(net.2|linear_out)", "img_mlp.2")],
            *[("ff_context.(net.0.proj|linear_in)", "txt_mlp.0"), ("ff_context.(net.2|linear_out)", "txt_mlp.2")],
        ]
    ],
    None,
    (r"^time_guidance_embed.timestep_embedder.linear_1", "time_in.in_layer"),
    (r"^time_guidance_embed.timestep_embedder.linear_2", "time_in.out_layer"),
    (r"^time_guidance_embed.guidance_embedder.linear_1", "guidance_in.in_layer"),
    (r"^time_guidance_embed.guidance_embedder.linear_2", "guidance_in.out_layer"),
    (r"^(\w+_stream_modulation\w*).linear", r"\1.lin"),
]
SD3 = [
    *FINAL,
    ("^context_embedder", "context_embedder"),
    ("^pos_embed.proj", "x_embedder.proj"),
    *[
        (rf"^time_text_embed.{own}_embedder.linear_{number}", f"{original}_embedder.mlp.{index}")
        for own, original in (("timestep", "t"), ("text", "y"))
        for number, index in ((1, 0), (2, 2))
    ],
    *[
        (rf"^transformer_blocks.(\d+).{own}", rf"joint_blocks.\1.{original}")
        for own, original in [
            *[("(attn2?).to_[qkv]", r"x_block.\2.qkv"), ("(attn2?).to_out.0", r"x_block.\2.proj")],
            *[("attn.add_[qkv]_proj", "context_block.attn.qkv"), ("attn.to_add_out", "context_block.attn.proj")],
            ("norm1.linear", "x_block.adaLN_modulation.1"),
            ("norm1_context.linear", "context_block.adaLN_modulation.1"),
            *[("ff.net.0.proj", "x_block.mlp.fc1"), ("ff.net.2", "x_block.mlp.fc2")],
            *[("ff_context.net.0.proj", "context_block.mlp.fc1"), ("ff_context.net.2", "context_block.mlp.fc2")],
        ]
    ],
]
Z_IMAGE = [
    (r"^(.*attention).to_[qkv]", r"\1.qkv"),
    (r"^(.*attention).to_out.0", r"\1.out"),
    (r"^all_(x_embedder|final_layer).2-1(.*)", r"\1\2"),
    (r"^(.*(feed_forward.w[123]|adaLN_modulation.0)|cap_embedder.1|t_embedder.mlp.[02])", r"\1"),
]
WAN = [
    None,
    (r"^(blocks.\d+).attn1.to_([qkv]|o)(ut.0)?", r"\1.self_attn.\2"),
    (r"^(blocks.\d+).attn2.to_([qkv]|o)(ut.0)?", r"\1.cross_attn.\2"),
    (r"^(blocks.\d+).attn2.add_([kv])_proj", r"\1.cross_attn.\2_img"),
    (r"^(blocks.\d+).ffn.net.([02])(.proj)?", r"\1.ffn.\2"),
    (r"^condition_embedder.(text|time)_embedder.linear_1", r"\1_embedding.0"),
    (r"^condition_embedder.(text|time)_embedder.linear_2", r"\1_embedding.2"),
    ("^condition_embedder.time_proj", "time_projection.1"),
    ("^condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
    ("^condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
    ("^proj_out", "head.head"),
]


def unet_rules(model):
    resnet = {"conv1": "in_layers.2", "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1"}
    resnet["conv_shortcut"] = "skip_connection"
    rules = [("conv_in", "input_blocks.0.0"), ("conv_out", "out.2")]
    for own, original in (("time_embedding", "time_embed"), ("add_embedding", "label_emb.0")):
        rules += [(f"{own}.linear_1", f"{original}.0"), (f"{own}.linear_2", f"{original}.2")]
    resnets = {"mid_block.resnets.0": "middle_block.0", "mid_block.resnets.1": "middle_block.2"}
    rules.append((r"mid_block.attentions.0.(.*)", r"middle_block.1.\1"))
    for side, blocks, index in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level, block in enumerate(getattr(model, f"{side}_blocks")):
            for at in range(len(block.resnets)):
                resnets[f"{side}_blocks.{level}.resnets.{at}"] = f"{blocks}.{index}.0"
                rules.append((f"{side}_blocks.{level}.attentions.{at}.(.*)", rf"{blocks}.{index}.1.\1"))
                index += 1
            upsampler = f"{blocks}.{index - 1}.{1 + hasattr(block, 'attentions')}.conv"
            rules.append(
                (
                    f"{side}_blocks.{level}.{side}samplers.0.conv",
                    upsampler if side == "up" else f"{blocks}.{index}.0.op",
                )
            )
            index += side == "down"
    return rules + [(f"{own}.{a}", f"{original}.{b}") for own, original in resnets.items() for a, b in resnet.items()]


# By class: the rules, the prefixes under which diffusers' names are found too, and whether a final norm is swapped.
FLUX_PREFIXES = ("transformer.", "lycoris_", "lora_transformer_", "")
MODELS = {
    "UNet2DConditionModel": (unet_rules, ("lora_unet_", "lycoris_"), False),
    "SD3Transformer2DModel": (SD3, ("transformer.", "base_model.model.", "lora_transformer_", "lycoris_"), True),
    "FluxTransformer2DModel": (FLUX, FLUX_PREFIXES, True),
    "Flux2Transformer2DModel": (FLUX, FLUX_PREFIXES, True),
    "QwenImageTransformer2DModel": ([("(.*)", r"\1")], ("transformer.", "lycoris_", ""), False),
    "ZImageTransformer2DModel": (Z_IMAGE, ("diffusion_model.", "transformer.", "lycoris_", ""), False),
    "WanTransformer3DModel": (WAN, (), False),
}


class Place(NamedTuple):
    original: str
    rows: slice = slice(None)
    swaps: bool = False


def swapped(tensor):
    return torch.cat(tensor.chunk(2)[::-1])


def spelled(prefix, name):
    return prefix + (name.replace(".", "_") if prefix.endswith("_") else name)


class Denoiser:
    def __init__(self, model):
        rules, prefixes, swaps = MODELS[type(model).__name__]
        rules = rules(model) if callable(rules) else rules
        layers = {p: m for p, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}
        self._parts, self.keys, self._swapped = defaultdict(list), {}, set()
        for path in sorted(layers, key=lambda path: [path.endswith(end) for end in reversed(ROWS)]):
            at, match = next((at, m) for at, rule in enumerate(rules) if rule and (m := re.fullmatch(rule[0], path)))
            original = match.expand(rules[at][1])
            if swaps and type(model.get_submodule(path.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous":
                self._swapped.add(path)
            first = sum(len(layers[other].weight) for other in self._parts[original])
            place = Place(original, slice(first, first + len(layers[path].weight)), path in self._swapped)
            self._parts[original].append(path)
            self.keys |= {spelled(prefix, original): Place(original) for prefix in ("lora_unet_", "diffusion_model.")}
            self.keys |= {spelled(prefix, path): place for prefix in prefixes if None not in rules[:at]}

    def weights(self, state):
        """In the original layout, from diffusers' state dict."""
        own = {path: state[f"{path}.weight"] for paths in self._parts.values() for path in paths}
        own |= {path: swapped(own[path]) for path in self._swapped}
        return {original: torch.cat([own[path] for path in paths]) for original, paths in self._parts.items()}

    def load(self, weights, tensors):
        """Patches `weights`, and returns how many rows of each it has reached. Every tensor must be used."""
        left, reached = dict(tensors), dict.fromkeys(weights, 0)
        names = {re.sub(r"\.(lora_\w+\.weight|lokr_\w+|hada_\w+|alpha|dora_scale)$", "", key) for key in tensors}
        assert not names - self.keys.keys()
        for name in names:
            place = self.keys[name]
            weight = weights[place.original][place.rows]
            change = _change(lambda ending, name=name: left.pop(f"{name}.{ending}", None))
            assert (len(change), change.numel()) == (len(weight), weight.numel()), name
            patched = weight + (swapped(change) if place.swaps else change).reshape(weight.shape)
            if (scale := left.pop(f"{name}.dora_scale", None)) is not None:
                # It goes by outputs only if its first dimension is theirs. The norms are those before the change.
                norms = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
                assert scale.shape == norms.shape, name
                patched = patched * scale / (norms + torch.finfo(weight.dtype).eps)
            weight.copy_(patched)
            reached[place.original] += len(weight)
        assert not left
        return reached


def _change(take):
    alpha = take("alpha")
    if (first := take("lokr_w1")) is not None:
        second, rank = take("lokr_w2"), None
        if second is None:
            rank = len(down := take("lokr_w2_b"))
            second = torch.mm(take("lokr_w2_a"), down)
        product = torch.kron(first[:, :, None, None] if second.ndim == 4 else first, second)
    elif (down := take("hada_w1_b")) is not None:
        product, rank = torch.mm(take("hada_w1_a"), down) * torch.mm(take("hada_w2_a"), take("hada_w2_b")), len(down)
    else:
        up, down = take("lora_up.weight"), take("lora_down.weight")
        up, down = (take("lora_B.weight"), take("lora_A.weight")) if up is None else (up, down)
        product, rank = torch.mm(up.flatten(1), down.flatten(1)), len(down)
    return product if alpha is None or rank is None else product * (alpha.item() / rank)

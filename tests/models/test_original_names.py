"""The names of single files at the published architectures, against the real files' and diffusers' converters."""

import math
import re

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders import single_file_utils as stock

from tests.support import tiny
from tests.support.single_files import CONVERTERS, layout_of, original_shapes
from trainer.families.components import built_in_families
from trainer.models.original_names import llama_cpp_layout, open_clip_layout


def expand(text):
    """As a shell expands braces."""
    if not (match := re.search(r"\{([^{}]*)\}", text)):
        return {text}
    return {name for part in match[1].split(",") for name in expand(text[: match.start()] + part + text[match.end() :])}


_FLUX = """
{img_in,txt_in,time_in.{in,out}_layer,final_layer.{linear,adaLN_modulation.1}}
double_blocks.N.{img,txt}_{attn.{qkv,proj,norm.{query,key}_norm.scale},mlp.{0,2}}
single_blocks.N.{linear1,linear2,norm.{query,key}_norm.scale}
"""
_QWEN = "self_attn.{q,k,v,o}_proj,mlp.{gate,up,down}_proj,{input,post_attention}_layernorm"
_WAN_BLOCK = "residual.{0.gamma,2,3.gamma,6}"
_WAN_VAE = f"""
{{conv1,conv2}} {{en,de}}coder.{{conv1,head.{{0.gamma,2}},middle.{{{{0,2}}.{_WAN_BLOCK},1.{{norm.gamma,to_qkv,proj}}}}}}
"""
_WAN_LEVEL = f"{{{_WAN_BLOCK},shortcut,resample.1,time_conv}}"
LAYERS = {
    "FluxTransformer2DModel": _FLUX
    + "{vector,guidance}_in.{in,out}_layer double_blocks.N.{img,txt}_mod.lin single_blocks.N.modulation.lin",
    "Flux2Transformer2DModel": _FLUX + "{double_stream_modulation_{img,txt},single_stream_modulation}.lin",
    "SD3Transformer2DModel": """
        pos_embed x_embedder.proj {t,y}_embedder.mlp.{0,2} context_embedder final_layer.{linear,adaLN_modulation.1}
        joint_blocks.N.{x,context}_block.{attn.{qkv,proj,ln_q,ln_k},mlp.fc{1,2},adaLN_modulation.1}
        joint_blocks.N.x_block.attn2.{qkv,proj,ln_q,ln_k}""",
    "ZImageTransformer2DModel": """
        {x,cap}_pad_token x_embedder cap_embedder.{0,1} t_embedder.mlp.{0,2} final_layer.{linear,adaLN_modulation.1}
        {layers,{noise,context}_refiner}.N.{attention.{qkv,out,q_norm,k_norm},feed_forward.w{1,2,3}}
        {layers,{noise,context}_refiner}.N.{attention,ffn}_norm{1,2} {layers,noise_refiner}.N.adaLN_modulation.0""",
    "QwenImageTransformer2DModel": """
        img_in txt_in txt_norm norm_out.linear proj_out time_text_embed.timestep_embedder.linear_{1,2}
        transformer_blocks.N.{img,txt}_{mod.1,mlp.net.{0.proj,2}}
        transformer_blocks.N.attn.{to_{q,k,v,out.0,add_out},add_{q,k,v}_proj,norm_{,added_}{q,k}}""",
    "AutoencoderKLQwenImage": _WAN_VAE + f"{{encoder.downsamples,decoder.upsamples}}.N.{_WAN_LEVEL}",
    "AutoencoderKLWan": _WAN_VAE + f"{{encoder.downsamples,decoder.upsamples}}.N.{_WAN_LEVEL}",
    "WanTransformer3DModel": """
        patch_embedding {text,time}_embedding.{0,2} time_projection.1 head.{head,modulation}
        blocks.N.{modulation,norm3,ffn.{0,2},{self,cross}_attn.{q,k,v,o,norm_q,norm_k}}""",
    "Qwen3Model": f"model.{{embed_tokens,norm,layers.N.{{{_QWEN},self_attn.{{q,k}}_norm}}}}",
    "Qwen2_5_VLForConditionalGeneration": f"""
        lm_head model.{{embed_tokens,norm,layers.N.{{{_QWEN}}}}} visual.{{patch_embed.proj,merger.{{ln_q,mlp.{{0,2}}}}}}
        visual.blocks.N.{{norm{{1,2}},attn.{{qkv,proj}},mlp.{{gate,up,down}}_proj}}""",
    "CLIPTextModel": """
        text_model.{embeddings.{token,position}_embedding,final_layer_norm}
        text_model.encoder.layers.N.{layer_norm{1,2},mlp.fc{1,2},self_attn.{q,k,v,out}_proj}""",
}
"""As the original implementations and ComfyUI name them. N is the number of a block."""


def layers_in(names):
    numbered = r"(blocks?|layers|refiner|samples)\.\d+"
    return {re.sub(r"\.(weight|bias)$", "", re.sub(numbered, r"\1.N", name)) for name in names}


def built(library, class_name, config):
    with torch.device("meta"):
        if library == "diffusers":
            return getattr(diffusers, class_name).from_config(config)
        kind = getattr(transformers, class_name)
        return kind(kind.config_class(**config))


def published():
    found = {}
    for name, family in built_in_families().items():
        for hub_id, components in family.published.items() if family.has_single_file else ():
            for model, component in components.items():
                if component[1] in CONVERTERS or component[1] in LAYERS:
                    found.setdefault(str(component), pytest.param(name, component, id=f"{hub_id}/{model}"))
    return list(found.values())


def row_numbers(shapes):
    """Narrow tensors, in which each row of each tensor has a number of its own."""
    tensors, start = {}, 0
    for name, like in shapes.items():
        count = math.prod(like.shape[:1])
        tensors[name] = torch.arange(start, start + count).reshape(*like.shape[:1], *[1] * (like.ndim - 1), -1)
        tensors[name], start = tensors[name].squeeze(-1), start + count
    return tensors


@pytest.mark.parametrize(("family", "component"), published())
def test_each_row_goes_where_diffusers_puts_it(family, component):
    model = built(*component)
    layout, own = layout_of(family, model), model.state_dict()
    assert sorted(part for original in layout.values() for part in original.parts) == sorted(own)
    if component[1] in LAYERS:
        wanted = LAYERS[component[1]]
        if component[2].get("image_dim"):
            wanted += " img_emb.proj.{0,1,3,4} blocks.N.cross_attn.{k_img,v_img,norm_k_img}"
        if component[2].get("is_residual"):
            wanted = re.sub(
                r"\{encoder.down.*\}\.N\.",
                "{encoder.downsamples.N.downsamples,decoder.upsamples.N.upsamples}.N.",
                wanted,
            )
            assert {
                "decoder.upsamples.0.upsamples.3.resample.1.weight",
                "encoder.downsamples.1.downsamples.2.time_conv.bias",
            } <= layout.keys()
        assert layers_in(layout) == {name for word in wanted.split() for name in expand(word)}
    if component[1] not in CONVERTERS or component[2].get("is_residual"):  # diffusers cannot convert the 5B model's VAE
        return
    file = row_numbers(original_shapes(family, model))
    converted = CONVERTERS[component[1]](dict(file), model)
    assert converted.keys() == own.keys()
    for name, original in layout.items():
        assert torch.equal(original.to_file([converted[part] for part in original.parts]), file[name]), name
        assert all(converted[part].shape[:1] == own[part].shape[:1] for part in original.parts), name


def test_open_clip_is_as_diffusers_reads_it():
    model = transformers.CLIPTextModelWithProjection(tiny.tiny_text_config(tiny.make_tokenizer(tiny.WORDS, 10)))
    own = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    file = {f"x.{name}": each.to_file([own[p] for p in each.parts]) for name, each in open_clip_layout(model).items()}
    torch.testing.assert_close(stock.convert_open_clip_checkpoint(model, file, "x."), own, atol=0, rtol=0)


def test_a_gguf_whose_rows_llama_cpp_has_reordered_has_no_layout():
    model = built(*built_in_families()["z_image"].published["Tongyi-MAI/Z-Image"]["text_encoder"])
    assert "blk.35.attn_q_norm.weight" in llama_cpp_layout(model, "qwen3")
    assert llama_cpp_layout(model, "llama") is None

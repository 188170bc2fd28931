"""Starting from LoRA files that other programs wrote."""

import json
import re

import pytest
import torch
import transformers
from diffusers import StableDiffusionPipeline
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import load_file, save_file

from tests.models.test_pretrained import TEXT, VISION, open_spec
from tests.support import families, loras, reference
from tests.support.language_families import _multimodal
from tests.support.ranks import config_of
from trainer import InputError
from trainer.families.base import open_pipeline
from trainer.models import settings as model_settings

VARIED = {
    "r": 2,
    "lora_alpha": 6,
    "target_modules": ["attn1.to_q", "attn2.to_out.0", "conv1", "proj_in"],
    "rank_pattern": {"conv1": 3},
    "alpha_pattern": {"proj_in": 1},
}
TO_Q = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


@pytest.fixture
def opened(shared_settings):
    def open_from(file, *settings, model="unet"):
        return open_pipeline(
            config_of(*shared_settings, f"models.{model}.mode=lora", f"models.{model}.path={file}", *settings)
        )

    return open_from


def adapted(model, **options):
    return inject_adapter_in_model(LoraConfig(init_lora_weights=False, **options), model)


def assert_starts_as(pipeline, name, wanted):
    torch.testing.assert_close(loras.changes_of(pipeline.specs[name], loras.start_weights(pipeline)[name]), wanted)


def saved(tensors, folder):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "lora.safetensors")
    return folder / "lora.safetensors"


@pytest.mark.parametrize("form", ["kohya", "diffusers", "peft", "rslora"])
def test_ranks_alphas_and_targets_that_differ_by_layer(form, opened, base, tmp_path):
    unet, path = reference.load(base).unet, tmp_path
    model = get_peft_model(unet, LoraConfig(init_lora_weights=False, use_rslora=form == "rslora", **VARIED))
    if form == "kohya":
        tensors = {}
        for name, layer in ((name, layer) for name, layer in unet.named_modules() if hasattr(layer, "lora_A")):
            own = {"lora_down.weight": layer.lora_A["default"].weight, "lora_up.weight": layer.lora_B["default"].weight}
            own["alpha"] = torch.tensor(layer.lora_alpha["default"])
            tensors |= {f"lora_unet_{name.replace('.', '_')}.{key}": value.detach() for key, value in own.items()}
        path = saved(tensors, tmp_path)
    elif form == "diffusers":
        layers = {key.removeprefix("base_model.model."): t for key, t in get_peft_model_state_dict(model).items()}
        StableDiffusionPipeline.save_lora_weights(tmp_path, layers, unet_lora_adapter_metadata=VARIED)
    else:
        model.save_pretrained(tmp_path)
    pipeline = opened(path)
    assert_starts_as(pipeline, "unet", loras.changes(unet))
    assert pipeline.specs["unet"].sizes[TO_Q] == pytest.approx((2, 6 * 2**0.5 if form == "rslora" else 6))
    assert_starts_as(
        opened(path, "models.unet.lora.alpha=5", "models.unet.lora.targets=*"), "unet", loras.changes(unet)
    )
    export = loras.write(pipeline, loras.start_weights(pipeline), tmp_path / "export")
    # From a kohya file, diffusers gives every attention layer the commonest alpha, which here is the convolutions'.
    for file in [loras.DIFFUSERS] if form == "rslora" else [loras.DIFFUSERS, loras.KOHYA]:
        (pipe := reference.load(base)).load_lora_weights(export / file)
        torch.testing.assert_close(loras.changes(pipe.unet), loras.changes(unet))


@pytest.mark.parametrize(
    ("model", "prefix", "pattern", "old_form"),
    [
        ("unet", "unet.", r"\.lora_[AB]", ".lora.{}"),
        ("unet", "", r"\.(to_q|to_out)(\.0)?\.lora_[AB]", r".processor.\1_lora.{}"),
        ("text_encoder", "text_encoder.text_model.", r"\.lora_[AB]", ".lora_linear_layer.{}"),
        ("text_encoder", "text_encoder.text_model.", r"\.(q|out)_proj\.lora_[AB]", r".to_\1_lora.{}"),
    ],
)
def test_the_older_forms_of_diffusers(model, prefix, pattern, old_form, opened, base, tmp_path):
    targets = ["to_q", "to_out.0", "q_proj", "out_proj"]
    stock = adapted(getattr(reference.load(base), model), r=3, lora_alpha=3, target_modules=targets)
    tensors = {
        prefix + re.sub(pattern, old_form.format("down" if "lora_A" in key else "up"), key): tensor
        for key, tensor in get_peft_model_state_dict(stock).items()
    }
    assert_starts_as(opened(saved(tensors, tmp_path), model=model), model, loras.changes(stock))


def test_a_stored_run_that_recorded_no_layers_keeps_its_own_alpha_and_targets(opened, base, tmp_path):
    unet = reference.load(base).unet
    get_peft_model(
        unet, LoraConfig(r=16, lora_alpha=4, target_modules=["to_q"], init_lora_weights=False)
    ).save_pretrained(tmp_path)
    pipeline = opened(tmp_path)
    assert_starts_as(pipeline, "unet", loras.changes(unet))
    assert list(pipeline.specs["unet"].sizes.values()) == [(16, 4)] * 2
    pipeline.follow_adapters(pipeline.config.models)
    assert len(pipeline.config.models["unet"].lora.layers) == 2

    # Releases up to 0.3 converted such a file to the run's settings.
    pipeline.follow_adapters(
        {"unet": model_settings.ModelConfig("lora", path=str(tmp_path), lora=model_settings.LoraConfig(rank=16))}
    )
    assert_starts_as(pipeline, "unet", loras.changes(unet))
    assert list(pipeline.specs["unet"].sizes.values()) == [(16, 16)] * 8
    assert pipeline.config.models["unet"].lora.layers == {}


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        (
            "flux",
            {
                "double_blocks_0_txt_attn_qkv": [f"transformer_blocks.0.attn.add_{x}_proj" for x in "qkv"],
                "single_blocks_0_linear1": [
                    f"single_transformer_blocks.0.{x}" for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
                ],
                "final_layer_adaLN_modulation_1": ["norm_out.linear"],
            },
        ),
        ("sd3", {"joint_blocks_1_x_block_attn_qkv": [f"transformer_blocks.1.attn.to_{x}" for x in "qkv"]}),
    ],
)
def test_the_fused_layers_of_kohya(family, fused, tmp_path):
    (pipe := families.FAMILIES[family][0]()).save_pretrained(tmp_path / "base")
    tensors, wanted = {}, {}
    for name, paths in fused.items():
        layers = [pipe.transformer.get_submodule(path) for path in paths]
        rows = [layer.out_features for layer in layers]
        down, up = torch.randn(12, layers[0].in_features), torch.randn(sum(rows), 12)
        own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
        tensors |= {f"lora_unet_{name}.{key}": tensor for key, tensor in own.items()}
        change = up @ down / 4
        wanted |= zip(paths, (torch.cat(change.chunk(2)[::-1]) if "final" in name else change).split(rows), strict=True)
    settings = f"pipeline={family}", f"pipeline.path={tmp_path / 'base'}", "roles.denoiser=lora"
    config = config_of("+experiment=sd_unet_te", *settings, f"models.transformer.path={saved(tensors, tmp_path)}")
    assert_starts_as(open_pipeline(config), "transformer", wanted)


KOHYA_TO_Q = f"lora_unet_{TO_Q.replace('.', '_')}"
PLAIN = {f"{KOHYA_TO_Q}.lora_down.weight": torch.ones(2, 8), f"{KOHYA_TO_Q}.lora_up.weight": torch.ones(8, 2)}
LOKR = {f"{KOHYA_TO_Q}.lokr_w1": torch.ones(2, 2), f"{KOHYA_TO_Q}.lokr_w2": torch.ones(4, 4)}
BARE = {f"{TO_Q}.lora_A.weight": torch.ones(2, 8), f"{TO_Q}.lora_B.weight": torch.ones(8, 2)}


@pytest.mark.parametrize(
    ("tensors", "setting", "words"),
    [
        (PLAIN | {f"{KOHYA_TO_Q}.dora_scale": torch.ones(1, 8)}, "seed=0", "scales the inputs"),
        ({f"{KOHYA_TO_Q}.hada_w1_a": torch.ones(8, 2)}, "seed=0", "not the tensors of one"),
        (LOKR | {f"{KOHYA_TO_Q}.dora_scale": torch.ones(8, 1)}, "seed=0", "not the tensors of one"),
        (LOKR | {f"{KOHYA_TO_Q}.lokr_t2": torch.ones(2, 2, 3, 3)}, "seed=0", "Tucker core"),
        (LOKR | {f"{KOHYA_TO_Q}.lokr_w2": torch.ones(4, 5)}, "seed=0", "for another model"),
        (LOKR | {key.replace("to_q", "to_k"): value for key, value in PLAIN.items()}, "seed=0", "mixes lo"),
        (LOKR, "models.unet.lora.kind=loha", "Set models.unet.lora.kind=lokr"),
        (LOKR, "models.unet.lora.factor=4", "another factor than 4"),
        (LOKR, "models.unet.lora.dropout=0.1", "applies to the kinds lora and dora"),
        (PLAIN, "models.unet.lora.factor=4", "only to lora.kind=lokr"),
        (
            {f"{KOHYA_TO_Q}.lokr_w1": torch.ones(2, 4), f"{KOHYA_TO_Q}.lokr_w2": torch.ones(4, 2)},
            "seed=0",
            "No one models.unet.lora.factor",
        ),
        (dict([*PLAIN.items()][:1]), "seed=0", "only one of the two"),
        (PLAIN | {f"{KOHYA_TO_Q}.lora_down.weight": torch.ones(2, 9)}, "seed=0", "for another model"),
        (PLAIN | {f"{KOHYA_TO_Q}.alpha": torch.tensor(torch.nan)}, "seed=0", "not above 0"),
        ({key.replace("mid", "top"): value for key, value in PLAIN.items()}, "seed=0", "no place for lora_unet_top"),
        ({key.replace("unet", "te"): value for key, value in PLAIN.items()}, "seed=0", "no adapter for unet"),
        (PLAIN | {f"{KOHYA_TO_Q}.lora_up.scale_weight": torch.ones(())}, "seed=0", "also holds .*scale_weight"),
        (PLAIN | {f"{KOHYA_TO_Q}.diff_b": torch.ones(8)}, "seed=0", "full differences"),
        (PLAIN | {f"{TO_Q}.alpha": torch.ones(())}, "seed=0", "no layer of that name"),
        ({key: value.to(torch.int8) for key, value in PLAIN.items()}, "seed=0", "are quantised"),
        (BARE | {f"{TO_Q}.lora_B.bias": torch.ones(8)}, "seed=0", "also holds .*lora_B.bias"),
        (
            BARE | {key.replace("mid", "top"): value.clone() for key, value in BARE.items()},
            "seed=0",
            "no place for top",
        ),
        (PLAIN, "models.unet.lora.rank=16", "Set models.unet.lora.rank=2"),
        (PLAIN, "models.unet.lora.targets=to_k", "Add them to models.unet.lora.targets"),
        (PLAIN, "models.unet.parts.a={match: [attn1], mode: train}", "give another mode"),
        (PLAIN, "models.unet.mode=train", "add models.unet.mode=lora"),
    ],
)
def test_what_cannot_be_trained_on_is_named(tensors, setting, words, opened, tmp_path):
    with pytest.raises(InputError, match=words):
        opened(saved(tensors, tmp_path), setting)


@pytest.mark.parametrize("form", ["peft", "diffusers"])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("init_lora_weights", value) for value in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")],
        *[(field, True) for field in ("use_dora", "lora_bias", "use_qalora", "of_a_later_release")],
        *[(field, [1]) for field in ("trainable_token_indices", "alora_invocation_tokens", "target_parameters")],
        *[("layer_replication", [[0, 1]]), ("peft_type", "ADALORA"), ("r", 3), ("rank_pattern", {"to_q": 3})],
        *[("target_modules", ["to_k"]), ("lora_alpha", "high"), ("alpha_pattern", {"(": 1})],
    ],
)
def test_a_field_that_cannot_be_obeyed_is_named(form, field, value, opened, tmp_path):
    fields = {"r": 2, "lora_alpha": 4, "target_modules": ["to_q"], field: value}
    if form == "peft":
        (tmp_path / "adapter_config.json").write_text(json.dumps(fields))
        save_file({f"base_model.model.{key}": t for key, t in BARE.items()}, tmp_path / "adapter_model.safetensors")
    else:
        StableDiffusionPipeline.save_lora_weights(tmp_path, BARE, unet_lora_adapter_metadata=fields)
    with pytest.raises(InputError, match=rf"\b{field}\b"):
        opened(tmp_path)


def _llava():
    towers = {"vision_config": transformers.CLIPVisionConfig(**VISION), "text_config": transformers.LlamaConfig(**TEXT)}
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**towers))


def _qwen():
    return _multimodal(transformers.Qwen2_5_VLForConditionalGeneration, 2)


OLD_LLAVA = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal": "multi_modal",
    "lm_head": "language_model.lm_head",
}


@pytest.mark.parametrize(
    ("build", "old_names", "file"),
    [
        (_llava, OLD_LLAVA, "adapter_model.safetensors"),
        (_qwen, {"model.language_model.": "model.", "model.visual.": "visual."}, "adapter_model.bin"),
    ],
)
def test_an_adapter_with_the_names_of_transformers_4_51(build, old_names, file, tmp_path):
    """It starts as the model that was saved. PEFT 0.22 itself finds only some of these layers."""
    (model := build()).save_pretrained(tmp_path / "base")
    targets = ["q_proj", "qkv", "up_proj", "linear_1", "lm_head"]
    config = LoraConfig(
        r=2, lora_alpha=6, alpha_pattern={"up_proj": 1}, target_modules=targets, init_lora_weights=False
    )
    get_peft_model(model, config).save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    tensors = load_file(new := tmp_path / "lora" / "adapter_model.safetensors")
    for own, old in old_names.items():
        tensors = {key.replace(f"base_model.model.{own}", f"base_model.model.{old}"): t for key, t in tensors.items()}
    (torch.save if file.endswith(".bin") else save_file)(tensors, new.with_name("old"))
    new.unlink()
    new.with_name("old").rename(new.with_name(file))
    spec = open_spec("vlm", path=str(tmp_path / "base"), mode="lora", lr=1, lora={"path": str(new.parent)})
    found = loras.changes_of(spec, spec.added_weights(spec.build_empty()))
    torch.testing.assert_close(found, loras.changes(model))


def test_a_head_that_peft_has_untied_is_refused(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True))
    model.save_pretrained(tmp_path / "base")
    adapter = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    torch.nn.init.normal_(model.lm_head.modules_to_save["default"].weight)
    adapter.save_pretrained(tmp_path / "lora")
    options = {"lora": {"path": str(tmp_path / "lora")}, "parts": {"head": {"match": ["lm_head"], "mode": "train"}}}
    spec = open_spec("lm", path=str(tmp_path / "base"), mode="lora", lr=1, **options)
    with pytest.raises(InputError, match="modules_to_save"):
        spec.added_weights(spec.build_empty())

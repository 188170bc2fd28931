"""`lora_kohya.safetensors`: its names, its effect in stock diffusers, and reading it again."""

import json
import re
from typing import ClassVar

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support import families, loras, reference, tiny
from tests.support.compare import assert_identical, difference
from tests.support.loras import DIFFUSERS, KOHYA
from tests.support.marks import wide
from tests.support.ranks import command, config_of, train
from trainer.config.schema import Config
from trainer.export.kohya import kohya_tensors
from trainer.families.base import open_pipeline
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.settings import PipelineConfig
from trainer.models.lora_names import KohyaNaming
from trainer.models.settings import LoraConfig, ModelConfig
from trainer.sharding.modules import Traits

# ComfyUI looks each layer up by its whole name, and skips what it does not find.
CLIP = r"text_model_encoder_layers_\d+_self_attn_(q|k|v|out)_proj"
UNET_ATTENTION = r"transformer_blocks_\d+_attn[12]_to_(q|k|v|out_0)"
JOINT_ATTENTION = r"transformer_blocks_\d+_attn_(to_(q|k|v|out_0|add_out)|add_[qkv]_proj)"
T5 = r"text_encoders\.t5xxl\.transformer\.encoder\.block\.\d+\.layer\.0\.SelfAttention\.[qkvo]"
WITH_ALPHA, WITHOUT_ALPHA = r"\.(lora_(down|up)\.weight|alpha)", r"\.lora_[AB]\.weight"
NAMES = {
    "sd15": (
        WITH_ALPHA,
        rf"lora_unet_(mid_block|(down|up)_blocks_\d)_attentions_\d_{UNET_ATTENTION}",
        f"lora_te_{CLIP}",
    ),
    "sdxl": (
        WITH_ALPHA,
        rf"lora_unet_(middle_block|(input|output)_blocks_\d)_1_{UNET_ATTENTION}",
        f"lora_te1_{CLIP}",
        f"lora_te2_{CLIP}",
    ),
    "sd3": (
        WITHOUT_ALPHA,
        rf"transformer\.{JOINT_ATTENTION.replace('_', '[._]')}",
        rf"text_encoder\.{CLIP.replace('_', '[._]')}",
        rf"text_encoder_2\.{CLIP.replace('_', '[._]')}",
    ),
    "flux": (WITH_ALPHA, f"lora_transformer_(single_)?{JOINT_ATTENTION}", f"lora_te1_{CLIP}"),
}
MODELS = {
    "sd15": ["unet", "text_encoder"],
    "sdxl": ["unet", "text_encoder", "text_encoder_2"],
    "sd3": ["transformer", "text_encoder", "text_encoder_2"],
    "flux": ["transformer", "text_encoder"],
}


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    torch.manual_seed(0)
    pipe, folder = families.FAMILIES[request.param][0](), tmp_path_factory.mktemp(request.param)
    pipe.save_pretrained(folder)
    return request.param, folder, type(pipe)


def opened(family, models, *own):
    settings = [f"models.{model}.{setting}" for model in models for setting in ("mode=lora", *own)]
    return open_pipeline(
        config_of(
            "+experiment=sd_unet_te",
            f"pipeline={family[0]}",
            f"pipeline.path={family[1]}",
            "roles.text_encoders=frozen",
            *settings,
        )
    )


def loaded(family, file=None):
    pipe = reference.load(family[1], kind=family[2])
    if file:
        pipe.load_lora_weights(file)
    return pipe


def draw(pipe):
    options = {"height": tiny.SIDE, "width": tiny.SIDE, "num_inference_steps": 2}
    options |= {"max_sequence_length": families.T5_TOKENS} if hasattr(pipe, "transformer") else {}
    return pipe("big red owl", generator=torch.Generator().manual_seed(0), **options).images[0]


def test_both_files_draw_the_same_image_and_come_back_the_same(family, tmp_path):
    models, (ending, *layers) = MODELS[family[0]], NAMES[family[0]]
    pipeline = opened(family, models, "lora.rank=2", "lora.alpha=6")
    adapters = loras.random_weights(pipeline)
    first = loras.write(pipeline, adapters, tmp_path / "first")
    keys = list(load_file(first / KOHYA))
    counts = [sum(bool(re.fullmatch(layer + ending, key)) for key in keys) for layer in layers]
    assert counts == [len(adapters[model]) // 2 * (3 if ending == WITH_ALPHA else 2) for model in models]
    assert sum(counts) == len(keys)

    pipes = {file: loaded(family, first / file) for file in (DIFFUSERS, KOHYA)}
    assert difference(*map(draw, pipes.values())) <= 1 < difference(draw(pipes[KOHYA]), draw(loaded(family)))
    for file, pipe in pipes.items():
        for model in models:
            wanted = loras.changes_of(pipeline.specs[model], adapters[model])
            torch.testing.assert_close(loras.changes(getattr(pipe, model)), wanted)
        again = opened(family, models, f"path={first / file}")
        second = loras.write(again, loras.start_weights(again), tmp_path / file)
        assert again.warnings() == []
        for name in {file, KOHYA}:
            assert_identical(load_file(second / name), load_file(first / name))


@pytest.mark.wide
def test_every_kind_of_layer_is_named(family, tmp_path):
    """Convolutions, embeddings of the timestep and feed-forward layers too."""
    denoiser = MODELS[family[0]][0]
    pipeline = opened(family, [denoiser], "lora.rank=2", "lora.alpha=6", "lora.targets=*")
    adapters = loras.random_weights(pipeline)
    file = loras.write(pipeline, adapters, tmp_path / "first") / KOHYA
    wanted = loras.changes_of(pipeline.specs[denoiser], adapters[denoiser])
    torch.testing.assert_close(loras.changes(getattr(loaded(family, file), denoiser)), wanted)
    again = opened(family, [denoiser], f"lora.path={file}")
    torch.testing.assert_close(loras.changes_of(again.specs[denoiser], loras.start_weights(again)[denoiser]), wanted)


@pytest.mark.parametrize("family", [wide("sd3"), "flux"], indirect=True)
def test_a_t5_is_in_the_file_and_leaves_it_readable(family, tmp_path):
    t5 = {"sd3": "text_encoder_3", "flux": "text_encoder_2"}[family[0]]
    pipeline = opened(family, ["transformer", t5], "lora.rank=2", "lora.alpha=6")
    adapters = loras.random_weights(pipeline)
    file = loras.write(pipeline, adapters, tmp_path / "first") / KOHYA
    assert sum(bool(re.fullmatch(T5 + WITHOUT_ALPHA, key)) for key in load_file(file)) == len(adapters[t5])
    wanted = {name: loras.changes_of(pipeline.specs[name], own) for name, own in adapters.items()}
    torch.testing.assert_close(loras.changes(loaded(family, file).transformer), wanted["transformer"])
    for path in (file, file.parent):
        again = opened(family, [t5], f"path={path}")
        torch.testing.assert_close(loras.changes_of(again.specs[t5], loras.start_weights(again)[t5]), wanted[t5])


HEADS = {"attention_head_dim": 8, "num_attention_heads": 2, "num_layers": 2, "in_channels": 4}
TRANSFORMERS = {
    "QwenImagePipeline": (
        lambda: diffusers.QwenImageTransformer2DModel(**HEADS, joint_attention_dim=8, axes_dims_rope=(2, 2, 4)),
        f"lora_unet_{JOINT_ATTENTION}{WITH_ALPHA}",
    ),
    "Flux2KleinPipeline": (
        lambda: diffusers.Flux2Transformer2DModel(**HEADS, num_single_layers=1, joint_attention_dim=8),
        rf"lora_unet_(double_blocks_\d_(img|txt)_attn_(qkv|proj)|single_blocks_0_linear1){WITH_ALPHA}",
    ),
    "ZImagePipeline": (
        lambda: diffusers.ZImageTransformer2DModel(
            dim=16, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=8, axes_dims=[2, 2, 4]
        ),
        rf"diffusion_model\.(layers|(noise|context)_refiner)\.0\.attention\.to_(q|v|out\.0){WITH_ALPHA}",
    ),
    "Krea2Pipeline": (
        lambda: diffusers.Krea2Transformer2DModel(
            **HEADS,
            **{"num_key_value_heads": 1, "intermediate_size": 8, "text_hidden_dim": 8, "text_intermediate_size": 8},
            **{"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "axes_dims_rope": (2, 2, 4)},
        ),
        rf"transformer\.(transformer_|text_fusion\.\w+_)blocks\.\d\.attn\.to_(q|v|out\.0){WITHOUT_ALPHA}",
    ),
}


def transformer_alone(stock, folder, naming=None, **lora):
    """A family from outside the package. It leaves `to_k` out, so that a fused layer has a gap."""

    class Family(DiffusersFolder):
        stock_class, denoiser, stock_lora_models, kohya_naming = stock, "transformer", ("transformer",), naming
        traits: ClassVar = {"transformer": Traits(lora_targets=("to_q", "to_v", "to_out.0", "add_?_proj", "to_qkv*"))}

    if not folder.exists():
        (model := TRANSFORMERS[stock][0]()).save_pretrained(folder / "transformer")
        index = {"_class_name": stock, "transformer": ["diffusers", type(model).__name__]}
        (folder / "model_index.json").write_text(json.dumps(index))
    models = {"transformer": ModelConfig("lora", lora=LoraConfig(**lora))}
    return Family(Config(pipeline=PipelineConfig(path=str(folder)), models=models))


@pytest.mark.parametrize("stock", TRANSFORMERS)
def test_newer_transformers(stock, tmp_path):
    pipeline = transformer_alone(stock, tmp_path / "base", rank=2, alpha=6)
    adapters, kind = loras.random_weights(pipeline), getattr(diffusers, stock)
    first = loras.write(pipeline, adapters, tmp_path / "first")
    assert [key for key in load_file(first / KOHYA) if not re.fullmatch(TRANSFORMERS[stock][1], key)] == []
    wanted = loras.changes_of(pipeline.specs["transformer"], adapters["transformer"])
    for file in (DIFFUSERS, KOHYA):
        model = TRANSFORMERS[stock][0]()
        tensors, metadata = kind.lora_state_dict(first / file, return_lora_metadata=True)
        kind.load_lora_into_transformer(tensors, transformer=model, metadata=metadata)
        torch.testing.assert_close(loras.changes(model), wanted)
        again = transformer_alone(stock, tmp_path / "base", path=str(first / file))
        second = loras.write(again, loras.start_weights(again), tmp_path / file)
        assert_identical(load_file(second / file), load_file(first / file))


def test_a_family_chooses_its_naming(tmp_path):
    pipeline = transformer_alone("Krea2Pipeline", tmp_path / "base", KohyaNaming("lycoris_", has_alpha=True), alpha=3)
    tensors = kohya_tensors(pipeline, loras.random_weights(pipeline), pipeline.specs)
    assert tensors["lycoris_transformer_blocks_0_attn_to_q.alpha"] == 3


def test_a_lora_that_cannot_be_exported_is_not_lost_with_its_checkpoint(quick, tmp_path):
    job = *quick, "roles.denoiser=lora", "roles.text_encoders=frozen", "train.steps=2", "export.every_checkpoint=true"
    job = *job, "checkpoint.every=1", "checkpoint.keep=1"
    (obstacle := tmp_path / "run/loras/step-00000001").parent.mkdir(parents=True)
    obstacle.write_text("mine")
    assert "The LoRA of step 1 is not exported" in train(*job, ranks=1, status=2).output
    obstacle.unlink()
    assert len(list(train(*job, ranks=1).folder.glob(f"loras/*/{KOHYA}"))) == 2


def test_a_run_exports_every_checkpoint_and_is_trained_on_without_its_file(quick, base, tmp_path):
    settings = *quick, "roles.denoiser=lora", "roles.text_encoders=lora", "train.steps=3", "models.unet.lr=5e-2"
    sizes = "models.unet.lora.rank=2", "models.unet.lora.alpha=6", "models.unet.lora.targets=[attn1.to_?,conv1]"
    first = *settings, *sizes, "checkpoint.every=1", "checkpoint.keep=1", "export.every_checkpoint=true"
    run = train(*first, "train.stop_at=2")
    command("export", run.folder, "-o", tmp_path / "at 2")
    assert_identical(load_file(run.folder / "loras/step-00000002" / KOHYA), load_file(tmp_path / "at 2" / KOHYA))
    run = train(*first, "export.single_file=true", ranks=1)
    assert [path.name for path in (run.folder / "checkpoints").glob("step-*")] == ["step-00000003"]
    files = sorted((run.folder / "loras").glob("*/*.safetensors"))
    assert [(f.parent.name, f.name) for f in files] == [
        (f"step-{n:08d}", f) for n in (1, 2, 3) for f in (KOHYA, DIFFUSERS)
    ]

    # With a single file, the export has the LoRA both merged in and on its own.
    export = run.folder / "export"
    assert (export / "single_file.safetensors").is_file()
    assert "load_lora_weights" not in run.output
    pipe = reference.load(base)
    pipe.load_lora_weights(export)
    assert (
        difference(draw(pipe), draw(reference.load(export))) <= 1 < difference(draw(pipe), draw(reference.load(base)))
    )
    with safe_open(export / KOHYA, "pt") as file:
        metadata = file.metadata()
    assert metadata.items() >= {"ss_network_dim": "2", "ss_network_alpha": "6.0", "ss_steps": "3"}.items()
    assert not any(str(base.parent) in value for value in metadata.values())

    start = (export / KOHYA).rename(tmp_path / "start.safetensors")
    only_unet = "roles.text_encoders=frozen", f"models.unet.lora.path={start}", "models.unet.lr=1e-30"
    second = train(*settings, *only_unet, "train.steps=1", f"output_dir={tmp_path / 'second'}", ranks=1)
    assert re.search(r"warning: 8 layer\(s\) of .* are left out, such as lora_te_", second.output)
    elsewhere = f"checkpoint.init_from={second.folder}", f"output_dir={tmp_path / 'third'}"
    assert "took their ranks and alphas from a file" in train(*settings, *elsewhere, ranks=1, status=2).output
    wanted = {key: tensor for key, tensor in load_file(start).items() if key.startswith("lora_unet")}
    start.rename(tmp_path / "gone")
    command("export", second.folder, "-o", tmp_path / "later")
    torch.testing.assert_close(load_file(tmp_path / "later" / KOHYA), wanted, atol=1e-20, rtol=0)

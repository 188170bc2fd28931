"""Whatever changes the meaning of stored weights is obeyed or refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families.test_model_configs import as_single_file
from tests.models.test_pretrained import TEXT, open_spec, start_of
from tests.support import tiny
from tests.support.ranks import config_of, train
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.models.spec import WeightReader
from trainer.runs.identity import base_weights

LAYER = "model.layers.1.mlp.up_proj"
WEIGHT, FLOAT8 = f"{LAYER}.weight", torch.float8_e4m3fn
STORED = torch.randn(24, 16, generator=torch.Generator().manual_seed(0)).to(FLOAT8)
ONE = torch.ones(())


def comfy(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).save_pretrained(
        folder := tmp_path_factory.mktemp("m")
    )
    return folder


@pytest.fixture
def spec_with(llama, tmp_path):
    def make(tensors, metadata=None, **settings):
        shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        save_file(load_file(llama / "model.safetensors") | tensors, tmp_path / "model" / "model.safetensors", metadata)
        return open_spec("lm", path=str(tmp_path / "model"), **settings)

    return make


@pytest.mark.parametrize(
    ("leaf", "shape", "block", "more"),
    [
        ("scale_weight", (), (24, 16), {"scaled_fp8": torch.zeros(2, dtype=FLOAT8), f"{LAYER}.scale_input": ONE}),
        ("weight_scale", (1,), (24, 16), {f"{LAYER}.comfy_quant": comfy(format="float8_e4m3fn")}),
        ("weight_scale", (24, 1), (1, 16), {f"{LAYER}.input_scale": ONE}),
        ("weight_scale", (24,), (1, 16), {}),
        ("weight_scale_inv", (3, 2), (8, 8), {}),
    ],
)
def test_float8_weights_are_multiplied_by_their_scales(leaf, shape, block, more, spec_with, llama):
    scale = torch.rand(shape) + 0.5
    spec = spec_with({WEIGHT: STORED, f"{LAYER}.{leaf}": scale, **more})
    wanted = STORED.float() * torch.kron(scale.reshape(24 // block[0], -1), torch.ones(block))
    assert torch.equal(start_of(spec)[WEIGHT], wanted)
    assert torch.equal(WeightReader(spec, spec.build_empty()).read(WEIGHT, slice(5, 19)), wanted[5:19])
    assert spec.weights.shapes.keys() == load_file(llama / "model.safetensors").keys()


def test_what_the_stock_loader_passes_over_is_passed_over(spec_with, tmp_path):
    extra = {"value_head.weight": torch.ones(1, 16), f"{LAYER}.bias": torch.ones(24)}
    for tensors in (extra | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, {WEIGHT: STORED}):
        found = {name: tensor.float() for name, tensor in start_of(spec_with(tensors, {"format": "pt"})).items()}
        stock = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
        torch.testing.assert_close(found, dict(stock.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize("body_alone", [False, True])
@pytest.mark.parametrize(
    ("tensors", "metadata", "named"),
    [
        ({WEIGHT: torch.ones(24, 16, dtype=torch.int8), f"{LAYER}.SCB": torch.ones(24)}, None, "torch.int8"),
        ({f"{WEIGHT}.absmax": ONE}, None, "weight.absmax"),
        ({f"{LAYER}.scale_weight": ONE}, None, "scale_weight"),
        ({f"{LAYER}.lora_A.weight": torch.ones(2, 16)}, None, "lora_A"),
        ({WEIGHT: STORED, f"{LAYER}.weight_scale": ONE, f"{LAYER}.weight_scale_2": ONE.clone()}, None, "scale_2"),
        ({WEIGHT: STORED, f"{LAYER}.weight_scale": ONE, f"{LAYER}.pre_quant_scale": ONE.clone()}, None, "pre_quant"),
        ({WEIGHT: STORED, f"{LAYER}.weight_scale_inv": torch.ones(2, 1)}, None, "weight_scale_inv"),
        ({WEIGHT: STORED, f"{LAYER}.weight_scale": torch.ones(24, 1, dtype=torch.uint8)}, None, "weight_scale"),
        ({WEIGHT: STORED, f"{LAYER}.comfy_quant": comfy(format="mxfp8")}, None, "format=mxfp8"),
        ({WEIGHT: STORED, "all_factors": ONE}, None, "all_factors"),
        ({WEIGHT: STORED}, {"scales": "[2]"}, "metadata scales"),
        ({WEIGHT: STORED}, {"_quantization_metadata": '{"layers": {"a": {"format": "nvfp4"}}}'}, "nvfp4"),
    ],
)
def test_what_cannot_be_read_is_named(tensors, metadata, named, body_alone, spec_with):
    with pytest.raises(InputError, match=named):
        start_of(spec_with(tensors, metadata, **{"_target_": "transformers.LlamaModel"} if body_alone else {}))


def test_an_adapter_inside_a_models_folder_is_not_passed_over(llama, tmp_path):
    (shutil.copytree(llama, tmp_path / "model") / "adapter_config.json").write_text("{}")
    pipeline = open_pipeline(config_of("+experiment=toy", "output_dir=unused", f"+models.lm.path={tmp_path / 'model'}"))
    with pytest.raises(InputError, match=r"also has an adapter_config\.json"):
        pipeline.check_new_run()


def scaled_in_place(file, ending):
    """Returns the weight that the file then stands for."""
    tensors = load_file(file)
    name = next(name for name in tensors if name.endswith(ending))
    scale = tensors[name].abs().max() / 448
    stored = (tensors[name] / scale).to(FLOAT8)
    save_file(tensors | {name: stored, name.replace(".weight", ".scale_weight"): scale}, file, {"format": "pt"})
    return name, stored.float() * scale


def test_a_scaled_single_file(base, settings, tmp_path):
    file = as_single_file(tiny.tiny_pipeline(), tmp_path / "single")
    _, wanted = scaled_in_place(file, "middle_block.1.transformer_blocks.0.attn1.to_q.weight")
    config = [*settings, f"pipeline.path={file}", f"pipeline.config_path={base}"]
    found = start_of(open_pipeline(config_of(*config)).specs["unet"])
    assert torch.equal(found["mid_block.attentions.0.transformer_blocks.0.attn1.to_q.weight"], wanted.half())
    save_file(load_file(file) | {"model.diffusion_model.out.2.weight.absmax": ONE}, file)
    with pytest.raises(InputError, match=r"weight\.absmax"):
        open_pipeline(config_of(*config))


@pytest.mark.wide
def test_an_export_holds_what_scaled_weights_stand_for(base, quick, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    name, wanted = scaled_in_place(folder / "text_encoder" / "model.safetensors", "0.mlp.fc1.weight")
    settings = *quick, f"pipeline.path={folder}", "roles.text_encoders=frozen", "train.steps=1"
    exported = load_file(train(*settings, ranks=1).folder / "export" / "text_encoder" / "model.safetensors")
    assert exported.keys() == load_file(base / "text_encoder" / "model.safetensors").keys()
    assert torch.equal(exported[name], wanted)
    # Outputs that were cached without the scales are under the files' own fingerprint.
    spec = open_pipeline(config := config_of(*settings)).specs["text_encoder"]
    assert base_weights(spec, config).fingerprint != spec.weights.fingerprint()

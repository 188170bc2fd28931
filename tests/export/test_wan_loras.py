"""Wan's LoRAs: a file for each expert, for ComfyUI and for the stock pipeline."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import comfyui, loras, reference, wan
from tests.support.compare import assert_metrics
from tests.support.marks import wide, wide_but
from tests.support.ranks import config_of, train
from tests.tasks.test_denoiser_jobs import opened
from trainer.families.base import open_pipeline

FILES = {"transformer": "lora_kohya_high_noise.safetensors", "transformer_2": "lora_kohya_low_noise.safetensors"}
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
LORA = "roles.denoiser=lora", "roles.text_encoders=frozen"


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=5e-5, rtol=2e-5)


def assert_comfyui_gives(wanted, plain, file):
    denoiser = comfyui.Denoiser(plain)
    weights = denoiser.weights(plain.state_dict())
    denoiser.load(weights, load_file(file))
    assert_close(weights, denoiser.weights(wanted))


def test_each_expert_has_its_own_settings_and_files(settings, tmp_path):
    model = wan.Model.saved("experts", tmp_path / "base")
    clips, captions = wan.write_clips(tmp_path / "clips", 5)
    pipe, job = model.load(), [*model.settings(settings), f"data.path={tmp_path / 'clips'}", *LORA]
    sizes = {"transformer": (2, 60), "transformer_2": (3, 30)}
    own = [f"models.{name}.lora={{rank: {rank}, alpha: {alpha}}}" for name, (rank, alpha) in sizes.items()]
    for name, size in sizes.items():
        reference.add_lora(name, getattr(pipe, name), TARGETS, *size)
    rows = wan.fit(model, clips, captions, list(FILES), pipe=pipe).rows
    run = train(*job, *own, "fsdp.small_params=0")
    assert_metrics(run, rows)

    export, stock, plain = run.folder / "export", opened(run), model.load()
    card = (export / "README.md").read_text()
    assert "low_noise.safetensors', load_into_transformer_2=True)" in card
    for name, file in FILES.items():
        wanted = loras.merged(getattr(pipe, name))
        assert max((wanted[key] - own).abs().max() for key, own in getattr(plain, name).state_dict().items()) > 2e-3
        assert_close(loras.merged(getattr(stock, name)), wanted)
        assert_comfyui_gives(wanted, getattr(plain, name), export / file)
        assert f"`{file}` goes into ComfyUI's" in card
        for path in (export, export / file):
            again = open_pipeline(config_of(*job, f"models.{name}.lora.path={path}"))
            start = loras.start_weights(again)[name]
            assert_close(loras.merged_by_peft(getattr(plain, name), again.specs[name].peft_config(), start), wanted)
            assert not again.warnings()
    mixed_up = open_pipeline(config_of(*job, f"models.transformer.lora.path={export / FILES['transformer_2']}"))
    assert "the expert for high noise" in mixed_up.warnings()[0]


@pytest.mark.parametrize("targets", [wide("null"), "*"])
@pytest.mark.parametrize("kind", wide_but(["lora"], ["lora", "dora", "lokr", "loha"]))
def test_one_transformer_that_also_sees_an_image(kind, targets, settings, tmp_path):
    model = wan.Model.saved("i2v", tmp_path / "base")
    own = [f"models.transformer.lora.{each}" for each in (f"kind={kind}", "rank=2", "alpha=6", f"targets={targets}")]
    job = *model.settings(settings), "data.path=clips", *LORA
    pipeline, plain = open_pipeline(config_of(*job, *own)), model.load().transformer
    trained, spec = loras.random_changes(pipeline), pipeline.specs["transformer"]
    wanted = loras.merged_by_peft(plain, spec.peft_config(), trained["transformer"])
    folder = loras.write(pipeline, trained, tmp_path / "export")
    assert_comfyui_gives(wanted, plain, folder / loras.KOHYA)
    exec(pipeline.how_to_load(folder), scope := {})
    assert_close(loras.merged(scope["pipe"].transformer), wanted)
    again = open_pipeline(config_of(*job, f"models.transformer.lora.path={folder / loras.KOHYA}"))
    start = loras.start_weights(again)["transformer"]
    assert_close(loras.merged_by_peft(plain, again.specs["transformer"].peft_config(), start), wanted)
    if kind == "lora":
        (stock := model.load()).load_lora_weights(folder / loras.KOHYA)
        assert_close(loras.merged(stock.transformer), wanted)


def test_the_second_expert_alone_with_a_text_encoder(settings, tmp_path):
    model = wan.Model.saved("experts", tmp_path / "base")
    job = *model.settings(settings), "data.path=clips", *LORA, "models.transformer.mode=frozen"
    pipeline = open_pipeline(config_of(*job, "models.text_encoder.mode=lora"))
    trained = loras.random_weights(pipeline)
    folder = loras.write(pipeline, trained, tmp_path / "export")
    (file,) = folder.glob("lora_kohya*")
    assert file.name == FILES["transformer_2"]
    assert "text_encoders.umt5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q.lora_A.weight" in load_file(file)
    exec(pipeline.how_to_load(folder), scope := {})
    assert not loras.changes(scope["pipe"].transformer)
    paths = [f"models.{name}.lora.path={file}" for name in trained]
    start = loras.start_weights(open_pipeline(config_of(*job, "models.text_encoder.mode=lora", *paths)))
    assert_close(start, trained)
    for name, own in trained.items():
        assert_close(loras.changes(getattr(scope["pipe"], name)), loras.changes_of(pipeline.specs[name], own))


@pytest.mark.wide
@pytest.mark.parametrize("layout", ["context_parallel=2", "fsdp.offload=true fsdp.strategy=replicate"])
def test_other_kinds_and_a_helper_on_any_layout(layout, settings, tmp_path):
    """The helper is also on the layer whose output is gathered from the ranks that share a sample."""
    model = wan.Model.saved("experts", tmp_path / "base")
    wan.write_clips(tmp_path / "clips", 5)
    tensors = {}
    for layer, outputs in (("head.head", 16), ("blocks.0.self_attn.q", 36)):
        tensors[f"diffusion_model.{layer}.lora_A.weight"] = 0.2 * torch.randn(2, 36)
        tensors[f"diffusion_model.{layer}.lora_B.weight"] = 0.2 * torch.randn(outputs, 2)
    save_file(tensors, helper := tmp_path / "helper.safetensors")
    job = [*model.settings(settings), f"data.path={tmp_path / 'clips'}", *LORA]
    for name, kind in zip(FILES, ("dora", "lokr"), strict=True):
        job += [
            f"models.{name}.lora.kind={kind}",
            f"models.{name}.lora.targets=*",
            f"models.{name}.helper_lora.path={helper}",
        ]
    alone = train(*job, f"output_dir={tmp_path / 'alone'}", ranks=1)
    assert train(*job, *layout.split()).losses == pytest.approx(alone.losses, abs=1e-5)

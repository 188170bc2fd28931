"""A pipeline's models from single files, and exports as such."""

import functools
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support import families, language_families, single_files, wan
from tests.support.marks import wide_but
from tests.support.ranks import command, config_of, train
from tests.support.single_files import PREFIX, prefixed, save
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.families.components import built_in_families
from trainer.families.single_file import configs_for
from trainer.models.original_names import open_clip_layout
from trainer.models.single_files import open_file
from trainer.models.spec import WeightReader
from trainer.models.weights import WeightFiles
from trainer.runs.identity import base_weights

WANS = ["experts", "i2v", "5b"]
NAMES = [*families.FAMILIES, "flux2_klein", "qwen_image", "qwen_image_edit", "z_image", *WANS]
FORMATS = ["bf16", "fp8", "older_scaled_fp8", "newer_scaled_fp8", "quantised"]
FROZEN_ENCODERS = "roles.text_encoders=frozen"


@dataclass
class Model:
    """A pipeline as a folder, and the same weights as a file for each model."""

    name: str
    folder: Path
    tensors: dict
    shared: list

    @property
    def denoiser(self):
        return "unet" if "unet" in self.tensors else "transformer"

    @functools.cached_property
    def files(self):
        return {name: save(tensors, self.folder.with_name(name)) for name, tensors in self.tensors.items()}

    @functools.cached_property
    def configs(self):
        """With no weights."""
        return shutil.copytree(self.folder, self.folder.with_name("configs"), ignore=shutil.ignore_patterns("*.safet*"))

    def from_folder(self, *more):
        return [*self.shared, f"pipeline={self.name}", f"pipeline.path={self.folder}", *more]

    def from_files(self, *more):
        paths = [f"models.{name}.path={file}" for name, file in self.files.items()]
        return self.from_folder(f"pipeline.path={self.configs}", *paths, *more)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory, shared_settings, images):
    @functools.cache
    def make(name, form="bf16"):
        folder = tmp_path_factory.mktemp(name) / "pipeline"
        shared = [each for each in shared_settings if not each.startswith(("pipeline", "models"))]
        shared += ["train.steps=2", "schedule.warmup_steps=0", "fsdp.wrap_policy=whole", "output_dir=unused"]
        shared += [f"data.conditioning_path={images}"] * (name == "qwen_image_edit")
        if name in families.FAMILIES:
            torch.manual_seed(0)
            families.FAMILIES[name][0]().save_pretrained(folder)
            shared += [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (name in ("sd3", "flux"))
        elif name in WANS:
            clips = folder.with_name("clips")
            shared = [*wan.Model.saved(name, folder).settings(shared), f"data.path={clips}", "train.steps=2"]
            wan.write_clips(clips, 3, size=(2 * wan.SIDE,) * 2)
            name = "wan"
        else:
            language_families.FAMILIES[name].save(folder)
            shared += [f"pipeline.prompt_tokens={language_families.PROMPT_TOKENS}"]
        return Model(name, folder, single_files.split_up(name, folder, getattr(single_files, form)), shared)

    return make


def opened(*settings):
    return open_pipeline(config_of(*settings))


def assert_same_weights(found, wanted, but=()):
    """Whole, and as the second of three ranks reads them."""
    for name, spec in found.bases.items():
        model = spec.build_empty()
        readers = [WeightReader(each.bases[name], model) for each in (found, wanted)]
        assert readers[0].stored_name.keys() >= readers[1].stored_name.keys() - {"bn.num_batches_tracked"}
        for own in (own for own in readers[0].stored_name if not own.startswith(but)):
            whole = readers[1].read(own).float()
            assert torch.equal(readers[0].read(own).float(), whole), own
            if whole.ndim:
                rows = slice(-(-len(whole) // 3), 2 * -(-len(whole) // 3))
                assert torch.equal(readers[0].read(own, rows).float(), whole[rows]), own


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=[] if at % len(FORMATS) == FORMATS.index(form) else [pytest.mark.wide])
        for at, name in enumerate(NAMES, 4)
        for form in FORMATS
    ],
)
def test_files_hold_the_weights_of_the_folder(name, form, model_of):
    model = model_of(name, form)
    has_no_tower = form == "quantised" and name == "qwen_image"
    found = opened(*model.from_files())
    assert_same_weights(found, opened(*model.from_folder()), but=("model.visual.",) if has_no_tower else ())
    assert has_no_tower == any("lacks model.visual." in line for line in found.warnings())


@pytest.mark.parametrize("name", wide_but(["experts"], NAMES))
def test_files_train_as_the_folder_does_and_the_export_opens_as_a_single_file(name, model_of, tmp_path):
    model = model_of(name)
    job = f"models.{model.denoiser}.lr=1e-2", "train.steps=4"  # enough for each expert to have a turn
    wanted = train(*model.from_folder(*job, f"output_dir={tmp_path / 'folder'}"))
    found = train(*model.from_files(*job, f"output_dir={tmp_path / 'files'}", "export.single_file=true"))
    assert found.losses == wanted.losses
    export = found.folder / "export"
    files = {model.denoiser: "single_file.safetensors", "transformer_2": "single_file_transformer_2.safetensors"}
    for denoiser in files.keys() & model.tensors.keys():
        kind = getattr(diffusers, json.loads((export / denoiser / "config.json").read_text())["_class_name"])
        trained, start = kind.from_pretrained(export / denoiser), kind.from_pretrained(model.folder / denoiser)
        with single_files.any_flux_width(trained):
            stock = kind.from_single_file(str(export / files[denoiser]), config=str(export / denoiser))
        torch.testing.assert_close(stock.state_dict(), trained.state_dict(), atol=0, rtol=0)
        assert not torch.equal(*(torch.cat([p.flatten() for p in each.parameters()]) for each in (stock, start)))
    # The text encoders were trained too. Each file has the names of the one that it was read from.
    paths = {name: export / f"single_file_{name}.safetensors" for name in model.tensors if "text" in name}
    for encoder, file in paths.items() if model.denoiser != "unet" else ():
        assert load_file(file).keys() == model.tensors[encoder].keys()
        assert f"`{file.name}` is the {encoder}" in (export / "README.md").read_text()
        from_export = opened(*model.from_folder(f"pipeline.path={export}"))
        assert_same_weights(
            opened(*model.from_folder(f"pipeline.path={export}", f"models.{encoder}.path={file}")), from_export
        )


@pytest.mark.parametrize("form", wide_but(["quantised"], ["quantised", "older_scaled_fp8"]))
def test_a_quantised_and_cached_lora_resumes_and_exports_no_base(form, model_of, tmp_path):
    model = model_of("flux", form)
    job = ["roles.denoiser=lora", FROZEN_ENCODERS, "models.transformer.quantize=int8", "data.cache=true"]
    job += ["models.transformer.lr=1e-2", "train.steps=3"]
    wanted = train(*model.from_folder(*job, f"output_dir={tmp_path / 'folder'}"), ranks=1)
    settings = model.from_files(*job, f"output_dir={tmp_path / 'files'}")
    train(*settings, "train.stop_at=1")
    found = train(*settings, ranks=1)
    assert found.losses == pytest.approx(wanted.losses, rel=1e-5)
    assert not (found.folder / "export" / "transformer").exists()
    card = (found.folder / "export" / "README.md").read_text()
    assert f"# The transformer was read from {model.files['transformer'].name!r}" in card
    assert str(model.folder.parent) not in card
    other = f"models.transformer.path={model_of('flux').files['transformer']}"
    assert "is not the one that this run" in train(*settings, other, "train.steps=4", ranks=1, status=2).output


def test_an_edit_needs_the_vision_tower_that_a_gguf_keeps_beside_it(model_of, tmp_path):
    model = model_of("qwen_image_edit", "quantised")
    file = shutil.copyfile(model.files["text_encoder"], tmp_path / "Qwen2.5-VL-Q4_K_M.gguf")
    settings = model.from_folder(f"models.text_encoder.path={file}")
    with pytest.raises(InputError, match=r"no vision tower.*Qwen2\.5-VL-mmproj"):
        opened(*settings)
    shutil.copyfile(
        model.files["text_encoder"].with_name("text_encoder-mmproj.gguf"), tmp_path / "mmproj-qwen2.5-vl-f16.gguf"
    )
    assert_same_weights(opened(*settings), opened(*model.from_folder()))


def test_a_rank_reads_only_its_rows(model_of, monkeypatch):
    spec = opened(*model_of("flux").from_files()).bases["transformer"]
    reads, read = [], WeightFiles.read
    monkeypatch.setattr(WeightFiles, "read", lambda *arguments: reads.append(arguments[1:]) or read(*arguments))
    spec.weights.read("single_transformer_blocks.0.attn.to_v.weight", slice(8, 16))
    assert reads == [("single_blocks.0.linear1.weight", slice(40, 48))]


def all_in_one(model, file, **prefixes):
    tensors = prefixed(PREFIX, model.tensors[model.denoiser])
    for name, prefix in prefixes.items():
        tensors |= prefixed(prefix, model.tensors[name])
    return [f"pipeline.path={save(tensors, file)}", f"pipeline.config_path={model.folder}"]


@pytest.mark.parametrize("form", ["bf16", "fp8", "older_scaled_fp8"])
def test_an_all_in_one_file_and_what_it_lacks(form, model_of, tmp_path):
    """The two CLIP encoders have the same shapes here."""
    model = model_of("sd3", form)
    clips = {"text_encoder": "text_encoders.clip_l.transformer.", "text_encoder_2": "text_encoders.clip_g.transformer."}
    config = config_of(*model.from_folder(*all_in_one(model, tmp_path / "all", vae="first_stage_model.", **clips)))
    found, wanted = open_pipeline(config), opened(*model.from_folder())
    assert_same_weights(found, wanted)
    assert [name for name, spec in found.bases.items() if not spec.single_file] == ["text_encoder_3"]
    assert any("holds no text_encoder_3" in line for line in found.warnings())
    assert len({base_weights(spec, config).fingerprint for spec in found.bases.values()}) == 5
    alone = opened(*model.from_folder(f"models.text_encoder_2.path={tmp_path / 'all.safetensors'}"))
    assert_same_weights(alone, wanted)


def test_the_lines_that_a_lora_run_prints_open_its_base(model_of, tmp_path):
    model = model_of("z_image")
    source = all_in_one(model, tmp_path / "all", vae="vae.", text_encoder="text_encoders.qwen3_4b.transformer.")
    pipeline = opened(*model.from_folder(*source))
    scope = {}
    exec(pipeline.how_to_load(tmp_path), scope)
    assert scope["pipe"].transformer is scope["transformer"]
    wanted = diffusers.ZImageTransformer2DModel.from_pretrained(model.folder / "transformer")
    torch.testing.assert_close(scope["transformer"].state_dict(), wanted.state_dict(), check_dtype=False)


def test_other_spellings(model_of, tmp_path):
    model = model_of("flux2_klein")
    wanted = opened(*model.from_folder())
    denoiser = {name.replace("norm.scale", "norm.weight"): each for name, each in model.tensors["transformer"].items()}
    vae = {name.replace("post_quant", "decoder.post_quant"): each for name, each in model.tensors["vae"].items()}
    vae = {f"encoder.{name}" if name.startswith("quant") else name: each for name, each in vae.items()}
    paths = [f"models.transformer.path={save(prefixed('diffusion_model.', denoiser), tmp_path / 'denoiser')}"]
    paths += [f"models.vae.path={save(vae, tmp_path / 'vae').rename(tmp_path / 'ae.sft')}"]
    assert_same_weights(opened(*model.from_folder(*paths)), wanted)
    own = model.folder / "transformer" / "diffusion_pytorch_model.safetensors"
    assert_same_weights(opened(*model.from_folder(f"models.transformer.path={own}")), wanted)


def test_each_expert_of_wan_has_its_file(model_of, tmp_path):
    model = model_of("experts")
    high, low = (
        save(model.tensors[name], tmp_path / f"wan_{level}_noise")
        for name, level in (("transformer", "high"), ("transformer_2", "low"))
    )
    for first, second, count in (high, low, 0), (low, high, 2):
        pipeline = opened(*model.from_folder(f"models.transformer.path={first}", f"models.transformer_2.path={second}"))
        assert sum("is the expert for" in line for line in pipeline.warnings()) == count
    with pytest.raises(InputError, match="a file holds one expert"):
        opened(*model.from_folder(f"pipeline.path={high}", f"pipeline.config_path={model.folder}"))


def test_umt5_under_the_names_of_wans_own_code(model_of, tmp_path):
    model = model_of("experts")
    saved = model.tensors["text_encoder"]
    tensors = {
        "token_embedding.weight": saved["shared.weight"],
        "norm.weight": saved["encoder.final_layer_norm.weight"],
    }
    layers = {f"attn.{each}": f"0.SelfAttention.{each}" for each in "qkvo"} | {
        "norm1": "0.layer_norm",
        "norm2": "1.layer_norm",
    }
    layers |= {
        "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
        "ffn.gate.0": "1.DenseReluDense.wi_0",
    }
    layers |= {"ffn.fc1": "1.DenseReluDense.wi_1", "ffn.fc2": "1.DenseReluDense.wo"}
    for block in range(2):
        tensors |= {
            f"blocks.{block}.{name}.weight": saved[f"encoder.block.{block}.layer.{own}.weight"]
            for name, own in layers.items()
        }
    found = opened(*model.from_folder(f"models.text_encoder.path={save(tensors, tmp_path / 'umt5')}"))
    assert_same_weights(found, opened(*model.from_folder()))


def renumbered(tensors):
    return tensors | {name.replace(".0.", ".1.", 1): t.clone() for name, t in tensors.items() if "single_b" in name}


QKV = "double_blocks.0.img_attn.qkv"
FAULTS = {
    "another size or kind: img_in.weight has the shape": lambda own: own | {"img_in.weight": torch.ones(16, 64)},
    "it lacks guidance_in.in_layer": lambda own: {name: t for name, t in own.items() if "guidance" not in name},
    "it also holds single_blocks.1": renumbered,
    "it also holds distilled_guidance": lambda own: own | {"distilled_guidance_layer.in_proj.weight": torch.ones(1)},
    "torch.uint8 of double_blocks": lambda own: own | {f"{QKV}.weight": torch.ones(384, 1, dtype=torch.uint8)},
    "qkv.weight_scale would change": lambda own: own | {f"{QKV}.weight_scale": torch.tensor(2.0)},
    "several times, under 'ema.' and 'model.'": lambda own: (
        prefixed("model.", own) | {f"ema.{name}": tensor.clone() for name, tensor in own.items()}
    ),
    "it also holds __x0__": lambda own: own | {"__x0__": torch.zeros(0)},
    "no weight beside it": lambda own: (
        prefixed(PREFIX, single_files.fp8(own)[0]) | {f"{QKV}.scale_weight": torch.tensor(2.0)}
    ),
    "is a LoRA": lambda own: {f"{QKV}.lora_A.weight": torch.ones(2, 16)},
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_file_that_does_not_fit_is_named(named, model_of, tmp_path):
    model = model_of("flux")
    file = save(FAULTS[named](model.tensors["transformer"]), tmp_path / "odd")
    with pytest.raises(InputError, match=named):
        opened(*model.from_folder(f"models.transformer.path={file}"))


def test_a_file_of_another_model_is_named(model_of, tmp_path):
    flux, klein, qwen = model_of("flux"), model_of("flux2_klein"), model_of("qwen_image")
    marked = save(qwen.tensors["transformer"] | {"__index_timestep_zero__": torch.zeros(0)}, tmp_path / "marked")
    llama = single_files.save_gguf(
        {name: each.float() for name, each in klein.tensors["text_encoder"].items()}, tmp_path / "l.gguf", "llama"
    )
    for model, setting, named in [
        (flux, f"models.transformer.path={klein.files['transformer']}", "Use pipeline=flux2_klein"),
        (flux, f"models.transformer.path={qwen.files['transformer']}", "Use pipeline=qwen_image"),
        (flux, f"models.text_encoder.path={flux.files['text_encoder_2']}", "holds no CLIPTextModel"),
        (flux, f"models.vae.path={klein.files['vae']}", "it also holds bn"),
        (flux, f"pipeline.path={klein.files['transformer']}", "Use pipeline=flux2_klein"),
        (flux, f"pipeline.path={flux.files['vae']}", "does not hold a whole pipeline"),
        (qwen, f"pipeline.path={qwen.files['transformer']}", "Set pipeline.config_path"),
        (qwen, f"models.transformer.path={marked}", "zero_cond_t"),
        (klein, f"models.text_encoder.path={llama}", "holds no Qwen3ForCausalLM"),
    ]:
        with pytest.raises(InputError, match=named):
            opened(*model.from_folder(setting))


@pytest.mark.parametrize("form", ["bf16", "quantised"])
@pytest.mark.parametrize("kept", [0, 10, 200, -40])
def test_a_file_that_is_cut_short_is_named(form, kept, model_of, tmp_path):
    model = model_of("flux", form)
    whole = model.files["transformer"]
    (cut := tmp_path / whole.name).write_bytes(whole.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{cut} is not a whole"):
        opened(*model.from_folder(f"models.transformer.path={cut}"))


class Planted:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors", "gguf"])
def test_no_pickle_runs(suffix, base, settings, tmp_path):
    torch.save(Planted(tmp_path / "ran"), file := tmp_path / f"model.{suffix}")
    for key in ("pipeline.path", "models.unet.path"):
        with pytest.raises(InputError, match=r"Pickled|is not a whole"):
            opened(*settings, f"{key}={file}")
    assert not (tmp_path / "ran").exists()


def test_a_unet_file_brings_its_marks_and_the_card_says_what_comfyui_needs(model_of, tmp_path):
    model = model_of("sd15")
    marks = {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    file = save(prefixed(PREFIX, model.tensors["unet"]) | marks, tmp_path / "marked")
    job = f"models.unet.path={file}", f"output_dir={tmp_path / 'run'}", "export.single_file=true", "train.steps=1"
    export = train(*model.from_folder(*job), ranks=1).folder / "export"
    scheduler = diffusers.StableDiffusionPipeline.from_pretrained(export).scheduler.config
    assert (scheduler.prediction_type, scheduler.rescale_betas_zero_snr) == ("v_prediction", True)
    assert marks.keys() <= load_file(export / "single_file.safetensors").keys()
    advice = "`ModelSamplingDiscrete` node, with `sampling` set to `v_prediction` and `zsnr` to `true`"
    assert advice in (export / "README.md").read_text()
    # ComfyUI needs no telling of what is usual, or of what it reads from an SDXL file.
    xl = model_of("sdxl")
    xl_file = save(xl.tensors["unet"] | marks, tmp_path / "xl")
    for pipeline in opened(*model.from_folder()), opened(*xl.from_folder(f"models.unet.path={xl_file}")):
        assert pipeline.comfyui_notes() == []


def test_a_pipelines_file_is_the_base_that_releases_converted_it_to(model_of, tmp_path):
    """Their runs recorded the fingerprints of that folder. The lines to load it give the scheduler its marks."""
    model = model_of("sd15", "plain")
    half = {name: tensor.half() for name, tensor in model.tensors["unet"].items()}
    tensors = prefixed(PREFIX, half) | prefixed("first_stage_model.", model.tensors["vae"])
    tensors |= prefixed("cond_stage_model.transformer.", model.tensors["text_encoder"])
    file = save(tensors | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0), "betas": torch.ones(9)}, tmp_path / "all")
    config = config_of(*model.from_folder(f"pipeline.path={file}", f"pipeline.config_path={model.configs}"))
    pipeline, scope = open_pipeline(config), {}
    exec(pipeline.how_to_load(tmp_path), scope)
    assert torch.equal(scope["pipe"].scheduler.alphas_cumprod, pipeline.scheduler.alphas_cumprod)
    assert scope["pipe"].scheduler.config.prediction_type == "v_prediction"
    scope["pipe"].to(torch.float16).save_pretrained(tmp_path / "converted")
    for name, spec in opened(*model.from_folder(f"pipeline.path={tmp_path / 'converted'}")).bases.items():
        assert base_weights(spec, config).fingerprint == base_weights(pipeline.bases[name], config).fingerprint


def sd_file(model, unet=None):
    tensors = prefixed(PREFIX, unet or model.tensors["unet"]) | prefixed("first_stage_model.", model.tensors["vae"])
    return tensors | prefixed("cond_stage_model.transformer.", model.tensors["text_encoder"])


def test_a_run_that_a_release_began_from_a_float8_file_goes_on_with_its_copy(model_of, tmp_path):
    model, copy = model_of("sd15", "plain"), tmp_path / "converted" / ("0" * 32)
    file = save(sd_file(model, single_files.fp8(model.tensors["unet"])[0]), tmp_path / "all")
    as_released = {"config": str(model.configs), "dtype": torch.float8_e4m3fn}
    diffusers.StableDiffusionPipeline.from_single_file(str(file), **as_released).save_pretrained(copy)
    job = model.from_folder("roles.denoiser=lora", FROZEN_ENCODERS, f"output_dir={tmp_path / 'run'}")
    train(*job, f"pipeline.path={copy}", "train.stop_at=1", ranks=1)
    job += [f"pipeline.path={file}", f"pipeline.config_path={model.configs}"]
    advice = f"pipeline.path={copy}", "pipeline.config_path=null"
    assert " ".join(advice) in train(*job, ranks=1, status=2).output
    command("export", tmp_path / "run", *advice)
    assert len(train(*job, *advice, ranks=1).losses) == 2


@pytest.mark.parametrize("inner", ["text_model.", ""])
def test_what_merges_leave_in_a_file_is_passed_over(inner, model_of, tmp_path):
    """Some files lack `text_model.` in the names of their real encoder."""
    model = model_of("sd15")
    tensors = {name.replace("text_model.", inner): tensor for name, tensor in sd_file(model).items()}
    stale = {name: tensor + 1 for name, tensor in model.tensors["text_encoder"].items()}
    tensors |= prefixed("embedding_manager.embedder.transformer.", stale) | {"first_stage_model.decay": torch.ones(())}
    file = save(tensors, tmp_path / "all")
    found = opened(*model.from_folder(f"pipeline.path={file}", f"pipeline.config_path={model.configs}"))
    assert_same_weights(found, opened(*model.from_folder()))
    [warning] = opened(*model.from_folder(f"models.unet.path={file}")).warnings()
    assert "also holds a text encoder" in warning


def test_open_clips_projection_as_a_linear_layer(model_of, tmp_path):
    model = model_of("sdxl")
    wanted = opened(*model.from_folder())
    encoder = wanted.bases["text_encoder_2"]
    empty, reader = encoder.build_empty(), WeightReader(encoder, encoder.build_empty())
    tensors = {name: own.to_file(list(map(reader.read, own.parts))) for name, own in open_clip_layout(empty).items()}
    tensors["text_projection.weight"] = tensors.pop("text_projection").T.contiguous()
    file = save(prefixed("conditioner.embedders.1.model.", tensors), tmp_path / "clip_g")
    assert_same_weights(opened(*model.from_folder(f"models.text_encoder_2.path={file}")), wanted)


def hollow(family, hub_id, name, file):
    """A file of a published model's size, with holes in place of its values."""
    with torch.device("meta"):
        _, class_name, config = built_in_families()[family].published[hub_id][name]
        shapes = single_files.original_shapes(family, getattr(diffusers, class_name).from_config(config))
    header, offset = {}, 0
    for stored, like in shapes.items():
        header[stored] = {
            "dtype": "F8_E4M3",
            "shape": list(like.shape),
            "data_offsets": [offset, offset + like.numel()],
        }
        offset += like.numel()
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, file.stat().st_size + offset)
    return file


def test_a_published_size_is_known_by_its_file_and_planned_without_a_download(tmp_path, capsys):
    larger = "black-forest-labs/FLUX.2-klein-9B"
    file = hollow("flux2_klein", larger, "transformer", tmp_path / "klein.safetensors")
    job = "plan", "+experiment=sd_unet_te", "pipeline=flux2_klein", "roles.denoiser=lora", FROZEN_ENCODERS, "--json"
    for setting, named in [
        (f"models.transformer.path={file}", "another size or kind"),  # than the default, which has 4B
        (f"pipeline.path={file}", f"klein-base-9B or {larger}"),
    ]:
        command(*job, setting, status=2)
        assert named in " ".join(capsys.readouterr().err.split())
    command(
        *job,
        f"pipeline.path={file}",
        f"pipeline.config_path={larger}",
        "devices=1",
        "sample.every=0",
        "data.cache=true",
    )
    assert json.loads(capsys.readouterr().out)["peak"] > 2 * 9e9
    flux = hollow("flux", "black-forest-labs/FLUX.1-dev", "transformer", tmp_path / "flux.safetensors")
    assert configs_for(open_file("", flux), built_in_families()["flux"]) == "black-forest-labs/FLUX.1-dev"

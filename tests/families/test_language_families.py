"""The families whose text encoder is a language model, each against its stock diffusers pipeline."""

import dataclasses
import functools
import json
import re
import shutil

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

from tests.export.test_kohya import JOINT_ATTENTION
from tests.support import loras, reference, tiny
from tests.support.compare import assert_close, assert_identical, assert_metrics, difference
from tests.support.language_families import EXAMPLE, FAMILIES, PROMPT_TOKENS
from tests.support.marks import wide_but
from tests.support.on_host import PlainModels, stacked
from tests.support.ranks import command, run_job, sample
from trainer.cli.job import Job
from trainer.config.compose import compose
from trainer.config.overrides import parse
from trainer.data.example import source_size
from trainer.data.images import to_images
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.families.noise_schedule import sample_latents
from trainer.fields import allow_imports
from trainer.training.assembly import set_up_task

PROMPT = "big red owl"
SAMPLING = f"sample.prompts={PROMPT}", "sample.per_prompt=1", "sample.steps=3", "sample.guidance=4"
SQUARE = tiny.SIDE, tiny.SIDE
KOHYA_NAMES = {
    **dict.fromkeys(("qwen_image", "qwen_image_edit"), f"lora_unet_{JOINT_ATTENTION}"),
    "flux2_klein": r"lora_unet_(double_blocks_\d_(img|txt)_attn_(qkv|proj)|single_blocks_\d_linear[12])",
    "z_image": r"diffusion_model\.(layers|(noise|context)_refiner)\.\d\.attention\.to_(q|k|v|out\.0)",
}


def names(*always):
    """All of them, and only `always` outside the wide suite."""
    return wide_but(always, FAMILIES)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    allow_imports([str(EXAMPLE)])
    return functools.cache(lambda name, **options: FAMILIES[name].save(tmp_path_factory.mktemp(name), **options))


@pytest.fixture(scope="module")
def pairs(images, tmp_path_factory):
    """Targets, whose captions differ in length, and sources of the same names."""
    targets = shutil.copytree(images, tmp_path_factory.mktemp("pairs") / "targets")
    for index, file in enumerate(sorted(targets.glob("*.txt"))):
        file.write_text(" ".join([file.read_text()] * (1, 3, 10)[index % 3]))
    return targets, tiny.write_images(targets.with_name("sources"), 14)


@pytest.fixture
def configure(name, folder_of, pairs, settings):
    def make(*more, folder=None):
        kept = [setting for setting in settings if not setting.startswith(("pipeline", "models"))]
        own = [f"pipeline={name}", f"pipeline.path={folder or folder_of(name)}", f"data.path={pairs[0]}"]
        own += [f"data.conditioning_path={pairs[1]}"] * (name == "qwen_image_edit")
        own += [f"pipeline.prompt_tokens={PROMPT_TOKENS}", "train.steps=3"]
        own += [f"models.{model}.lr=1e-3" for model in FAMILIES[name].trained]
        return compose([parse(setting) for setting in (*kept, *own, *more)], [EXAMPLE])

    return make


def sources_in(folder):
    return [Image.open(file) for file in sorted(folder.glob("*.png"))]


def fit(name, folder, pairs, trained):
    family = FAMILIES[name]
    pipe, (pixels, captions), sources = (
        family.load(folder, trained),
        reference.read_folder(pairs[0]),
        sources_in(pairs[1]),
    )

    def loss(positions, indices):
        texts, shown = ([items[index] for index in indices] for items in (captions, sources))
        return family.loss(pipe, pixels[indices], texts, positions, shown)

    rates, steps = dict.fromkeys(trained, 1e-3), reference.batches(13, 6, 3)
    return reference.Result(reference.fit(reference.modules_of(pipe), rates, [(trained, loss)], steps), pipe)


def first_sample(run, *settings):
    """An edit is shown below its source."""
    [image] = sample(run, *SAMPLING, *settings, ranks=1)
    return image.crop((0, image.height - tiny.SIDE, tiny.SIDE, image.height))


def source_of_first_sample(config):
    task = set_up_task(config, open_pipeline(config))
    return to_images(task.dataset().showcase(6)[0].conditioning[None])[0] if task.needs_conditioning else None


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in FAMILIES), *((name, {"is_distilled": True}) for name in ("flux2_klein", "krea2"))],
)
@torch.no_grad()
def test_a_padded_batch_equals_the_stock_pipeline_on_each_sample(name, options, configure, folder_of):
    """Of an image that is not square. One caption is short, one over 32 tokens, and one is cut."""
    family, folder, size = FAMILIES[name], folder_of(name, **options), (16, 8)
    config = configure(*SAMPLING, folder=folder)
    pipeline, pipe = open_pipeline(config), family.load(folder)
    dataset, models = set_up_task(config, pipeline).dataset(), PlainModels(pipe)
    examples = [type(e)(e.record, e.caption, size, (0, 3)) for e in map(dataset.example, range(3))]
    sources = to_images(torch.stack([e.conditioning for e in examples])) if pipeline.edits_images else [None] * 3
    # The stock pipeline for editing cuts nothing.
    captions = ["cat", "red dog " * 14, "owl" if pipeline.edits_images else "big cat owl " * 20]
    assert len(pipeline.prompt_encoder.cut_captions(captions)) == (not pipeline.edits_images)

    batch = stacked([pipeline.prompt_encoder.inputs_for(*pair) for pair in zip(captions, examples, strict=True)])
    noisy, timesteps = torch.randn(3, *pipeline.codec.latent_shape(*size)), torch.tensor([997.0, 503.5, 20.0])
    made = pipeline.denoise(models, noisy, timesteps, pipeline.prompt_encoder.encode(models, batch))
    rows = zip(noisy, timesteps, captions, [size] * 3, sources, strict=True)
    wanted = torch.cat([family.predict(pipe, *row) for row in rows])
    torch.testing.assert_close(family.packed(pipe, made), wanted, atol=2e-5, rtol=1e-4)

    images = to_images(pipeline.generate(models, captions, [0, 1, 2], size=size, sources=examples))
    for seed, (image, caption, source) in enumerate(zip(images, captions, sources, strict=True)):
        assert difference(image, family.draw(pipe, caption, size, source, seed)) <= 1


@pytest.fixture
def odd_sources(tmp_path):
    """Square targets. Their sources are tall, wide or square, and each has the area of a target already."""
    tiny.write_images(tmp_path / "targets", 6, (16, 16))
    (tmp_path / "sources").mkdir()
    for file, size in zip(sorted((tmp_path / "targets").glob("*.png")), [(8, 32), (32, 8), (16, 16)] * 2, strict=True):
        Image.open(file).rotate(90).resize(size).save(tmp_path / "sources" / file.name)
    return f"data.path={tmp_path / 'targets'}", f"data.conditioning_path={tmp_path / 'sources'}", "data.resolution=16"


@pytest.mark.parametrize("name", ["qwen_image_edit"])
@pytest.mark.parametrize("check", ["start", "read"])
@torch.no_grad()
def test_a_source_of_another_shape_is_read_as_the_stock_pipeline_reads_it(
    name, check, configure, folder_of, odd_sources, tmp_path
):
    config = configure(*SAMPLING, *odd_sources, f"data.check={check}")
    task, family, files = set_up_task(config, open_pipeline(config)), FAMILIES[name], sources_in(tmp_path / "sources")
    dataset, pipe = task.dataset(), family.load(folder_of(name))
    assert [group.indices.tolist() for group in dataset.groups()] == [[0, 3], [1, 4], [2, 5]]
    assert len({group.bucket for group in dataset.groups()}) == 3
    noisy, timestep = torch.randn(1, *task.pipeline.codec.latent_shape(16, 16)), torch.tensor([500.0])
    for index in range(2):
        example = dataset.example(index)
        prompts = task.prompts(PlainModels(pipe), task.collate([task.prompt_inputs(example)]))
        made = task.pipeline.denoise(PlainModels(pipe), noisy, timestep, prompts)
        wanted = family.predict(pipe, noisy[0], timestep[0], example.caption, (16, 16), files[index])
        torch.testing.assert_close(family.packed(pipe, made), wanted, atol=2e-5, rtol=1e-4)
    [shown] = task.sample(PlainModels(pipe), task.sample_requests(dataset))
    assert difference(shown.crop((0, 16, 16, 32)), family.draw(pipe, PROMPT, (16, 16), files[0])) <= 1


@pytest.mark.parametrize("size", [(640, 1920), (1000, 750), (1920, 1080), (333, 334)])
def test_a_source_has_the_stock_pipelines_size(size):
    assert source_size(size, 1024, 16) == calculate_dimensions(1024**2, size[0] / size[1])


@pytest.mark.parametrize("name", ["qwen_image_edit"])
@torch.no_grad()
def test_the_loading_code_gives_the_stock_encoder_its_3d_positions(name, configure, folder_of, pairs, tmp_path):
    family, source = FAMILIES[name], sources_in(pairs[1])[0]
    pipe = family.load(folder_of(name))
    wanted, options = family.draw(pipe, PROMPT, source=source), {"num_inference_steps": 3, **family.guided}
    exec("\n".join(open_pipeline(configure()).how_to_load(tmp_path).splitlines()[-2:]), {"pipe": pipe})
    with family._tiny_sources(SQUARE):
        [image] = pipe(source, PROMPT, width=tiny.SIDE, height=tiny.SIDE, generator=torch.manual_seed(0), **options)[0]
    assert difference(image, wanted) == 0


@pytest.mark.parametrize("name", ["qwen_image", "qwen_image_edit", "z_image", "krea2"])
@pytest.mark.parametrize("captions", [("cat", "owl"), ("cat", "red dog " * 16)])
@torch.no_grad()
def test_a_batch_is_cut_to_its_longest_caption_and_masked_only_if_padded(
    name, captions, configure, folder_of, monkeypatch
):
    config = configure("pipeline.prompt_tokens=256")
    task, models = set_up_task(config, open_pipeline(config)), PlainModels(FAMILIES[name].load(folder_of(name)))
    example, calls = task.dataset().example(0), []
    samples = [task.prompt_inputs(dataclasses.replace(example, caption=caption)) for caption in captions]
    noisy, timesteps = torch.randn(2, *task.pipeline.codec.latent_shape(*SQUARE)), torch.tensor([900.0, 20.0])

    def attend(query, key, value, attn_mask=None, stock=torch.nn.functional.scaled_dot_product_attention, **options):
        calls[-1].append((key.shape[-2], attn_mask is not None))
        return stock(query, key, value, attn_mask, **options)

    prompts, predictions = [task.prompts(models, batch) for batch in (stacked(samples), task.collate(samples))], []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    for each in prompts:
        calls.append([])
        predictions.append(task.pipeline.denoise(models, noisy, timesteps, each))
    torch.testing.assert_close(*predictions, atol=2e-5, rtol=1e-4)
    (padded_keys, _), (keys, _) = map(max, calls)
    assert keys <= padded_keys - 128
    assert any(is_masked for _, is_masked in calls[1]) == (captions[1] != "owl")


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_negative_prompt_is_the_stock_pipelines(name, configure, folder_of):
    family, config = FAMILIES[name], configure(*SAMPLING, "sample.negative_prompt=cat dog cat")
    pipeline, pipe, source = open_pipeline(config), family.load(folder_of(name)), source_of_first_sample(config)
    sources = set_up_task(config, pipeline).dataset().showcase(1)
    [image] = to_images(pipeline.generate(PlainModels(pipe), [PROMPT], [0], sources=sources))
    assert difference(image, family.draw(pipe, PROMPT, source=source, negative="cat dog cat")) <= 1
    assert difference(image, family.draw(pipe, PROMPT, source=source)) > 1


def test_a_number_of_steps_that_the_scheduler_cannot_take_is_named():
    scheduler = FlowMatchEulerDiscreteScheduler(shift_terminal=0.02)
    with pytest.raises(InputError, match=r"cannot take 1 step.*sample\.steps"):
        sample_latents(
            scheduler, 1, {"sigmas": [1.0]}, lambda generator: torch.ones(1), [0], lambda latents, timestep: latents
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_settings_of_clip_families_are_refused(name, configure):
    for setting in ("pipeline.clip_skip=2", "pipeline.new_tokens=[<a>]", "+models.new_tokens={mode: train, lr: 1}"):
        with pytest.raises(InputError, match=r"(clip_skip|new_tokens) does not apply"):
            open_pipeline(configure(setting))
    with pytest.raises(InputError, match="true_cfg is for Flux"):
        open_pipeline(configure("sample.true_cfg=2"))


@pytest.mark.parametrize("name", names("qwen_image_edit", "z_image", "krea2"))
def test_parity_resume_and_export_on_two_ranks(name, configure, folder_of, pairs):
    family = FAMILIES[name]
    run_job(Job(configure("train.stop_at=2", "fsdp.activation_checkpointing=true")), 2)
    run = run_job(Job(config := configure("fsdp.wrap_policy=size", "fsdp.min_params=2000")), 2)
    expected, exported = fit(name, folder_of(name), pairs, family.trained), family.load(run.folder / "export")
    assert_metrics(run, expected.rows)
    for model, wanted in reference.modules_of(expected.pipe).items():
        assert_close(getattr(exported, model), wanted, 1e-4)
    image, source = first_sample(run), source_of_first_sample(config)
    assert difference(image, family.draw(exported, PROMPT, source=source)) <= 1
    assert difference(image, family.draw(family.load(folder_of(name)), PROMPT, source=source)) > 1


@pytest.mark.parametrize("name", names("qwen_image"))
def test_a_lora_has_the_same_effect_in_stock_diffusers(name, configure, folder_of):
    family = FAMILIES[name]
    options = [f"models.{m}.{option}" for m in family.trained for option in ("lora.rank=2", "lora.alpha=8", "lr=5e-2")]
    config = configure("roles.denoiser=lora", "roles.text_encoders=lora", "fsdp.wrap_policy=whole", *options)
    run, pipe, source = run_job(Job(config), 2), family.load(folder_of(name)), source_of_first_sample(config)
    image = first_sample(run)
    assert difference(image, family.draw(pipe, PROMPT, source=source)) > 1
    pipe.load_lora_weights(run.folder / "export", weight_name="pytorch_lora_weights.safetensors")
    PeftModel.from_pretrained(pipe.text_encoder, run.folder / "export" / "text_encoder_lora")
    assert difference(image, family.draw(pipe, PROMPT, source=source)) <= 1


@pytest.mark.parametrize("name", KOHYA_NAMES)
def test_the_kohya_file_of_a_run_has_its_effect_and_is_read_again(name, configure, folder_of, tmp_path):
    """diffusers reads the transformer's part. The text encoder's is compared with PEFT's form of it."""
    family, modes = FAMILIES[name], ("roles.denoiser=lora", "roles.text_encoders=lora")
    options = [f"models.{m}.{option}" for m in family.trained for option in ("lora.rank=2", "lora.alpha=6", "lr=0.2")]
    export = run_job(Job(config := configure(*modes, *options, "train.steps=2")), 1).folder / "export"
    tensors = load_file(export / loras.KOHYA)
    layer = rf"({KOHYA_NAMES[name]}|lora_te_layers_\d+_self_attn_[qkvo]_proj)\.(lora_(down|up)\.weight|alpha)"
    assert [key for key in tensors if not re.fullmatch(layer, key)] == []

    theirs, ours, source = family.load(folder_of(name)), family.load(folder_of(name)), source_of_first_sample(config)
    before = family.draw(ours, PROMPT, source=source)
    theirs.load_lora_weights(export, weight_name=loras.DIFFUSERS)
    ours.load_lora_weights(export, weight_name=loras.KOHYA)
    image = family.draw(ours, PROMPT, source=source)
    assert difference(image, family.draw(theirs, PROMPT, source=source)) <= 1 < difference(image, before)
    PeftModel.from_pretrained(theirs.text_encoder, export / "text_encoder_lora")
    wanted = {model: loras.changes(getattr(theirs, model)) for model in family.trained}
    torch.testing.assert_close(loras.changes(ours.transformer), wanted["transformer"])
    assert wanted["text_encoder"]
    for path, change in wanted["text_encoder"].items():
        stored = "lora_te_" + path[path.index("layers.") :].replace(".", "_")
        up, down, alpha = (tensors[f"{stored}.{part}"] for part in ("lora_up.weight", "lora_down.weight", "alpha"))
        torch.testing.assert_close(up @ down * alpha / len(down), change)

    again = open_pipeline(configure(*modes, *(f"models.{m}.path={export / loras.KOHYA}" for m in family.trained)))
    start = loras.start_weights(again)
    assert again.warnings() == []
    torch.testing.assert_close({m: loras.changes_of(again.specs[m], start[m]) for m in family.trained}, wanted)
    assert_identical(load_file(loras.write(again, start, tmp_path / "again") / loras.KOHYA), tensors)


@pytest.mark.parametrize("name", names("qwen_image_edit", "krea2"))
def test_caches_change_nothing(name, configure, folder_of, pairs):
    sampling = *SAMPLING, "sample.negative_prompt=owl owl owl owl", "sample.every=3"
    config = configure("roles.text_encoders=frozen", "data.cache=true", *sampling)
    run = run_job(Job(config), 1)
    assert_metrics(run, fit(name, folder_of(name), pairs, ["transformer"]).rows)
    assert run.output.count("output(s) were cached") == 2
    assert list(run.folder.glob("samples/**/*.png"))


@pytest.mark.parametrize("name", names("qwen_image_edit"))
def test_buckets_with_flips_dropout_and_caches(name, configure, tmp_path):
    for folder in ("targets", "sources"):
        tiny.write_images(tmp_path / folder, 4, (24, 12))
        tiny.write_images(tmp_path / folder / "tall", 3, (12, 24))
    tiny.write_images(tmp_path / "sources", 2, (10, 40))
    data = [f"data.path={tmp_path / 'targets'}", "data.buckets=true", "data.resolution=16", "data.bucket_step=4"]
    data += [f"data.conditioning_path={tmp_path / 'sources'}"] * (name == "qwen_image_edit")
    data += ["data.flip=true", "task.caption_dropout=0.5", "roles.text_encoders=frozen"]
    plain = run_job(Job(configure(*data)), 1)
    cached = run_job(Job(configure(*data, "data.cache=true", f"output_dir={tmp_path / 'cached'}")), 2)
    assert "2 bucket(s)" in plain.output
    assert cached.losses == pytest.approx(plain.losses, abs=1e-5)


@pytest.mark.parametrize("name", names())
def test_fsdp1_and_sharded_bf16(name, configure, folder_of, pairs, tmp_path):
    expected = fit(name, folder_of(name), pairs, FAMILIES[name].trained)
    halved = run_job(Job(configure("precision=bf16", f"output_dir={tmp_path / 'bf16'}")), 2)
    assert halved.losses == pytest.approx(expected.losses, rel=0.02)
    assert_metrics(run_job(Job(configure("fsdp.engine=fsdp1")), 2), expected.rows)


@pytest.mark.parametrize("name", ["qwen_image"])
def test_a_video_vae_trains_under_activation_checkpointing(name, configure, folder_of, pairs):
    frozen = ["roles.denoiser=frozen", "roles.text_encoders=frozen", "roles.autoencoder=train", "models.vae.lr=1e-3"]
    run = run_job(Job(configure(*frozen, "fsdp.activation_checkpointing=true", "task.reconstruction_weight=0")), 2)
    assert_metrics(run, fit(name, folder_of(name), pairs, ["vae"]).rows)


@pytest.mark.parametrize(
    ("name", "setting", "reason"),
    [
        ("z_image", "pipeline.prompt_tokens=2000", "must be at most 992"),
        ("flux2_klein", "pipeline.prompt_tokens=4", "no room for a caption"),
        ("qwen_image", "pipeline.t5_tokens=8", "does not apply"),
        ("qwen_image", "data.caption_chunks=2", "pipeline.prompt_tokens"),
        ("qwen_image", "task.min_snr_gamma=5", "flow matching"),
        ("qwen_image_edit", "data.conditioning_path=null", "have no conditioning image"),
    ],
)
def test_bad_settings_are_refused(name, setting, reason, configure):
    with pytest.raises(InputError, match=reason):
        set_up_task(config := configure(setting), open_pipeline(config)).dataset()


@pytest.mark.parametrize("name", names())
def test_plan_needs_no_download(name, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = "+experiment=sd_unet_te", f"pipeline={name}", "roles.denoiser=lora", "roles.text_encoders=frozen"
    command(
        "plan",
        "--json",
        "--config-dir",
        EXAMPLE,
        *settings,
        "train.batch_size=32",
        "train.micro_batch_size=32",
        "devices=1",
    )
    estimate = json.loads(capsys.readouterr().out)
    weights = sum(unit["parameters"] for model in estimate["models"].values() for unit in model["units"])
    assert estimate["peak"] > 2 * weights > 15e9

"""The nine-channel UNets and Flux Fill, against their stock pipelines."""

import functools
import inspect
import json
import math
import random
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL import Image
from torch.nn.functional import mse_loss

from tests.support import families, reference, tiny
from tests.support.compare import assert_follows, difference
from tests.support.marks import wide, wide_but
from tests.support.ranks import command, config_of, sample, train
from trainer.data.random_masks import random_mask
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.seeding import Draws
from trainer.training.assembly import set_up_task

SIZE = (tiny.SIDE, tiny.SIDE)
STEPS = 3


def build(name):
    torch.manual_seed(0)
    if name == "flux":
        parts = families.flux(in_channels=48, out_channels=16).components
        return diffusers.FluxFillPipeline(**{name: part for name, part in parts.items() if part is not None})
    if name == "sdxl":
        parts = families.sdxl(in_channels=9).components
        # It draws at each step, so a sample is right only if the generator has been used as the stock pipeline uses it.
        parts["scheduler"] = diffusers.EulerAncestralDiscreteScheduler()
        return diffusers.StableDiffusionXLInpaintPipeline(**parts)
    parts = tiny.tiny_pipeline().components | {"unet": tiny.tiny_unet(in_channels=9)}
    return diffusers.StableDiffusionInpaintPipeline(**parts, requires_safety_checker=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        build(name).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return save


@pytest.fixture(scope="module")
def masks(images, tmp_path_factory):
    """Grey and ragged, so that the threshold and the way of scaling down both show."""
    folder, levels = tmp_path_factory.mktemp("masks"), np.random.default_rng(0).integers(0, 256, (13, *SIZE), np.uint8)
    for file, own in zip(sorted(images.glob("*.png")), levels, strict=True):
        Image.fromarray(own).save(folder / file.name)
    return folder, torch.from_numpy(levels)[:, None] / 255


@pytest.fixture
def job(saved, settings):
    def make(name):
        denoiser = "transformer" if name == "flux" else "unet"
        own = [each for each in settings if not each.startswith("models.")]
        own += [f"pipeline={name}", f"pipeline.path={saved(name)}", f"models.{denoiser}.lr=1e-3"]
        own += ["roles.text_encoders=frozen", f"train.steps={STEPS}"]
        return own + [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (name == "flux")

    return make


def load(folder, trained=()):
    return reference.load(folder, trained, diffusers.DiffusionPipeline)


def stock_options(pipe):
    own = {"max_sequence_length": families.T5_TOKENS} if hasattr(pipe, "transformer") else {}
    return own | {"height": SIZE[1], "width": SIZE[0], "strength": 1.0}


class Predicted(Exception):
    pass


def stock_prediction(pipe, pixels, masks, captions, positions, noisy, timesteps):
    """The pipeline's own `__call__` makes all that the denoiser is given, but for the noisy latents and their time."""
    is_flux = hasattr(pipe, "transformer")
    denoiser, noise = (
        pipe.transformer if is_flux else pipe.unet,
        reference.normal(positions, "masked_latent", (4, 4, 4)),
    )

    def at_our_level(module, args, kwargs):
        if not is_flux:
            return (torch.cat([noisy, args[0][:, 4:]], 1), timesteps), kwargs
        tokens = torch.cat([pipe._pack_latents(noisy, *noisy.shape), kwargs["hidden_states"][..., 16:]], 2)
        return args, kwargs | {"hidden_states": tokens, "timestep": timesteps}

    def stop(module, args, output):
        raise Predicted(output[0])

    inputs = {"prompt": captions, "image": (pixels + 1) / 2, "mask_image": masks, "guidance_scale": 1.0}
    with (
        pytest.MonkeyPatch.context() as patch,
        denoiser.register_forward_pre_hook(at_our_level, with_kwargs=True),
        denoiser.register_forward_hook(stop),
        pytest.raises(Predicted) as caught,
    ):
        patch.setattr(DiagonalGaussianDistribution, "sample", lambda self, generator: self.mean + self.std * noise)
        inspect.unwrap(type(pipe).__call__)(pipe, **inputs, **stock_options(pipe))
    return caught.value.args[0]


def stock_training(folder, images, masks_of):
    pipe, (pixels, captions) = load(folder, ["unet", "transformer"]), reference.read_folder(images)
    denoiser = "transformer" if hasattr(pipe, "transformer") else "unet"

    def loss(positions, indices):
        own, texts = pixels[indices], [captions[index] for index in indices]
        predict = functools.partial(stock_prediction, pipe, own, masks_of(positions, indices), texts, positions)
        if denoiser == "unet":
            return reference.diffusion_loss(pipe, own, texts, positions, denoise=lambda *level: predict(*level[:2]))
        noisy, sigma, target = families._flow(pipe, own, positions, math.exp(calculate_shift(4)))
        return mse_loss(predict(noisy, sigma), pipe._pack_latents(target, *target.shape))

    steps = reference.batches(len(captions), 6, STEPS)
    rows = reference.fit(reference.modules_of(pipe), {denoiser: 1e-3}, [([denoiser], loss)], steps)
    return reference.Result(rows, pipe)


def assert_sample_is_stock(run, pipe, images, mask, *, unlike):
    [shown] = sample(run, "sample.prompts=owl", "sample.per_prompt=1", "sample.steps=3", "sample.guidance=4", ranks=1)
    source = Image.open(images / "000.png")
    options = stock_options(pipe) | {"prompt": "owl", "image": source, "mask_image": mask[None], "guidance_scale": 4.0}
    wanted, before = (
        each(**options, num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0]
        for each in (pipe, unlike)
    )
    above, below = np.split(np.asarray(shown), 2)
    assert difference(below, wanted) <= 1 < difference(below, before)
    assert difference(above, np.where(mask[0, ..., None] >= 0.5, 128, source)) <= 1


@pytest.mark.parametrize("name", ["sd15", "sdxl", "flux"])
def test_training_and_samples_give_the_stock_pipelines_prediction(name, job, saved, images, masks):
    settings = *job(name), f"data.mask_path={masks[0]}"
    train(*settings, "train.stop_at=1", "fsdp.small_params=0")
    run = train(*settings, "train.micro_batch_size=4", "data.cache=true", ranks=1)
    assert_follows(run, stock_training(saved(name), images, lambda positions, indices: masks[1][indices]))
    exported = load(run.folder / "export")
    assert type(exported) is type(build(name))
    assert_sample_is_stock(run, exported, images, masks[1][0], unlike=load(saved(name)))


@pytest.mark.parametrize("share", [wide(1), 0.5])
def test_random_masks_are_drawn_for_each_sample_on_any_layout(share, job, saved, images, masks):
    own = [f"data.mask_path={masks[0]}", f"data.random_masks={share}"] * (share < 1)
    run = train(*job("sd15"), *own, "data.cache=true", "train.micro_batch_size=2", "sample.every=3", "sample.steps=2")

    def mask_of(position, index):
        if reference.uniform([position], "is_mask_random")[0] >= share:
            return masks[1][index]
        return random_mask(SIZE, random.Random(reference.seed_of(0, position, "mask")))

    assert_follows(run, stock_training(saved("sd15"), images, lambda *rows: torch.stack([*map(mask_of, *rows)])))
    assert "random masks give it new pixels" in (run.folder / "train.log").read_text()
    assert "data:image" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("name", wide_but(["flux"], ["sd15", "sdxl", "flux"]))
def test_a_lora_opens_in_the_stock_pipeline(name, job, saved, images, masks):
    denoiser = "transformer" if name == "flux" else "unet"
    run = train(*job(name), "roles.denoiser=lora", f"models.{denoiser}.lr=0.1", f"data.mask_path={masks[0]}", ranks=1)
    pipe = load(saved(name))
    pipe.load_lora_weights(run.folder / "export", weight_name="pytorch_lora_weights.safetensors")
    assert_sample_is_stock(run, pipe, images, masks[1][0], unlike=load(saved(name)))


def set_up(*settings):
    config = config_of(*settings)
    return set_up_task(config, open_pipeline(config))


def test_a_row_with_no_mask_keeps_one_random_mask_and_validation_reads_its_own(job, images, masks, tmp_path):
    shutil.copytree(images, held_out := tmp_path / "held_out")
    shutil.copy(masks[0] / "001.png", held_out / "000_mask.png")
    task = set_up(*job("sd15"), f"data.mask_path={masks[0]}")
    dataset, mask_of = task.validation_dataset(str(held_out)), task.pipeline.mask_of
    assert torch.equal(mask_of(dataset.example(0)), (masks[1][1] >= 0.5).float())
    fixed = [mask_of(dataset.example(index)) for index in range(1, 13)]
    assert all(torch.equal(mask, mask_of(dataset.example(at, Draws(at)))) for at, mask in enumerate(fixed, 1))
    assert len({mask.numpy().tobytes() for mask in fixed}) > 8
    keys = [task.pipeline.prompt_encoder.entry(each.example(0)).key for each in (dataset, task.dataset())]
    assert keys[0] != keys[1]


def test_random_masks_are_varied_and_never_empty():
    for size in [(8, 8), (64, 48), (16, 128)]:
        drawn = torch.stack([random_mask(size, random.Random(seed)) for seed in range(500)])
        shares = drawn.mean((1, 2, 3))
        assert drawn.shape[1:] == (1, *size[::-1]) and drawn.unique().tolist() == [0, 1] and shares.min() > 0
        assert 0.07 < (shares == 1).float().mean() < 0.14 and shares.std() > 0.2 and drawn.mean(0).min() > 0.15


def test_an_inpainting_unet_in_a_plain_pipeline_is_exported_as_one_for_inpainting(job, saved, base):
    run = train(*job("sd15"), f"pipeline.path={base}", f"models.unet.path={saved('sd15')}", "train.steps=1", ranks=1)
    assert isinstance(load(run.folder / "export"), diffusers.StableDiffusionInpaintPipeline)


def test_what_does_not_apply_is_refused(job, saved, base, tmp_path):
    others = [each for each in job("sd15") if not each.startswith(("+experiment", "models."))]
    with pytest.raises(InputError, match="must see what is under the mask"):
        set_up(*job("sd15"), "data.mask=alpha")
    with pytest.raises(InputError, match="random_masks applies only"):
        set_up(*job("sd15"), f"pipeline.path={base}", "data.random_masks=1").dataset()
    with pytest.raises(InputError, match="ControlNet is not given a mask"):
        set_up(*others, "+experiment=controlnet")
    with pytest.raises(InputError, match="no place for the mask"):
        set_up(*others, "+experiment=dpo")
    with pytest.raises(InputError, match="cannot make class images"):
        set_up(*others, "+experiment=dreambooth", "task.instance_prompt=red", "task.class_prompt=owl").missing_images()
    with pytest.raises(InputError, match="this loss takes no mask"):
        set_up(*others, "+experiment=vae", "data.mask=files").dataset()


@wide
@pytest.mark.parametrize("experiment", ["lcm", "dmd2", "textual_inversion", "sd_vae_te"])
def test_other_jobs_inpaint_too(experiment, job):
    others = [each for each in job("sd15") if not each.startswith(("+experiment", "models.", "roles."))]
    own = {"textual_inversion": ["pipeline.new_tokens=[zork]", "pipeline.token_init=[owl]"]}
    run = train(*others, f"+experiment={experiment}", *own.get(experiment, []), "sample.every=3", "sample.steps=2")
    assert len(run.losses) == STEPS and np.isfinite(run.losses).all()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("sd15", "stable-diffusion-v1-5/stable-diffusion-inpainting"),
        wide("sd21", "sd2-community/stable-diffusion-2-inpainting"),
        wide("sdxl", "diffusers/stable-diffusion-xl-1.0-inpainting-0.1"),
        wide("flux", "black-forest-labs/FLUX.1-Fill-dev"),
    ],
)
def test_plan_knows_the_published_models(name, path, capsys):
    job = "+experiment=sd_unet_te", "roles.denoiser=lora", "roles.text_encoders=frozen", "train.micro_batch_size=1"
    command("plan", *job, f"pipeline={name}", f"pipeline.path={path}", "data.mask=files", "data.cache=true", "--json")
    assert "caching vae" in json.loads(capsys.readouterr().out)["phases"]

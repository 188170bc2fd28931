"""Pretrained weights from the hub, by name, on real photographs: three steps on two ranks against plain PyTorch."""

import importlib
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL, DDPMPipeline, UNet2DModel
from PIL import Image
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor, AutoTokenizer, SiglipModel

from tests.support import reference
from tests.support.compare import assert_same_updates, difference, weights_of
from tests.support.experiments import loader
from tests.support.ranks import sample, train

EXAMPLE = Path(__file__).parents[1] / "examples" / "photos"
STEPS, RATE = reference.batches(6, 2, 3), 1e-5
DDPM, MINILM = "google/ddpm-cifar10-32", "sentence-transformers/all-MiniLM-L6-v2"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def example(monkeypatch):
    """Imports one of the example's scripts."""
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module


@pytest.fixture(scope="module")
def written_crops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "crops"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        importlib.import_module("crops").write_crops(folder)
    return folder


@pytest.fixture
def crops(written_crops, tmp_path):
    return shutil.copytree(written_crops, tmp_path / "crops")


def six_crops(crops, side):
    """At the size that is trained, so that the reference need not resize as the trainer does."""
    (folder := crops / "six").mkdir()
    for file in sorted(crops.glob("train/*.png"))[::60]:
        Image.open(file).resize((side, side)).save(folder / file.name)
        (folder / file.name).with_suffix(".txt").write_text(file.with_suffix(".txt").read_text())
    return folder


def train_three_steps(folder, side, names, *settings, **options):
    try:
        return three_steps(folder, side, names, *settings, **options)
    except AssertionError as failure:
        if "The hub is unreachable or refused" in str(failure):
            pytest.skip("The hub does not serve this model now.")
        raise


def three_steps(folder, side, names, *settings, **options):
    return train(
        *settings,
        *("backend=cpu", f"data.path={folder}", f"data.resolution={side}", "data.workers=0", "sample.every=0"),
        *("train.steps=3", "train.batch_size=2", f"train.max_grad_norm={reference.MAX_NORM}"),
        *(f"optimizer.eps={reference.EPS}", "schedule=cosine", "schedule.warmup_steps=3"),
        *(f"models.{name}.lr={RATE}" for name in names),
        f"output_dir={folder.parent / 'run'}",
        seconds=800,
        **options,
    )


def assert_matches(run, models, loss, exported):
    """Trains `models` in plain PyTorch. `exported` are the run's, in their stock classes."""
    start = {key: value.clone() for key, value in weights_of(models).items()}
    rows = reference.fit(models, dict.fromkeys(models, RATE), [(list(models), loss)], STEPS)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in run.metrics] == pytest.approx([row[key] for row in rows], rel=2e-4)
    assert_same_updates(weights_of(exported), weights_of(models), start, tolerance=0.01)


def test_stable_diffusions_vae(crops):
    folder = six_crops(crops, 16)
    run = train_three_steps(folder, 16, ["vae"], "+experiment=vae", "pipeline=autoencoder", "task.kl_weight=1e-3")
    pipe = SimpleNamespace(vae=AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"))
    pixels = reference.read_folder(folder)[0]

    def loss(positions, indices):
        return reference.vae_loss(pipe, pixels[indices], [], positions)

    assert_matches(run, {"vae": pipe.vae}, loss, {"vae": AutoencoderKL.from_pretrained(run.folder / "export" / "vae")})


@pytest.mark.wide
def test_siglip(crops):
    name, folder = "google/siglip-base-patch16-224", six_crops(crops, 224)
    job = "+experiment=clip", "pipeline=clip", f"models.clip.path={name}"
    run = train_three_steps(folder, 224, ["clip"], *job, "models.clip.parts.temperature.weight_decay=0.01")
    model, export = SiglipModel.from_pretrained(name), run.folder / "export" / "clip"
    images, captions = list(map(Image.open, sorted(folder.glob("*.png")))), reference.read_folder(folder)[1]
    inputs = AutoProcessor.from_pretrained(export)(images, captions, padding="max_length", return_tensors="pt")

    def loss(positions, indices):
        return model(inputs["input_ids"][indices], inputs["pixel_values"][indices], return_loss=True).loss

    assert_matches(run, {"clip": model}, loss, {"clip": SiglipModel.from_pretrained(export)})


@pytest.mark.wide
def test_ddpm(crops):
    folder = six_crops(crops, 32)
    run = train_three_steps(folder, 32, ["unet"], "+experiment=sd_unet_te", "pipeline=ddpm")
    pipe, pixels = DDPMPipeline.from_pretrained(DDPM), reference.read_folder(folder)[0]

    def loss(positions, indices):
        return reference.ddpm_loss(pipe, pixels[indices], positions)

    assert_matches(run, {"unet": pipe.unet}, loss, {"unet": DDPMPipeline.from_pretrained(run.folder / "export").unet})


def test_held_out_crops_share_no_pixel_with_training_crops_and_the_judge_knows_them(example, crops):
    script = example("crops")
    for photo in script.PHOTOS:
        boxes = [script.crop_boxes(photo.open().size, split) for split in ("train", "held_out")]
        assert all(trained[2] <= held_out[0] for trained, held_out in itertools.product(*boxes))
    judge = example("score").Judge(*script.read_crops(crops / "train", 32))
    assert judge.accuracy(*script.read_crops(crops / "held_out", 32)) > 0.9


@pytest.mark.wide
def test_the_example_trains_both_pretrained_models_and_its_script_draws_the_runs_samples(example, crops):
    folder, names = six_crops(crops, 32), ["unet", "text_encoder", "projection"]
    job = "+experiment=sd_unet_te", "pipeline=ddpm_minilm", f"models.unet.parts.conditioning.lr={RATE}"
    plain = "task.noise_offset=0", "task.min_timestep=0", "task.max_timestep=null"
    run = train_three_steps(folder, 32, names, *job, *plain, config_dir=EXAMPLE)
    pipe, (pixels, captions) = DDPMPipeline.from_pretrained(DDPM), reference.read_folder(folder)
    encoder, tokenizer = (
        AutoModel.from_pretrained(MINILM, add_pooling_layer=False),
        AutoTokenizer.from_pretrained(MINILM),
    )
    projection = torch.nn.Linear(384, 512, bias=False)
    projection.weight.data.zero_()

    def loss(positions, indices):
        """Each caption is encoded alone, with no padding, and is added by a hook."""
        tokens = [encoder(**tokenizer(captions[index], return_tensors="pt")).last_hidden_state for index in indices]
        added = projection(normalize(torch.cat([each.mean(1) for each in tokens])))
        with pipe.unet.time_embedding.register_forward_hook(lambda module, inputs, output: output + added):
            return reference.ddpm_loss(pipe, pixels[indices], positions)

    export = run.folder / "export"
    exported = {
        "unet": UNet2DModel.from_pretrained(export / "unet"),
        "text_encoder": AutoModel.from_pretrained(export / "text_encoder", add_pooling_layer=False),
        "projection": loader(lambda: torch.nn.Linear(384, 512, bias=False))(export / "projection"),
    }
    assert_matches(run, {"unet": pipe.unet, "text_encoder": encoder, "projection": projection}, loss, exported)
    [ours] = sample(run, "sample.prompts=[a cat]", "sample.steps=2", ranks=1)
    assert difference(ours, example("score").draw(export, ["a cat"], [0], steps=2)[0]) <= 1

"""A masked loss, several resolutions, a range of timesteps and clip skip, against plain PyTorch."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import reference, tiny
from tests.support.compare import assert_follows, difference
from tests.support.marks import wide
from tests.support.ranks import config_of, train
from tests.support.stock import allow_clip_skip
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.reporting.grids import make_grid
from trainer.training.assembly import set_up_task

COUNT, BATCH, STEPS, SIDES = 5, 3, 6, (8, 16)
OPTIONS = "data.resolutions=[8,16]", "task.min_timestep=200", "task.max_timestep=450", "pipeline.clip_skip=2"
SAMPLING = "sample.prompts=red owl", "sample.negative_prompt=big dog", "sample.per_prompt=1", "sample.steps=3"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    tiny.write_images(folder / "images", COUNT, (16, 16))
    (folder / "masks").mkdir()
    for index, levels in enumerate(np.random.default_rng(0).integers(0, 256, (COUNT, 16, 16), dtype=np.uint8)):
        levels[: 2 * index + 2] = 0
        Image.fromarray(levels).save(folder / "masks" / f"{index:03d}.png")
    return folder


def steps():
    """An epoch has each image at each side, and a batch has one side. Each sample is (side, image)."""
    result = []
    for epoch in range(2):
        random = np.random.RandomState(reference.seed_of(0, "epoch", epoch) % 2**32)
        orders = [[(side, index) for index in random.permutation(COUNT)] for side in SIDES]
        batches = [order[start : start + BATCH] for order in orders for start in range(0, COUNT, BATCH)]
        for batch in (batches[at] for at in random.permutation(len(batches))):
            done = sum(len(positions) for positions, _ in result)
            result.append((range(done, done + len(batch)), batch))
    return result[:STEPS]


def fit(base, data, trained):
    pipe = allow_clip_skip(reference.load(base, trained))

    def read(kind, samples, resampling):
        found = [Image.open(data / kind / f"{at:03d}.png").resize((side, side), resampling) for side, at in samples]
        return torch.tensor(np.stack([np.atleast_3d(image) for image in found])).permute(0, 3, 1, 2) / 255

    def denoise(noisy, timesteps, texts):
        return pipe.unet(noisy, timesteps, pipe.encode_prompt(texts, "cpu", 1, False, clip_skip=1)[0]).sample

    def loss(positions, samples):
        pixels = 2 * read("images", samples, Image.Resampling.LANCZOS) - 1
        captions = [(data / "images" / f"{index:03d}.txt").read_text() for _, index in samples]
        options = {"masks": read("masks", samples, Image.Resampling.BILINEAR), "between": (200, 450)}
        return reference.diffusion_loss(pipe, pixels, captions, positions, denoise=denoise, **options)

    rates = {name: reference.RATES[name] for name in trained}
    return reference.Result(reference.fit(reference.modules_of(pipe), rates, [(trained, loss)], steps()), pipe)


def with_data(settings, data):
    own = f"data.path={data / 'images'}", f"data.mask_path={data / 'masks'}", f"train.batch_size={BATCH}"
    return *settings, *own, *OPTIONS, f"train.steps={STEPS}"


@pytest.mark.slow
def test_all_at_once_across_a_resume_into_a_cache(quick, base, data, tmp_path):
    """The cache holds the negative prompt too, which the stock pipeline encodes with no layer skipped."""
    own = shutil.copytree(data, tmp_path / "data")
    settings = *with_data(quick, own), "roles.text_encoders=frozen"
    train(*settings, "train.stop_at=3", ranks=1)

    Image.new("L", (16, 16), 255).save(own / "masks" / "002.png")
    assert f"masks differ: {own / 'images' / '002.png'}" in train(*settings, ranks=1, status=2).output
    moved = f"data.mask_path={data / 'masks'}"
    run = train(*settings, moved, "data.cache=true", *SAMPLING, f"sample.every={STEPS}")
    assert_follows(run, expected := fit(base, data, ["unet"]))
    assert "2 bucket(s)" in run.output
    assert run.output.count("output(s) were cached") == 2

    options = {"negative_prompt": "big dog", "clip_skip": 1, "num_inference_steps": 3}
    images = expected.pipe("red owl", generator=torch.Generator().manual_seed(0), **options).images
    assert difference(Image.open(max(run.folder.glob("samples/*.png"))), make_grid(["red owl"], images)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ["fsdp.activation_checkpointing=true", "train.micro_batch_size=1"],
        wide(["fsdp.engine=fsdp1"]),
        wide(["fsdp.strategy=replicate", "data.cache=true", "data.workers=1"]),
    ],
)
def test_a_text_encoder_that_is_trained_under_clip_skip(layout, settings, base, data):
    """Its last layer runs, and gets no gradient."""
    run = train(*with_data(settings, data), "models.text_encoder.wrap.classes=[CLIPEncoderLayer]", *layout)
    assert_follows(run, fit(base, data, ["unet", "text_encoder"]))


@pytest.mark.wide
def test_validation_ignores_the_mask_and_the_range(quick, data, tmp_path):
    """So that the jobs of a sweep over them compare."""
    still = *with_data(quick, data), "train.steps=1", "models.unet.lr=1e-30", "roles.text_encoders=frozen"
    plain = "data.mask_path=null", "task.min_timestep=0", "task.max_timestep=null", f"output_dir={tmp_path / 'plain'}"
    [first], [second] = (train(*still, "validation.fraction=0.4", *own, ranks=1).metrics for own in ((), plain))
    assert first["validation_loss"] == second["validation_loss"]
    assert first["loss"] != second["loss"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("data.resolutions=[8,8]", "different sizes"),
        ("data.resolutions=[8,11]", "multiples of 2"),
        ("data.mask=alpha data.mask_column=mask", "only one of"),
        ("+experiment=vae data.mask=files", "takes no mask"),
        ("task.min_timestep=-1", "at least 0"),
        ("task.min_timestep=500 task.max_timestep=500", "must be below"),
        ("task.max_timestep=1001", "at most 1000"),
        ("pipeline.clip_skip=3", "at most 2"),
        ("sample.true_cfg=3", "is for Flux"),
    ],
)
def test_bad_settings_are_refused(bad, reason, settings):
    kept = [setting for setting in settings if not (setting.startswith("+experiment") and "+experiment" in bad)]
    with pytest.raises(InputError, match=reason):
        set_up_task(config := config_of(*kept, *bad.split()), open_pipeline(config)).dataset()

"""`pipeline=ddpm` against the loop of diffusers' train_unconditional.py, and against the stock pipeline."""

import shutil

import pytest
import torch
from diffusers import DDPMPipeline, UNet2DModel
from peft import PeftModel

from tests.support import reference, tiny
from tests.support.compare import assert_close, assert_follows, assert_metrics, difference
from tests.support.ranks import config_of, sample, train
from trainer import InputError
from trainer.cli.job import Job
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task

STEPS = 4


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """With every file at the top, as google/ddpm-cifar10-32 has them, and made for smaller images than ours."""
    torch.manual_seed(0)
    pipe, folder = tiny.tiny_ddpm(), tmp_path_factory.mktemp("ddpm")
    for part in (pipe.unet, pipe.scheduler):
        part.save_pretrained(folder)
    pipe.save_config(folder)
    return folder


@pytest.fixture
def job(flat, shared_settings, images, tmp_path):
    bare = shutil.copytree(images, tmp_path / "bare", ignore=shutil.ignore_patterns("*.txt"))
    shared = [s for s in shared_settings if not s.startswith(("pipeline", "models.vae", "models.text_encoder"))]
    own = "pipeline=ddpm", f"pipeline.path={flat}", f"data.path={bare}", f"train.steps={STEPS}", "sample.steps=3"
    return [*shared, *own, f"output_dir={tmp_path / 'run'}"]


def fit(pipe, images):
    pixels = reference.read_folder(images)[0]

    def loss(positions, indices):
        return reference.ddpm_loss(pipe, pixels[indices], positions)

    rates = {"unet": reference.RATES["unet"]}
    return reference.fit({"unet": pipe.unet}, rates, [(["unet"], loss)], reference.batches(len(pixels), 6, STEPS))


def test_trains_without_captions_and_samples_as_the_stock_pipeline_does(job, flat, images):
    train(*job, "train.stop_at=2", "sample.every=2", "fsdp.small_params=0")
    run = train(*job, ranks=1)
    pipe = reference.load(flat, ["unet"], DDPMPipeline)
    assert_follows(run, reference.Result(fit(pipe, images), pipe))
    exported = reference.load(run.folder / "export", kind=DDPMPipeline)
    made = sample(run, "sample.per_prompt=3")
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    for ours, stock in zip(made, exported(3, generators, num_inference_steps=3).images, strict=True):
        assert difference(ours, stock) <= 1


def test_a_lora_on_a_pipeline_with_folders_opens_with_peft(job, flat, images, tmp_path):
    pipe = reference.load(flat, kind=DDPMPipeline)
    pipe.save_pretrained(tmp_path / "folders")
    reference.add_lora("unet", pipe.unet, ["to_q", "to_k", "to_v", "to_out.0"], 2, 2)
    run = train(*job, f"pipeline.path={tmp_path / 'folders'}", "roles.denoiser=lora", "models.unet.lora.rank=2")
    assert_metrics(run, fit(pipe, images))
    opened = PeftModel.from_pretrained(UNet2DModel.from_pretrained(flat), run.folder / "export" / "unet_lora")
    assert_close(opened.base_model.model, pipe.unet)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("sample.prompts=[cat]", "reads no text"),
        ("data.resolution=15", "multiple of 2"),
        ("sample.steps=1001", "at most 1000"),
        ("pipeline.few_step=true", "does not apply"),
    ],
)
def test_refusals(setting, words, job):
    config = config_of(*job, setting)
    with pytest.raises(InputError, match=words):
        set_up_task(config, open_pipeline(config))


def test_dreambooth_is_refused(job):
    config = config_of("+experiment=dreambooth", *job[1:], "task.instance_prompt=a cat")
    with pytest.raises(InputError, match="reads prompts"):
        set_up_task(config, open_pipeline(config))


def test_keys_of_text_get_a_warning(job, capsys):
    idle = ["sample.guidance", "task.caption_dropout", "data.caption_column", "roles.text_encoders"]
    given = [*idle, "roles.denoiser", "sample.steps", "sample.per_prompt"]
    Job(config_of(*job, "sample.every=1"), given=given).check()
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == idle

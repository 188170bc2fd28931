"""Class images and the `sample` command hold no more than the run that trained."""

import functools
import json

import pytest

from tests.support.compare import difference
from tests.support.marks import wide
from tests.support.ranks import command, sample, train
from trainer.sharding.engine import Engine
from trainer.tasks.text_to_image import TextToImage

SAMPLING = "sample.prompts=[a red cat,an owl]", "sample.per_prompt=1", "sample.steps=2"


def record_loads(file, rank):
    """What each engine holds, in the order in which they are loaded, and how many images are made at once."""
    seen = []

    def note(event):
        seen.append(event)
        file.write_text(json.dumps(seen))

    def shard(engine, root, plans, readers, stock=Engine.shard):
        stock(engine, root, plans, readers)
        note({name: sorted({str(p.dtype) for p in root[name].parameters()}) for name in plans})

    def make_images(task, models, requests, stock=TextToImage.sample):
        note(len(requests))
        return stock(task, models, requests)

    Engine.shard, TextToImage.sample = shard, make_images


def test_sample_runs_the_text_encoder_apart_and_keeps_no_master_weights(settings, tmp_path):
    job = *settings, *SAMPLING, "train.steps=1", "precision=bf16", "roles.text_encoders=frozen", "data.cache=true"
    run, seen = train(*job, ranks=1), tmp_path / "seen"
    images = sample(run, ranks=1, prepare=functools.partial(record_loads, seen))
    half = ["torch.bfloat16"]
    assert json.loads(seen.read_text()) == [{"text_encoder": half}, {"unet": half, "vae": half}, 2]
    together = sample(run, "data.cache=false", ranks=1)
    assert max(map(difference, images, together)) <= 2


@pytest.mark.parametrize("setting", ["fsdp.offload=true", wide("models.text_encoder.quantize=int8")])
def test_sample_takes_the_settings_that_save_memory(setting, settings, tmp_path, forked_ranks):
    run = train(*settings, *SAMPLING, "train.steps=1", "roles.text_encoders=frozen", ranks=1)
    command("sample", run.folder, setting, "-o", tmp_path / "images")
    assert len(list((tmp_path / "images").glob("*/0*.png"))) == 2


def test_class_images_are_made_one_at_a_time_until_auto_has_chosen(settings, tmp_path):
    job = (
        "+experiment=dreambooth",
        *settings[1:],
        "task.instance_prompt=a",
        "task.class_prompt=b",
        "task.class_images=2",
    )
    job = *job, "sample.steps=1", "train.steps=1", "train.micro_batch_size=auto", "data.cache=auto"
    train(*job, ranks=1, prepare=functools.partial(record_loads, seen := tmp_path / "seen"))
    encoder, rest, *at_once, _ = json.loads(seen.read_text())
    assert ([*encoder], [*rest], at_once) == (["text_encoder"], ["unet", "vae"], [1, 1])

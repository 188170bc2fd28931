"""Where the data is kept, and how it is loaded, never changes a run."""

import functools
import os
import random

import pytest
import torch
from PIL import Image

from tests.support import experiments, sources, tiny
from tests.support.compare import assert_follows, assert_metrics
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import train
from trainer.data.image_dataset import ImageDataset


@pytest.mark.parametrize(
    ("form", "workers"), [wide("jsonl", 0), wide("csv_table", 2), ("parquet", 2), wide("shards", 2)]
)
def test_every_form_gives_the_same_losses(form, workers, quick, images, expected, tmp_path):
    sources.FORMS[form](sources.rows_of(images), tmp_path / "data")
    assert_follows(train(*quick, f"data.path={tmp_path / 'data'}", f"data.workers={workers}"), expected())


def record_samples(file, rank):
    def example(dataset, index, draws=None, read=ImageDataset.example):
        if draws:
            with file.open("a") as log:
                print(draws._identity[1], index, file=log)
        return read(dataset, index, draws)

    ImageDataset.example = example


def test_bucketed_shards_resume_on_other_ranks_with_no_sample_repeated_or_missed(quick, tmp_path):
    """One bucket holds a single image. Crops, flips and tags are random."""
    rng, folder = random.Random(0), tiny.write_images(tmp_path / "loose", 12)
    for file, size in zip(sorted(folder.glob("*.png")), [(40, 22)] * 7 + [(20, 21)] * 4 + [(15, 29)], strict=True):
        Image.open(file).resize(size).save(file)
        file.with_suffix(".txt").write_text(", ".join(rng.sample(tiny.WORDS, 4)))
    sources.shards(sources.rows_of(folder), tmp_path / "shards")
    settings = [*quick, "data.resolution=16", "data.buckets=true", "data.crop=random", "data.flip=true"]
    settings += ["data.shuffle_tags=true", "data.caption_chunks=2", "train.batch_size=4", "train.epochs=2"]
    settings = [setting for setting in settings if not setting.startswith("train.steps")]
    whole = train(*settings, f"data.path={folder}", f"output_dir={tmp_path / 'whole'}", ranks=1)
    assert "3 bucket(s)" in whole.output
    settings.append(f"data.path={tmp_path / 'shards'}/shard-{{000..001}}.tar")
    probe = functools.partial(record_samples, tmp_path / "seen")
    train(*settings, "train.stop_at=5", prepare=probe)
    resumed = train(*settings, "train.micro_batch_size=1", ranks=3, prepare=probe)
    assert resumed.losses == pytest.approx(whole.losses, abs=1e-5)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=2e-5, rtol=0)
    seen = dict(sorted({tuple(map(int, line.split())) for line in (tmp_path / "seen").read_text().splitlines()}))
    assert list(seen) == list(range(24))
    assert sorted(list(seen.values())[:12]) == sorted(list(seen.values())[12:]) == list(range(12))


def test_one_image_trains_on_two_ranks(quick, tmp_path):
    run = train(*quick, f"data.path={tiny.write_images(tmp_path / 'one', 1)}", "train.steps=2")
    assert len(run.losses) == 2
    assert "each has only 1 sample" in run.output


def test_a_run_inside_its_own_data_stops_and_resumes(quick, tmp_path):
    folder = tiny.write_images(tmp_path / "data", 3)
    settings = [setting for setting in quick if not setting.startswith("+experiment")]
    settings += ["+experiment=dreambooth", "task.instance_prompt=cat", "task.class_prompt=dog", "task.class_images=2"]
    settings += [f"data.path={folder}", f"output_dir={folder / 'run'}", "train.steps=2", "sample.every=1"]
    first = train(*settings, "sample.steps=1", "train.stop_at=1", ranks=1)
    assert f"3 image(s) in {folder} " in first.output
    assert "Left out: 1 folder(s) with the output of a run (run/)" in first.output
    assert len(train(*settings, "sample.steps=1", ranks=1).losses) == 2


def cut_an_image(file, stepper):
    os.truncate(file, 60)


@pytest.mark.smoke
def test_an_image_that_breaks_during_the_run_stops_every_rank(quick, tmp_path):
    file = tiny.write_images(tmp_path / "data", 13) / "004.png"
    fault = BeforeStep(3, 0, functools.partial(cut_an_image, file))
    run = train(*quick, f"data.path={file.parent}", prepare=fault, status=2, seconds=60)
    assert run.output.count("error:") == 1
    assert f"Cannot read the image {file}" in run.output


def test_cut_captions_are_counted(quick, tmp_path):
    folder = tiny.write_images(tmp_path / "data", 3)
    (folder / "001.txt").write_text("cat " * 9)
    assert (
        "1 of 3 caption(s) are cut to the 8 tokens"
        in train(*quick, f"data.path={folder}", "train.stop_at=1", ranks=1).output
    )


# Caches


def test_cached_encoders_leave_the_run_and_change_nothing(quick, expected, tmp_path):
    settings = *quick, "models.text_encoder.mode=frozen", "data.cache=true", f"data.cache_dir={tmp_path / 'cache'}"
    first = train(*settings, "train.stop_at=2")
    assert "vae: 0 of 13" in first.output
    assert " frozen " not in first.output
    for file in sorted(tmp_path.glob("cache/encoded/vae-*/*/*"))[:3]:  # as a kill while caching leaves it
        file.unlink()
    run = train(*settings, "data.workers=2", "sample.every=5", "sample.steps=2", ranks=3)
    assert "vae: 10 of 13" in run.output
    assert_follows(run, expected(trained=("unet",)))


def test_dreambooth_with_the_cache(quick, base, images, tmp_path):
    case = experiments.dreambooth(base, images, tmp_path / "data")
    run = train(*experiments.settings_of(case, quick), "data.cache=true")
    assert "text_encoder cannot be cached: it is trained" in run.output
    case.check(run)


def test_a_cache_is_never_stale(quick, tmp_path):
    folder = tiny.write_images(tmp_path / "data", 4)
    settings = [*quick, f"data.path={folder}", "models.text_encoder.mode=frozen", "train.steps=3", "data.flip=true"]
    train(*settings, "data.cache=true", "train.stop_at=1", ranks=1)
    times = (folder / "000.png").stat()
    Image.new("RGB", (8, 8), "red").save(folder / "000.png")
    os.utime(folder / "000.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    (folder / "001.txt").write_text("owl, cat, dog")
    tiny.tiny_pipeline(seed=1).text_encoder.save_pretrained(tmp_path / "encoder")
    for number, change in enumerate(
        [[f"models.text_encoder.path={tmp_path / 'encoder'}"], ["data.resolution=4", "data.shuffle_tags=true"]]
    ):
        cached, plain = (
            train(*settings, *change, f"data.cache={cache}", f"output_dir={tmp_path / f'{number}{cache}'}", ranks=1)
            for cache in (True, False)
        )
        assert_metrics(cached, [{"loss": loss} for loss in plain.losses])
        torch.testing.assert_close(cached.weights, plain.weights, atol=2e-5, rtol=0)


def test_a_cache_that_would_change_the_result_is_refused(quick):
    message = train(*quick, "data.cache=true", "data.crop=random", status=2).output
    assert "vae cannot be cached: data.crop=random" in message
    assert "text_encoder cannot be cached: it is trained" in message


def test_a_vae_that_overflows_fp16(quick, images, tmp_path):
    pipe = tiny.tiny_pipeline()
    pipe.vae.encoder.conv_in.weight.data *= 1e6
    pipe.save_pretrained(tmp_path / "model")
    settings = *quick, f"pipeline.path={tmp_path / 'model'}", "precision=fp16", "precision.initial_scale=256"
    settings = *settings, "data.cache=true", f"data.cache_dir={tmp_path / 'cache'}", "train.stop_at=1"
    assert f"not finite for {images}" in train(*settings, "models.vae.dtype=fp16", status=2).output
    assert not list(tmp_path.glob("cache/encoded/*/*/*"))
    assert not train(*settings).metrics[0]["skipped"]

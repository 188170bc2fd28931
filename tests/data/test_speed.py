"""Reduced decoding of large JPEGs, the number of workers, and the warning about waiting for data."""

import io
import multiprocessing
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support.compare import assert_identical
from tests.support.ranks import config_of, train
from trainer.data import images, loader
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.settings import DataConfig, Source
from trainer.seeding import Draws
from trainer.training.assembly import Blueprint


def photo(size, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def dataset_of(folder, **options):
    return ImageDataset([Source("data.path", str(folder))], DataConfig(default_caption="", **options), Needs())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_pixels_are_the_same_view(orientation, tmp_path):
    """At sizes that do not divide evenly, a shift of half a pixel would be several levels."""
    rng, exif = random.Random(orientation), Image.Exif()
    exif[0x0112] = orientation
    image = photo((rng.randint(200, 600), rng.randint(200, 600))).convert(rng.choice(["RGB", "RGB", "L", "CMYK"]))
    image.save(tmp_path / "a.jpg", exif=exif, quality=95, subsampling=0, progressive=orientation % 2)
    dataset = dataset_of(tmp_path, resolution=40, crop="random", flip=True, reduced_decoding=True)
    for position in range(4):
        reduced = dataset.example(0, Draws(position))
        full = replace(reduced, reduced=False)
        assert 0 < (reduced.pixels - full.pixels).abs().mean() * 127.5 < 0.8
        assert reduced.key != full.key


def test_other_images_keep_their_pixels_and_small_ones_their_cache_entries(tmp_path):
    photo((79, 300)).save(tmp_path / "a.jpg")
    photo((300, 300)).save(tmp_path / "b.png")
    small, lossless = dataset_of(tmp_path, resolution=40, reduced_decoding=True).views()
    assert all(example.pixels.equal(replace(example, reduced=False).pixels) for example in (small, lossless))
    assert small.key == replace(small, reduced=False).key


def test_the_decoder_itself_is_asked_for_fewer_pixels(monkeypatch):
    photo((800, 640)).save(file := io.BytesIO(), "JPEG")
    resize, sizes = Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda image, *args: sizes.append(image.size) or resize(image, *args))
    assert images.decode(file.getvalue(), (150, 120)).size == (150, 120)
    assert sizes == [(200, 160)]


def test_a_resumed_run_keeps_its_pixels(quick, tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(4):
        photo((64, 48), index).save(tmp_path / "data" / f"{index}.jpg")
    settings = *quick, f"data.path={tmp_path / 'data'}", "data.default_caption=cat", "train.steps=3", "data.cache=true"
    full = train(*settings, "data.reduced_decoding=false", f"output_dir={tmp_path / 'full'}", ranks=1)
    assert train(*settings, "train.stop_at=1", f"output_dir={tmp_path / 'new'}", ranks=1).losses[0] != full.losses[0]
    train(*settings, "data.reduced_decoding=false", "train.stop_at=1", ranks=1)
    assert "data.reduced_decoding: False -> True" in train(*settings, "data.reduced_decoding=true", status=2).output
    resumed = train(*settings, ranks=1)
    assert resumed.losses == full.losses
    assert_identical(resumed.weights, full.weights)


@pytest.mark.parametrize(("cores", "devices_a_rank", "count"), [(1, 1, 1), (4, 1, 3), (24, 1, 8), (96, 4, 32)])
def test_workers_follow_the_cores(cores, devices_a_rank, count):
    world = SimpleNamespace(cores=cores, dims=SimpleNamespace(local_devices=devices_a_rank))
    assert loader.worker_count(config_of("+experiment=vae", "pipeline=sd15").data.workers, world) == count
    assert loader.worker_count(0, world) == 0


def test_counts_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("COUNT", "3")
    config = config_of("+experiment=vae", "data.workers=${oc.env:COUNT}", "train.micro_batch_size=${oc.env:COUNT}")
    assert (config.data.workers, config.train.micro_batch_size) == (3, 3)


def report_workers(rank):
    def shard(blueprint, shard=Blueprint.shard):
        print(f"{len(multiprocessing.active_children())} workers are running", flush=True)
        return shard(blueprint)

    Blueprint.shard = shard


def test_workers_start_before_the_weights_that_they_would_keep_a_copy_of(toy):
    assert "2 workers are running" in train(*toy, "data.workers=2", ranks=1, prepare=report_workers).output


def test_slow_data_is_reported_once(toy, tmp_path):
    output = train(*toy, "+task.kind=slow data", "train.steps=12", ranks=1).output
    assert output.count("waits for data") == 1
    assert "data.workers (now 0)" in output
    assert "waits for data" not in train(*toy, "train.steps=12", f"output_dir={tmp_path / 'fast'}", ranks=1).output


def test_storage_loads_no_fsspec_for_a_folder_on_a_disk(tmp_path):
    """It needs no torch either, so this interpreter starts at once."""
    script = f"""
import sys
from trainer.checkpoint.store import CheckpointStore
from trainer.storage import files, folders, urls
from trainer.data import settings
store = CheckpointStore(folders.folder_at({str(tmp_path)!r}))
store.begin(1)
store.commit(1, {{}})
print(sorted({{"fsspec", "pyarrow", "PIL", "torch"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert (tmp_path / "step-00000001" / "manifest.json").is_file()

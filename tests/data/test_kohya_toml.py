"""kohya's dataset TOML."""

import itertools
import json
from collections import Counter

import pytest
from PIL import Image

from tests.support.ranks import train
from tests.support.sources import lay_out
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.order import Order
from trainer.data.settings import DataConfig, configured_sources
from trainer.data.sources.kohya import with_subsets
from trainer.errors import InputError
from trainer.seeding import Draws

TOML = r"""
[general]
caption_extension = '.tags'
shuffle_caption = true
keep_tokens = 1
color_aug = false

[[datasets]]
resolution = 16
batch_size = 2
enable_bucket = true
bucket_reso_steps = 4
max_bucket_reso = 20
min_bucket_reso = 8

  [[datasets.subsets]]
  image_dir = 'C:\Users\me\lora\10_dog'
  num_repeats = 3
  caption_prefix = "sks,"
  flip_aug = true

  [[datasets.subsets]]
  image_dir = "reg"
  is_reg = true
  class_tokens = "dog"
  face_crop_aug_range = [2.0, 3.0]

[[datasets]]
resolution = [8, 24]

  [[datasets.subsets]]
  image_dir = "./tuned"
  metadata_file = "tuned.json"
  shuffle_caption = false
  caption_suffix = "at night"

  [[datasets.subsets]]
  image_dir = "off"
  num_repeats = 0
"""


@pytest.fixture
def home(tmp_path):
    home = lay_out(tmp_path / "lora", "10_dog/a.png", "10_dog/old/b.png", "reg/a.png", "tuned/a.png", captioned=False)
    Image.new("RGB", (64, 16)).save(home / "10_dog" / "wide.png")
    for name, suffix, text in [("a", "tags", "a, b"), ("a", "txt", "another tool's"), ("wide", "tags", "wide")]:
        (home / "10_dog" / f"{name}.{suffix}").write_text(text)
    (home / "tuned.json").write_text(json.dumps({"a": {"caption": "x", "tags": "y", "train_resolution": [8, 8]}}))
    (home / "dataset.toml").write_bytes(TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    return home


def read(path, needs=None, has_image_processor=False, **options):
    config, needs = DataConfig(path=str(path), **{"resolution": 8} | options), needs or Needs()
    job = {"needs_conditioning": needs.conditioning, "has_image_processor": has_image_processor}
    return ImageDataset(with_subsets(configured_sources(config), config, **job), config, needs)


def epochs(dataset, count):
    order = Order(dataset.groups(), 2, 0)
    slots = [slot for batch in itertools.islice(order.batches(), count * order.steps_per_epoch) for slot in batch]
    return [dataset.example(slot.index, Draws(slot.position)) for slot in slots]


def test_each_subset_has_its_own_repeats_size_captions_and_flips(home):
    dataset = read(home / "dataset.toml", keep_tags=2)
    examples = epochs(dataset, 20)
    seen = Counter((", ".join(sorted(each.caption.split(", "))), each.size) for each in examples)
    wanted = {
        ("a, b, sks", (16, 16)): 3,
        ("sks, wide", (20, 8)): 3,
        ("x, y at night", (8, 24)): 1,
        ("dog", (16, 16)): 7,
    }
    assert seen == {key: 20 * count for key, count in wanted.items()}
    assert {each.caption for each in examples if "b" in each.caption} == {"sks, a, b", "sks, b, a"}
    assert {each.record.source for each in examples if each.flipped} == {0}
    assert "batch_size (set train.batch_size" in dataset.warnings[0]
    assert ("face_crop_aug_range" in dataset.warnings[0], "color_aug" in dataset.warnings[0]) == (True, False)
    assert "data.keep_tags, which wins" in dataset.warnings[1]
    assert f"which is not here. {home / '10_dog'} is read" in dataset.warnings[2]
    assert "no subset of their own (old/)" in dataset.summary[1]
    assert 1 not in {record.source for record in dataset.split(0.6, 256)[1].records}


def test_it_is_found_in_the_folder_and_a_resume_compares_it(home):
    before = read(home).fingerprint()
    assert read(home / "dataset.toml").fingerprint() == before
    assert "repeat folders" in read(home, version=1, default_caption="x", folder_repeats=True).summary[0]
    for old, new in [("repeats = 3", "repeats = 4"), ("flip_aug = true", "flip_aug = false"), ("24]", "16]")]:
        (home / "dataset.toml").write_text(TOML.replace(old, new))
        assert read(home).fingerprint() != before
    assert "resolution; enable_bucket" in read(home, has_image_processor=True).warnings[0]


def test_another_machines_folders_are_found_beside_the_files_own(tmp_path):
    lay_out(tmp_path, "datasets/mine/a.png", "outputs/mine/sample.png")
    toml = tmp_path / "outputs" / "mine" / "dataset.toml"
    toml.write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir='C:\\gym\\datasets\\mine'")
    assert read(toml).captions() == ["datasets/mine/a.png"]


def test_captions_are_dropped_and_second_images_are_conditioning_or_masks(home):
    subset = "[[datasets]]\n[[datasets.subsets]]\nimage_dir='reg'\nclass_tokens='dog'\nconditioning_data_dir='tuned'\n"
    (home / "dataset.toml").write_text(f"{subset}caption_dropout_rate=0.25")
    assert 10 < sum(not example.caption for example in epochs(read(home), 100)) < 40
    assert "conditioning_data_dir (for masks" in read(home).warnings[0]
    assert read(home, Needs(conditioning=True)).records[0].images[1].file == str(home / "tuned" / "a.png")
    assert read(home, Needs(masks=True), mask="files").records[0].mask.stored.file == str(home / "tuned" / "a.png")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("num_repeats = 3", "num_repeat = 3", "subset 1: 'num_repeat' is not a field.*'num_repeats'"),
        ("num_repeats = 3", "num_repeats = '3'", "num_repeats must be a whole number"),
        ("[8, 24]", "[8, 24, 3]", "subset 3: resolution must be"),
        ('"reg"', '"gone"', "subset 2: image_dir is gone, which does not exist"),
        ('"reg"', r'"C:\Users\reg"', "line 23.*single quotes"),
        ('"reg"', '"upscaled/reg"', "image_dir is upscaled/reg, which does not exist"),
        ('"reg"', '"/of/the/class/10_dog"', "image_dir is /of/the/class/10_dog, which does not exist"),
        ("[general]", "[training]", "It has training"),
    ],
)
def test_what_is_wrong_in_it_is_named(old, new, words, home):
    (home / "dataset.toml").write_text(TOML.replace(old, new))
    with pytest.raises(InputError, match=words):
        read(home)


def test_a_run_on_it_is_the_run_on_the_same_keys_and_caches_only_what_it_may(quick, images, expected, tmp_path):
    subset = f"[[datasets]]\nresolution=8\n[[datasets.subsets]]\nimage_dir='{images}'\n"
    (toml := tmp_path / "set.toml").write_text(subset)
    settings = *quick, f"data.path={toml}", "data.resolution=16", "data.cache=true"
    run = train(*settings, "train.stop_at=3", ranks=1)
    assert run.losses == pytest.approx(expected().losses[:3], abs=1e-5)
    toml.write_text(f"{subset}random_crop=true")
    assert "vae cannot be cached" in train(*settings, f"output_dir={tmp_path / 'cropped'}", ranks=1, status=2).output

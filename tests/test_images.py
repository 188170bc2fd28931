"""Any picture is what a viewer shows, and goes in the bucket that fits it."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from tests.support.sources import read
from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.buckets import bucket_sizes, nearest_bucket
from trainer.mini.recipe import make_tokenizer
from trainer.pipelines.prompts import PromptTokenizer


def palette():
    picture = Image.new("P", (4, 4), 1)
    picture.putpalette([0, 0, 0, 200, 10, 10])
    return picture


@pytest.mark.parametrize(
    ("picture", "form", "options", "shown"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 32896), "PNG", {}, (128, 128, 128)),
        (Image.new("F", (4, 4), 0.5), "TIFF", {}, (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (palette(), "GIF", {}, (200, 10, 10)),
        (palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
    ],
)
def test_modes(picture, form, options, shown):
    picture.save(file := io.BytesIO(), form, **options)
    assert images.decode(file.getvalue()).getpixel((1, 1)) == pytest.approx(shown, abs=2)


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp"])
def test_a_photo_is_upright_before_it_is_bucketed(suffix, tmp_path):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).rotate(90, expand=True).save(tmp_path / f"photo.{suffix}", exif=exif)
    example = read(tmp_path, default_caption="a", buckets=True, resolution=16).example(0)
    assert example.original_size == (32, 64)
    assert example.pixels.shape[1] > example.pixels.shape[2]
    assert example.pixels[:, 1].min() > 0.9 > -0.9 > example.pixels[:, -2].max()


@pytest.mark.parametrize("seed", range(20))
def test_buckets(seed):
    rng = random.Random(seed)
    side, multiple, ratio = rng.choice([64, 256, 512, 768, 1024]), rng.choice([8, 16]), rng.choice([1.0, 1.5, 2.0, 4.0])
    sizes = bucket_sizes(DataConfig(resolution=side, buckets=True, max_aspect_ratio=ratio), multiple)
    for width, height in sizes:
        assert width % multiple == height % multiple == 0
        assert 0.7 * side**2 < width * height <= side**2
        assert max(width / height, height / width) <= ratio
        fitted = nearest_bucket(3 * width, 3 * height, sizes)
        assert fitted[0] * height == fitted[1] * width


def test_each_chunk_of_a_long_caption_is_a_prompt_of_its_own():
    tokenizer = make_tokenizer(["cat", "dog"], 5)
    chunked, single = PromptTokenizer(tokenizer, 5, 3), PromptTokenizer(tokenizer, 5)
    assert chunked("cat cat cat dog").tolist() == [*single("cat cat cat"), *single("dog"), *single("")]
    assert chunked.too_long(["cat " * 9, "cat " * 10]) == ["cat " * 10]

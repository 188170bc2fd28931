"""Any image is what a viewer shows, and goes in the bucket that fits it."""

import io
import os
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from benchmarks.miniature.recipe import make_tokenizer
from tests.support.sources import lay_out, read
from trainer.data import images
from trainer.data.example import bucket_sizes, nearest_bucket
from trainer.data.settings import DataConfig
from trainer.errors import InputError
from trainer.families.prompts import PromptTokenizer

pytestmark = pytest.mark.smoke  # the whole file takes a second or two


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 10, 10])
    return image


@pytest.mark.parametrize(
    ("image", "form", "options", "shown"),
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
def test_modes(image, form, options, shown):
    image.save(file := io.BytesIO(), form, **options)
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


def exif_of(*entries):
    """Each entry is a tag, a type, a count and four bytes of value."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + bytes(4)


TURNED = (0x0112, 3, 1, b"\x06")


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (exif_of(TURNED, (0x0128, 2, 2, b"2")), (32, 64)),  # ResolutionUnit as text
        (exif_of(TURNED, (0x011A, 2, 3, b"72"), (0x8769, 4, 1, b"\xff\xff")), (32, 64)),
        (exif_of((0x0112, 2, 2, b"x")), (64, 32)),
        (b"Exif\0\0garbled!", (64, 32)),
    ],
    ids=["unit", "pointer", "orientation", "header"],
)
def test_odd_exif_passes_the_check_and_loads(exif, size, suffix, reduced, tmp_path):
    Image.new("RGB", (64, 32)).save(file := tmp_path / f"a.{suffix}", exif=exif)
    example = read(tmp_path, default_caption="a", reduced_decoding=reduced).example(0)
    assert example.original_size == images.decode(file.read_bytes()).size == size
    assert example.pixels.shape == (3, 8, 8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["AVIF", "JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "JPEG2000"])
def test_a_damaged_file_fails_the_check_or_loads(form):
    rng, exif = random.Random(form), Image.Exif()
    exif[0x0112] = 6
    Image.frombytes("RGB", (48, 32), rng.randbytes(48 * 32 * 3)).save(file := io.BytesIO(), form, exif=exif)
    for _ in range(60):
        data = bytearray(file.getvalue())
        for _ in range(3):
            data[rng.randrange(rng.choice([400, len(data)]))] = rng.randrange(256)
        try:
            size = images.measure(bytes(data), 1)
        except images.ERRORS:
            continue
        assert images.decode(bytes(data)).size == size
        assert images.decode(bytes(data), (8, 12)).mode == "RGB"


@pytest.mark.parametrize("error", [RuntimeError("no planes"), struct.error("short"), MemoryError()])
def test_whatever_a_decoder_raises_is_named_and_can_be_skipped(error, tmp_path, monkeypatch):
    def load(image, real=ImageFile.ImageFile.load):
        if image.format == "BMP":
            raise error
        return real(image)

    Image.new("RGB", (8, 8)).save(lay_out(tmp_path, "a.png") / "b.bmp")
    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    with pytest.raises(InputError, match=r"b\.bmp \(\w+"):
        read(tmp_path, default_caption="a")
    assert len(read(tmp_path, default_caption="a", skip_unreadable=True)) == 1


def test_a_verdict_of_other_decoders_is_not_trusted(tmp_path, monkeypatch):
    read(lay_out(tmp_path, "a.png"))
    monkeypatch.setattr(images, "_FORMATS", ["JPEG"])
    monkeypatch.setattr(images, "DECODERS", "no PNG")
    with pytest.raises(InputError, match=r"a\.png \(not an image"):
        read(tmp_path)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("name", ["b.png", "b.txt"])
@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda file: file.symlink_to("/dev/null"), lambda file: file.symlink_to(file.name)]
)
def test_what_is_not_a_regular_file_is_named_and_can_be_skipped(make, name, tmp_path):
    lay_out(tmp_path, "a.png", "b.png", "folder.png/.keep", "folder.txt/.keep")
    (tmp_path / name).unlink()
    make(tmp_path / name)
    with pytest.raises(InputError, match=name):
        read(tmp_path)
    assert len(read(tmp_path, skip_unreadable=True)) == 1


@pytest.mark.timeout(30)
@pytest.mark.parametrize("name", ["metadata.csv", "a.tar", "a.parquet", "run/config.yaml", "chat.json"])
def test_a_named_pipe_never_hangs(name, tmp_path):
    (tmp_path / "run").mkdir()
    os.mkfifo(tmp_path / name)
    with pytest.raises(InputError, match=r"not a regular file|no readable images"):
        read(tmp_path)


def linear_grey_profile():
    header = struct.pack(">I4xI4s4s4s12x4s88x", 160, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp")
    return header + struct.pack(">I4sII4s4xIH2x", 1, b"kTRC", 144, 14, b"curv", 1, 256)


def png(depth, colour_type, row, **chunks):
    """Two pixels in a row, in forms that Pillow cannot write."""
    parts = {"IHDR": struct.pack(">IIBB3x", 2, 1, depth, colour_type), **chunks, "IDAT": zlib.compress(b"\0" + row)}
    named = [name.encode() + body for name, body in (parts | {"IEND": b""}).items()]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("profiled", [False, True])
@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks"),
    [
        (2, 0, b"\x60", {"tRNS": b"\0\2"}),
        (4, 0, b"\x52", {"tRNS": b"\0\2"}),
        (8, 0, b"\x55\x02", {"tRNS": b"\0\2"}),
        (16, 0, b"\x55\x55\x12\x34", {"tRNS": b"\x12\x34"}),
        (8, 4, b"\x55\xff\0\0", {}),
        (16, 4, b"\x55\x55\xff\xff\0\0\0\0", {}),
        (16, 2, b"\x55" * 6 + b"\x12\x34" * 3, {"tRNS": b"\x12\x34" * 3}),
        (8, 3, b"\0\1", {"PLTE": b"\x55\x55\x55\0\0\0", "tRNS": b"\xff\0"}),
    ],
)
def test_mode_transparency_profile_and_rotation_all_hold(depth, colour_type, row, chunks, profiled, turned):
    """A third of white, then a transparent pixel."""
    extra = {"iCCP": b"grey\0\0" + zlib.compress(linear_grey_profile())} if profiled else {}
    extra |= {"eXIf": exif_of(TURNED)[6:]} if turned else {}
    shown = images.decode(png(depth, colour_type, row, **extra, **chunks))
    assert shown.size == ((1, 2) if turned else (2, 1))
    assert list(shown.tobytes()) == pytest.approx([156 if profiled else 85] * 3 + [255] * 3, abs=2)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.frombytes("RGB", (6, 4), random.Random(0).randbytes(72)).save(file := io.BytesIO(), form, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    assert images.decode(file.getvalue()).tobytes() == shown.tobytes()
    assert images.measure(file.getvalue(), 1) == shown.size == ((4, 6) if orientation > 4 else (6, 4))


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

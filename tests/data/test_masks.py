"""Which mask an image gets, what it holds, and the masks that are refused."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import tiny
from tests.support.sources import read, write_tar
from trainer.data.listing import Needs
from trainer.errors import InputError
from trainer.seeding import Draws

NAMES = ("000", "001", "002")
LEVELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8), dtype=np.uint8)
FILES = {"mask": "files"}


def masked(*paths, **options):
    return read(*paths, needs=Needs(masks=True), **options)


def write_masks(root, pattern):
    for name, levels in zip(NAMES, LEVELS, strict=True):
        (file := root / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(levels).save(file)


def levels_of(dataset):
    return [(dataset.example(index).mask[0] * 255).round().tolist() for index in range(len(dataset))]


@pytest.fixture
def data(tmp_path):
    return tiny.write_images(tmp_path / "data", 3)


@pytest.mark.parametrize(
    ("images", "masks", "mask_path"),
    [
        ("data", "data/{}-masklabel.png", None),
        ("data", "data/{}_mask.png", None),
        ("data", "data/{}.mask.png", None),
        ("data/images", "data/masks/{}.png", None),
        ("data/1_dog", "data/1_dog/{}_MASK.bmp", None),
        ("data/1_dog", "own/{}.png", "own"),
        ("data/cats", "own/cats/{}.bmp", "own"),
        ("data", "data/keep/{}.png", "data/keep"),
        ("data", "data/{}_mask.png", "data"),
    ],
)
def test_masks_are_found_by_name(images, masks, mask_path, tmp_path):
    tiny.write_images(tmp_path / images, 3)
    write_masks(tmp_path, masks)
    dataset = masked(tmp_path / "data", **{"mask_path": str(tmp_path / mask_path)} if mask_path else FILES)
    assert levels_of(dataset) == LEVELS.tolist()
    assert dataset.warnings == []
    assert "3 with a mask" in dataset.summary[0]
    assert "side file" not in "".join(dataset.summary)


@pytest.mark.parametrize("form", ["column", "named column", "beside a table", "tar", "parquet", "alpha"])
def test_other_forms_hold_the_same_masks(form, data, tmp_path):
    write_masks(data, "{}.mask.png")
    expected, options, path = masked(data, **FILES), FILES, data
    rows = [{"image": f"{name}.png", "text": (data / f"{name}.txt").read_text()} for name in NAMES]
    if form != "beside a table":
        column = "keep" if form == "named column" else "mask"
        rows = [row | {column: f"{name}.mask.png"} for row, name in zip(rows, NAMES, strict=True)]
    if form == "tar":
        path = write_tar(tmp_path / "0.tar", *((file.name, file.read_bytes()) for file in sorted(data.iterdir())))
        with pytest.raises(InputError, match="pairs two folders"):
            masked(path, mask_path=str(data))
    elif form == "parquet":
        import pyarrow.parquet

        for row in rows:
            row |= {key: {"bytes": (data / row[key]).read_bytes(), "path": row[key]} for key in ("image", "mask")}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "0.parquet")
    elif form == "alpha":
        options = {"mask": "alpha"}
        for name, levels in zip(NAMES, LEVELS, strict=True):
            Image.fromarray(np.dstack([Image.open(data / f"{name}.png"), levels])).save(data / f"{name}.png")
    else:
        (data / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        options = {"mask_column": "keep"} if form == "named column" else FILES
    dataset = masked(path, **options)
    assert levels_of(dataset) == LEVELS.tolist()
    assert dataset.warnings == []
    assert ("Left out" in "".join(dataset.summary)) == (form == "alpha")
    assert (dataset.fingerprint() == expected.fingerprint()) == (form != "alpha")


@pytest.mark.parametrize("mode", ["1", "P", "RGB", "red", "16 bits", "on transparent", "turned", "larger"])
def test_a_mask_is_read_as_it_looks(mode, tmp_path):
    wanted = np.tril(np.full((8, 8), 255, np.uint8))
    plain, black, exif = Image.fromarray(wanted), np.zeros_like(wanted), Image.Exif()
    exif[0x0112] = 6 if mode == "turned" else 1
    mask = {
        "red": Image.fromarray(np.dstack([wanted, black, black])),
        "16 bits": Image.fromarray(wanted.astype(np.uint16) * 257),
        "on transparent": Image.fromarray(np.dstack([~black, wanted])),
        "turned": plain.transpose(Image.Transpose.ROTATE_90),
        "larger": plain.resize((32, 32), Image.Resampling.NEAREST),
    }.get(mode) or plain.convert(mode)
    mask.save(tiny.write_images(tmp_path, 1) / "000_mask.png", exif=exif)
    [levels] = levels_of(masked(tmp_path, **FILES))
    assert np.abs(np.array(levels) - wanted).max() <= (64 if mode == "larger" else 0)


def test_a_mask_is_cropped_and_flipped_with_its_image(tmp_path):
    grey = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 20), dtype=np.uint8))
    for name in ("a.png", "a_mask.png"):
        grey.save(tmp_path / name)
    dataset = masked(tmp_path, **FILES, default_caption="", crop="random", flip=True)
    examples = [dataset.example(0, Draws(seed)) for seed in range(12)]
    assert len({example.flipped for example in examples}) == 2 < len({example.crop for example in examples})
    for example in examples:
        torch.testing.assert_close(example.mask, (example.pixels[:1] + 1) / 2)


def png(size):
    Image.new("L", size, 255).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "missing"), (png((8, 12)), "8x8, and its mask is 8x12"), (b"text", ""), (png((8, 8))[:45], "")],
    ids=["missing", "another shape", "no image", "cut short"],
)
def test_a_bad_mask_stops_the_run_unless_its_image_is_skipped(content, reason, data):
    write_masks(data, "{}_mask.png")
    before = masked(data, **FILES)
    (data / "001_mask.png").write_bytes(content) if content else (data / "001_mask.png").unlink()
    with pytest.raises(InputError, match=rf"1 image\(s\) have no usable mask: \S+001.png \({reason}.*skip_unreadable"):
        masked(data, **FILES)
    skipping = masked(data, **FILES, skip_unreadable=True)
    assert levels_of(skipping) == LEVELS[[0, 2]].tolist()
    assert "001.png" in skipping.warnings[0]
    with pytest.raises(InputError, match="Cannot read the mask of"):
        levels_of(before)


def test_masks_that_cannot_be_meant_are_refused(data, tmp_path):
    for options, reason in [
        (FILES | {"skip_unreadable": True}, r"3 image\(s\) have no usable mask"),
        ({"mask": "alpha"}, "no image has an alpha channel"),
        ({"mask_path": str(tmp_path / "nowhere")}, "is not a folder"),
    ]:
        with pytest.raises(InputError, match=reason):
            masked(data, **options)
    write_masks(data, "{}_mask.png")
    with pytest.raises(InputError, match="this loss takes no mask"):
        read(data, **FILES)
    write_masks(data, "{}-masklabel.png")
    with pytest.raises(InputError, match="has several masks"):
        masked(data, **FILES)


def test_masks_that_are_all_black_stop_the_run(data):
    for file in list(data.glob("*.png")):
        Image.new("L", Image.open(file).size, 1).save(file.with_name(f"{file.stem}_mask.png"))
    with pytest.raises(InputError, match="map of labels"):
        masked(data, **FILES)


def test_opaque_images_count_whole_and_empty_masks_are_named(data):
    Image.new("RGBA", (8, 8)).save(data / "001.png")
    dataset = masked(data, mask="alpha")
    assert [np.unique(levels).tolist() for levels in levels_of(dataset)] == [[255], [0], [255]]
    opaque, empty = dataset.warnings
    assert "2 image(s) have no alpha channel" in opaque
    assert "teach nothing" in empty
    assert "001.png" in empty

"""Folders mean what their makers meant: splits, repeats, side files and run folders, and nothing that only looks so."""

import json

import pytest

from tests.support.ranks import config_of
from tests.support.sources import image_bytes, lay_out, names, read, write_tar
from trainer.config.paths import RunPaths
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.settings import DataConfig, Source
from trainer.errors import InputError
from trainer.reporting.run_folder import RunFolder
from trainer.storage.files import RECORD

pytestmark = pytest.mark.smoke  # the whole file takes a second or two


def said(dataset):
    return "\n".join([*dataset.summary, *dataset.warnings])


def write_rows(file, rows):
    file.write_text("\n".join(json.dumps(row) for row in rows))


def write_parquet(file, **columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file)


# Splits


@pytest.mark.parametrize("form", ["caption files", "one table", "named table", "a table each", "tar", "parquet"])
@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("train", "test"),
        ("data/train", "data/test data/valid"),
        ("Train", "TEST Val"),
        ("train extra", "eval"),
        ("training_set/cats", "test_set/cats"),
        ("cats/train dogs/train", "cats/test birds/test"),
        ("train2017", "val2017"),
        ("seg_train", "seg_test"),
        ("train/train", "train/test"),
        ("train/train train/test train/car", "test/train"),
        ("photos", "val test"),
    ],
)
def test_only_the_training_split_is_read(kept, held_out, form, tmp_path):
    files = [f"{folder}/a.png" for folder in f"{kept} {held_out}".split()]
    path = tmp_path
    if form == "tar":
        members = [(name, image_bytes()) for name in files]
        write_tar(path / "0.tar", *members, *((name.replace(".png", ".txt"), name.encode()) for name in files))
    elif form == "parquet":
        write_parquet(path / "0.parquet", image=[{"bytes": image_bytes(), "path": f} for f in files], text=files)
    else:
        lay_out(path, *files, captioned=form == "caption files")
    if form == "a table each":
        for name in files:
            write_rows((path / name).with_name("metadata.jsonl"), [{"file_name": "a.png", "text": name}])
    elif "table" in form:
        write_rows(path / "metadata.jsonl", [{"file_name": name, "text": name} for name in files])
        path = path / "metadata.jsonl" if form == "named table" else path
    dataset = read(path)
    assert sorted(dataset.captions()) == sorted(files[: len(kept.split())])
    assert "outside data.split=train" in said(dataset)
    assert sorted(read(path, split="all").captions()) == sorted(files)


def test_another_split_can_be_chosen(tmp_path):
    lay_out(tmp_path, "Train/a.png", "Valid/a.png", "extra/a.png")
    assert names(read(tmp_path, split="validation"), tmp_path) == ["Valid/a.png"]
    assert names(read(tmp_path, split="extra"), tmp_path) == ["extra/a.png"]
    assert "1 image(s) are in no split, and are read too: extra/a.png" in said(read(tmp_path))
    with pytest.raises(InputError, match="has no split 'test'"):
        read(tmp_path, split="test")


@pytest.mark.parametrize(
    "folders", ["train car plane", "train_station test_tube", "vehicles/train school/test", "valid invalid", "test"]
)
def test_classes_are_not_splits(folders, tmp_path):
    files = sorted(f"{folder}/a.png" for folder in folders.split())
    assert names(read(lay_out(tmp_path, *files)), tmp_path) == files


def test_rows_show_a_split_that_is_not_there_or_is_only_a_column(tmp_path):
    lay_out(tmp_path, "train/a.png", "train/b.png", captioned=False)
    write_rows(tmp_path / "metadata.jsonl", [{"image": "train/a.png", "text": "a"}, {"image": "test/a.png"}])
    assert read(tmp_path).captions() == ["a"]
    (tmp_path / "metadata.jsonl").unlink()
    (tmp_path / "metadata.csv").write_text("image,text,Split\ntrain/a.png,a,Test\ntrain/b.png,b,Train")
    assert (read(tmp_path).captions(), read(tmp_path, split="test").captions()) == (["b"], ["a"])


@pytest.mark.parametrize("shards", [("Train-0", "TEST-0"), ("cats_training_0", "cats_val_0"), ("train0", "test0")])
def test_shard_names_are_splits(shards, tmp_path):
    for name in shards:
        write_tar(tmp_path / f"{name}.tar", ("a.png", image_bytes()), ("a.txt", name.encode()))
        write_parquet(tmp_path / f"{name}.parquet", image=[image_bytes()], text=[name])
    for path in ("", "*.tar", "*.parquet"):
        assert read(tmp_path / path).captions() == [shards[0]]
    assert read(tmp_path / f"{shards[1]}.tar").captions() == [shards[1]]


# kohya


@pytest.mark.parametrize(
    ("subject", "regularisation"),
    [("img/3_sks dog", "reg/1_dog"), ("3_sks dog", "REG/1_dog"), ("a/train/3_sks dog", "a/regularization_images")],
)
def test_repeats_at_any_depth_without_the_regularisation_images(subject, regularisation, tmp_path):
    dataset = read(lay_out(tmp_path, f"{subject}/a.png", f"{regularisation}/a.png", captioned=False))
    assert [(record.captions, record.repeats) for record in dataset.records] == [(("sks dog",), 3)]
    assert "task.class_path" in said(dataset)
    assert len(read(tmp_path / regularisation, default_caption="dog")) == 1


@pytest.mark.parametrize("folders", ["a/1_ant a/2_bee a/3_cat", "a/2024_holiday", "a/5_stars a/other", "reg irreg"])
def test_numbered_folders_are_not_repeats(folders, tmp_path):
    dataset = read(lay_out(tmp_path, *(f"{folder}/a.png" for folder in folders.split())))
    assert [record.repeats for record in dataset.records] == [1] * len(folders.split())


# Side files


@pytest.mark.parametrize(
    ("image", "side"),
    [
        ("1_dog/a.png", "1_dog/a-masklabel.png"),
        ("a.jpg", "A_Mask.png"),
        ("a.jpg", "a.jpg.depth.png"),
        ("a.png", "masks/a.png"),
        ("x/images/a.jpg", "x/Masks/a_mask.png"),
        ("dogs/a.jpg", "depth_maps/a.png"),
    ],
)
def test_side_files_are_left_out_and_named(image, side, tmp_path):
    lay_out(lay_out(tmp_path / "loose", image), side, captioned=False)
    members = (image, image_bytes()), (f"{image[:-4]}.txt", image.encode()), (side, image_bytes())
    for path in (tmp_path / "loose", write_tar(tmp_path / "0.tar", *members)):
        dataset = read(path, default_caption="mask")
        assert dataset.captions() == [image]
        assert f"side file(s) with no caption ({side})" in said(dataset)


@pytest.mark.parametrize(
    ("image", "side"),
    [
        ("pictures/a.png", "masks/a.png"),
        ("frames/clip/1.jpg", "depth/clip/1.png"),
        ("JPEGImages/480p/a.jpg", "Annotations/480p/a.png"),
        ("voc/JPEGImages/a.jpg", "voc/SegmentationClass/a.png"),
        ("x/holiday/a.jpg", "x/Masks/a.png"),
    ],
)
def test_side_files_are_left_out_where_nothing_has_a_caption(image, side, tmp_path):
    lay_out(tmp_path, image, side, captioned=False)
    assert names(read(tmp_path, needs=Needs(captions=False)), tmp_path) == [image]


@pytest.mark.parametrize(
    ("files", "captioned"),
    [
        ("gas.png gas_mask.png mask.png", True),
        ("a.png masks/a.png", True),
        ("gas_mask.png mask.png", False),
        ("mask/1.png no_mask/1.png", False),
        ("normal/1.png pneumonia/1.png", False),
    ],
)
def test_images_of_masks_are_images(files, captioned, tmp_path):
    lay_out(tmp_path, *files.split(), captioned=captioned)
    assert names(read(tmp_path, default_caption="a"), tmp_path) == files.split()


# Run folders


@pytest.mark.parametrize("mark", [RECORD, "trainer_export.json", ".jobs/0.json", "config.yaml"])
def test_a_run_folder_is_never_data(mark, tmp_path):
    run = lay_out(lay_out(tmp_path, "a.png", "x/b.png", "x/config.yaml") / "runs/1", mark, "samples/1.png")
    lay_out(run, "class_images/1.png", "own.png")
    if mark == "config.yaml":
        RunFolder(run).write_config(config_of("+experiment=vae"))
    assert names(read(tmp_path), tmp_path) == ["a.png", "x/b.png"]
    assert "the output of a run (runs/1/)" in said(read(tmp_path))
    assert names(read(run), run) == ["own.png"]
    assert len(read(run / "class_images")) == 1
    write_rows(tmp_path / "metadata.jsonl", [{"image": "runs/1/samples/1.png", "text": "named"}])
    assert read(tmp_path).captions() == ["named"]


def test_the_folders_of_this_run_need_no_mark(tmp_path, monkeypatch):
    lay_out(tmp_path, "a.png", "out/class_images/1.png", "cache/1.png", "held/1.png", "x/step-00000005-1/grid.png")
    monkeypatch.chdir(tmp_path)
    dataset = read(".", cache_dir="cache", elsewhere={"output_dir": "x/../out", "validation.path": "held"})
    assert dataset.captions() == ["a.png"]
    with pytest.raises(InputError, match=r"no readable images in out.\nLeft out: .*class_images"):
        read("out", elsewhere={"output_dir": "out"})


def test_nothing_that_a_run_writes_into_its_own_data_is_data(tmp_path):
    written = [path.name for path in vars(RunPaths(tmp_path)).values() if path != tmp_path]
    lay_out(tmp_path, "a.png", *(f"{name}/b.png" for name in written))
    assert names(read(tmp_path, elsewhere={"output_dir": str(tmp_path)}), tmp_path) == ["a.png"]


def test_unknown_side_files_are_named_where_no_captions_are_needed(tmp_path):
    lay_out(lay_out(tmp_path, "images/a.png"), "ground_truth/a_gt.png", captioned=False)
    [warning] = ImageDataset([Source("data.path", str(tmp_path))], DataConfig(resolution=8), Needs(False)).warnings
    assert "1 image(s) have no caption, unlike the rest" in warning
    assert "a_gt.png" in warning


def test_class_images_inside_the_data_are_not_the_subject(tmp_path):
    lay_out(tmp_path, "a.png", "dogs/1.png")
    sources = [Source("data.path", str(tmp_path)), Source("task.class_path", str(tmp_path / "dogs"))]
    dataset = ImageDataset(sources, DataConfig(resolution=8), Needs())
    assert [(record.source, *record.captions) for record in dataset.records] == [(0, "a.png"), (1, "dogs/1.png")]


# What other tools write


@pytest.mark.parametrize("form", ["files", "webdataset", "parquet"])
def test_img2dataset(form, tmp_path):
    log = {"caption": ["a cat", "gone"], "key": ["0", "1"], "status": ["success", "failed_to_download"]}
    parts = {"0.jpg": image_bytes(), "0.txt": b"a cat", "0.json": b'{"caption": "a cat"}'}
    write_parquet(tmp_path / "00000.parquet", **log, **({"jpg": [image_bytes(), None]} if form == "parquet" else {}))
    (tmp_path / "00000_stats.json").write_text('{"count": 2}')
    if form == "webdataset":
        write_tar(tmp_path / "00000.tar", *parts.items())
    if form == "files":
        (tmp_path / "00000").mkdir()
        for name, content in parts.items():
            (tmp_path / "00000" / name).write_bytes(content)
    dataset = read(tmp_path)
    assert (dataset.captions(), dataset.warnings) == (["a cat"], [])


@pytest.mark.parametrize("images", ["{}2017", "images/{}2017"])
def test_coco_captions(images, tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in ("train", "val"):
        lay_out(tmp_path, f"{images.format(split)}/9.jpg", captioned=False)
        for kind, key in (("captions", "caption"), ("instances", "bbox")):
            annotations = [{"image_id": 9, key: f"{split} {number}"} for number in range(2)]
            content = {"info": {}, "images": [{"id": 9, "file_name": "9.jpg"}], "annotations": annotations}
            (tmp_path / f"annotations/{kind}_{split}2017.json").write_text(json.dumps(content))
    for path, split in (("", "train"), ("annotations/captions_val2017.json", "val")):
        [record] = read(tmp_path / path).records
        assert record.name == f"{tmp_path}/{images.format(split)}/9.jpg"
        assert record.captions == (f"{split} 0", f"{split} 1")
    with pytest.raises(InputError, match="COCO file with no captions"):
        read(tmp_path / "annotations/instances_val2017.json")


@pytest.mark.parametrize("images", ["", "images/"])
def test_llava_conversations(images, tmp_path):
    lay_out(tmp_path, f"{images}00/1.jpg", f"{images}00/2.jpg", captioned=False)
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "a cat"}]
    rows = [{"image": "00/1.jpg", "conversations": turns}, {"image": "00/2.jpg", "conversations": turns * 2}]
    (tmp_path / "chat.json").write_text(json.dumps([*rows, {"conversations": turns}]))
    for path in (tmp_path, tmp_path / "chat.json"):
        dataset = read(path)
        assert [record.captions for record in dataset.records] == [("a cat",)] * 2
        assert "1 conversation(s) with no image" in said(dataset)
        assert "have several answers" in said(dataset)

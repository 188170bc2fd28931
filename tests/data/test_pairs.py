"""Preference pairs as people save them."""

import csv
import json
import shutil

import pytest
import torch

from tests.support import reference, sources, tiny
from tests.support.sources import read
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.settings import DataConfig, Source
from trainer.errors import InputError

pytestmark = pytest.mark.smoke


@pytest.fixture
def folders(tmp_path):
    chosen, rejected = tiny.write_images(tmp_path / "chosen", 4), tiny.write_images(tmp_path / "rejected", 5)
    for index in range(4):
        (chosen / f"00{index}.txt").write_text(f"pair {index}")
    return chosen, rejected


def rows_of(folders, labels=(1, 0, 0, 1)):
    """In Pick-a-Pic's columns, with paths."""
    pairs = [[f"{folder.name}/00{index}.png" for folder in folders] for index in range(4)]
    return [
        {"caption": f"pair {index}", "jpg_0": pair[label == 0], "jpg_1": pair[label != 0], "label_0": label}
        for index, (pair, label) in enumerate(zip(pairs, labels, strict=True))
    ]


def as_jsonl(root, rows):
    (file := root / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def as_csv(root, rows):
    with (file := root / "pairs.csv").open("w", newline="") as opened:
        writer = csv.DictWriter(opened, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def as_parquet(root, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    held = [row | {key: (root / row[key]).read_bytes() for key in ("jpg_0", "jpg_1")} for row in rows]
    pq.write_table(pa.Table.from_pylist(held), file := root / "pairs.parquet")
    return file


def assert_pairs(dataset, folders, indices=range(4)):
    examples = sorted(map(dataset.example, range(len(dataset))), key=lambda example: example.caption)
    assert [example.caption for example in examples] == [f"pair {index}" for index in indices]
    for folder, found in zip(folders, (examples, [example.rejected for example in examples]), strict=True):
        torch.testing.assert_close(torch.stack([e.pixels for e in found]), reference.read_folder(folder)[0][[*indices]])


def test_two_folders(folders):
    assert_pairs(read(folders[0], pairs=True, rejected_path=str(folders[1])), folders)


@pytest.mark.parametrize("form", [as_jsonl, as_csv, as_parquet])
def test_the_label_says_which_image_is_chosen(form, folders, tmp_path):
    assert_pairs(read(form(tmp_path, rows_of(folders)), pairs=True), folders)


@pytest.mark.parametrize("form", [as_jsonl, as_csv, as_parquet])
def test_pairs_with_no_winner_are_left_out_by_name(form, folders, tmp_path):
    rows = [row | {"has_label": row["label_0"] != -1} for row in rows_of(folders, (0.5, 0.0, -1.0, 1.0))]
    rows[3]["jpg_1"] = rows[3]["jpg_0"]
    dataset = read(form(tmp_path, rows), pairs=True)
    assert_pairs(dataset, folders, [1])
    for reason, row in ("tied pair(s)", 1), ("pair(s) with no label", 3), ("pair(s) of one image twice", 4):
        place = f"row {row}" if form is as_parquet else f"line {row + (form is as_csv)}"
        assert any(f"1 {reason}" in part and place in part for part in " ".join(dataset.summary).split(";"))


@pytest.mark.parametrize("form", [as_jsonl, as_parquet])
def test_a_pair_with_no_winner_needs_no_images(form, folders, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = form(tmp_path, rows_of(folders, (0.5, 0.0, 1.0, 1.0)))
    if form is as_parquet:
        tie, *others = pq.read_table(file).to_pylist()
        pq.write_table(pa.Table.from_pylist([tie | {"jpg_1": None}, *others]), file)
    else:
        file.write_text(file.read_text().replace("rejected/000", "rejected/gone"))
    assert_pairs(read(file, pairs=True), folders, [1, 2, 3])


def test_columns_of_other_names(folders, tmp_path):
    rows = rows_of(folders, [1] * 4)
    named = [{"prompt": row["caption"], "Chosen": row["jpg_0"], "Rejected": row["jpg_1"]} for row in rows]
    assert_pairs(read(as_csv(tmp_path, named), pairs=True), folders)
    own = [{"text": row["caption"], "good": row["jpg_0"], "bad": row["jpg_1"]} for row in rows]
    assert_pairs(read(as_jsonl(tmp_path, own), pairs=True, image_column="good", rejected_column="bad"), folders)


def test_a_rejected_image_of_another_shape_is_cropped_and_not_stretched(folders, tmp_path):
    wider = tiny.write_images(tmp_path / "wider", 4, (12, 8))
    dataset = read(folders[0], pairs=True, rejected_path=str(wider), flip=True)
    torch.testing.assert_close(dataset.example(0).rejected.pixels, reference.read_folder(wider)[0][0, :, :, 2:10])
    assert len({view.key for view in dataset.views()}) == 16


@pytest.mark.parametrize("keys", [["validation.path"], ["data.path", "data.sources.more.path"]])
def test_the_rejected_folder_is_of_the_first_source_alone(keys, folders, tmp_path):
    def read_last(path):
        sources = [Source(key, str(path if key == keys[-1] else folders[0])) for key in keys]
        return ImageDataset(sources, DataConfig(resolution=8, pairs=True, rejected_path=str(folders[1])), Needs())

    assert len(read_last(as_parquet(tmp_path, rows_of(folders)))) == 4 * len(keys)
    with pytest.raises(InputError, match=f"{keys[-1]}: .* pairs with the first source only"):
        read_last(tiny.write_images(tmp_path / "same_names", 3))


def test_bad_pairs_are_named(folders, tmp_path):
    def refusal(path, **options):
        with pytest.raises(InputError) as caught:
            read(path, pairs=True, **options)
        return str(caught.value)

    assert "line 3: label_0 is '2'" in refusal(as_jsonl(tmp_path, rows_of(folders, (1, 0, 2, 1))))
    unlabelled = [{key: value for key, value in row.items() if key != "label_0"} for row in rows_of(folders)]
    assert "no label_0 to say which is preferred" in refusal(as_jsonl(tmp_path, unlabelled))
    assert "4 image(s) have no rejected image" in refusal(folders[0])
    sources.write_tar(tmp_path / "a.tar", ("a.png", sources.image_bytes()))
    assert "data.pairs reads two folders" in refusal(tmp_path / "a.tar")
    (folders[1] / "001.png").write_bytes(b"not an image")
    shutil.move(folders[1] / "002.png", tmp_path)
    message = refusal(folders[0], rejected_path=str(folders[1]))
    assert "001.png (its rejected image" in message
    assert "002.png (no image of that name" in message

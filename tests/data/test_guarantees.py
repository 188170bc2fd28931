"""The form, the place and the size of the data change neither the run nor what is guaranteed of it."""

import base64
import contextlib
import io
import itertools
import json
import os
import random
import shutil
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.support import sources
from tests.support.clips import counting_clip
from tests.support.sources import read
from tests.support.web import served
from trainer import Conversations, InputError
from trainer.data import examination, index_files, settings, table_dataset
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.records import BadRow
from trainer.data.settings import DataConfig, Source, ValidationConfig
from trainer.reporting.console import Console
from trainer.runs.identity import _changed_data
from trainer.seeding import Draws
from trainer.training import datasets

ALONE = SimpleNamespace(size=1, from_node_main=lambda read: read(), gather=lambda value: [value])


def opened(make, path, validation=None, **options):
    """As a run opens it. `make` takes a path and the settings."""
    config = DataConfig(**{"resolution": 16} | options)
    datasets.settle_data_defaults(config, None, has_image_processor=False)
    task = SimpleNamespace(
        config=SimpleNamespace(data=config, validation=ValidationConfig(**validation or {}), seed=3),
        dataset=lambda: make(path, config),
        validation_dataset=lambda other: make(other, config),
        check_data=lambda dataset: [],
        row_weights=lambda dataset: None,
    )
    data = datasets.open_data(task, ALONE, Console(enabled=False))
    return data, datasets.make_order(task, data, 4)


def pictures(path, config):
    return ImageDataset([Source("data.path", str(path))], config, Needs())


def chats(path, config):
    def measure(row):
        if "long" in row.text(0):
            raise BadRow("it is too long")
        return len(row.records)

    return Conversations("data.path", str(path), config, measure)


def shown(example):
    if hasattr(example, "messages"):
        return example.text(0), example.text(1), [image.tobytes() for image in example.images()]
    return example.caption, example.size, example.clip.numpy().tobytes()


def run_of(*arguments, **options):
    """Two epochs of samples, the held-out ones, and what a resume compares."""
    data, order = opened(*arguments, **options)
    slots = [slot for batch in itertools.islice(order.batches(), 2 * order.steps_per_epoch) for slot in batch]
    trained = [shown(data.training.example(slot.index, Draws(3, slot.position))) for slot in slots]
    return trained, [shown(data.validation.example(at)) for at in range(len(data.validation))], data.fingerprint


@contextlib.contextmanager
def counted_as_large(monkeypatch, is_large):
    with monkeypatch.context() as patch:
        for module, name in ((settings, "MOST_ROWS_CHECKED_AT_START"), (table_dataset, "_MOST_ROWS_IN_A_RANK")):
            patch.setattr(module, name, 3 if is_large else 1000)
        patch.setattr(index_files, "VERSION", f"large: {is_large}")
        yield


def picture(rng):
    size = rng.choice([(20, 20), (30, 16), (16, 34)])
    Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_pictures(folder, rng, count=15, distinct=11):
    """Some are there twice, under other captions."""
    folder.mkdir(parents=True)
    contents = [picture(rng) for _ in range(distinct)]
    for at in range(count):
        name = f"{rng.choice(['a', 'shot 1.', 'É'])}{at}"
        (folder / f"{name}.png").write_bytes(contents[at % distinct])
        (folder / f"{name}.txt").write_text(rng.choice([f"thing {at}", f" a,  b,\u00a0{at}\n", f"猫, {at}"]))
    return folder


@pytest.mark.parametrize("seed", range(3))
def test_the_same_pictures_give_the_same_run_in_any_form_place_and_size(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    folder = write_pictures(tmp_path / "folder", rng)
    options = {"buckets": seed != 1, "flip": True, "crop": "random", "shuffle_tags": True, "skip_unreadable": seed == 2}
    options["validation"] = {"fraction": rng.choice([0.2, 0.6])}
    for file in rng.sample(sorted(folder.glob("*.png")), 2) if options["skip_unreadable"] else ():
        os.truncate(file, 200)
    wanted = run_of(pictures, folder, **options)
    for name, form in sources.FORMS.items():
        form(sources.rows_of(folder), tmp_path / name)
    with served(tmp_path) as (url, _):
        shards = [
            tmp_path / "shards",
            tmp_path / "parquet",
            f"{url}/shards/*.tar",
            f"{url}/parquet/data/train-*.parquet",
        ]
        for is_large in (False, True):
            with counted_as_large(monkeypatch, is_large):
                for path in dict.fromkeys([folder, *(tmp_path / name for name in sources.FORMS), *shards]):
                    assert run_of(pictures, path, **options) == wanted, path
        # Past `shuffle_megabytes`, and past the cache. Blocks give an order of their own, which `global` turns off.
        options |= {"shuffle_megabytes": 0.001, "shard_cache_megabytes": 0.02, "cache_dir": str(tmp_path / "small")}
        for local, remote in zip(shards, shards[2:], strict=False):
            assert run_of(pictures, remote, **options, shuffle="global") == wanted
            by_blocks = run_of(pictures, local, **options)
            assert run_of(pictures, remote, **options) == by_blocks
            assert len(by_blocks[0]) == len(wanted[0])
            assert {pixels for *_, pixels in by_blocks[1]} == {pixels for *_, pixels in wanted[1]}


def test_so_do_clips_and_none_that_is_held_out_is_trained_on(tmp_path, monkeypatch):
    folder = write_pictures(tmp_path / "folder", random.Random(0), count=2)
    for at in range(10):  # the last three are copies, under other captions
        shape = {"size": [(20, 20), (30, 16)][at % 7 % 2], "blue": 30 * (at % 7)}
        counting_clip(folder / f"clip{at}.mp4", [20, 7, 12][at % 7 % 3], caption=f"clip {at}", **shape)
    options = {"frames": [9, 5], "fps": 6, "buckets": True, "flip": True, "crop": "random"}
    options["validation"] = {"fraction": 0.6}
    data, _ = opened(pictures, folder, **options)
    assert len(data.training) + len(data.validation) < 12
    assert not {*data.training.content_keys()} & {*data.validation.content_keys()}
    wanted = run_of(pictures, folder, **options)
    files = sorted(file for file in folder.iterdir() if file.suffix != ".txt")
    for name, form in sources.FORMS.items():
        form([(file, file.with_suffix(".txt").read_text()) for file in files], tmp_path / name)
    with served(tmp_path) as (url, _):
        remote = [f"{url}/shards/*.tar", f"{url}/parquet/data/train-*.parquet"]
        for is_large in (False, True):
            with counted_as_large(monkeypatch, is_large):
                for path in [*(tmp_path / name for name in sources.FORMS), *remote]:
                    assert run_of(pictures, path, **options) == wanted, path


def write_chats(folder, rng):
    """Returns the paths of the same rows in each form."""
    (folder / "images").mkdir(parents=True)
    contents = [picture(rng) for _ in range(4)]
    for at, content in enumerate(contents):
        (folder / "images" / f"{at}.png").write_bytes(content)
    rows = [(f"{rng.choice(['why', 'qué'])} {at % 11}?", rng.sample(range(4), at % 3)) for at in range(11)]
    rows = [*rows, *rows[:5], ("a long one", [])]

    def written(image):
        return [{"question": text, "answer": "so", "images": list(map(image, shown))} for text, shown in rows]

    named = written("images/{}.png".format)
    inline = written(lambda at: f"data:image/png;base64,{base64.b64encode(contents[at]).decode()}")
    lines = [json.dumps(row, ensure_ascii=False) for row in named]
    (folder / "lines.jsonl").write_text("\r\n".join([*lines[:3], '{"question": "cut', "", *lines[3:]]), "utf-16")
    (folder / "array.jsonl").write_text(json.dumps(named, indent=2))
    (folder / "inline.json").write_text(json.dumps(inline))
    for number, part in enumerate((lines[:7], lines[7:])):
        (folder / f"part-{number}.jsonl").write_text("\n".join(part))
    table = pa.Table.from_pylist(written(lambda at: {"bytes": contents[at], "path": None}))
    pq.write_table(table, folder / "held.parquet", row_group_size=5)
    pq.write_table(pa.Table.from_pylist(named), folder / "named.parquet")
    return ["lines.jsonl", "array.jsonl", "inline.json", "part-{0..1}.jsonl", "held.parquet", "named.parquet"]


@pytest.mark.parametrize("seed", range(2))
def test_the_same_conversations_give_the_same_run_in_any_form_place_and_size(seed, tmp_path, monkeypatch):
    names = write_chats(tmp_path / "data", random.Random(seed))
    options = {"skip_unreadable": True, "validation": {"fraction": 0.3}}
    wanted = run_of(chats, tmp_path / "data" / names[0], **options)
    assert not [row for row in wanted[0] if row in wanted[1] or "long" in row[0]]
    with served(tmp_path / "data") as (url, _), counted_as_large(monkeypatch, seed):
        for path in (f"{home}/{name}" for home in (tmp_path / "data", url) for name in names):
            assert run_of(chats, path, **options) == wanted, path


def test_large_conversations_meet_the_model_as_they_are_read(tmp_path, monkeypatch, capsys):
    path = tmp_path / write_chats(tmp_path, random.Random(0))[1]
    with counted_as_large(monkeypatch, True):
        data, _ = opened(chats, path)
        assert "as they are read" in data.training.summary[0]
        assert len(data.training.longest().records) == 2
        with pytest.raises(InputError, match=r"array\.jsonl, row 17: it is too long.*data\.skip_unreadable"):
            data.training.example(16)
        going_on = chats(path, DataConfig(check="auto", skip_unreadable=True))
    assert (going_on.fingerprint(), shown(going_on.example(16))) == (data.fingerprint, shown(going_on.example(0)))
    assert "row 17: it is too long. Another sample takes its place" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"lines\.jsonl, line 4: it is not valid JSON"):
        opened(chats, tmp_path / "lines.jsonl", check="read")


@pytest.mark.parametrize("is_large", [False, True])
def test_no_held_out_picture_is_trained_on(is_large, tmp_path, monkeypatch):
    folder = write_pictures(tmp_path / "data", random.Random(0), count=24, distinct=12)
    (named := tmp_path / "named").mkdir()
    for file in sorted(folder.iterdir())[:6]:
        shutil.copy(file, named / f"other {file.name}")
    with counted_as_large(monkeypatch, is_large):
        for validation in ({"fraction": 0.25}, {"path": str(named)}):
            data, _ = opened(pictures, folder, validation)
            trained, held_out = ({record.info[0].digest for record in part.records} for part in data.parts)
            assert (len(trained | held_out), trained & held_out, len(data.training)) == (12, set(), 2 * len(trained))
        with pytest.raises(InputError, match="none is left to train on"):
            opened(pictures, folder, {"path": str(folder)})


def test_no_held_out_item_of_a_task_is_trained_on_and_a_named_set_is_used_whole():
    class Augmented(list):
        def __getitem__(self, at):
            return {"x": super().__getitem__(at) + torch.rand(1), "name": "same"}

    points = torch.arange(600.0).repeat(2)[:, None]
    data, _ = opened(lambda path, config: Augmented(points), "", {"fraction": 0.1})
    trained, held_out = ({int(part.example(at)["x"]) for at in range(len(part))} for part in data.parts)
    assert (len(trained | held_out), trained & held_out) == (600, set())
    data, _ = opened(lambda path, config: points[:301] if path else points, "", {"path": "named"})
    assert list(map(len, data.parts)) == [2 * 299, 301]
    data, _ = opened(lambda path, config: Augmented(torch.arange(100) % 10), "", {"fraction": 0.1})
    assert list(map(len, data.parts)) == [90, 10]
    data, _ = opened(lambda path, config: [lambda: 0 for _ in range(10)], "", {"fraction": 0.1})
    assert list(map(len, data.parts)) == [9, 1]


@pytest.mark.parametrize("check", ["start", "read"])
@pytest.mark.parametrize("form", ["folder", "jsonl", "shards", "parquet"])
def test_a_resume_notices_any_one_file_and_only_that_is_hashed_again(form, check, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.data.image_dataset._MOST_NAMED_RECORDS", 0)
    rng = random.Random(form)
    folder = write_pictures(tmp_path / "folder", rng)

    def described():
        if form != "folder":
            shutil.rmtree(tmp_path / form, ignore_errors=True)
            sources.FORMS[form](sources.rows_of(folder), tmp_path / form)
        return read(tmp_path / form, check=check).describe()

    before = described()
    assert _changed_data(before, described()) == []
    file = rng.choice(sorted(folder.glob("*.png")))
    times, content = file.stat(), bytearray(file.read_bytes())
    content[-13] ^= 1  # a checksum that no decoder reads, far enough from the end, in a file of the same size and time
    file.write_bytes(content)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    if form == "folder":
        whole = examination.read_file
        monkeypatch.setattr(examination, "read_file", lambda path: whole(path) if path == str(file) else 1 / 0)
    assert _changed_data(before, changed := described()) == ["the data's images differ"]
    file.with_suffix(".txt").write_text("now a dog")
    assert _changed_data(changed, described()) == ["the data's captions differ"]


def test_dots_in_the_names_of_a_tar_file_give_the_folder(tmp_path):
    rng, members = random.Random(0), []
    for stem, caption in [
        ("a 10.15.01", ".txt"),
        ("a 10.15.42", ".png.txt"),
        ("b_jpg.rf.17", ".txt"),
        ("a 10", ".txt"),
    ]:
        members += [(f"set/{stem}.png", picture(rng)), (f"set/{stem}{caption}", stem.encode())]
    rng.shuffle(members)
    (tmp_path / "set").mkdir()
    for name, content in members:
        (tmp_path / name).write_bytes(content)
    assert read(sources.write_tar(tmp_path / "a.tar", *members)).fingerprint() == read(tmp_path / "set").fingerprint()


def test_whatever_changes_a_listing_is_noticed_at_the_next_start(tmp_path, monkeypatch):
    folder = sources.lay_out(tmp_path / "data", "a.png", "model/b.png", "model/model_index.json", "${oc.env:X}.txt")
    (folder / "disk").symlink_to(tmp_path / "disk")
    counts = [len(read(folder))]
    sources.lay_out(tmp_path / "disk", "c.png")
    counts.append(len(read(folder)))
    (folder / "model" / "model_index.json").unlink()
    counts.append(len(read(folder)))
    (folder / "a.png").touch()
    with monkeypatch.context() as patch:
        patch.setattr(examination, "read_file", lambda path: os.read(-1, 1))
        counts.append(len(read(folder, skip_unreadable=True)))
    assert [*counts, len(read(folder, skip_unreadable=True))] == [1, 2, 3, 2, 3]


def test_tables_of_conversations_lose_no_image_and_no_new_shard(tmp_path):
    def write(name, images):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"question": ["a"], "answer": ["b"], "image": images}), tmp_path / name)
        return chats(tmp_path, DataConfig())

    sources.lay_out(tmp_path, "a.png")
    assert len(write("first/0.parquet", pa.array(["a.png"]).dictionary_encode()).example(0).images()) == 1
    assert len(write("second/0.parquet", ["a.png"])) == 2
    for bad in ([["a.png", None]], [{"url": "a.png"}]):
        with pytest.raises(InputError, match=r"second/0\.parquet, row 1: an image must be"):
            write("second/0.parquet", bad)
    (tmp_path / "rows.json").write_text(json.dumps([{"from": "wiki", "question": "a", "answer": "b"}] * 2))
    assert len(chats(tmp_path / "rows.json", DataConfig())) == 2

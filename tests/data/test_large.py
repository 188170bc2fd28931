"""Data that is indexed once and checked as it is read. `data.check=read` makes a small set count as large."""

import functools
import io
import itertools
import mmap
import os
import pickle
import random
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import reference, sources, tiny
from tests.support.compare import assert_follows
from tests.support.ranks import train
from tests.support.sources import read
from trainer.data.examination import Depth, Examiner
from trainer.data.example import bucket_sizes, nearest_bucket, nearest_buckets
from trainer.data.images import decode, upright_size
from trainer.data.items import Items
from trainer.data.listing import Needs
from trainer.data.order import Order
from trainer.data.settings import DataConfig
from trainer.data.sources import detect, tar
from trainer.errors import InputError
from trainer.seeding import derive_seed
from trainer.training import preparation


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    """Three shapes, and a JPEG that lies on its side."""
    folder = tiny.write_images(tmp_path_factory.mktemp("shaped"), 9)
    (exif := Image.Exif())[0x0112] = 6
    for at, file in enumerate(sorted(folder.glob("*.png"))):
        image = Image.open(file).resize([(40, 22), (20, 21), (15, 29)][at % 3])
        image.save(file, *(["JPEG"] if at < 2 else []), **({"exif": exif} if not at else {}))
    return folder


def epoch_of(dataset):
    order = Order(dataset.groups(), 2, 0)
    batches = itertools.islice(order.batches(), order.steps_per_epoch)
    examples = [dataset.example(slot.index) for batch in batches for slot in batch]
    return [(example.key, example.caption, example.pixels.sum()) for example in examples]


@pytest.mark.smoke
@pytest.mark.parametrize(
    "form", ["files", "jsonl", "parquet", "shards", pytest.param("saved_arrow", marks=pytest.mark.wide)]
)
def test_an_index_gives_the_same_samples_and_is_built_once(form, shaped, tmp_path, monkeypatch):
    data, options = tmp_path / "data", {"resolution": 16, "buckets": True}
    shutil.copytree(shaped, data) if form == "files" else sources.FORMS[form](sources.rows_of(shaped), data)
    listed, indexed = read(shaped, **options), read(data, check="read", **options)
    assert "decoded as they are read" in indexed.summary[0]
    assert epoch_of(pickle.loads(pickle.dumps(indexed))) == epoch_of(listed)
    assert [record.captions for record in indexed.records] == [record.captions for record in listed.records]
    assert [indexed.example(at).record.info for at in range(len(indexed))] == [record.info for record in listed.records]
    assert (
        read(shutil.copytree(data, tmp_path / "moved"), check="read", **options).fingerprint() == indexed.fingerprint()
    )
    training, held_out = indexed.split(0.25, 256)
    assert sorted(record.name for part in (training, held_out) for record in part.records) == sorted(
        record.name for record in indexed.records
    )
    monkeypatch.delattr(detect, "list_source")
    again = read(data, check="read", elsewhere={"output_dir": str(tmp_path / "run")}, **options)
    assert (again.fingerprint(), again.summary) == (indexed.fingerprint(), indexed.summary)


def test_a_second_start_notices_changes(shaped, tmp_path):
    folder = shutil.copytree(shaped, tmp_path / "data" / "inner")
    seen = {read(folder.parent, check="read").fingerprint()}
    for change in (
        lambda: (folder / "003.txt").write_text("edited in place"),
        lambda: (folder / "008.png").unlink(),
        lambda: (folder / "metadata.csv").write_text("file_name,text\n001.png,a\n002.png,b"),
        lambda: (folder / "metadata.csv").write_text("file_name,text\n001.png,a\n002.png,c"),
    ):
        change()
        seen.add((dataset := read(folder.parent, check="read")).fingerprint())
    assert (len(seen), dataset.captions()) == (5, ["a", "c"])
    for file in DataConfig().cache_root.glob("index/*.arrow"):
        os.truncate(file, 100)
    (blocked := tmp_path / "blocked").touch()
    for cache_dir in (None, str(blocked / "cache")):
        assert read(folder.parent, check="read", cache_dir=cache_dir).captions() == ["a", "c"]


def test_what_the_index_knows_is_refused_at_the_start(shaped, tmp_path):
    folder = shutil.copytree(shaped, tmp_path / "data")
    (folder / "001.txt").unlink()
    (folder / "002.txt").write_text(" ")
    with pytest.raises(InputError, match=r"2 of 9 image\(s\) have no caption: .*001\.png, .*002\.png"):
        read(folder, check="read")
    assert read(folder, check="read", default_caption="x").example(2).caption == "x"
    with pytest.raises(InputError, match=r"9 image\(s\) have no conditioning image: .* and 4 more"):
        read(folder, check="read", needs=Needs(conditioning=True))
    (folder / "metadata.csv").write_text("file_name,text\n001.png,a\ngone.png,b")
    with pytest.raises(InputError, match=r"line 3 \(gone\.png is not there\)"):
        read(folder, check="read")
    assert len(read(folder, check="read", skip_unreadable=True)) == 1


def test_masks_and_prompts_are_indexed_too(shaped, tmp_path):
    folder = shutil.copytree(shaped, tmp_path / "data")
    for file in sorted(folder.glob("*.png")):
        decode(file.read_bytes()).convert("L").save(folder / f"{file.stem}_mask.png")
    listed, indexed = (read(folder, needs=Needs(masks=True), mask="files", check=check) for check in ("start", "read"))
    assert all(torch.equal(listed.example(at).mask, indexed.example(at).mask) for at in range(9))
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n\na  dog")
    listed, indexed = (read(prompts, needs=Needs(pixels=False), check=check) for check in ("start", "read"))
    assert epoch_of(indexed) == epoch_of(listed)


def in_short_stretches(rank):
    preparation.INPUTS_AT_ONCE = 3


def test_a_bad_image_is_named_and_fatal_or_replaced_on_any_layout(quick, base, images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "data")
    os.truncate(folder / "004.png", 60)
    settings = *quick, f"data.path={folder}", "data.check=read", "checkpoint.every=1"
    error = train(*settings, ranks=1, status=2).output
    assert str(folder / "004.png") in error
    assert "data.skip_unreadable=true" in error
    run = train(*settings, "data.skip_unreadable=true", "data.workers=1", "train.stop_at=4", ranks=3)
    assert f"warning: Cannot use {folder / '004.png'}" in run.output
    assert "004.png" in (run.folder / "train.log").read_text()
    run = train(*settings, "data.skip_unreadable=true", "data.cache=true", ranks=1, prepare=in_short_stretches)
    mended = shutil.copytree(images, tmp_path / "mended")
    for suffix in ("png", "txt"):
        shutil.copy(images / f"005.{suffix}", mended / f"004.{suffix}")
    assert_follows(run, reference.train(base, mended))


def on_own_node(root, rank):
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    (root / str(rank)).mkdir(exist_ok=True)
    os.chdir(root / str(rank))


def test_nodes_with_their_own_disks_each_get_the_cache_and_the_class_images(quick, tmp_path):
    settings = [setting for setting in quick if not setting.startswith("+experiment")]
    settings += ["+experiment=dreambooth", "task.instance_prompt=cat", "task.class_prompt=dog", "task.class_images=3"]
    settings += ["task.class_path=class", "sample.steps=1", "data.cache=true", "data.cache_dir=cache", "train.steps=2"]
    nodes = functools.partial(on_own_node, tmp_path)

    def files(rank):
        found = [*tmp_path.glob(f"{rank}/class/*"), *tmp_path.glob(f"{rank}/cache/encoded/*/*/*")]
        return {file.relative_to(tmp_path / str(rank)): file.read_bytes() for file in found}

    train(*settings, "train.stop_at=1", prepare=nodes)
    assert files(0) == files(1)
    shutil.rmtree(tmp_path / "0")
    run = train(*settings, prepare=nodes)
    assert files(0) == files(1)
    assert (len(files(0)), len(run.losses), "Generating" in run.output) == (3 + 16, 2, False)


def members_of(data):
    with mmap.mmap(-1, len(data)) as mapped:
        mapped.write(data)
        return [(each.name, each.offset_data, each.size, each.isfile()) for each in tar.members(mapped, "a.tar")]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_headers_are_read_as_tarfile_reads_them(form):
    rng, written = random.Random(form), io.BytesIO()
    with tarfile.open(fileobj=written, mode="w", format=form, pax_headers={"comment": "all"}) as archive:
        for at in range(40):
            member = tarfile.TarInfo(f"{'é' * rng.choice([1, 70])}/{at}{'x' * rng.choice([0, 90])}.png")
            member.mtime, member.type = rng.choice([1, 1.5]), rng.choice([tarfile.REGTYPE] * 3 + [tarfile.DIRTYPE])
            member.size = rng.choice([0, 1, 512, 700]) * member.isreg()
            archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))
    with tarfile.open(fileobj=io.BytesIO(data := written.getvalue())) as archive:
        files = [member for member in archive if member.isreg()]
    assert members_of(data) == [(file.name, file.offset_data, file.size, True) for file in files]
    for file in files:
        at = file.offset_data - rng.randint(1, 512)
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError, match="damaged"):
                members_of(damaged)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the cut files
def test_sizes_from_headers_are_those_of_the_decoded_images():
    def size_of(data):
        facts = Examiner(Depth.HEADER, 256).facts(data)
        return facts["width"], facts["height"]

    rng = random.Random(0)
    for form, turn in itertools.product(["JPEG", "PNG", "WEBP", "TIFF", "BMP"], [None, 3, 6]):
        (exif := Image.Exif())[0x0112] = turn or 1
        image = Image.new("RGB", (rng.randint(1, 300), rng.randint(1, 300)))
        image.save(file := io.BytesIO(), form, progressive=turn == 3, **({"exif": exif} if turn else {}))
        assert size_of(data := file.getvalue()) == upright_size(data) == decode(data).size
        for _ in range(20):  # it never raises
            assert min(size_of(data[: rng.randrange(200)])) > 0


def test_buckets_and_held_out_items_are_chosen_in_bulk_as_one_by_one():
    widths, heights = np.mgrid[1:130, 1:130].reshape(2, -1)
    for side in (16, 64, 512):
        sizes = bucket_sizes(DataConfig(resolution=side, buckets=True, max_aspect_ratio=4), 1)
        one_by_one = [nearest_bucket(*size, sizes) for size in zip(widths.tolist(), heights.tolist(), strict=True)]
        assert [sizes[place] for place in nearest_buckets(widths, heights, sizes)] == one_by_one
    training, held_out = Items(range(500)).split(0.1, 256)
    chosen = sorted(range(500), key=lambda index: derive_seed("validation", index))[:50]
    assert list(map(held_out.example, range(50))) == sorted(chosen)
    assert list(map(training.example, range(450))) == sorted(set(range(500)) - set(chosen))

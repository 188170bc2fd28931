"""Folders, tables and shards as people save them: the clean result, or a message that names the cause."""

import csv
import gzip
import io
import itertools
import json
import random
import shutil
import subprocess
import tarfile
from collections import Counter

import pytest
import torch
from PIL import Image

import trainer.data.images
from tests.support import sources, tiny
from tests.support.sources import image_bytes, read, write_tar
from trainer.data.listing import Needs
from trainer.data.order import Order
from trainer.errors import InputError
from trainer.seeding import Draws

pytestmark = pytest.mark.smoke  # the whole file takes a second or two

AWKWARD = ["NA", "007", 'a "big", café cat; sitting', "=1+1", "null"]


@pytest.fixture
def folder(tmp_path):
    """Five images with no captions."""
    made = tiny.write_images(tmp_path / "data", 5)
    for caption in made.glob("*.txt"):
        caption.unlink()
    return made


def captions(dataset):
    return [record.captions[0] for record in dataset.records]


def epoch(dataset):
    order = Order(dataset.groups(), 1, 0)
    return Counter(
        dataset.records[slot.index].captions[0] for [slot] in itertools.islice(order.batches(), order.steps_per_epoch)
    )


@pytest.mark.parametrize("form", sources.FORMS)
def test_every_form_is_the_same_data(form, images, tmp_path):
    sources.FORMS[form](sources.rows_of(images), tmp_path / "data")
    found, wanted = read(tmp_path / "data"), read(images)
    assert (found.fingerprint(), found.warnings) == (wanted.fingerprint(), [])
    assert all(torch.equal(found.example(at).pixels, wanted.example(at).pixels) for at in range(13))


@pytest.mark.parametrize("seed", range(30))
def test_csv_as_spreadsheets_save_it(seed, folder):
    rng, text = random.Random(seed), io.StringIO()
    separator, encoding = rng.choice(",;\t|"), rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
    header = rng.choice([("file_name", "text"), ("File Name", " Caption"), ("IMAGE", "PROMPT")])
    before = rng.choice([[], [[]], [["My images"], []], [[f"sep={separator}"]]])
    rows = [
        (rng.choice(["{}", ".\\{}", "./{}"]).format(f"{at:03d}.{rng.choice(['png', 'PNG'])}"), t)
        for at, t in enumerate(AWKWARD)
    ]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=rng.choice(["\n", "\r\n", "\r"]))
    writer.writerows([*before, header, *rows[:2], ["", ""], *rows[2:], []])
    (folder / rng.choice(["metadata.csv", "Metadata.CSV"])).write_bytes(text.getvalue().encode(encoding))
    must_be_named = encoding in ("cp1252", "utf-16-le")
    if must_be_named:
        with pytest.raises(InputError, match=r"(?i)metadata\.csv, line \d.*data\.encoding"):
            read(folder)
    assert captions(read(folder, encoding=encoding if must_be_named else None)) == AWKWARD


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", "\n\n")]
)
def test_jsonl_and_caption_files_as_editors_save_them(encoding, line_end, folder):
    for at, text in enumerate(AWKWARD):
        (folder / f"{at:03d}.{['txt', 'TXT', 'caption', 'png.txt'][at % 4]}").write_bytes(
            (text + line_end).encode(encoding)
        )
    assert captions(read(folder)) == AWKWARD
    lines = [
        json.dumps({"file_name": f"{at:03d}.png", "text": f"{text}!"}, ensure_ascii=False)
        for at, text in enumerate(AWKWARD)
    ]
    (folder / "metadata.jsonl").write_bytes(line_end.join([*lines, ""]).encode(encoding))
    assert captions(read(folder)) == [f"{text}!" for text in AWKWARD]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("metadata.csv", "file_name,text\n000.png,a\n001.png,a cat, sitting", "line 3: more cells"),
        ("metadata.csv", 'file_name,text\n000.png,"open\n001.png,b', "line 2"),
        ("metadata.csv", "000.png,a cat", "no header"),
        ("metadata.csv", "file_name,text,caption\n000.png,a,b", "data.caption_column"),
        ("metadata.csv", "file_name,words\n000.png,a", "Set data.caption_column to one of: file_name, words"),
        ("metadata.csv", "file_name,text\n000.png,a\n001.png,", "1 of 2 image(s) have no caption"),
        ("metadata.csv", "file_name,text\n000.png,a\ngone.png,b", "line 3 (gone.png is not there)"),
        ("metadata.csv", "file_name,text\n../outside.png,a", "is outside"),
        ("metadata.csv", "file_name,text\n/etc/hostname,a", "is outside"),
        ("metadata.csv", "file_name,text\nlink.png,a", "is a link that leaves"),
        ("metadata.jsonl", '{"file_name": "000.png", "text": "a"}\n{"file_name": ', "line 2: not valid JSON"),
        ("metadata.jsonl", '{"file_name": "000.png", "text": {"a": 1}}', "line 1: the caption must be text"),
        ("metadata.jsonl", "", "has no rows"),
        ("000.txt", "a cat", "4 of 5 image(s) have no caption"),
        ("000.txt", "a cat\nsitting\0", "000.txt, line 2: this is not text"),
        ("000.txt", "x" * 500_000, "data.max_caption_length"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_or_wrong_is_named(name, content, words, folder):
    if "link.png" in content:
        (folder / "link.png").symlink_to(shutil.copy(folder / "000.png", folder.parent / "outside.png"))
    (folder / name).write_text(content)
    with pytest.raises(InputError) as refusal:
        read(folder)
    assert words in str(refusal.value)


def test_litter_is_ignored_and_what_is_left_out_is_named(folder):
    (folder / ".ipynb_checkpoints").mkdir()
    for name in ("._000.png", "Thumbs.db", ".ipynb_checkpoints/000.png", "orphan.txt", "half.jpg"):
        (folder / name).write_bytes(b"litter")
    Image.effect_noise((64, 64), 50).save(folder / "half.jpg")
    (folder / "half.jpg").write_bytes((folder / "half.jpg").read_bytes()[:900])
    with pytest.raises(InputError, match=r"1 image\(s\) cannot be read: .*half\.jpg"):
        read(folder, default_caption="a")
    dataset = read(folder, default_caption="a", skip_unreadable=True)
    assert len(dataset) == 5
    assert [word for word in ("orphan.txt", "default_caption", "half.jpg") if word not in str(dataset.warnings)] == []


def test_a_huge_image_is_refused_from_its_header(folder):
    Image.new("1", (3000, 3000)).save(folder / "huge.png")
    with pytest.raises(InputError, match=r"3000x3000 is above data\.max_megapixels"):
        read(folder, default_caption="a", max_megapixels=1)


def test_an_option_that_the_data_does_not_have_is_reported(images, tmp_path):
    assert len(read(images, split="test", caption_column="tags").warnings) == 2
    sources.parquet(sources.rows_of(images), tmp_path / "data")
    held_out = read(tmp_path / "data", split="test", caption_column="text")
    assert (len(held_out), held_out.warnings) == (2, [])


def test_kohya_repeat_folders(folder, tmp_path):
    for name in ("3_sks dog", "1_dog"):
        shutil.copytree(folder, tmp_path / "kohya" / name)
    assert epoch(read(tmp_path / "kohya")) == {"sks dog": 15, "dog": 5}
    (tmp_path / "kohya" / "1_dog").rename(tmp_path / "kohya" / "2024_holiday")
    with pytest.raises(InputError, match=r"data\.folder_repeats"):
        read(tmp_path / "kohya")


def test_sources_mix_by_weight(folder, tmp_path):
    other = tiny.write_images(tmp_path / "other", 1)
    (other / "000.txt").write_text("other")
    assert epoch(read(folder, other, default_caption="a")) == {"a": 5, "other": 1}
    assert epoch(read(folder, other, weights=[1, 3], default_caption="a")) == {"a": 5, "other": 15}


@pytest.mark.parametrize("weights", [[1, 1e300], [1e-320, 1], [1e308, 1e-308], [None, 1e9]])
def test_weights_that_are_too_far_apart_are_named(weights, folder):
    with pytest.raises(InputError, match=r"too far apart \(data\.weight="):
        read(folder, folder, weights=weights, default_caption="a").groups()


@pytest.mark.parametrize("weight", [1e308, 5e-324])
def test_only_the_ratio_of_weights_counts(weight, folder, images):
    assert epoch(read(folder, images, weights=[weight, weight], default_caption="a"))["a"] == 13


def test_endless_repeats_are_named(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "kohya" / f"{10**30}_dog")
    with pytest.raises(InputError, match=r"_dog/000\.png is repeated so often"):
        read(tmp_path / "kohya", folder_repeats=True).groups()


def test_caption_lists_and_kept_tags(folder):
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "000.png", "text": ["sks, a, b, c", "one"]}))
    dataset = read(folder, shuffle_tags=True, keep_tags=1)
    drawn = {dataset.example(0, Draws(0, position)).caption for position in range(200)}
    assert drawn == {"one", *(", ".join(["sks", *tags]) for tags in itertools.permutations("abc"))}


def test_conditioning_images_are_cropped_and_flipped_with_their_targets(tmp_path):
    target = tiny.write_images(tmp_path / "targets", 1, (24, 8))
    (tmp_path / "conditions").mkdir()
    Image.open(target / "000.png").point(lambda level: 255 - level).save(tmp_path / "conditions" / "000.bmp")
    options = {"conditioning_path": str(tmp_path / "conditions"), "crop": "random", "flip": True}
    dataset = read(target, needs=Needs(conditioning=True), **options)
    examples = [dataset.example(0, Draws(position)) for position in range(20)]
    assert len({(example.crop, example.flipped) for example in examples}) > 8
    for example in examples:
        torch.testing.assert_close(example.conditioning, -example.pixels)


def test_zeros_inside_a_shard_join_two_archives_or_are_damage(tmp_path):
    def archive(names):
        members = [member for name in names for member in ((f"{name}.png", image), (f"{name}.txt", name.encode()))]
        return write_tar(tmp_path / "part", *members).read_bytes()

    image, shard = image_bytes(), tmp_path / "a.tar"
    unpadded = archive("cd")[: 2 * 2048 + 1024]  # as Go's and Rust's writers end it
    shard.write_bytes(archive("ab") + unpadded + archive("efghijk") + archive("l"))
    with tarfile.open(shard, ignore_zeros=True) as stock:
        assert captions(read(shard)) == [name[0] for name in stock.getnames()[::2]] == list("abcdefghijkl")
    whole = archive("abcdefgh")
    for damaged in (whole[:4096] + bytes(4096) + whole[8192:], whole[:4096] + bytes(3 << 20)):
        shard.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.tar is not a whole tar file.*byte 4096"):
            read(shard)


@pytest.mark.parametrize("option", ["--format=gnu", "--format=posix", "--format=ustar", "--incremental"])
def test_a_shard_holds_what_tar_extracts(option, tmp_path):
    def run_tar(*arguments):
        subprocess.run(["tar", *arguments], cwd=folder, check=True)

    if b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    names = ["a", "é/b", f"{'long' * 20}/{'c' * 60}"]
    folder = sources.lay_out(tmp_path / "files", *(f"{name}.png" for name in names))
    for at, name in enumerate(names):
        run_tar(option, "-cf", f"../{at}", f"{name}.png", f"{name}.txt")
    (folder / "a.txt").write_text("corrected")
    run_tar(option, "-cf", "../3", "a.txt")
    (shard := tmp_path / "all.tar").write_bytes(b"".join((tmp_path / str(at)).read_bytes() for at in range(4)))
    (extracted := tmp_path / "extracted").mkdir()
    run_tar("--ignore-zeros", "-xf", shard, "-C", extracted)
    found = read(shard)
    assert (len(found), found.fingerprint()) == (3, read(extracted).fingerprint())
    assert "a.txt more than once" in found.warnings[0]


def test_a_damaged_header_is_named(tmp_path):
    members = [("a.png", image_bytes()), ("a.txt", b"a"), ("é.png", image_bytes()), ("é.txt", b"b")]
    whole = write_tar(shard := tmp_path / "a.tar", *members).read_bytes()
    (backwards := tarfile.TarInfo("b.png")).size = -1024
    for damaged, at in [
        (b"", 0),
        (whole[:2048] + b"x" * 512 + whole[2560:], 2048),
        (whole.replace(b"15 path=", b"xx path=", 1), 2048),
        (whole[:2048] + backwards.tobuf(tarfile.GNU_FORMAT) + whole[2048:], 2048),
        (whole + b"x" * 512, len(whole)),
    ]:
        shard.write_bytes(damaged)
        with pytest.raises(InputError, match=rf"a\.tar is not a whole tar file: it is cut or damaged at byte {at}\."):
            read(shard)


def test_shards_that_cannot_be_read_by_offset_are_refused(folder, tmp_path):
    image = (folder / "000.png").read_bytes()
    good = write_tar(
        tmp_path / "good.tar",
        ("a.png", image),
        ("a.json", b'{"caption": "cat"}'),
        ("b.png", image),
        ("b.txt", b"b"),
    )
    assert captions(read(good)) == ["cat", "b"]
    (tmp_path / "zipped.tar").write_bytes(gzip.compress(good.read_bytes()))
    (tmp_path / "cut.tar").write_bytes(good.read_bytes()[:2048])
    for path, words in [
        (tmp_path / "zipped.tar", "is compressed"),
        (tmp_path / "shard.tar.gz", "is compressed"),
        (tmp_path / "cut.tar", "not a whole tar file"),
        ("pipe:cat good.tar", "is a stream"),
        (write_tar(tmp_path / "out.tar", ("../a.png", image)), "leaves the shard"),
        (tmp_path / "good{0..1}.tar", "good0.tar does not exist"),
    ]:
        with pytest.raises(InputError, match=words):
            read(path)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "shards"])
def test_a_second_start_opens_no_image(form, images, tmp_path, monkeypatch):
    sources.FORMS[form](sources.rows_of(images), tmp_path / "data")
    first = read(tmp_path / "data")
    monkeypatch.delattr(trainer.data.images, "measure")
    assert read(tmp_path / "data").fingerprint() == first.fingerprint()


def test_held_out_images_depend_on_their_content_alone(images, tmp_path):
    renamed = tmp_path / "renamed"
    renamed.mkdir()
    for file in images.iterdir():
        shutil.copy(file, renamed / f"{999 - int(file.stem)}{file.suffix}")
    (training, first), (_, second) = (read(path).split(0.25, 256) for path in (images, renamed))
    assert {record.info for record in first.records} == {record.info for record in second.records}
    assert (len(training), len(first)) == (10, 3)


def test_an_option_for_caption_files_is_reported_under_a_table(folder, images):
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(f"00{at}.png,a\n" for at in range(5)))
    assert "data.caption_per_line has no effect" in read(folder, caption_per_line=True).warnings[0]
    assert not read(images, caption_per_line=True).warnings

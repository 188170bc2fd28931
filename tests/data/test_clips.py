"""Clips in a data set: their lengths and windows, every form of source, and what is named."""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.support import sources
from tests.support.clips import counting_clip, counting_frames, numbers_of, write_exactly
from tests.support.sources import image_bytes, write_tar
from trainer.data.clips import encode_mp4
from trainer.data.listing import Needs
from trainer.data.order import Order
from trainer.errors import InputError
from trainer.seeding import Draws


def read(*paths, **options):
    return sources.read(*paths, **{"resolution": 16, "frames": [5, 9]} | options)


def examples_of(dataset):
    return [dataset.example(index) for index in range(len(dataset))]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for number, (name, count) in enumerate({"a": 30, "b": 9, "c": 8, "d": 5}.items()):
        counting_clip(folder / f"{name}.mp4", count, caption=name, blue=40 * number)
    (folder / "e.png").write_bytes(image_bytes())
    (folder / "e.txt").write_text("e")
    return folder


def test_a_clip_takes_the_longest_length_that_it_fills_and_a_batch_has_one(mixed):
    dataset = read(mixed)
    examples = examples_of(dataset)
    assert [each.clip.shape for each in examples] == [(3, frames, 16, 16) for frames in (9, 9, 5, 5, 1)]
    assert [numbers_of(each.clip) for each in examples[:4]] == [list(range(count)) for count in (9, 9, 5, 5)]
    assert dataset.summary[0].startswith("4 clip(s) and 1 image(s) in") and not dataset.warnings
    assert dataset.summary[-1] == "3 bucket(s): 16x16, 5 frames (2), 16x16, 9 frames (2), 16x16 (1)"
    batches = Order(dataset.groups(), 4, 0).batches()
    assert sorted(sorted(slot.index for slot in next(batches)) for _ in range(3)) == [[0, 1], [2, 3], [4]]
    assert len({dataset.shape_of(index) for index in range(5)}) == 3
    assert [each.caption for each in dataset.showcase(4)] == ["a", "b"]
    still = examples[4]
    assert torch.equal(still.clip[:, 0], still.pixels) and still.clip_mask.shape == (1, 1, 16, 16)
    with pytest.raises(InputError, match="this job trains on images"):
        _ = examples[0].pixels


def test_a_random_window_is_seeded_and_in_the_key(mixed):
    dataset = read(mixed, crop="random", flip=True)
    examples = [dataset.example(0, Draws(seed)) for seed in range(150)]
    assert {each.window.start for each in examples} == set(range(22))
    assert len({each.key for each in examples}) == len({(each.window, each.flipped) for each in examples})
    assert dataset.example(0, Draws(3)).key == examples[3].key
    for each in examples[:8]:
        assert numbers_of(each.clip) == list(range(each.window.start, each.window.start + 9))
        assert (each.clip[1, 0, 0, 0] > each.clip[1, 0, 0, -1]) == each.flipped
        assert np.array_equal(np.asarray(each.image()), ((each.clip[:, 0].permute(1, 2, 0) + 1) * 127.5).round())
    keys = {read(mixed, **options).example(0).key for options in ({}, {"frames": 5}, {"fps": 16})}
    assert len(keys) == 3


def test_frames_are_chosen_by_time_and_repeats_are_named(tmp_path):
    counting_clip(tmp_path / "a.mp4", 30, fps=24)
    assert numbers_of(read(tmp_path, fps=12).example(0).clip) == list(range(0, 18, 2))
    assert numbers_of(read(tmp_path, fps=4).example(0).clip) == [2, 8, 14, 20, 26]
    assert not read(tmp_path, fps=24.02).warnings
    faster = read(tmp_path, fps=48)
    assert numbers_of(faster.example(0).clip) == [0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert "slower than data.fps=48" in faster.warnings[0] and "a.mp4 (24 a second)" in faster.warnings[0]


def test_a_clip_is_cropped_as_its_frames_would_be_as_images(tmp_path):
    frames = counting_frames(5, (64, 32))
    counting_clip(tmp_path / "a.mp4", 5, size=(64, 32))
    Image.fromarray(frames[0]).save(tmp_path / "b.png")
    dataset = read(tmp_path, crop="random", flip=True, default_caption="")
    for seed in range(6):
        clip, image = (dataset.example(index, Draws(seed)) for index in range(2))
        assert (clip.clip[:, 0] - image.pixels).abs().max() < 0.04
    assert read(tmp_path, buckets=True, bucket_step=2, default_caption="").example(0).clip.shape == (3, 5, 12, 20)


def _table(folder, files):
    rows = [json.dumps({"video": shutil.copy(file, folder).rpartition("/")[2], "text": file.stem}) for file in files]
    (folder / "metadata.jsonl").write_text("\n".join(rows))


def _parquet(folder, files):
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(pa.table({"video": cells, "caption": [file.stem for file in files]}), folder / "a.parquet")


def _parquet_of_paths(folder, files):
    names = [shutil.copy(file, folder).rpartition("/")[2] for file in files]
    pq.write_table(pa.table({"file_name": names, "text": [file.stem for file in files]}), folder / "metadata.parquet")


def _tar(folder, files):
    members = [(part.name, part.read_bytes()) for file in files for part in (file, file.with_suffix(".txt"))]
    write_tar(folder / "a.tar", *members, ("a.jpg", image_bytes()))  # a preview


def _folder_with_a_preview(folder, files):
    for part in (part for file in files for part in (file, file.with_suffix(".txt"))):
        shutil.copy(part, folder)
    (folder / "a.jpg").write_bytes(image_bytes())


@pytest.mark.parametrize("form", [_table, _parquet, _parquet_of_paths, _tar, _folder_with_a_preview])
@pytest.mark.parametrize("check", ["start", "read"])
def test_every_form_gives_the_same_samples(mixed, tmp_path, form, check):
    form(tmp_path, [file for file in sorted(mixed.iterdir()) if file.suffix != ".txt"])
    dataset, plain = read(tmp_path, check=check), read(mixed)
    assert dataset.fingerprint() == plain.fingerprint()
    assert dataset.held_out(0.4, 9) == plain.held_out(0.4, 9)
    for own, other in zip(examples_of(dataset), examples_of(plain), strict=True):
        assert (own.key, own.caption) == (other.key, other.caption) and torch.equal(own.clip, other.clip)
    assert dataset.copies_of(plain.subset([1])) == [1]


def test_without_frames_clips_are_named_and_change_nothing(mixed, tmp_path):
    def without_frames(path):
        return sources.read(path, resolution=16)

    advice = r"clip\(s\) in .* are left out: a.mp4.*set data.frames"
    sources.lay_out(tmp_path / "alone", "e.png").joinpath("e.txt").write_text("e")
    dataset = without_frames(mixed)
    assert dataset.fingerprint() == without_frames(tmp_path / "alone").fingerprint()
    assert len(dataset.warnings) == 1 and "4 clip(s)" in dataset.warnings[0] and "data.frames" in dataset.warnings[0]
    counting_clip(tmp_path / "folder" / "a.mp4", 5)
    write_tar(tmp_path / "a.tar", ("a.mp4", (mixed / "a.mp4").read_bytes()), ("a.txt", b"a"))
    for path in ("folder", "a.tar"):
        with pytest.raises(InputError, match=advice):
            without_frames(tmp_path / path)
    for form in (_table, _parquet):
        (tmp_path / form.__name__).mkdir()
        form(tmp_path / form.__name__, [mixed / "a.mp4"])
        with pytest.raises(InputError, match=r"it is a clip.*data.frames"):
            without_frames(tmp_path / form.__name__)
    both = {"image": [image_bytes()], "video": [(mixed / "a.mp4").read_bytes()], "text": ["a"]}
    pq.write_table(pa.table(both), tmp_path / "both.parquet")
    assert "column video" in without_frames(tmp_path / "both.parquet").warnings[0]
    assert read(tmp_path / "both.parquet").example(0).frames == 9
    (tmp_path / "folder" / "old.avi").write_bytes(b"RIFF")
    assert "old.avi. Only mp4" in read(tmp_path / "folder").warnings[0]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animated_image_is_a_clip_and_a_still_one_is_not(tmp_path, suffix):
    first, *rest = map(Image.fromarray, counting_frames(5))
    delays = [100, 300, 100, 200, 200]
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=delays, lossless=True)
    first.save(tmp_path / f"b.{suffix}")
    clip, still = examples_of(read(tmp_path, fps=10, default_caption=""))
    assert numbers_of(clip.clip) == [0, 1, 1, 1, 2, 3, 3, 4, 4]
    as_images = sources.read(tmp_path, resolution=16, default_caption="")
    assert still.frames == 1 and still.key == as_images.example(1).key
    assert "1 image(s) are animated, and only their first frame is read" in as_images.warnings[-1]


def test_a_transparent_animation_is_on_white_and_can_be_its_own_mask(tmp_path):
    frames = np.zeros((5, 16, 16, 4), np.uint8)
    for at in range(5):
        frames[at, :, at : at + 4, 3] = 255
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, duration=100)
    example = read(tmp_path, needs=Needs(captions=False, masks=True), mask="alpha").example(0)
    assert np.array_equal(example.clip_mask[0], frames[..., 3] / 255)
    assert torch.equal(example.clip, 1 - 2 * example.clip_mask.expand(3, -1, -1, -1))


def _damaged(data):
    """Every packet keeps its place."""
    start = data.index(b"mdat") + (len(data) - data.index(b"mdat")) // 2
    return data[:start] + bytes(len(data) - start)


def _noise(seed, count=9):
    return encode_mp4(np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), np.uint8), 8)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: _noise(0, 4), "it has 4 frames at 8 a second"),
        (lambda: _noise(0)[:-20], "cut short"),
        (lambda: _noise(0)[:200], "no video stream|damaged|no frames|no decoder"),
        (lambda: _damaged(_noise(0)), "damaged"),
        (lambda: b"", "empty"),
        (lambda: b"#EXTM3U\n#EXTINF:1,\na.mp4\n", "not an image"),
    ],
)
def test_a_bad_clip_is_named_or_left_out(tmp_path, content, words):
    counting_clip(tmp_path / "a.mp4", 9)
    (tmp_path / "b.mp4").write_bytes(content())
    with pytest.raises(InputError, match=rf"b\.mp4 \(.*({words}).*data.skip_unreadable"):
        read(tmp_path, default_caption="")
    dataset = read(tmp_path, default_caption="", skip_unreadable=True)
    assert len(dataset) == 1 and "b.mp4" in dataset.warnings[-1]


def test_an_oversized_or_changed_clip_is_named(tmp_path):
    counting_clip(tmp_path / "a.mp4", 9)
    with pytest.raises(InputError, match=r"a\.mp4 \(16x16 is above data.max_megapixels"):
        read(tmp_path, max_megapixels=1e-4)
    example = read(tmp_path).example(0)
    counting_clip(tmp_path / "a.mp4", 9, blue=99)
    with pytest.raises(InputError, match=r"the clip .*a\.mp4: it has changed"):
        _ = example.clip


def test_a_clip_found_bad_in_training_gives_its_place_to_one_as_long(tmp_path, capsys):
    contents = {"a": _damaged(_noise(0)), "b": _noise(1, 5), "c": _noise(2, 3), "d": b"", "e": _noise(3)}
    for name, content in contents.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    dataset = read(tmp_path, default_caption="", check="read", skip_unreadable=True)
    taken = [(each.record.name[-5], each.clip.shape[1]) for each in examples_of(dataset)]
    assert taken == [("e", 9), ("b", 5), ("e", 5), ("e", 5), ("e", 9)]
    assert "a.mp4 (it is " in capsys.readouterr().err


def test_a_mask_is_one_picture_or_a_clip_that_follows_the_window(tmp_path):
    for name in "ab":
        counting_clip(tmp_path / f"{name}.mp4", 20, fps=8)
    Image.fromarray(np.tri(16, dtype=np.uint8) * 255).save(tmp_path / "a_mask.png")
    levels = np.broadcast_to(counting_frames(40)[..., :1], (40, 16, 16, 3))
    write_exactly(levels, tmp_path / "b_mask.mp4", 16)  # twice as fast
    options = {"needs": Needs(masks=True), "mask": "files", "crop": "random"}
    pictured, moving = (read(tmp_path, **options).example(index, Draws(1)) for index in range(2))
    assert torch.equal(pictured.clip_mask, torch.ones(16, 16).tril().expand(1, 9, 16, 16))
    assert moving.window.start and numbers_of(moving.clip_mask * 2 - 1) == [2 * n for n in numbers_of(moving.clip)]
    write_exactly(levels[:4], tmp_path / "b_mask.mp4", 16)
    with pytest.raises(InputError, match=r"b\.mp4 \(its mask or second clip has 2 frames"):
        read(tmp_path, **options)


def test_the_clips_of_a_pair_share_a_window(tmp_path):
    chosen, rejected = tmp_path / "chosen", tmp_path / "rejected"
    counting_clip(chosen / "a.mp4", 30)
    counting_clip(rejected / "a.mp4", 8, size=(32, 16), blue=200, caption=None)
    example = read(chosen, pairs=True, rejected_path=str(rejected), crop="random").example(0, Draws(0))
    assert example.rejected.clip.shape == (3, 5, 16, 16) and example.rejected.key != example.key
    assert numbers_of(example.rejected.clip) == numbers_of(example.clip) and example.rejected.clip[2].min() > 0
    guided = read(chosen, needs=Needs(conditioning=True), conditioning_path=str(rejected)).example(0)
    assert numbers_of(guided.conditioning_clip) == list(range(5)) and guided.conditioning_clip[2].min() > 0
    (rejected / "a.mp4").unlink()
    (rejected / "a.png").write_bytes(image_bytes())
    with pytest.raises(InputError, match="joins a still image with a clip"):
        read(chosen, pairs=True, rejected_path=str(rejected))


def test_prompts_and_generated_shapes_take_the_longest_length(tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nb")
    assert read(tmp_path / "prompts.txt", needs=Needs(pixels=False), fps=16).example(0).clip.shape == (3, 9, 16, 16)
    clip = read("shapes:rings").example(0).clip
    assert clip.shape == (3, 9, 16, 16) and not torch.equal(clip[:, 0], clip[:, 8])


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    counting_clip(tmp_path / "a.mp4", 9)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"fsdp-trainer\[video\]"):
        read(tmp_path, skip_unreadable=True)
